"""Choose the recipients, the donors and the neighbours from the settings and the samples."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import ks_2samp

from coffea_abcdnn.core.columns import Columns, length, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import Analysis, Mapper
from coffea_abcdnn.methods.mixing.influence import subsample
from coffea_abcdnn.methods.mixing.samples import MixingSamples
from coffea_abcdnn.methods.mixing.scheme import Neighbourhood, Scheme
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.mixing.windows import SIDEBANDS, WINDOW

__all__ = ["choose_scheme", "scheme_of"]

_COMPARED = 20_000
_MOST_DISTANCE = 0.3  # Kolmogorov and Smirnov's, between a column of the recipients and of the data
_MOST_BEYOND = 0.03  # the share of the data that may lie beyond the recipients' range


def choose_scheme(
    samples: MixingSamples, settings: MixingSettings, analysis: Analysis, columns: Sequence[str], map: Mapper
) -> Scheme:
    """Other recipients are their own donors by default, if weights can make them resemble the data.

    They are usually many, and hold little signal. But a column such as the lowest tag score needs the data's jets.

    Args:
        samples: The samples.
        settings: The method's.
        analysis: What is done with each event, before any classifier.
        columns: Those that the prediction must describe.
        map: Runs the tasks.
    """
    data, recipients, donors = samples.data, samples.recipients, settings.donors
    if recipients is None:
        if donors in ("recipients", "none"):
            raise InputError(
                f"`donors: {donors}` needs a sample with `role: recipients`, such as data with three tags."
            )
        return scheme_of(data, data, settings, data)
    if donors == "auto":
        possible = settings.reweights and not settings.write
        donors = "recipients" if possible and _alike(recipients, data, analysis, columns, map) else "data"
    return scheme_of(recipients, {"data": data, "recipients": recipients, "none": None}[donors], settings, data)


def scheme_of(recipients: Sharded, library: Sharded | None, settings: MixingSettings, data: Sharded) -> Scheme:
    """Mix the `recipients` with the `library`, either of which may be the `data`, as the `settings` ask."""
    near = Neighbourhood()
    if library is not None and (settings.reweights or settings.neighbours):
        near = Neighbourhood.wide(len(recipients), len(library), settings.neighbours)
    return Scheme(recipients, library, near, settings.boost, recipients is data, library is data)


def _alike(recipients: Sharded, data: Sharded, analysis: Analysis, columns: Sequence[str], map: Mapper) -> bool:
    def sidebands(sample: Sharded) -> tuple[Columns, float]:
        events = subsample(sample, _COMPARED, map)
        table = analysis.tabulate(events)[1]
        return take(table, table[WINDOW] == SIDEBANDS), length(table) / len(events)

    (own, selected), (wanted, expected) = sidebands(recipients), sidebands(data)
    if not (length(own) and length(wanted)) or selected < expected / 2:
        return False
    for name in columns:
        low, high = np.quantile(own[name], [0.001, 0.999])
        beyond = np.mean((wanted[name] < low) | (wanted[name] > high))
        if beyond > _MOST_BEYOND or ks_2samp(own[name], wanted[name], method="asymp").statistic > _MOST_DISTANCE:
            return False
    return True
