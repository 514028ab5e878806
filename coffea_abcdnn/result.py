"""The result of a run: its prediction, its validation and its files."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import SIGNAL_REGION, Array, Columns, scaled, take
from coffea_abcdnn.core.derived import Derived
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.prediction import Axis, Estimate
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.restriction import passing, selected_closure, selected_prediction
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.core.template import Binning, Observable, Template, variations_hist
from coffea_abcdnn.fit.channels import channels_of
from coffea_abcdnn.fit.inputs import FitInputs
from coffea_abcdnn.fit.model import Channel
from coffea_abcdnn.report.events import write_events
from coffea_abcdnn.report.histograms import histograms
from coffea_abcdnn.report.refitting import replacing_fit
from coffea_abcdnn.report.summary import summary
from coffea_abcdnn.storage.publishing import publish
from coffea_abcdnn.validation import Assessment, SignalRegion, Validation, validate
from coffea_abcdnn.validation.control import control_rates, control_regions, split

if TYPE_CHECKING:
    from hist import Hist
    from rich.console import RenderableType

__all__ = ["CATEGORIES", "SAVED", "Result"]

CATEGORIES = "categories"
"""The folder that holds each category's result."""
SAVED = "result.safetensors"


@dataclass(frozen=True, repr=False, eq=False)
class Result(Assessment):
    """A validated background prediction. Print it with rich, or show it in a notebook.

    `run` and `Result.load` make one.

    Attributes:
        name: The run's name in a fit.
        estimate: The method's answer, before validation.
        regions: The grid, or None for a method without one.
        binnings: The bins of each feature and derived observable.
        observable: The one that is fitted.
        signal_regions: By name, each one's simulated processes and any unblinded data.
        control_regions: Each one's yields and histograms.
        record: Further content of summary.json, such as the config and the cutflow.
        label: What heads a figure.
        chosen_signals: The signals to draw, or None to choose.
        stored_findings: The verdict and the uncertainties as they were saved.
        eras: How the prediction divides among the eras, if there are any.
        pseudo_data: By signal region, the fit to the non-closure of any samples with `role: pseudo_data`.
        stored_channels: The fit's templates as they were saved.
    """

    stored_channels: tuple[Channel, ...] | None = None

    OUTPUTS: ClassVar = (
        "events",
        "events.root",
        "summary.json",
        "hists.coffea",
        "fit",
        "figures",
        "report.html",
        SAVED,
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
        """Put a method's estimate together with the samples that stand beside it in a fit.

        Args:
            estimate: The method's answer.
            samples: The control regions' data, and the simulated processes.
            regions: The grid. Without one, the simulated processes hold the signal region's events alone.
            binnings: The bins of each feature and derived observable, by name.
            observed: The signal regions' data. Giving them unblinds the result.
            observable: The name of the one to fit, by default the first.
            name: The run's name in a fit.
            record: Further content of summary.json.

        Returns:
            The result.
        """
        fitted = observable or next(iter(binnings))
        if fitted not in binnings:
            raise InputError(f"There is no feature {fitted!r}. {suggest(fitted, binnings)}")

        def within(region: str, table: Columns) -> Columns:
            """With the values of any observable whose code cannot be stored."""
            table = in_region(region, table)
            derived = (part for each in binnings.values() if isinstance(part := each.observable, Derived))
            return table | {each.name: each(table) for each in derived if each.function}

        def in_region(region: str, table: Columns) -> Columns:
            if regions is not None:
                return split(table, regions, {region: regions.signal[region]})[region]
            number = list(estimate.predictions).index(region)
            return take(table, table[SIGNAL_REGION] == number) if SIGNAL_REGION in table else table

        variations = {
            key: samples.variations[key]
            for key in (*samples.backgrounds, *samples.signals)
            if key in samples.variations
        }
        rates = {} if regions is None else control_rates(samples, regions)
        whole = SignalRegion(samples.backgrounds, samples.signals, observed, {}, variations, rates)
        signal_regions = {
            region: replace(whole.selected(partial(within, region)), reference=estimate.reference.get(region, {}))
            for region in estimate.predictions
        }
        controls = () if regions is None else control_regions(estimate, samples, regions, binnings, fitted)
        kept = replace(estimate, fitted={}, source=None, reference={})
        return cls(name, kept, regions, dict(binnings), fitted, signal_regions, controls, dict(record or {}))

    @classmethod
    def load(cls, folder: storage.Location) -> "Result":
        """Read a run's output. Any observable can then be binned without training again.

        Args:
            folder: Its folder, or for a run with categories, one under categories/.

        Returns:
            The result, with the verdict and the uncertainties that it was saved with.
        """
        path = f"{os.fspath(folder)}/{SAVED}"
        if not storage.exists(path):
            if storage.exists(f"{os.fspath(folder)}/{CATEGORIES}"):
                raise InputError(f"{folder} has categories. Use Search.load, or load one folder under {CATEGORIES}/.")
            raise InputError(f"{folder} is not the output folder of a finished run: it has no {SAVED}.")
        result: Result = storage.load(path, "result")
        return result

    def events(self, region: str | None = None, *, era: str | None = None) -> Columns:
        """Get the predicted events.

        Args:
            region: The signal region, if there are several.
            era: One era, or None for all together.

        Returns:
            A table whose `weight` sums to the yield.
        """
        events = self.predictions[self.region_name(region)].events()
        if era is None:
            return events
        number = self._era_number(era)
        assert self.eras is not None
        return scaled(events, self.eras.shares(events)[:, number])

    def hist(
        self, observable: Observable | Binning, axis: Axis = None, *, region: str | None = None, era: str | None = None
    ) -> "Hist[Any]":
        """Bin the prediction. Underflow and overflow fold into the outer bins.

        Args:
            observable: The name of a column or of one of the config's observables, a formula of those, a function of
                the columns, or a `Binning`.
            axis: A `hist` axis, the bin edges, a number of bins, or None for the run's own or to choose them.
            region: The signal region, if there are several.
            era: One era, or None for all together.

        Returns:
            A histogram with the axes `variation` ("nominal", NAMEUp, NAMEDown) and the observable.
        """
        region = self.region_name(region)
        binning = self._binning(observable, axis, region)
        template = self._template(region, binning)
        if era is not None:
            self._era_number(era)
            assert self.eras is not None
            template = self.eras.binned(self.predictions[region].shape.events(), binning).template(template, str(era))
        return variations_hist(binning, template)

    def validate(self, observable: Observable | Binning) -> Validation:
        """Test one more observable in the held-out regions.

        Args:
            observable: As for `hist`.

        Returns:
            The tests of its shape and of the yield, and their verdict.
        """
        binning = self._binning(observable, 1, next(iter(self.predictions)))
        return validate(self.held_out, (), {binning.name: binning.observable})

    def select(self, cut: str | Callable[[Columns], Array]) -> "Result":
        """Keep a part of the signal regions.

        Args:
            cut: A formula such as "ht > 800 and nj < 11", or a function from the columns to a mask.

        Returns:
            The result for the events that pass. Its closure tests are made within the same cut.
        """
        selection = Derived.selection(cut, self._derived)
        estimate = replace(
            self.estimate,
            predictions={
                name: selected_prediction(each, selection) for name, each in self.estimate.predictions.items()
            },
            closures=tuple(selected_closure(closure, selection) for closure in self.estimate.closures),
        )
        regions = {
            name: each.selected(partial(passing, selection=selection)) for name, each in self.signal_regions.items()
        }
        record = {**self.record, "selections": [*self.record.get("selections", ()), selection.name]}
        return replace(
            self, estimate=estimate, signal_regions=regions, record=record, stored_findings=None, stored_channels=None
        )

    def summary(self) -> dict[str, Any]:
        """Collect the numbers.

        Returns:
            The contents of summary.json.
        """
        return summary(self) | self.fit_inputs().summary()

    def fit_inputs(self, observable: Observable | Binning | None = None, axis: Axis = None) -> FitInputs:
        """Make the templates of a fit.

        Args:
            observable: As for `hist`. By default the run's fit observable.
            axis: As for `hist`.

        Returns:
            A channel for each signal region and era, with the verdict and the description of each signal.
        """
        binnings = {region: self._binning(observable or self.observable, axis, region) for region in self.predictions}
        if all(each is self.binnings[self.observable] for each in binnings.values()):
            return FitInputs.of(self, self._channels, binnings, self.validation)
        # An observable that the run did not test must not borrow its verdict.
        tested = () if observable is None or observable in list(self.binnings) else self.validate(observable).checks
        validation = replace(self.validation, checks=tuple(dict.fromkeys([*self.validation.checks, *tested])))
        return FitInputs.of(self, self._channels_in(binnings), binnings, validation)

    def write_fit(
        self, folder: str | os.PathLike[str], observable: Observable | Binning | None = None, axis: Axis = None
    ) -> None:
        """Write a datacard, its shapes and a workspace for each signal hypothesis.

        Args:
            folder: A local folder. Other files in it are left alone, and an edited output is kept under a new name.
            observable: As for `hist`. By default the run's fit observable.
            axis: As for `hist`.
        """
        inputs = self.fit_inputs(observable, axis)
        with replacing_fit(folder) as staging:
            inputs.stage(staging)

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write all of `OUTPUTS`, in place of an earlier result's.

        Args:
            folder: A local folder. Other files in it are left alone, and an edited output is kept under a new name.
        """
        with publish(folder, self.OUTPUTS) as staging:
            self.stage(staging)

    def stage(self, folder: Path, *, fit: bool = True) -> None:
        """Write all of `OUTPUTS`, for the caller to publish.

        Args:
            folder: An empty folder.
            fit: Whether to write fit/. A category is fitted with the others.
        """
        import coffea.util

        from coffea_abcdnn.report.page import write_report

        storage.save(
            folder / SAVED, replace(self, stored_findings=self.findings, stored_channels=self._channels), "result"
        )
        write_events(self, folder)
        storage.write_json(folder / "summary.json", self.summary(), "summary")
        with storage.atomic(folder / "hists.coffea") as path:
            coffea.util.save(histograms(self), path)
        if fit:
            self.fit_inputs().stage(folder / "fit")
        write_report(self, folder)

    @cached_property
    def _channels(self) -> tuple[Channel, ...]:
        own = dict.fromkeys(self.predictions, self.binnings[self.observable])
        return self.stored_channels or self._channels_in(own)

    @property
    def _derived(self) -> list[Derived]:
        return [each.observable for each in self.binnings.values() if isinstance(each.observable, Derived)]

    def _channels_in(self, binnings: Mapping[str, Binning]) -> tuple[Channel, ...]:
        return tuple(
            channel
            for region, binning in binnings.items()
            for channel in channels_of(self, region, binning, self._template(region, binning))
        )

    def _era_number(self, era: str) -> int:
        names: Sequence[str] = list(self.eras.luminosities) if self.eras else ()
        if str(era) not in names:
            raise InputError(f"There is no era {era!r}. {suggest(era, names)}")
        return names.index(str(era))

    def _binning(self, observable: Observable | Binning, axis: Axis, region: str) -> Binning:
        if isinstance(observable, Binning):
            return observable
        own = self.binnings.get(observable) if isinstance(observable, str) else None
        if own is not None and axis is None:
            return own
        prediction = self.predictions[region]
        if own is None and isinstance(observable, str) and not observable.isidentifier():
            is_column = observable in prediction.shape.events()
            observable = observable if is_column else Derived.of(observable, self._derived)
        return prediction.binning(observable if own is None else own.observable, axis)

    def _template(self, region: str, binning: Binning) -> Template:
        own = self.binnings.get(binning.name)
        if own is not None and own.observable == binning.observable and np.array_equal(own.edges, binning.edges):
            return self.templates[region][binning.name]
        return self.predictions[region].template(binning)

    def __repr__(self) -> str:
        total = self.total
        return f"<Result {self.name!r}: {total.value:.6g} ± {total.error:.3g} events, {self.validation.verdict}>"

    def __rich__(self) -> "RenderableType":
        from coffea_abcdnn.report.terminal import closing

        return closing(self)

    def _repr_html_(self) -> str:
        from coffea_abcdnn.report.page import notebook_view

        return notebook_view(self)
