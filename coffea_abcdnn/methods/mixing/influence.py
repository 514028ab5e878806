"""What a simulated process adds to the mixed events when it is among their recipients or their donors.

This is the derivative of the mixed sample with respect to the process's strength, as signed rows. Subtracted, it takes
a known background out of the prediction. For a signal it is the part that survives mixing.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns, is_weight, scaled, scramble
from coffea_abcdnn.core.columns import without_varied_weights as nominal
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.jets import shared_with
from coffea_abcdnn.hemispheres.mixer import Mixer
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import HASH, Analysis, Mapper, by_hash, share_of
from coffea_abcdnn.methods.mixing.scheme import FIRST_RANK, Scheme

__all__ = ["influence", "subsample"]

_MIXES = 4
_LIBRARY_SHARE = 0.05  # the most that is added to the library, so that its neighbourhoods stay as they are
_EXCHANGES = 25_000  # of a donor for a simulated one
_FEWEST_RECIPIENTS = 10_000
_TRIES = 6
_SEED = 4 << 40


def influence(
    sample: Sharded, scheme: Scheme, analysis: Analysis, *, receives: bool, donates: bool, most: int, map: Mapper
) -> Columns:
    """Mix a simulated sample as it would be mixed if it were part of the recorded events.

    Args:
        sample: The process, with the weights that it has among them.
        scheme: How those are mixed.
        analysis: What is done with each event.
        receives: Whether it is among the recipients.
        donates: Whether it is among the donors.
        most: How many of its events to use.
        map: Runs the tasks.

    Returns:
        Signed mixed events, each with the identity and the varied weights of the simulated event that causes it.
    """
    events = subsample(sample, most, map)
    tables = list(map(partial(_as_recipients, scheme.with_mixes(_MIXES), analysis), [events] * receives, None))
    if donates and scheme.library is not None:
        exchange = _Exchange.of(events, scheme, analysis)
        tables += map(exchange, list(scheme.recipients.batches()), "Adding simulated donors")
    return by_hash(tables)


def subsample(sample: Sharded, most: float, map: Mapper) -> Hemispheres:
    """About `most` random events of a `sample`, or all, with the weight of the whole. `map` runs the tasks."""
    return Hemispheres.concatenate(map(partial(_share, min(1, most / len(sample))), list(sample.batches()), None))


def _share(share: float, batch: Sharded) -> Hemispheres:
    events = batch.load()
    rows = share_of(events, share, _SEED) if share < 1 else np.arange(len(events))
    rows = rows[np.argsort(events.keys.hashes[rows])]
    return replace(events.take(rows), weight=events.weight[rows] / share)


def _as_recipients(scheme: Scheme, analysis: Analysis, events: Hemispheres) -> Columns:
    made = scheme.mix(replace(events, carried={k: v for k, v in events.carried.items() if not is_weight(k)}))
    rows, table = analysis.observe(made.events, made.tagged)
    return _attributed(table, events, rows // scheme.mixes, analysis)


def _attributed(table: Columns, events: Hemispheres, sources: Array, analysis: Analysis) -> Columns:
    """With the identity, and the relative variations of the weight, of the simulated events at `sources`."""
    factors = {name: np.asarray(each) for name, each in events.carried.items() if is_weight(name)}
    rows, own = analysis.tabulate(events)
    for name in filter(is_weight, own.keys() - {WEIGHT, *factors}):
        factors[name] = np.ones(len(events))
        factors[name][rows] = np.divide(own[name], own[WEIGHT], out=np.ones(len(rows)), where=own[WEIGHT] != 0)
    varied = {name: (factor[sources] * table[WEIGHT]).astype(np.float32) for name, factor in factors.items()}
    identity = {name: events.halves.ids[name][2 * sources] for name in IDENTITY}
    return nominal(table) | varied | identity | {HASH: events.keys.hashes[sources]}


@dataclass(frozen=True)
class _Exchange:
    """Finds the simulated hemispheres among each recipient's neighbours.

    If h of its K neighbours are simulated, each of them takes the place of a recorded donor with the chance
    n / (K − h + 1), where n is the number of recorded events that it weighs. So it adds that much of the mix with
    itself as the donor, and removes as much of the same mix with a recorded donor.
    """

    events: Hemispheres
    library: Sharded
    scheme: Scheme
    analysis: Analysis
    unit: float
    recipient_share: float
    exchange_share: float

    @classmethod
    def of(cls, events: Hemispheres, scheme: Scheme, analysis: Analysis) -> "_Exchange":
        assert scheme.library is not None
        recorded, recipients = scheme.library, len(scheme.recipients)
        events = _share(min(1, max(_LIBRARY_SHARE * len(recorded), 20) / max(len(events), 1)), Sharded.of(events))
        jets = shared_with(events.halves.jets, recorded.shards[0].load().halves.jets)
        library = Sharded.joined([recorded, Sharded.of(replace(events, halves=replace(events.halves, jets=jets)))])
        expected = max(2 * scheme.neighbourhood.span * recipients * len(events) / len(recorded), 1)
        share = min(1, max(_FEWEST_RECIPIENTS / recipients, _EXCHANGES / expected))
        # Donors count as events, whatever their weight.
        unit = recorded.weight / len(recorded)
        return cls(events, library, scheme, analysis, unit, share, min(1, _EXCHANGES / (expected * share)))

    def __call__(self, batch: Sharded) -> Columns:
        recipients, near = _share(self.recipient_share, batch), self.scheme.neighbourhood
        mixer = Mixer(recipients, self.library.library, near.farthest, boost=self.scheme.boost)
        first = len(self.library) - len(self.events)
        owners = (mixer.neighbours[:, FIRST_RANK - 1 :] >> 1) - first
        spans = near.spans(mixer)
        slots, ranks = np.nonzero(simulated := (owners >= 0) & (np.arange(near.span) < spans[:, None]))
        numbers = self.events.keys.owners[owners[slots, ranks], 0].astype(np.uint64)
        draws = scramble(recipients.keys.hashes[slots >> 1] ^ scramble(numbers + (slots & 1).astype(np.uint64)))
        slots, ranks, draws = (each[draws / 2.0**64 <= self.exchange_share] for each in (slots, ranks, draws))
        sources, side = owners[slots, ranks], (slots & 1)[:, None]
        usual, partner = (_recorded_rank(simulated, spans, slots ^ other, draws + np.uint64(other)) for other in (0, 1))
        pairs = [np.where(side, np.c_[partner, own], np.c_[own, partner]) for own in (ranks, usual)]
        made = mixer.mix(np.tile(slots >> 1, 2), FIRST_RANK + np.concatenate(pairs))
        chance = self.events.weight[sources] / self.unit / (spans + 1 - simulated.sum(axis=1))[slots]
        rows, table = self.analysis.observe(made.events, made.tagged)
        table = scaled(table, np.r_[chance, -chance][rows] / self.exchange_share)
        return _attributed(table, self.events, np.tile(sources, 2)[rows], self.analysis)


def _recorded_rank(simulated: Array, spans: Array, slots: Array, draws: Array) -> Array:
    """For each of these hemispheres, a random one of the neighbours in its span that is not `simulated`."""
    ranks, wanting = np.zeros(len(slots), np.int64), np.ones(len(slots), bool)
    for _ in range(_TRIES):
        draws = scramble(draws)
        ranks[wanting] = (draws[wanting] % spans[slots[wanting]].astype(np.uint64)).astype(np.int64)
        wanting = simulated[slots, ranks]
    return ranks
