"""The mixed events that make the prediction, and the data that they are compared with, batch by batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns, Floats, concatenate, scaled, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.hemispheres import Hemispheres, hashing
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import HASH, Analysis, Mapper, by_hash
from coffea_abcdnn.methods.mixing.scheme import Scheme
from coffea_abcdnn.methods.mixing.secrecy import BLIND_SHARE, Secret, renumbered
from coffea_abcdnn.methods.mixing.shape import MixedShape
from coffea_abcdnn.methods.mixing.windows import SIDEBANDS, WINDOW

__all__ = ["Application", "apply"]

CONTROL_EVENTS = 500_000
"""In the sidebands, rows are kept for about this many events at most. Yields count all."""
_SIDEBAND_MIXES = (4, 400_000)  # the fewest mixes of a recipient that are kept there, and the rows that suffice
_CONTROL_SEED = 1 << 40
_OBSERVED, _MIXED = -1, -2  # the sidebands' places in the sums, after the windows


@dataclass(frozen=True)
class Application:
    """The application set and the data.

    Args:
        inside: The mixed events in all signal windows.
        sidebands: Those outside them, or a random share.
        control: The data in the sidebands, or a random share.
        revealed: The data in the windows, or None while blind.
        mixed_total: The sum of weights of all the mixed events in the sidebands.
        observed_total: That of all the data there.
        yield_covariance: The relative statistical covariance of the windows' yields.
        rejected: The share of the mixed events that is not selected.
    """

    inside: MixedShape
    sidebands: MixedShape
    control: Columns
    revealed: Columns | None
    mixed_total: float
    observed_total: float
    yield_covariance: Floats
    rejected: float

    def less(self, recorded: Sequence[Columns], mixed: Sequence[Columns]) -> "Application":
        """Without known backgrounds, given their `recorded` events and the signed rows that they add to the `mixed`."""
        if not recorded:
            return self
        real, rows = (scaled(concatenate(tables), -1.0) for tables in (recorded, mixed or recorded))
        real, rows = take(real, real[WINDOW] == SIDEBANDS), rows if mixed else take(rows, slice(0))
        within, beyond = (take(rows, (rows[WINDOW] == SIDEBANDS) == side) for side in (False, True))
        gross, (change, noise) = self._by_window(self.inside.table), self._sums_and_variances(within)
        totals = self.mixed_total + beyond[WEIGHT].sum(), self.observed_total + real[WEIGHT].sum()
        if min(*totals, *(gross + change)) <= 0:
            raise InputError("The known backgrounds exceed the data. Check their cross-sections and the luminosity.")
        covariance = self.yield_covariance * np.outer(gross, gross) + np.diag(noise)
        control = concatenate([self.control, scaled(real, self.control[WEIGHT].sum() / self.observed_total)])
        return replace(
            self,
            inside=_with_rows(self.inside, within),
            sidebands=_with_rows(self.sidebands, scaled(beyond, self.sidebands.table[WEIGHT].sum() / self.mixed_total)),
            control=control,
            mixed_total=float(totals[0]),
            observed_total=float(totals[1]),
            yield_covariance=covariance / np.outer(gross + change, gross + change),
        )

    def _by_window(self, table: Columns) -> Floats:
        return np.bincount(table[WINDOW], table[WEIGHT], len(self.yield_covariance)).astype(np.float64)

    def _sums_and_variances(self, table: Columns) -> tuple[Floats, Floats]:
        events, count = np.unique(table[HASH], return_inverse=True)[1], len(self.yield_covariance)
        sums = np.bincount(events * count + table[WINDOW], table[WEIGHT], count * (events.max(initial=0) + 1))
        return self._by_window(table), np.square(sums.reshape(-1, count)).sum(axis=0)


@dataclass(frozen=True)
class _Batch:
    """What one task returns. `sums` are of the mixed events by window and in the sidebands, and of the data there."""

    sums: Floats
    moments: Floats
    inside: MixedShape | None = None
    sidebands: MixedShape | None = None
    control: Columns | None = None
    revealed: Columns | None = None
    made: int = 0
    selected: int = 0


@dataclass(frozen=True)
class _Pass:
    """One pass over the recipients and the data. Each task reads its batch once."""

    scheme: Scheme
    analysis: Analysis
    data_size: int
    secret: Secret | None
    blind: bool

    def __call__(self, task: tuple[Sharded, bool, bool]) -> _Batch:
        batch, receives, is_data = task
        events, found = batch.load(), _Batch(np.zeros(0), np.zeros(0))
        per_event = np.zeros((len(self.analysis.windows) + 2, len(events)))
        hidden = np.zeros(len(events), bool)
        if is_data:
            rows, table = self.analysis.tabulate(events, jets=True)
            outside = table[WINDOW] == SIDEBANDS
            per_event[_OBSERVED, rows[outside]], hidden[rows[~outside]] = table[WEIGHT][outside], True
            control = take(table, outside & _sampled(events, CONTROL_EVENTS / self.data_size)[rows])
            found = replace(found, control=control, revealed=None if self.secret else take(table, ~outside))
        if receives:
            found = self._mixed(events, hidden, per_event, found)
        return replace(found, sums=per_event.sum(axis=1), moments=per_event @ per_event.T)

    def _mixed(self, events: Hemispheres, hidden: Array, per_event: Floats, found: _Batch) -> _Batch:
        scheme, secret, places = self.scheme, self.secret, np.arange(len(events))
        if secret and scheme.data_receive:
            places, events = secret.thinned(events, "prediction")
        made, mixes = scheme.mix(events), scheme.mixes
        slots, table = self.analysis.observe(made.events, made.tagged)
        recipient, hashes = slots // mixes, events.keys.hashes
        table[HASH], outside = hashes[recipient], table[WINDOW] == SIDEBANDS
        np.add.at(per_event, (np.where(outside, _MIXED, table[WINDOW]), places[recipient]), table[WEIGHT])
        everything = MixedShape(table, slots, hashes, made.donors.reshape(len(events), mixes, 2))
        inside, shown = everything.selected(~outside), made.events[slots[~outside]]
        if secret and self.blind and scheme.data_donate:
            shown = secret.disguised(shown, recipients=False, donors=True)
        inside.table.update(_provenance(shown))
        chance = np.where(hidden[places] & bool(secret), BLIND_SHARE, 1.0)
        kept = _sampled(events, CONTROL_EVENTS / len(scheme.recipients))
        kept &= (chance == 1) | _sampled(events, BLIND_SHARE, _CONTROL_SEED + 1)
        fewest, enough = _SIDEBAND_MIXES
        pairs = min(mixes, max(fewest, 1 << int(np.log2(max(enough / len(scheme.recipients), 1)))))
        beyond = everything.weighted(mixes / pairs / chance[recipient])
        beyond = beyond.selected(outside & kept[recipient] & (slots % mixes < pairs))
        beyond = replace(
            beyond, slots=beyond.slots // mixes * pairs + beyond.slots % mixes, donors=beyond.donors[:, :pairs]
        )
        return replace(found, inside=inside, sidebands=beyond, made=len(made.events), selected=len(slots))


def apply(
    data: Sharded, scheme: Scheme, analysis: Analysis, secret: Secret | None, *, blind: bool, map: Mapper
) -> Application:
    """Mix the recipients, and analyse them and the data.

    Args:
        data: The events to compare with.
        scheme: What is mixed.
        analysis: What is done with each event.
        secret: That of the data, or None for a validation sample, whose windows are open.
        blind: Whether the mixed events must not name their donors.
        map: Runs the tasks.

    Returns:
        The mixed and the observed events.
    """
    tasks = [(batch, scheme.data_receive, True) for batch in data.batches()]
    tasks += [] if scheme.data_receive else [(batch, True, False) for batch in scheme.recipients.batches()]
    done = list(map(_Pass(scheme, analysis, len(data), secret, blind), tasks, "Mixing"))
    sums = np.sum([each.sums for each in done], axis=0)
    names = [f" {name!r}" * (len(analysis.windows) > 1) for name in analysis.windows.ranges]
    places = [f"mixed events lie inside the signal region{name}" for name in names]
    places += [f"{what} lie outside the signal region" for what in ("mixed events", "data")]
    for total, place in zip(sums, places, strict=True):
        if not total > 0:
            raise InputError(f"No {place}. Check its limits against the processor's columns.")
    control = by_hash([each.control for each in done if each.control])
    revealed = None if secret else by_hash([each.revealed for each in done if each.revealed])
    inside = _joined([each.inside for each in done if each.inside], revealed)
    sidebands = _joined([each.sidebands for each in done if each.sidebands], control)
    covariance = _yield_covariance(inside, control, sums, np.asarray(sum(each.moments for each in done)))
    groups = secret.groups if secret and scheme.data_donate else None
    rejected = 1 - sum(each.selected for each in done) / sum(each.made for each in done)
    totals = float(sums[_MIXED]), float(sums[_OBSERVED])
    shapes = renumbered(inside, groups), renumbered(sidebands, groups)
    return Application(*shapes, control, revealed, *totals, covariance, round(rejected, 4))


def _sampled(events: Hemispheres, share: float, seed: int = _CONTROL_SEED) -> Array:
    mask = np.zeros(len(events), bool)
    mask[hashing.draw(events.keys.hashes, 1, share, seed)] = True
    return mask


def _provenance(events: ak.Array) -> Columns:
    paths: dict[str, tuple[str, ...]] = {name: (name,) for name in IDENTITY}
    if "donor1" in events.fields:
        paths |= {f"{donor}_{name}": (donor, name) for donor in ("donor1", "donor2") for name in IDENTITY}
        paths["mixing_distance"] = ("distance",)
    return {name: np.asarray(events[path]) for name, path in paths.items()}


def _yield_covariance(inside: MixedShape, control: Columns, sums: Floats, moments: Floats) -> Floats:
    """Of ln Y, with Y = mixed in a window × observed in the sidebands / mixed in the sidebands."""
    count = len(sums) - 2
    slopes = np.c_[np.eye(count), -np.ones(count), np.ones(count)] / sums
    direct = slopes @ moments @ slopes.T
    # Donors move mixed events from one side to the other, in step with the side that their own event is on.
    moved, windows = 1 / sums[:count] + 1 / sums[_MIXED], Binning(WINDOW, np.linspace(-0.5, count - 0.5, count + 1))
    variances = np.diag(inside.covariances(inside.table[WINDOW], count)[1]).clip(min=0)
    as_donors = replace(inside, recipients=np.zeros_like(inside.recipients), observed=control[HASH])
    shared = as_donors.shared_noise(windows, control).sum(axis=1) / control[WEIGHT].sum()
    return np.asarray(direct + np.diag(np.maximum(variances * moved**2 + 2 * moved * shared, -np.diag(direct) / 2)))


def _joined(parts: list[MixedShape], observed: Columns | None) -> MixedShape:
    """The batches' shapes as one, in the order of the recipients' hashes."""
    parts = [part for part in parts if len(part.slots)] or parts[:1]
    hashes = np.concatenate([part.recipients for part in parts])
    pairs, order = parts[0].donors.shape[1], np.argsort(hashes, kind="stable")
    starts, places = np.cumsum([0, *(len(part.recipients) for part in parts[:-1])]), np.empty_like(order)
    places[order] = np.arange(len(order))
    own = [
        places[start + part.slots // pairs] * pairs + part.slots % pairs
        for start, part in zip(starts, parts, strict=True)
    ]
    slots = np.concatenate(own)
    rows = np.argsort(slots)
    # Column by column, letting go of the parts, so that the table is never held twice.
    table = {name: np.concatenate([part.table.pop(name) for part in parts])[rows] for name in list(parts[0].table)}
    donors = np.concatenate([part.donors for part in parts])[order]
    seen = None if observed is None else observed[HASH]
    return MixedShape(table, slots[rows].astype(np.uint32), hashes[order], donors, seen)


def _with_rows(shape: MixedShape, rows: Columns) -> MixedShape:
    """With subtracted `rows` at the end. They have no donors, so those columns are zero."""
    size = len(rows[WEIGHT])
    filled = {name: rows.get(name, np.zeros(size, values.dtype)) for name, values in shape.table.items()}
    sources = np.unique(rows[HASH], return_inverse=True)[1].astype(np.uint32)
    return replace(shape, table=concatenate([shape.table, filled]), subtracted=sources)
