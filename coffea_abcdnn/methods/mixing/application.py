"""The application set of a sample, and the data that it is compared with, batch by batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns, Floats, concatenate, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.hemispheres import Hemispheres, write_events
from coffea_abcdnn.hemispheres.pairs import as_pairs
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import Analysis, Mapper, share_of
from coffea_abcdnn.methods.mixing.shape import MixedShape

__all__ = ["APPLICATION", "HASH", "Application", "Role", "apply", "in_order", "tabulate"]

APPLICATION = as_pairs("application")
CONTROL_EVENTS = 500_000
"""Outside the signal region, rows are kept for about this many events at most. Yields count all."""
HASH = "_hash"
_CONTROL_SEED = 1 << 40


@dataclass(frozen=True)
class Role:
    """What is done with a sample: it is `mixed` as recipients, or `observed`, or both."""

    sample: Sharded
    mixed: bool = True
    observed: bool = True


@dataclass(frozen=True)
class Application:
    """Mixed and observed events inside and outside the signal region. `revealed` is None while blind.

    `sums` has three sums of weights: mixed inside, mixed outside, observed outside. `moments` is their
    covariance from the recipients and the data. `rejected` is the share of mixed events not selected.
    """

    inside: MixedShape
    outside: MixedShape
    control: Columns
    revealed: Columns | None
    sums: Floats
    moments: Floats
    rejected: float
    files: list[str]

    @property
    def relative_error(self) -> float:
        """Of the yield, mixed inside × observed outside / mixed outside."""
        slopes = np.array([1, -1, 1]) / self.sums
        # Donors move mixed events from one side to the other, in step with the side that their own event is on.
        whole, moved = Binning(WEIGHT, np.array([0.0, 1.0])), slopes[0] - slopes[1]
        variance = self.inside.covariances(whole.index(self.inside.table), 1)[1].item()
        as_donors = replace(
            self.inside, recipients=np.zeros_like(self.inside.recipients), observed=self.outside.observed
        )
        shared = np.sum(as_donors.shared_noise(whole, self.control)) / self.control[WEIGHT].sum()
        direct = slopes @ self.moments @ slopes
        return math.sqrt(max(direct + max(variance, 0) * moved**2 + 2 * moved * shared, direct / 2))


@dataclass(frozen=True)
class _Rows:
    """A batch's part of a MixedShape, with its recipients' hashes."""

    table: Columns
    slots: Array
    donors: Array
    hashes: Array


@dataclass(frozen=True)
class _Batch:
    mixed: tuple[_Rows, _Rows] | None
    control: Columns | None
    revealed: Columns | None
    sums: Floats
    moments: Floats
    counts: tuple[int, int]


def apply(
    roles: Sequence[Role], donors: Sharded, analysis: Analysis, *, reveal: bool, target: str | None, map: Mapper
) -> Application:
    """`reveal` keeps the observed events in the signal region. With `target`, such as "folder/{}.root",
    the workers write the mixed events with their jets."""
    batches = [Role(batch, role.mixed, role.observed) for role in roles for batch in role.sample.batches()]
    files = [target.replace("{}", f"{at:05d}") if target and each.mixed else None for at, each in enumerate(batches)]
    work = partial(_apply, donors, analysis, CONTROL_EVENTS / len(donors), reveal)
    done = list(map(work, list(zip(batches, files, strict=True)), "Mixing"))
    sums = np.sum([each.sums for each in done], axis=0)
    made, selected = np.sum([each.counts for each in done], axis=0)
    for total, what in zip(
        sums, ("mixed events lie inside", "mixed events lie outside", "data lie outside"), strict=True
    ):
        if not total > 0:
            raise InputError(f"No {what} the signal region. Check its limits against the processor's columns.")
    revealed, control = (
        [each.revealed for each in done if each.revealed],
        [each.control for each in done if each.control],
    )
    inside, outside = (
        _joined([each.mixed[region] for each in done if each.mixed], observed)
        for region, observed in enumerate((revealed, control))
    )
    return Application(
        inside,
        outside,
        in_order(control),
        in_order(revealed) if reveal else None,
        sums,
        np.asarray(sum(each.moments for each in done)),
        float(1 - selected / made),
        [file for file in files if file],
    )


def tabulate(analysis: Analysis, events: Hemispheres) -> tuple[Array, Columns]:
    """The selected events as they were recorded, with their identity and hash."""
    whole = events.events()
    rows, table = analysis.observe(whole)
    return rows, {**table, **{name: np.asarray(whole[name])[rows] for name in IDENTITY}, HASH: events.keys.hashes[rows]}


def in_order(tables: Sequence[Columns]) -> Columns:
    """One table in the order of its hashes, which depends on neither chunks nor files."""
    table = concatenate([each for each in tables if len(each[HASH])] or tables[:1])
    return take(table, np.argsort(table.pop(HASH), kind="stable"))


def _apply(donors: Sharded, analysis: Analysis, share: float, reveal: bool, task: tuple[Role, str | None]) -> _Batch:
    role, file = task
    events = role.sample.load()
    count, pairs = len(events), len(APPLICATION)
    sampled = np.zeros(count, bool)
    sampled[share_of(events, share, _CONTROL_SEED)] = True
    per_event, counts = np.zeros((3, count)), (0, 0)
    mixed = control = revealed = None
    if role.mixed:
        mixer = analysis.mixer(events, donors.library, int(APPLICATION.max()))
        made, _, used = mixer.mix(np.arange(count).repeat(pairs), np.tile(APPLICATION, (count, 1)), 1 / pairs)
        if file:
            write_events(file, made)
        slots, table = analysis.observe(made)
        inside, counts = analysis.inside(table), (len(made), len(slots))
        per_event[:2] = [np.bincount(slots // pairs, table[WEIGHT] * each, count) for each in (inside, ~inside)]
        used = np.where(used < 0, 0, mixer.library.keys.hashes[used >> 1]).reshape(count, pairs, 2)
        within, beyond = (
            _kept(take(table, chosen), slots[chosen], used, events.keys.hashes)
            for chosen in (inside, ~inside & sampled[slots // pairs])
        )
        within.table.update(_provenance(made, slots[inside]))
        mixed = within, beyond
    if role.observed:
        rows, table = tabulate(analysis, events)
        inside = analysis.inside(table)
        per_event[2, rows[~inside]] = table[WEIGHT][~inside]
        control, revealed = take(table, ~inside & sampled[rows]), take(table, inside) if reveal else None
    return _Batch(mixed, control, revealed, per_event.sum(axis=1), per_event @ per_event.T, counts)


def _provenance(made: ak.Array, slots: Array) -> Columns:
    names: dict[str, tuple[str, ...]] = {name: (name,) for name in IDENTITY}
    names |= {f"{donor}_{name}": (donor, name) for donor in ("donor1", "donor2") for name in IDENTITY}
    return {name: np.asarray(made[path])[slots] for name, path in (names | {"mixing_distance": ("distance",)}).items()}


def _kept(table: Columns, slots: Array, donors: Array, hashes: Array) -> _Rows:
    pairs = donors.shape[1]
    recipients, places = np.unique(slots // pairs, return_inverse=True)
    return _Rows(table, places * pairs + slots % pairs, donors[recipients], hashes[recipients])


def _joined(parts: list[_Rows], observed: list[Columns]) -> MixedShape:
    parts = [part for part in parts if len(part.slots)] or parts[:1]
    hashes = np.concatenate([part.hashes for part in parts])
    pairs, order = parts[0].donors.shape[1], np.argsort(hashes, kind="stable")
    starts, places = np.cumsum([0, *(len(part.hashes) for part in parts)]), np.empty_like(order)
    places[order] = np.arange(len(order))
    slots = np.concatenate(
        [
            places[start + part.slots // pairs] * pairs + part.slots % pairs
            for start, part in zip(starts, parts, strict=False)
        ]
    )
    rows = np.argsort(slots)
    # Column by column, letting go of the parts, so that the table is never held twice.
    table = {name: np.concatenate([part.table.pop(name) for part in parts])[rows] for name in list(parts[0].table)}
    donors = np.concatenate([part.donors for part in parts])[order]
    seen = np.sort(np.concatenate([each[HASH] for each in observed])) if observed else None
    return MixedShape(table, slots[rows].astype(np.uint32), hashes[order], donors, seen)
