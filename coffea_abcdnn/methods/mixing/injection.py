"""How much of a signal in the data would come through mixing into the prediction."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from coffea_abcdnn.core.columns import Columns, Floats, scaled
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.jets import shared_with
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import INSIDE, OUTSIDE, Analysis, Histograms, Mapper, added
from coffea_abcdnn.methods.mixing.application import APPLICATION, Application
from coffea_abcdnn.methods.mixing.diagnostics import Survival

__all__ = ["inject", "net_signal"]

_SHARE = 0.05  # of the data's events: enough to measure, and little enough for the response to be linear
_LEAST_SHARE = 0.1  # of the signal: bins with less share their survival with their neighbours


def inject(
    signal: Hemispheres,
    data: Sharded,
    recipients: list[Sharded],
    clean: Application,
    analysis: Analysis,
    binnings: Mapping[str, Binning],
    map: Mapper,
) -> Survival:
    """Add signal to the data, mix again, and compare with the `clean` mix. Results are scaled to the whole signal.

    The signal joins the recipients only where the data are among them.
    """
    first = data.parts[0].load()
    chosen = signal.take(np.argsort(signal.keys.hashes, kind="stable")[: max(1, round(_SHARE * len(data)))])
    # Donors count as events, whatever their weight, so a signal event must weigh what a data event does.
    unit = clean.control["weight"].clip(min=0).sum() / np.count_nonzero(clean.control["weight"] > 0)
    halves = replace(chosen.halves, jets=shared_with(chosen.halves.jets, first.halves.jets))
    chosen = replace(chosen, halves=halves, weight=chosen.weight * (unit / np.abs(chosen.weight).mean()))
    extra = Sharded.of(chosen)
    mixed = [*recipients, extra] if any(each is data for each in recipients) else recipients
    work = partial(_mixed, Sharded(data.parts + extra.parts), analysis, binnings)
    sums = added(map(work, [batch for each in mixed for batch in each.batches()], "Injecting signal"))
    injected = analysis.histograms(chosen.events(), binnings)
    factor, (_, outside, observed) = signal.weight.sum() / chosen.weight.sum(), clean.sums
    survived = {
        name: sums[name][INSIDE] * (observed + injected[name][OUTSIDE].sum()) / sums[name][OUTSIDE].sum()
        - binning.fill(clean.inside.table).values * observed / outside
        for name, binning in binnings.items()
    }
    return Survival(
        {name: factor * each[INSIDE] for name, each in injected.items()},
        {name: factor * each for name, each in survived.items()},
    )


def net_signal(signal: Columns, survival: Survival, name: str, binning: Binning) -> Columns:
    """The signal less what the prediction absorbs of it: the excess that a fit of this feature can see."""
    injected, survived = survival.injected[name], survival.survived[name]
    runs, held, least = np.zeros(len(injected), int), 0.0, _LEAST_SHARE * injected.sum()
    for at in range(1, len(injected)):
        held += injected[at - 1]
        closed = max(held, injected[at]) >= least
        runs[at], held = runs[at - 1] + closed, 0.0 if closed else held
    total: Floats = np.bincount(runs, injected).astype(np.float64)
    share = np.divide(np.bincount(runs, survived), total, out=np.zeros(len(total)), where=total > 0)
    return scaled(signal, (1 - share).clip(min=0)[runs[binning.index(signal)]])


def _mixed(donors: Sharded, analysis: Analysis, binnings: Mapping[str, Binning], batch: Sharded) -> Histograms:
    mixer = analysis.mixer(batch.load(), donors.library, int(APPLICATION.max()))
    return analysis.histograms(mixer.every(APPLICATION)[0], binnings)
