"""Which events are mixed with which, and with which of their neighbours."""

from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, scramble
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.mixer import Mixed, Mixer
from coffea_abcdnn.hemispheres.pairs import as_pairs
from coffea_abcdnn.hemispheres.sharded import Sharded

__all__ = ["APPLICATION", "FIRST_RANK", "Neighbourhood", "Scheme"]

APPLICATION = as_pairs("application")
FIRST_RANK = 3
"""The two nearest neighbours are kept for training the classifier."""

_EVENTS_PER_RANK = 256  # of the library: then a neighbourhood is about as wide, in GeV, for any size of it
_SPANS = (8, 128)
_REACH = 0.5  # the distance, in standard deviations, beyond which only the nearest neighbours are used
_LARGE = (2**19, 32)  # a library that leaves a worker little memory for neighbours, and its span
_MIXES = (4, 16)
_MIXED_EVENTS = 1_000_000


@dataclass(frozen=True)
class Neighbourhood:
    """The neighbours that a recipient is mixed with.

    Args:
        span: The number of ranks that are used, from the `first` on.
        mixes: The number of mixed events for each recipient.
        published: Whether every recipient takes the pairs of the application set.
        first: The lowest rank.
        least: The number of ranks that are used however sparse the events are.
    """

    span: int = 8
    mixes: int = 4
    published: bool = True
    first: int = FIRST_RANK
    least: int = _SPANS[0]

    @classmethod
    def wide(cls, recipients: int, library: int, farthest: int | None = None) -> "Neighbourhood":
        """Far neighbours blur a signal and the data's own noise, and leave a smooth bias that weights can correct.

        The sizes are rounded to powers of two, so that they do not tell the number of blind events.

        Args:
            recipients: The number of recipients.
            library: The number of events in the library.
            farthest: The highest rank, if the user chose one.
        """
        span = farthest - FIRST_RANK + 1 if farthest else _power_of_two(library / _EVENTS_PER_RANK, _SPANS)
        span = span if farthest or library < _LARGE[0] else _LARGE[1]
        return cls(span, _power_of_two(min(_MIXED_EVENTS / recipients, span), _MIXES), published=False)

    @property
    def farthest(self) -> int:
        """The highest rank."""
        return self.first + self.span - 1

    def thinned(self, factor: int) -> "Neighbourhood":
        """The neighbours that are about as far away in a library with `factor` times fewer events."""
        span, first, least = (max(round(each / factor), 1) for each in (self.span, self.first, self.least))
        return replace(self, span=span, first=first, least=least)

    def spans(self, mixer: Mixer) -> Array:
        """The number of ranks that each hemisphere of a `mixer` uses.

        It is less where events are sparse: far neighbours would mostly lie on the inner side, and thin the tails.
        """
        return np.asarray((mixer.within(_REACH) - self.first + 1).clip(min(self.least, self.span), self.span))

    def pairs(self, events: Hemispheres, mixer: Mixer) -> Array:
        """The ranks (k1, k2) for the `events` of a `mixer`, as (events, mixes, 2).

        They are evenly spaced, from a start that the event's numbers draw.
        """
        if self.published:
            return np.broadcast_to(APPLICATION[: self.mixes], (len(events), self.mixes, 2))
        hashes = scramble(events.keys.owners[:, 0].astype(np.uint64))
        starts = np.stack([hashes >> np.uint64(40), hashes & np.uint64(0xFFFFFF)], axis=1) / 2**24
        places = (starts[:, None] + np.arange(self.mixes)[:, None] * [1, 3] / self.mixes) % 1
        return np.asarray(self.first + (places * self.spans(mixer).reshape(-1, 1, 2)).astype(np.int64))


@dataclass(frozen=True)
class Scheme:
    """How the model of the background is made, before any weights.

    Args:
        recipients: The events whose hemispheres are replaced.
        library: The donors, or None to leave the recipients as they are.
        neighbourhood: The neighbours that are used.
        boost: Whether donors move along the beam to their recipient's rapidity.
        data_receive: Whether the recipients are the data.
        data_donate: Whether the library is the data.
        pseudo_tag_chance: The chance with which the recipients' untagged jets were made tags, if they were.
    """

    recipients: Sharded
    library: Sharded | None
    neighbourhood: Neighbourhood
    boost: bool = False
    data_receive: bool = False
    data_donate: bool = False
    pseudo_tag_chance: float | None = None

    @property
    def mixes(self) -> int:
        """The number of events that the model has for each recipient."""
        return 1 if self.library is None else self.neighbourhood.mixes

    def with_mixes(self, most: int) -> "Scheme":
        """With at `most` so many mixes of each recipient."""
        return replace(self, neighbourhood=replace(self.neighbourhood, mixes=min(most, self.neighbourhood.mixes)))

    def mix(self, events: Hemispheres) -> Mixed:
        """All mixes of the first of these recipients, then all of the next. Their donors are given as hashes, or 0."""
        count, mixes = len(events), self.mixes
        if self.library is None:
            return Mixed(events.events(), events.tags(), np.zeros((count, 2), np.uint64))
        mixer = Mixer(events, self.library.library, self.neighbourhood.farthest, boost=self.boost)
        made = mixer.mix(
            np.arange(count).repeat(mixes), self.neighbourhood.pairs(events, mixer).reshape(-1, 2), 1 / mixes
        )
        return made._replace(donors=np.where(made.donors < 0, 0, mixer.library.keys.hashes[made.donors >> 1]))


def _power_of_two(value: float, limits: tuple[int, int]) -> int:
    return 1 << int(np.log2(np.clip(value, *limits)))
