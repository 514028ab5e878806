"""Mixing's own bias, measured by treating mixed events as data and mixing them again."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Floats
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.hemispheres import Hemispheres, hashing
from coffea_abcdnn.hemispheres.mixer import Mixer
from coffea_abcdnn.hemispheres.pairs import SETS
from coffea_abcdnn.hemispheres.sharded import Part, Sharded, release
from coffea_abcdnn.methods.mixing.analysis import Analysis, Histograms, Mapper, added, share_of
from coffea_abcdnn.methods.mixing.application import APPLICATION
from coffea_abcdnn.methods.mixing.diagnostics import Bias, Scan

__all__ = ["Replicas", "study"]

_K = 10
_POOL = np.array([pair for pair in itertools.product(range(1, _K + 1), repeat=2) if pair not in SETS["training"]])
_SCAN = sorted({*itertools.chain(*SETS.values()), *((2**power, 2**power) for power in range(4, 8))}, key=sum)
_SCAN_EVENTS = 50_000
_QUANTILES = (0.15866, 0.5, 0.84134)
_RESAMPLES = 200
_LEAST = 20  # events in the two histograms of a bin, for its χ² to count


@dataclass(frozen=True)
class Replicas:
    """Draws replicas: each is 1/96 of the 96 mixed sets outside the training set, so as large as the data.

    The data are their own recipients here in any case: neighbours drift by how dense the library is.
    One task makes a whole replica. If that is more than a batch, its parts wait in the worker's temporary folder.
    """

    data: Sharded
    analysis: Analysis
    binnings: Mapping[str, Binning]
    seed: int

    def __call__(self, number: int) -> "tuple[Histograms, Histograms] | Scan":
        """A replica's histograms and those of its mix, or for a negative number, the scan."""
        if number < 0:
            return self._scan()
        drawn: list[Histograms] = []
        remixed = []
        with self._replica(number, drawn) as replica:
            library = replica.library
            for batch in replica.batches():
                events = batch.load()
                # One pair of the application set for each event estimates the same mean at a quarter of the cost.
                pairs = APPLICATION[events.keys.owners[:, 1] % len(APPLICATION)]
                mixed = self.analysis.mixer(events, library, _K).mix(np.arange(len(events)), pairs)[0]
                remixed.append(self.analysis.histograms(mixed, self.binnings))
        return added(drawn), added(remixed)

    def _scan(self) -> Scan:
        """χ² between a replica and its mixes, in the first of the binnings."""
        name, binning = next(iter(self.binnings.items()))
        sums, squares, counts = np.zeros((3, len(_SCAN) + 1, binning.size))
        with self._replica(0, None) as replica:
            library, pairs = replica.library, [pair for pair in _SCAN if max(pair) <= max(_K, len(replica) // 10)]
            for batch in replica.batches():
                events = batch.load()
                events = events.take(share_of(events, _SCAN_EVENTS / len(replica), self.seed))
                mixer = self.analysis.mixer(events, library, max(pairs[-1]))
                size = len(events)
                made = mixer.mix(np.tile(np.arange(size), len(pairs)), np.repeat(pairs, size, axis=0))[0]
                for at, each in enumerate(
                    [events.events(), *(made[i * size : (i + 1) * size] for i in range(len(pairs)))]
                ):
                    table = self.analysis.observe(each)[1]
                    weight, index = table[WEIGHT], binning.index(table)
                    for total, power in ((counts, 0), (sums, 1), (squares, 2)):
                        total[at] += np.bincount(index, weight**power, binning.size)
        rows = slice(1, len(pairs) + 1)
        used = (counts[rows] + counts[0] >= _LEAST) & (squares[rows] + squares[0] > 0)
        terms = np.divide((sums[rows] - sums[0]) ** 2, squares[rows] + squares[0], np.zeros(used.shape), where=used)
        return Scan(name, np.array(pairs), terms.sum(axis=1), (used.sum(axis=1) - 1).clip(min=1))

    @contextmanager
    def _replica(self, number: int, histograms: list[Histograms] | None) -> Iterator[Sharded]:
        with tempfile.TemporaryDirectory() as folder:
            if self.data.small:
                yield Sharded.of(self._draw(self._mixer, number, histograms))
                return
            drawn = (self._draw(mixer, number, histograms) for mixer in self._mixers())
            parts = [Part.keep(events, f"{folder}/{at}") for at, events in enumerate(drawn)]
            yield Sharded(tuple(parts))
            release()

    def _draw(self, mixer: Mixer, number: int, histograms: list[Histograms] | None) -> Hemispheres:
        recipients, matching = mixer.recipients, self.analysis.matching
        drawn = hashing.draw(recipients.keys.hashes, len(_POOL), 1 / len(_POOL), (number + 1 << 44) + self.seed)
        events, tagged, _ = mixer.mix(drawn // len(_POOL), _POOL[drawn % len(_POOL)])
        if histograms is not None:
            histograms.append(self.analysis.histograms(events, self.binnings))
        carry = {name: events[name] for name in recipients.carried}
        return Hemispheres.from_jets(
            events["Jet"],
            tagged,
            weight=events[WEIGHT],
            carry=carry,
            matching=matching.name,
            variables=matching.variables,
        )

    def _mixers(self) -> Iterator[Mixer]:
        library = self.data.library
        for batch in self.data.batches():
            yield self.analysis.mixer(batch.load(), library, _K)

    @cached_property
    def _mixer(self) -> Mixer:
        return next(self._mixers())


def study(replicas: Replicas, count: int, map: Mapper) -> tuple[dict[str, Bias], Scan]:
    """Each feature's bias from `count` replicas, and χ² against (k1, k2)."""
    scan, *done = map(replicas, range(-1, count), "Replicas")
    assert isinstance(scan, Scan)
    pairs = [each for each in done if not isinstance(each, Scan)]
    drawn, remixed = (
        {name: np.stack([pair[at][name] for pair in pairs]) for name in replicas.binnings} for at in (0, 1)
    )
    return {name: _bias(drawn[name], remixed[name], replicas.seed) for name in replicas.binnings}, scan


def _bias(drawn: Floats, remixed: Floats, seed: int) -> Bias:
    """Each mix is compared with its own replica, which takes out the fluctuation that the two share."""
    differences, random = remixed - drawn, np.random.default_rng(seed)
    resampled = [
        np.quantile(random.choice(differences, len(differences)), _QUANTILES, axis=0) for _ in range(_RESAMPLES)
    ]
    return Bias(remixed.mean(axis=0), np.quantile(differences, _QUANTILES, axis=0), np.std(resampled, axis=0))
