"""`method: abcd` in a run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import Columns, check_within_bounds, take
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples, signal_key
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.abcd.stencil import Stencil, check_layout
from coffea_abcdnn.methods.binning import binnings
from coffea_abcdnn.methods.grid import GridMethod

if TYPE_CHECKING:
    from coffea_abcdnn.extraction.job import Job

__all__ = ["Abcd", "WithAbcdYield"]


class WithAbcdYield(GridMethod):
    """A method whose yield is that of extended ABCD."""

    def tests_yield(self, layout: Regions, real: Regions) -> bool:
        signal = Stencil.of(real, [cell for cells in real.signal.values() for cell in cells][-1])
        cells = (cell for cells in layout.signal.values() for cell in cells)
        return not any(Stencil.of(layout, cell).is_harder_than(signal, real) for cell in cells)


class Abcd(WithAbcdYield):
    """Extended ABCD in each bin. It has no settings."""

    name: Literal["abcd"] = "abcd"

    def check_used(self, settings: AnalysisSettings) -> None:
        super().check_used(settings)
        check_layout(settings.grid)

    def predict(self, job: "Job", samples: Samples, regions: Regions) -> Estimate:
        from coffea_abcdnn.methods.abcd.estimate import estimate_abcd

        check_layout(regions)
        for name, feature in job.config.features.items():  # The predicted events are control-region events.
            check_within_bounds(samples.data, name, *feature.bounds)
        signals = [
            each.added for key, each in samples.perturbations.items() if key.startswith(signal_key("")) and each.added
        ]
        bins = binnings(job.config, _smallest_region(samples, regions), signals)
        return job.steps.keep((self, samples, regions, bins), lambda: estimate_abcd(samples, regions, bins))

    def bins(self, job: "Job", samples: Samples, estimate: Estimate) -> Mapping[str, Binning]:
        return binnings(job.config, _smallest_region(samples, job.config.grid), list(samples.signals.values()))


def _smallest_region(samples: Samples, regions: Regions) -> Columns:
    """The formula needs events in every bin of every region, so the smallest region sets the bins."""
    cells = regions.cells(samples.data)
    sizes = np.bincount(cells, minlength=regions.size)
    return take(samples.data, cells == min(regions.control, key=lambda cell: sizes[cell] or len(cells)))
