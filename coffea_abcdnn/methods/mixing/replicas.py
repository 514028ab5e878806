"""Mixing's own bias, measured by treating mixed events as data and mixing them again."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Floats, scramble
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.hemispheres import Hemispheres, Library, hashing
from coffea_abcdnn.hemispheres.mixer import Mixed, Mixer
from coffea_abcdnn.hemispheres.pairs import SETS
from coffea_abcdnn.hemispheres.sharded import Shard, Sharded, release
from coffea_abcdnn.methods.mixing.analysis import Analysis, Mapper, share_of
from coffea_abcdnn.methods.mixing.diagnostics import Bias, Scan
from coffea_abcdnn.methods.mixing.reweighting import Reweighting, moments
from coffea_abcdnn.methods.mixing.scheme import Neighbourhood
from coffea_abcdnn.methods.mixing.windows import SIDEBANDS, WINDOW

__all__ = ["Replicas", "Sums", "median_bias", "study"]

_K = 10
_POOL = np.array([pair for pair in itertools.product(range(1, _K + 1), repeat=2) if pair not in SETS["training"]])
_SCAN = sorted({*itertools.chain(*SETS.values()), *((2**power, 2**power) for power in range(4, 8))}, key=sum)
_SCAN_EVENTS = 50_000
_PARTS, _LEAST_PART = 8, 5000
_QUANTILES = (0.15866, 0.5, 0.84134)
_RESAMPLES = 200
_LEAST = 20  # events in the two histograms of a bin, for its χ² to count

Sums = dict[str, Floats]
"""Each feature's histogram, as (windows and then the sidebands, bins), and under "" the sidebands' Σ w φ."""


@dataclass(frozen=True)
class Replicas:
    """Draws pseudo-data sets: each is a random 1/96 of the 96 mixed sets outside the training set.

    The library is its own recipients here in any case: neighbours drift by how dense it is.
    One task makes a whole replica. If that is more than a batch, its shards wait in the worker's temporary folder.

    Args:
        library: The donors of the prediction.
        neighbourhood: The neighbours of the prediction.
        share: A replica's size over the library's. Its own neighbourhood spans as many fewer ranks.
        analysis: What is done with each event.
        weights: Those of the prediction, which make the library look like the data.
        binnings: Each feature's bins, the fitted one first.
        seed: Of the draws.
    """

    library: Sharded
    neighbourhood: Neighbourhood
    share: float
    analysis: Analysis
    weights: Reweighting
    binnings: Mapping[str, Binning]
    seed: int

    def __call__(self, number: int) -> "tuple[Sums, Sums] | Scan":
        """A replica's sums and those of its mix, or for a negative `number`, the scan."""
        if number < 0:
            return self._scan()
        drawn: list[Sums] = []
        remixed, near = list[Sums](), self.neighbourhood
        near = replace(near, span=max(round(near.span * self.share), Neighbourhood().span))
        with self._replica(number, drawn) as replica:
            # The search is most of the time. Parts that are mixed apart need fewer ranks to reach as far.
            apart = replica.small and near.span >= _PARTS * near.least and len(replica) >= _PARTS * _LEAST_PART
            for batch in replica.batches():
                events = batch.load()
                if apart:
                    lots = scramble(events.keys.hashes) % np.uint64(_PARTS)
                    parts = (events.take(np.flatnonzero(lots == lot)) for lot in range(_PARTS))
                    mixes = [self._remix(part, part.library, near.thinned(_PARTS)) for part in parts]
                else:
                    mixes = [self._remix(events, replica.library, near)]
                remixed += map(self._sums, mixes)
        return _added(drawn), _added(remixed)

    def _remix(self, events: Hemispheres, library: Library, near: Neighbourhood) -> Mixed:
        """One mix of each event estimates the same mean as all, at a fraction of the cost."""
        rows, mixer = np.arange(len(events)), self._mixer(events, library, near.farthest)
        return mixer.mix(rows, near.pairs(events, mixer)[rows, events.keys.owners[:, 1] % near.mixes])

    def _sums(self, made: Mixed) -> Sums:
        table = self.analysis.observe(made.events, made.tagged if self.weights.inputs.names else None)[1]
        events = self.weights.applied(table)
        sidebands = moments(events.scores, events.weight * (table[WINDOW] == SIDEBANDS))
        return self.analysis.histograms(table | {WEIGHT: events.weight}, self.binnings) | {"": sidebands}

    def _scan(self) -> Scan:
        """χ² between a replica and its mixes, in the first of the binnings."""
        name, binning = next(iter(self.binnings.items()))
        sums, squares, counts = np.zeros((3, len(_SCAN) + 1, binning.size))
        with self._replica(0, None) as replica:
            library, pairs = replica.library, [pair for pair in _SCAN if max(pair) <= max(_K, len(replica) // 10)]
            for batch in replica.batches():
                events = batch.load()
                events = events.take(share_of(events, _SCAN_EVENTS / len(replica), self.seed))
                mixer = self._mixer(events, library, max(pairs[-1]))
                mixes = (mixer.every(np.array([pair])).events for pair in pairs)
                for at, each in enumerate(itertools.chain([events.events()], mixes)):
                    table = self.analysis.observe(each)[1]
                    weight, index = table[WEIGHT], binning.index(table)
                    for total, power in ((counts, 0), (sums, 1), (squares, 2)):
                        total[at] += np.bincount(index, weight**power, binning.size)
        rows = slice(1, len(pairs) + 1)
        used = (counts[rows] + counts[0] >= _LEAST) & (squares[rows] + squares[0] > 0)
        terms = np.divide((sums[rows] - sums[0]) ** 2, squares[rows] + squares[0], np.zeros(used.shape), where=used)
        return Scan(name, np.array(pairs), terms.sum(axis=1), (used.sum(axis=1) - 1).clip(min=1))

    @contextmanager
    def _replica(self, number: int, sums: list[Sums] | None) -> Iterator[Sharded]:
        with tempfile.TemporaryDirectory() as folder:
            if self.library.small:
                yield Sharded.of(self._draw(*self._only_batch, number, sums))
                return
            drawn = (self._draw(events, mixer, number, sums) for events, mixer in self._batches())
            yield Sharded(tuple(Shard.keep(events, f"{folder}/{at}") for at, events in enumerate(drawn)))
            release()

    def _draw(self, recipients: Hemispheres, mixer: Mixer, number: int, sums: list[Sums] | None) -> Hemispheres:
        matching, seed = self.analysis.matching, (number + 1 << 44) + self.seed
        drawn = hashing.draw(recipients.keys.hashes, len(_POOL), self.share / len(_POOL), seed)
        made = mixer.mix(drawn // len(_POOL), _POOL[drawn % len(_POOL)])
        if sums is not None:
            sums.append(self._sums(made))
        return Hemispheres.from_jets(
            made.events["Jet"],
            made.tagged,
            weight=made.events[WEIGHT],
            carry={name: made.events[name] for name in recipients.carried},
            matching=matching.name,
            variables=matching.variables,
        )

    def _batches(self) -> Iterator[tuple[Hemispheres, Mixer]]:
        library = self.library.library
        for batch in self.library.batches():
            yield (events := batch.load()), self._mixer(events, library, _K)

    @cached_property
    def _only_batch(self) -> tuple[Hemispheres, Mixer]:
        return next(self._batches())

    def _mixer(self, events: Hemispheres, library: Library, k: int) -> Mixer:
        return Mixer(events, library, k, boost=self.analysis.boost)


def study(replicas: Replicas, count: int, map: Mapper) -> tuple[Sums, Sums, Scan]:
    """Draw `count` of the `replicas`, with `map` running the tasks.

    Returns:
        Their sums and those of their mixes, each with a first axis of replicas, and χ² against (k1, k2).
    """
    scan, *done = map(replicas, range(-1, count), "Replicas")
    assert isinstance(scan, Scan)
    pairs = [each for each in done if not isinstance(each, Scan)]
    drawn, remixed = ({name: np.stack([pair[at][name] for pair in pairs]) for name in pairs[0][at]} for at in (0, 1))
    return drawn, remixed, scan


def median_bias(drawn: Floats, predicted: Floats, seed: int) -> Bias:
    """The quantiles of `predicted` − `drawn` over the replicas, with errors from a bootstrap with this `seed`.

    Each prediction is compared with its own replica, which takes out the fluctuation that the two share.
    """
    differences, random = predicted - drawn, np.random.default_rng(seed)
    resampled = [
        np.quantile(random.choice(differences, len(differences)), _QUANTILES, axis=0) for _ in range(_RESAMPLES)
    ]
    return Bias(predicted.mean(axis=0), np.quantile(differences, _QUANTILES, axis=0), np.std(resampled, axis=0))


def _added(parts: list[Sums]) -> Sums:
    return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}
