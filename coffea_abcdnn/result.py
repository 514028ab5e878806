"""The result of a run: its prediction, its validation and its files."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import IDENTITY, Columns, length
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.prediction import Axis, Estimate
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Background, Samples
from coffea_abcdnn.core.template import Binning, Observable, Template, variations_hist
from coffea_abcdnn.fit import Channel, write_fit
from coffea_abcdnn.fit.export import stage_fit
from coffea_abcdnn.methods.abcd.estimate import predict_by_bin
from coffea_abcdnn.methods.abcd.target import Target
from coffea_abcdnn.methods.abcdnn.diagnostics import FlowDiagnostics
from coffea_abcdnn.report.histograms import histograms
from coffea_abcdnn.report.summary import summary
from coffea_abcdnn.storage.publishing import publish
from coffea_abcdnn.validation import Assessment, SignalRegion
from coffea_abcdnn.validation.control import control_regions, split

if TYPE_CHECKING:
    from hist import Hist
    from rich.console import RenderableType

__all__ = ["Result", "combine"]

_SAVED = "result.safetensors"


@dataclass(frozen=True, repr=False, eq=False)
class Result(Assessment):
    """A validated background prediction. Print it with rich, or show it in a notebook."""

    OUTPUTS: ClassVar = (
        "events",
        "events.root",
        "summary.json",
        "hists.coffea",
        "fit",
        "figures",
        "report.html",
        _SAVED,
    )

    @classmethod
    def build(
        cls,
        estimate: Estimate,
        samples: Samples,
        regions: Regions | None,
        binnings: Mapping[str, Binning],
        *,
        observed: Columns | None = None,
        observable: str | None = None,
        name: str = "channel",
        record: Mapping[str, Any] | None = None,
    ) -> "Result":
        """`observed` unblinds. `observable` is the feature to fit, and `record` goes into the summary."""

        def select(table: Columns, region: str) -> Columns:
            return table if regions is None else split(table, regions, {region: regions.signal[region]})[region]

        reference = _extended_abcd(estimate, samples, regions, binnings)
        signal_regions = {
            region: SignalRegion(
                {
                    key: Background(select(each.events, region), each.uncertainty)
                    for key, each in samples.backgrounds.items()
                },
                {key: select(events, region) for key, events in samples.signals.items()},
                None if observed is None else select(observed, region),
                reference.get(region, {}),
            )
            for region in estimate.predictions
        }
        controls = () if regions is None else control_regions(estimate, samples, regions, binnings)
        kept, fitted = replace(estimate, fitted={}, source=None), observable or next(iter(binnings))
        result = cls(name, kept, regions, dict(binnings), fitted, signal_regions, controls, dict(record or {}))
        result.binning(fitted)
        return result

    @classmethod
    def load(cls, folder: storage.Location) -> "Result":
        """Read a run's output folder. Any observable can then be binned without training again."""
        path = f"{os.fspath(folder)}/{_SAVED}"
        if not storage.exists(path):
            raise InputError(f"{folder} is not the output folder of a finished run: it has no {_SAVED}.")
        result: Result = storage.load(path, "result")
        return result

    def events(self, region: str | None = None) -> Columns:
        """The predicted events, whose `weight` sums to the yield."""
        return self.predictions[self.region_name(region)].events()

    def hist(self, observable: Observable, axis: Axis = None, *, region: str | None = None) -> "Hist[Any]":
        """The prediction of a column, or of a function of the columns, with a `variation` axis."""
        region = self.region_name(region)
        binning = self._binning(observable, axis, region)
        return variations_hist(binning, self._template(region, binning))

    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return summary(self)

    def write_fit(
        self, folder: str | os.PathLike[str], observable: Observable | None = None, axis: Axis = None
    ) -> None:
        """Write a datacard, its shapes and a workspace, for the run's fit observable or any other."""
        write_fit(list(self._channels(self.name, observable or self.observable, axis)), Path(folder))

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write all of `OUTPUTS`, in place of an earlier result's.

        Args:
            folder: A local folder. Other files in it are left alone, and an edited output is kept under a new name.
        """
        with publish(folder, self.OUTPUTS) as staging:
            self.stage(staging)

    def stage(self, folder: Path) -> None:
        """Write all of `OUTPUTS` into the empty `folder`, for the caller to publish."""
        import coffea.util

        from coffea_abcdnn.report.page import write_report

        storage.save(folder / _SAVED, replace(self, stored_findings=self.findings), "result")
        storage.write_root(folder / "events.root", self._write_events(folder / "events"))
        storage.write_json(folder / "summary.json", self.summary(), "summary")
        with storage.atomic(folder / "hists.coffea") as path:
            coffea.util.save(histograms(self), path)
        stage_fit(list(self._channels(self.name, self.observable, None)), folder / "fit")
        write_report(self, folder)

    def _write_events(self, folder: Path) -> Iterator[Columns]:
        """Write each region's Parquet file, and hand its events on."""
        for number, region in enumerate(self.predictions):
            events = self.events(region)
            if len(self.predictions) > 1:
                events["signal_region"] = np.full(length(events), number, np.int32)
            if IDENTITY[-1] not in events:
                events[IDENTITY[-1]] = np.arange(length(events), dtype=np.uint64)
            events |= {name: np.zeros(length(events), np.uint32) for name in IDENTITY if name not in events}
            storage.write_parquet(folder / f"{storage.file_name(region)}.parquet", events)
            yield events

    def _binning(self, observable: Observable, axis: Axis, region: str) -> Binning:
        if axis is None and isinstance(observable, str) and observable in self.binnings:
            return self.binnings[observable]
        return self.predictions[region].binning(observable, axis)

    def _template(self, region: str, binning: Binning) -> Template:
        own = self.binnings.get(binning.observable) if isinstance(binning.observable, str) else None
        if own is not None and np.array_equal(own.edges, binning.edges):
            return self.templates[region][binning.name]
        return self.predictions[region].template(binning)

    def _channels(self, run: str, observable: Observable, axis: Axis) -> Iterator[Channel]:
        for name, region in self.signal_regions.items():
            binning = self._binning(observable, axis, name)
            yield Channel(
                run,
                name if len(self.signal_regions) > 1 else None,
                self._template(name, binning),
                region.background_templates(binning),
                region.signal_templates(binning),
                None if region.observed is None else binning.fill(region.observed),
            )

    def __repr__(self) -> str:
        total = self.total
        return f"<Result {self.name!r}: {total.value:.6g} ± {total.error:.3g} events, {self.validation.verdict}>"

    def __rich__(self) -> "RenderableType":
        from coffea_abcdnn.report.terminal import closing

        return closing(self)

    def _repr_html_(self) -> str:
        from coffea_abcdnn.report.page import notebook_view

        return notebook_view(self)


def combine(results: Sequence[Result], folder: str | os.PathLike[str]) -> None:
    """Write one datacard and one workspace for several runs, such as years or channels.

    Signals and backgrounds are matched by name. They share their nuisance parameters, as do shifted
    simulations. Each run's prediction keeps its own. Runs of the same name are numbered.
    """
    if not results:
        raise InputError("Give at least one result to combine.")
    yields = [tuple(t.values.tobytes() for each in r.templates.values() for t in each.values()) for r in results]
    if len(set(yields)) < len(results):
        raise InputError("The same run is given twice, which would count its events twice.")
    counts = Counter(result.name for result in results)
    channels: list[Channel] = []
    for number, result in enumerate(results, 1):
        run = result.name if counts[result.name] == 1 else f"{result.name}{number}"
        channels += result._channels(run, result.observable, None)
    write_fit(channels, Path(folder))


def _extended_abcd(
    estimate: Estimate, samples: Samples, regions: Regions | None, binnings: Mapping[str, Binning]
) -> dict[str, dict[str, Template]]:
    """The bin-by-bin prediction to draw beside ABCDnn's, where these samples allow one."""
    if regions is None or not isinstance(estimate.diagnostics, FlowDiagnostics):
        return {}
    try:
        predictions = predict_by_bin(Target.of(samples, regions, binnings), regions, binnings)
        return {
            region: {name: prediction.template(binning) for name, binning in binnings.items()}
            for region, prediction in predictions.items()
        }
    except InputError:
        return {}
