"""What a worker keeps of a chunk. Blind events end here: not even their number leaves the worker."""

import re
from dataclasses import dataclass

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns, Floats, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import OUTSIDE, Regions
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.processor import UserProcessor, flat

__all__ = ["Part", "Selection", "event_weights", "generator_weights", "identity"]


@dataclass(frozen=True)
class Part:
    """A chunk's kept events, how many were dropped and why, and (unless blind) Σ of all generator weights."""

    events: Columns
    dropped: dict[str, int]
    weight_sum: float | None


@dataclass(frozen=True)
class Selection:
    """Keeps the named columns of selected events that lie in `regions`. Events in `hidden` cells vanish."""

    processor: UserProcessor
    names: tuple[str, ...]
    regions: Regions | None = None
    hidden: tuple[int, ...] = ()
    drop_invalid: bool = False
    normalised: bool = False

    def __call__(self, events: ak.Array, chunk: Chunk) -> Part:
        controls = self.regions.edges if self.regions else {}
        rows, table = self.processor.columns(events, dict.fromkeys([*self.names, *controls]))
        generated = generator_weights(events, chunk)
        table[WEIGHT] = event_weights(table.get(WEIGHT), generated[rows], chunk)
        table |= take(identity(events), rows)
        kept, dropped = np.ones(len(rows), bool), {"rejected": len(events) - len(rows)}
        if self.regions:
            cells = self.regions.cells(table)
            # An event below one control's first edge is outside whatever its other controls hold.
            below = np.any([_below(table[name], edges[0]) for name, edges in controls.items()], axis=0)
            kept = ~below & ((cells == OUTSIDE) | ~np.isin(cells, self.hidden))
            dropped["outside"] = int(below.sum())
        invalid = {name: kept & ~np.isfinite(values) for name, values in table.items() if values.dtype.kind == "f"}
        for name, bad in invalid.items():
            if bad.any() and not self.drop_invalid:
                entry = chunk.start + rows[bad.argmax()]
                raise InputError(
                    f"{name!r} is NaN, None or infinite at entry {entry} of {chunk.file.url}. "
                    "Give such events a value or reject them in the processor, or set `drop_invalid: true`."
                )
        bad = np.any(list(invalid.values()), axis=0)
        dropped["invalid"] = int(bad.sum())
        weight_sum = float(generated[np.isfinite(generated)].sum()) if self.normalised else None
        return Part(take(table, np.flatnonzero(kept & ~bad)), dropped, weight_sum)


def identity(events: ak.Array) -> Columns:
    types = (np.uint32, np.uint32, np.uint64)
    return {name: np.asarray(flat(events[name], name)).astype(kind) for name, kind in zip(IDENTITY, types, strict=True)}


def generator_weights(events: ak.Array, chunk: Chunk) -> Floats:
    """The sample's weight column for every event, or ones."""
    name = chunk.file.weight
    if name is None:
        return np.ones(len(events))
    # A schema may have moved LHEWeight_nominal to LHEWeight.nominal.
    values = events[name if name in events.fields else tuple(re.split("[_.]", name, maxsplit=1))]
    return np.asarray(np.ma.filled(flat(values, name).astype(np.float64), np.nan))


def _below(values: Array, edge: float) -> Array:
    return np.asarray(values < np.asarray(edge, values.dtype if values.dtype.kind == "f" else np.float64))


def event_weights(returned: Array | None, generated: Floats, chunk: Chunk) -> Floats:
    """The weights that the processor returned, or else the generator's."""
    if returned is None:
        if chunk.needs_scale and chunk.file.weight == "genWeight":
            name = chunk.metadata["dataset"]
            raise InputError(f"The background {name!r} has bare generator weights. Give its `xsec`, or a `scale`.")
        return generated
    negative = generated < 0
    if negative.sum() > 20 and (returned[negative] > 0).all():
        raise InputError(
            f"The processor's {WEIGHT!r} is the whole event weight, but it is positive wherever "
            f"{chunk.file.weight} is negative in {chunk.file.url}. Multiply it by {chunk.file.weight}."
        )
    return returned.astype(np.float64)
