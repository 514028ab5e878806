"""The jets of many hemispheres, and how two of them become an event."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn.core import columns
from coffea_abcdnn.core.columns import Array, Columns
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres import coordinates
from coffea_abcdnn.hemispheres import jets as flat_jets
from coffea_abcdnn.hemispheres.compiled import compiled

__all__ = ["Halves"]


@dataclass(frozen=True)
class Halves:
    """Flat jets and their tags, grouped by `offsets` and in falling pt.

    `frames` is (hemispheres, 3): the azimuth that a donor is turned to, and the signs `mirror` and
    `flip` that it is reflected to. `ids` are the identity of each hemisphere's event.
    """

    offsets: Array
    jets: ak.Array
    tagged: Array
    frames: Array
    rapidity: Array
    ids: Columns

    def __len__(self) -> int:
        return len(self.frames)

    def take(self, rows: Array) -> "Halves":
        counts = self.offsets[rows + 1] - self.offsets[rows]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        index = np.repeat(self.offsets[rows] - offsets[:-1], counts) + np.arange(offsets[-1])
        jets, ids = flat_jets.take(self.jets, index), columns.take(self.ids, rows)
        return Halves(offsets, jets, self.tagged[index], self.frames.take(rows, axis=0), self.rapidity[rows], ids)

    @classmethod
    def concatenate(cls, parts: Sequence["Halves"]) -> "Halves":
        if differing := {name for part in parts for name in set(part.jets.fields) ^ set(parts[0].jets.fields)}:
            raise InputError(f"Only some of the jets have the field {min(differing)!r}. Give all the same fields.")
        return cls(
            np.concatenate([[0], np.cumsum(np.concatenate([np.diff(part.offsets) for part in parts]))]),
            flat_jets.concatenate([part.jets for part in parts]),
            np.concatenate([part.tagged for part in parts]),
            np.concatenate([part.frames for part in parts]),
            np.concatenate([part.rapidity for part in parts]),
            columns.concatenate(part.ids for part in parts),
        )

    def plain(self) -> dict[str, Any]:
        return {**vars(self), "jets": flat_jets.pack(self.jets)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Halves":
        return cls(**{**plain, "jets": flat_jets.unpack(*plain["jets"])})

    def oriented(self) -> ak.Array:
        """Each hemisphere's jets in its own frame, where it points to phi = 0 and leans to positive phi and eta."""
        rows = np.arange(len(self))
        own_frame = np.array([[0, 1, 1]], self.frames.dtype)
        nothing = np.full_like(rows, -1)
        jets, tagged, *_ = self._placed(np.stack([rows, nothing], axis=1), own_frame, np.zeros((len(self), 2), int))
        jets = flat_jets.with_coordinates_updated(jets)
        return flat_jets.jagged(ak.with_field(jets, tagged, "tagged"), self.offsets)

    def assemble(
        self, donors: Array, recipients: "Halves", slots: Array, max_eta: float | None
    ) -> tuple[ak.Array, ...]:
        """Jagged jets and tags of events made of the (events, 2) `donors`, moved to the recipients' `slots`.

        A negative donor is an empty hemisphere. With `max_eta`, donors are boosted too.
        """
        jets, tagged, offsets, source = self._placed(donors, recipients.frames, slots)
        if max_eta is not None and len(jets):
            donor, slot = donors.ravel().clip(min=0), slots.ravel()
            shifts = recipients.frames[slot, 2] * (recipients.rapidity[slot] - self.rapidity[donor])
            jets = _boosted(jets, source, shifts, max_eta)
        jets = flat_jets.with_coordinates_updated(jets)
        return flat_jets.jagged(jets, offsets), flat_jets.jagged(ak.Array(tagged), offsets)

    def _placed(self, donors: Array, frames: Array, slots: Array) -> tuple[ak.Array, Array, Array, Array]:
        pt, eta, phi = (np.asarray(self.jets[name]) for name in ("pt", "eta", "phi"))
        offsets, index, source, pt, eta, phi = _place(self.offsets, pt, eta, phi, self.frames, donors, frames, slots)
        return flat_jets.take(self.jets, index, pt=pt, eta=eta, phi=phi), self.tagged.take(index), offsets, source


@compiled
def _place(
    bounds: Array, pt: Array, eta: Array, phi: Array, own: Array, donors: Array, frames: Array, slots: Array
) -> tuple[Array, ...]:
    """Merge each two donors by falling pt. Returns the events' offsets and, for each jet, its place in the
    library, the cell of `donors` that it came from, and its new pt, eta and phi."""
    # Short loops with nothing to mispredict let the processor wait for many scattered reads at once.
    spans, moves = np.zeros((donors.size, 2), np.int64), np.empty((donors.size, 3))
    offsets, total = np.zeros(len(donors) + 1, np.int64), 0
    for cell in range(donors.size):
        donor, slot = donors[cell >> 1, cell & 1], slots[cell >> 1, cell & 1]
        if donor >= 0:
            spans[cell, 0], spans[cell, 1] = bounds[donor], bounds[donor + 1]
            mirror = frames[slot, 1] * own[donor, 1]
            moves[cell, 0] = np.float64(frames[slot, 0]) - mirror * own[donor, 0]
            moves[cell, 1], moves[cell, 2] = mirror, frames[slot, 2] * own[donor, 2]
            total += bounds[donor + 1] - bounds[donor]
        offsets[(cell >> 1) + 1] = total
    index, source, last = np.empty(total, np.int64), np.empty(total, np.uint32), len(pt) - 1
    for event in range(len(donors)):
        first, first_end = spans[2 * event, 0], spans[2 * event, 1]
        second, second_end = spans[2 * event + 1, 0], spans[2 * event + 1, 1]
        for at in range(offsets[event], offsets[event + 1]):
            harder = pt[min(second, last)] > pt[min(first, last)]
            side = np.int64((first == first_end) | ((second < second_end) & harder))
            index[at], source[at] = first + side * (second - first), 2 * event + side
            first, second = first + 1 - side, second + side
    new_pt, new_eta, new_phi = np.empty(total, pt.dtype), np.empty(total, eta.dtype), np.empty(total, phi.dtype)
    for at in range(total):
        jet, cell = index[at], source[at]
        angle = moves[cell, 0] + moves[cell, 1] * phi[jet]
        new_pt[at], new_eta[at] = pt[jet], moves[cell, 2] * eta[jet]
        new_phi[at] = angle - math.tau * np.rint(angle * (1 / math.tau))
    return offsets, index, source, new_pt, new_eta, new_phi


def _boosted(jets: ak.Array, source: Array, shifts: Array, max_eta: float) -> ak.Array:
    """Shift each donor in rapidity, unless that takes one of its jets beyond `max_eta`.

    Boosting such a donor part of the way would pile jets up at the edge.
    """
    pt, eta = np.asarray(jets["pt"], np.float64), np.asarray(jets["eta"])
    transverse = np.hypot(pt, flat_jets.masses(jets))
    with np.errstate(invalid="ignore", divide="ignore"):
        rapidity = np.arcsinh(pt * np.sinh(eta, dtype=np.float64) / transverse) + shifts[source]
        moved = np.arcsinh(transverse * np.sinh(rapidity) / pt).astype(eta.dtype)
    stays = np.bincount(source, ~(np.abs(moved) <= max_eta))[source] > 0
    changed = {"eta": np.where(stays, eta, moved)}
    for name in {*coordinates.ENERGIES[:-1], coordinates.fourth_coordinate(jets.fields)} & set(jets.fields):
        if name in coordinates.ENERGIES:
            energy = np.asarray(jets[name])
            changed[name.lower()] = np.where(stays, energy, (transverse * np.cosh(rapidity)).astype(energy.dtype))
    return flat_jets.with_fields(jets, **changed)
