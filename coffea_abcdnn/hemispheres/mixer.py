"""From recipients and a library to mixed events."""

import itertools
from typing import Any, NamedTuple, Protocol

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Array
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres import jets as flat_jets
from coffea_abcdnn.hemispheres.halves import Halves
from coffea_abcdnn.hemispheres.library import Library
from coffea_abcdnn.hemispheres.matching import CATEGORIES, Keys
from coffea_abcdnn.hemispheres.search import Neighbours

__all__ = ["Mixed", "Mixer", "Recipients"]

_MOST_MOVES = 8


class Recipients(Protocol):
    """What the mixer needs of the events whose hemispheres it replaces. `Hemispheres` is the usual case."""

    @property
    def halves(self) -> Halves: ...

    @property
    def keys(self) -> Keys: ...

    def event_fields(self, rows: Array) -> dict[str, Any]: ...


class Mixed(NamedTuple):
    """Mixed `events`, their jets' `tagged` mask, and the (events, 2) `donors` in the library, or −1 for none."""

    events: ak.Array
    tagged: ak.Array
    donors: Array


class Mixer:
    """Searches once, and then mixes any of the recipients with any of their neighbours.

    Args:
        recipients: The events whose hemispheres are replaced.
        library: The donors.
        k: The highest rank of a neighbour that will be asked for.
        boost: Whether donors also move along the beam, to their recipient's rapidity.
    """

    def __init__(self, recipients: Recipients, library: Library, k: int, *, boost: bool = False) -> None:
        keys = recipients.keys
        keys.check_like(library.keys)
        self.recipients, self.library = recipients, library
        self._max_eta = library.keys.max_eta if boost else None
        self._k, self._categories = k, keys.categories.copy()
        self._found = library.index.search(keys.categories, keys.values, keys.owners.repeat(2, axis=0), k)
        self._even_out()

    @property
    def neighbours(self) -> Array:
        """For each hemisphere of the recipients, its k nearest in the library, or −1 where there are no more."""
        return self._found.donors

    def within(self, distance: float) -> Array:
        """For each hemisphere of the recipients, how many of its k neighbours are no farther than `distance`."""
        return np.asarray((self._found.squares <= distance**2).sum(axis=1))

    def every(self, pairs: Array) -> Mixed:
        """As `mix`, for all recipients with the first pair, then all with the next. Weights keep their sum."""
        count = len(self.recipients.keys.owners)
        return self.mix(np.tile(np.arange(count), len(pairs)), pairs.repeat(count, axis=0), 1 / len(pairs))

    def mix(self, rows: Array, pairs: Array, scale: float = 1.0) -> Mixed:
        """Mix each of the recipients `rows` with its own (k1, k2) in `pairs`, and multiply the weights by `scale`."""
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
        return Mixed(flat_jets.events(fields), tagged, donors)

    def _search(self, slots: Array, *others: Array) -> Neighbours:
        """For some of the hemispheres again, leaving out the owners in `others` too."""
        keys = self.recipients.keys
        banned = np.concatenate([keys.owners[slots >> 1], *others], axis=1)
        return self.library.index.search(self._categories[slots], keys.values[slots], banned, self._k)

    def _even_out(self) -> None:
        """A hemisphere so crowded that no donor can stand in for it asks for one jet fewer, until one can.

        Its partner asks for that jet or tag instead, where the event would otherwise have too few.
        """
        categories, found = self._categories, self._found
        least_jets, least_tags = self.library.index.least
        for moves in itertools.count():
            if not len(stranded := np.flatnonzero((found.available == 0) & (categories > 0))):
                return
            stranded = stranded[np.unique(stranded >> 1, return_index=True)[1]]
            if moves == _MOST_MOVES or (categories[stranded] < 2 * CATEGORIES).any():
                raise self._too_small(stranded[0])
            jets, tags = np.divmod(categories[stranded], CATEGORIES)
            other_jets, other_tags = np.divmod(categories[stranded ^ 1], CATEGORIES)
            is_tag = (tags == jets) | (tags > other_tags + 1)
            needs_tag = is_tag & (tags + other_tags <= least_tags)
            needs_jet = (jets + other_jets <= least_jets) | (needs_tag & (other_tags == other_jets))
            categories[stranded] = CATEGORIES * (jets - 1) + tags - is_tag
            categories[stranded ^ 1] = CATEGORIES * (other_jets + needs_jet) + other_tags + needs_tag
            again = self._search(slots := np.r_[stranded, stranded ^ 1])
            found.donors[slots], found.squares[slots], found.available[slots] = (
                again.donors,
                again.squares,
                again.available,
            )

    def _separate(self, slots: Array, pairs: Array, donors: Array, distances: Array, ranks: Array) -> None:
        """Where both donors are of one event, search without it for the second or, failing that, for the first."""
        owners = self.library.keys.owners.take(donors >> 1, axis=0)
        same = (owners[:, 0, 0] == owners[:, 1, 0]) | (owners[:, 0, 1] == owners[:, 1, 1])
        rows = np.flatnonzero(same & (donors[:, 0] >= 0) & (donors[:, 1] >= 0))
        for side in (1, 0):
            if len(rows):
                again = self._search(slots[rows, side], owners[rows, 1 - side])
                done = rows[again.available > 0]
                chosen = again.at(np.flatnonzero(again.available), pairs[done, side])
                donors[done, side], distances[done, side], ranks[done, side] = chosen
                rows = rows[again.available == 0]
        if len(rows):
            raise self._too_small(slots[rows[0], 0])

    def _too_small(self, slot: int) -> InputError:
        (jets, other_jets), (tags, other_tags) = np.divmod(
            self.recipients.keys.categories[[slot, slot ^ 1]], CATEGORIES
        )
        return InputError(
            f"The library is too small, or too unlike the recipients: no two other events can make up one with "
            f"{jets} + {other_jets} jets and {tags} + {other_tags} tags. Use more events, or leave such events out."
        )
