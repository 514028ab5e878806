"""From recipients and a library to mixed events."""

from typing import TYPE_CHECKING, Any

import awkward as ak
import numpy as np

from coffea_abcdnn.columns import WEIGHT, Array
from coffea_abcdnn.hemispheres import jets as flat_jets
from coffea_abcdnn.hemispheres.library import Library
from coffea_abcdnn.hemispheres.search import Neighbours

if TYPE_CHECKING:
    from coffea_abcdnn.hemispheres.sample import Hemispheres

__all__ = ["Mixer"]


class Mixer:
    """Searches once, as deep as `k`, and then mixes any of the recipients with any neighbours up to that."""

    def __init__(self, recipients: "Hemispheres", library: Library, k: int, *, boost: bool = False) -> None:
        keys = recipients.keys
        keys.check_like(library.keys)
        self.recipients, self.library = recipients, library
        self._max_eta = library.keys.max_eta if boost else None
        self._found: Neighbours = library.index.search(keys.categories, keys.values, keys.owners.repeat(2, axis=0), k)

    def every(self, pairs: Array) -> tuple[ak.Array, ak.Array, Array]:
        """As `mix`, for all recipients with the first pair, then all with the next. Weights keep their sum."""
        count = len(self.recipients)
        return self.mix(np.tile(np.arange(count), len(pairs)), pairs.repeat(count, axis=0), 1 / len(pairs))

    def mix(self, rows: Array, pairs: Array, scale: float = 1.0) -> tuple[ak.Array, ak.Array, Array]:
        """Mix each of the recipients `rows` with its own (k1, k2).

        Returns the events, their jets' tags, and the (rows, 2) hemispheres of the library that they are made of.
        """
        recipients = self.recipients
        slots = np.stack([2 * rows, 2 * rows + 1], axis=1)
        donors, distances, ranks = self._found.at(slots, pairs)
        self._separate(slots, pairs, donors, distances, ranks)
        halves, places = self.library.fetch(donors)
        jets, tagged = halves.assemble(places, recipients.halves, slots, self._max_eta)
        fields: dict[str, Any] = {"Jet": jets, **recipients.event_fields(rows)}
        fields[WEIGHT] = fields[WEIGHT] * scale
        for side in range(2):
            place = places[:, side].astype(np.intp)
            empty, donor = np.flatnonzero(place < 0), {}
            for name, values in halves.ids.items():
                donor[name] = values.take(place) if len(values) else np.zeros(len(place), values.dtype)
                donor[name][empty] = 0
            donor |= {"k": ranks[:, side].copy(), "distance": distances[:, side].copy()}
            fields[f"donor{side + 1}"] = ak.zip(donor)
        fields["distance"] = np.sqrt(distances[:, 0] ** 2 + distances[:, 1] ** 2)
        return flat_jets.events(fields), tagged, donors

    def _separate(self, slots: Array, pairs: Array, donors: Array, distances: Array, ranks: Array) -> None:
        """Where both donors are of one event, search for the second again without that event."""
        keys, library = self.recipients.keys, self.library
        owners = library.keys.owners.take(donors >> 1, axis=0)
        same = (owners[:, 0, 0] == owners[:, 1, 0]) | (owners[:, 0, 1] == owners[:, 1, 1])
        if len(rows := np.flatnonzero(same & (donors[:, 1] >= 0))):
            second = slots[rows, 1]
            banned = np.concatenate([keys.owners[second >> 1], owners[rows, 0]], axis=1)
            again = library.index.search(keys.categories[second], keys.values[second], banned, self._depth)
            donors[rows, 1], distances[rows, 1], ranks[rows, 1] = again.at(np.arange(len(rows)), pairs[rows, 1])

    @property
    def _depth(self) -> int:
        return int(self._found.donors.shape[1])
