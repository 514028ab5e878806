"""Keeps the number of blind events out of what is stored, where those events are mixed.

The sidebands' count is public, so any exact count of the recipients or of the donors would give the blind one by
subtraction. Events are therefore thinned, and donors merged, by draws that take the blind events' own jets to repeat.
"""

from dataclasses import dataclass, replace

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, Array, row_hashes, scramble
from coffea_abcdnn.hemispheres import Hemispheres, hashing
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.shape import MixedShape

__all__ = ["BLIND_SHARE", "Secret", "renumbered"]

BLIND_SHARE = 0.5
"""The share of the blind events whose mixes are compared with the sidebands. Their count then tells the blind one
no better than to its own Poisson error."""

_SHARES = {"prediction": (0.92, 0.98), "files": (0.75, 0.95)}
_EVENTS_PER_GROUP = 8


@dataclass(frozen=True)
class Secret:
    """A `number` that no output holds, and how many `groups` the data are merged into as donors."""

    number: int
    groups: int

    @classmethod
    def of(cls, data: Sharded) -> "Secret":
        """It depends on every event of the `data`, and on nothing else, so a rerun draws the same."""
        return cls(data.checksum, 1 << max(4, (len(data) // _EVENTS_PER_GROUP).bit_length() - 1))

    def thinned(self, events: Hemispheres, purpose: str) -> tuple[Array, Hemispheres]:
        """The positions of a secret share of the `events`, and those with the weight of all.

        Each `purpose`, "prediction" or "files", has a draw of its own.
        """
        (low, high), seed = _SHARES[purpose], list(_SHARES).index(purpose)
        share = float(np.random.default_rng([self.number, seed]).uniform(low, high))
        rows = hashing.draw(events.keys.hashes, 1, share, (3 << 40) + seed)
        return rows, replace(events.take(rows), weight=events.weight[rows] / share)

    def pseudonyms(self, numbers: ak.Array, *, merged: bool) -> dict[str, Array]:
        """An identity in place of the run, luminosityBlock and event in `numbers`. Several share a `merged` one."""
        hashes = scramble(row_hashes(np.asarray(numbers[name]) for name in IDENTITY) ^ np.uint64(self.number))
        zeros = np.zeros(len(hashes), np.uint32)
        event = scramble(hashes % np.uint64(self.groups)) if merged else hashes
        return {"run": zeros, "luminosityBlock": zeros, "event": event >> np.uint64(1)}

    def disguised(self, events: ak.Array, *, recipients: bool, donors: bool) -> ak.Array:
        """Mixed `events` with pseudonyms for their `recipients`, and merged ones for their `donors`."""
        fields = {name: events[name] for name in events.fields}
        if recipients:
            fields |= self.pseudonyms(events, merged=False)
        for name in ("donor1", "donor2") if donors else ():
            own = {field: events[name, field] for field in events[name].fields}
            fields[name] = ak.zip(own | self.pseudonyms(events[name], merged=True))
        return ak.zip(fields, depth_limit=1, behavior=events.behavior)


def renumbered(shape: MixedShape, groups: int | None) -> MixedShape:
    """With small numbers in place of hashes, from which an event's own number could be found.

    Args:
        shape: Mixed events whose recipients, donors and observed events are hashes.
        groups: How many numbers the donors that are not observed share, or None for one each. Merging donors leaves
            the covariance unbiased, since what each adds to a histogram has a mean of zero.

    Returns:
        The same events. The observed ones are numbered from 1, in their order.
    """
    observed = np.zeros(0, np.uint64) if shape.observed is None else shape.observed

    def numbers(hashes: Array, others: Array) -> Array:
        rows = np.searchsorted(observed, hashes)
        seen = observed.take(rows, mode="clip") == hashes if len(observed) else False
        return np.where(hashes == 0, 0, 1 + np.where(seen, rows, len(observed) + others)).astype(np.uint32)

    if groups is None:
        others = np.unique(shape.donors, return_inverse=True)[1].reshape(shape.donors.shape)
    else:
        others = (scramble(shape.donors) % np.uint64(groups)).astype(np.int64)
    return replace(
        shape,
        recipients=numbers(shape.recipients, np.arange(len(shape.recipients))),
        donors=numbers(shape.donors, others),
        observed=None if shape.observed is None else np.arange(1, len(observed) + 1, dtype=np.uint32),
    )
