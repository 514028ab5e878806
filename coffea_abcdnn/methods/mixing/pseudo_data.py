"""The user's pseudo-data in the data's place."""

from dataclasses import replace
from functools import partial

import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, MIXED_SET, MIXED_SETS, WEIGHT, effective_size, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.prediction import Closure
from coffea_abcdnn.hemispheres.sharded import Shard, Sharded
from coffea_abcdnn.methods.mixing.analysis import public
from coffea_abcdnn.methods.mixing.application import apply
from coffea_abcdnn.methods.mixing.category import Category
from coffea_abcdnn.methods.mixing.choice import scheme_of
from coffea_abcdnn.methods.mixing.samples import tabulated
from coffea_abcdnn.methods.mixing.sideband_fit import SidebandFit
from coffea_abcdnn.methods.mixing.windows import SIDEBANDS, WINDOW
from coffea_abcdnn.methods.pseudo_data import PseudoData, first_mixes, mixes, set_count, set_numbers, shows_yield

__all__ = ["predict_pseudo_data"]


def predict_pseudo_data(category: Category, wanted: int | None) -> PseudoData | None:
    """Predict each set as the data of a `category` are predicted, with the same other recipients if there are any.

    Args:
        category: The real estimate.
        wanted: The number of sets, or None for as many as have the data's size.

    Returns:
        Each set's prediction and its events in each window, or None if there are no pseudo-data.
    """
    if (sample := category.samples.pseudo_data) is None:
        return None
    plan, scheme, analysis, real = category.plan, category.scheme, category.analysis, category.fit.application
    table = public(tabulated(sample, analysis, plan.map))
    single, control = first_mixes(table), real.control[WEIGHT]
    size = effective_size(control) * real.observed_total / control.sum()
    count = set_count(effective_size(single[WEIGHT][single[WINDOW] == SIDEBANDS]), size, wanted)
    inside = {name: take(table, table[WINDOW] == at) for at, name in enumerate(analysis.windows.ranges)}
    closures = {name: list[Closure]() for name in inside}
    for number in range(count):
        data = Sharded(tuple(plan.map(partial(_one_set, number, count), sample.shards, None)))
        recipients = data if scheme.data_receive else scheme.recipients
        own = scheme_of(recipients, data if scheme.data_donate else scheme.library, plan.settings, data)
        mix = partial(apply, data, own, analysis, None, blind=False, map=plan.map)
        try:
            application = plan.checkpoint((category.key, "pseudo_data", number, count), mix)
        except InputError as error:
            raise InputError(f"In pseudo-data set {number + 1} of {count}: {error}") from error
        fit = category.corrected(
            SidebandFit.of(application, own, analysis.windows, plan.weight_inputs), category.replicas
        )
        for name, prediction in fit.predictions(in_fit=False).items():
            observed = take(inside[name], set_numbers(inside[name], count) == number)
            closures[name].append(Closure(name, prediction, observed, shows_yield(inside[name])))
    return PseudoData(closures, shared=not scheme.data_receive)


def _one_set(number: int, count: int, shard: Shard) -> Shard:
    """The first mix of each of a set's recipients, with the weight of all."""
    events = shard.load()
    sets = set_numbers({name: events.halves.ids[name][::2] for name in IDENTITY}, count)
    events = events.take(np.flatnonzero((sets == number) & (np.asarray(events.carried[MIXED_SET]) == 0)))
    carried = {name: each for name, each in events.carried.items() if name not in (MIXED_SET, MIXED_SETS)}
    weight = events.weight * mixes({MIXED_SETS: np.asarray(events.carried[MIXED_SETS])})
    return shard.derived(replace(events, weight=weight, carried=carried), f"set{number}of{count}")
