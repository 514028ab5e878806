"""What a worker keeps of a chunk. Blind events end here: not even their number leaves the worker."""

from collections.abc import Sequence
from dataclasses import dataclass

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import CATEGORY, IDENTITY, Array, Columns, is_weight, length, scaled, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import NO_CELL, Regions
from coffea_abcdnn.extraction.blinding import Fingerprints, Opening
from coffea_abcdnn.extraction.chunks import Chunk, identity
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.extraction.pseudo_data import chosen_mixes
from coffea_abcdnn.extraction.weights import WeightSums, event_weights

__all__ = ["ChunkSelector", "SelectedChunk", "category_index"]


@dataclass(frozen=True)
class SelectedChunk:
    """What is kept of one chunk.

    Args:
        events: The kept events.
        dropped: The number of the others that are not blind, by the reason.
        sums: For simulation, the sums of its weights.
        unnumbered: Whether `event` is still to be filled in, since entry numbers would leave gaps for blind events.
    """

    events: Columns
    dropped: dict[str, int]
    sums: WeightSums | None
    unnumbered: bool


@dataclass(frozen=True)
class ChunkSelector:
    """Runs the processor on a chunk, and keeps the selected events that may be seen.

    Args:
        processor: The user's.
        names: The columns to keep, beside the controls, the weights and the identity.
        regions: The grid that kept events lie in, if any.
        categories: Boolean columns, one of which kept events pass.
        drop_invalid: Whether to drop events with NaN, None or infinity, which otherwise stop the run.
        blind: The cells whose events vanish.
        opened: Those of them that are unblinded, as far as `opening` says.
        opening: Which events of the `opened` cells are kept.
        others: The other samples' events in the blind cells.
        entry_numbers: Whether an event without a number keeps its entry in the file.
    """

    processor: UserProcessor
    names: tuple[str, ...]
    regions: Regions | None = None
    categories: tuple[str, ...] = ()
    drop_invalid: bool = False
    blind: tuple[int, ...] = ()
    opened: tuple[int, ...] = ()
    opening: Opening | None = None
    others: tuple[Fingerprints, ...] = ()
    entry_numbers: bool = True

    def __call__(self, events: ak.Array, chunk: Chunk) -> SelectedChunk:
        names = dict.fromkeys([*self.names, *(self.regions.edges if self.regions else ())])
        optional = IDENTITY if chunk.trusts_numbers and not chunk.file.identity else ()
        rows, returned = self.processor.columns(
            events, [*names, *self.categories], optional=optional, weight_columns=chunk.weight_columns
        )
        kept, factors, marks = chosen_mixes(events, rows, chunk)
        if not kept.all():
            rows, returned = rows[kept], take(returned, kept)
        weights, sums = event_weights(returned, rows, events, chunk)
        weights = weights if (factors == 1).all() else scaled(weights, factors)
        numbers, numbered = _numbers(returned, take(identity(events), rows), chunk)
        table = {name: returned[name] for name in names} | weights | numbers | marks
        outside = self.regions.below(table) if self.regions else np.zeros(len(rows), bool)
        hidden = self._hidden(table, numbered=numbered)
        if self.categories:
            table[CATEGORY] = category_index(returned, self.categories, ~outside & ~hidden)
            outside |= ~hidden & (table[CATEGORY] < 0)
        invalid = self._invalid(table, ~outside & ~hidden, chunk.start + rows, chunk.file.url)
        dropped = {"rejected": len(events) - len(rows), "outside": int(outside.sum()), "invalid": int(invalid.sum())}
        table = take(table, np.flatnonzero(~(outside | hidden | invalid)))
        if unnumbered := not (numbered or self.entry_numbers):
            table["event"] = np.zeros(length(table), np.uint64)
        return SelectedChunk(table, dropped, sums, unnumbered)

    def _hidden(self, table: Columns, *, numbered: bool) -> Array:
        if self.regions is None or not self.blind:
            return np.zeros(length(table), bool)
        cells = self.regions.cells(table)
        hidden = (cells != NO_CELL) & np.isin(cells, self.blind)
        if self.opening:
            candidates = np.flatnonzero(np.isin(cells, self.opened))
            hidden[candidates] = ~self.opening.chosen(take(table, candidates))
        for other in self.others:
            other.check({name: table[name][hidden] for name in (*other.names, *IDENTITY)}, numbered=numbered)
        return np.asarray(hidden)

    def _invalid(self, table: Columns, kept: Array, entries: Array, url: str) -> Array:
        invalid = np.zeros(len(kept), bool)
        for name, values in table.items():
            if values.dtype.kind == "f" and (bad := kept & ~np.isfinite(values)).any():
                if not self.drop_invalid:
                    raise InputError(
                        f"{name!r} is NaN, None or infinite at entry {entries[bad.argmax()]} of {url}. Give such "
                        f"events {'a weight' if is_weight(name) else 'a value'} or reject them in the processor, "
                        "or set `drop_invalid: true`."
                    )
                invalid |= bad
        return invalid


def category_index(table: Columns, categories: Sequence[str], checked: Array) -> Array:
    """The place in `categories` of the column that each event passes, or −1. `checked` events pass one at most."""
    masks = np.stack([np.nan_to_num(table[name]) for name in categories])
    for name, mask in zip(categories, masks, strict=True):
        if not np.isin(mask[checked], (0, 1)).all():
            raise InputError(f"The category {name!r} must be a column of True and False.")
    if (twice := checked & (masks.sum(axis=0) > 1)).any():
        first, second = (categories[at] for at in np.flatnonzero(masks[:, twice.argmax()])[:2])
        raise InputError(f"The categories {first!r} and {second!r} overlap: a fit would count some events twice.")
    return np.where(masks.any(axis=0), masks.argmax(axis=0), -1).astype(np.int8)


def _numbers(returned: Columns, own: Columns, chunk: Chunk) -> tuple[Columns, bool]:
    """The events' identity, and whether it is real. A processor can supply it from columns of any name."""
    if "event" not in returned or returned["event"].dtype == np.float32:
        return own, bool(chunk.file.identity)
    given = {name: returned[name] for name in IDENTITY if name in returned}
    if all(np.array_equal(values, own[name]) for name, values in given.items()):
        return own, False
    has_run = "run" in given and given["run"].any()
    return identity(own | ({"luminosityBlock": own["run"]} if has_run else {}) | given), True
