"""The steps that all methods on a grid of regions share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import Columns, concatenate, scaled, without_varied_weights
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.prediction import Closure, Estimate
from coffea_abcdnn.core.regions import Regions, in_cells
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.binning import binnings
from coffea_abcdnn.methods.grid_pseudo_data import predict_pseudo_data
from coffea_abcdnn.methods.protocol import CategoryOutcome, ChunkReader, Method, Outcome
from coffea_abcdnn.methods.pseudo_data import PseudoData
from coffea_abcdnn.methods.responses import perturbed, with_systematics

if TYPE_CHECKING:
    from coffea_abcdnn.extraction.datasets import Dataset
    from coffea_abcdnn.extraction.grid import Extraction
    from coffea_abcdnn.extraction.job import Job

__all__ = ["GridMethod"]


class GridMethod(Method):
    """Predicts signal regions from the other cells of `regions`. A subclass has only `predict` to write.

    Eras, categories, validation regions, pseudo-data, the closure test on simulation and the injection test then work.
    """

    @abstractmethod
    def predict(self, job: "Job", samples: Samples, regions: Regions) -> Estimate:
        """Make one estimate. `job.steps.keep` saves the work for later runs.

        Args:
            job: The run, with its `config`.
            samples: The events. Without a `Response` to each of their `perturbations`, signals are not net of what
                the prediction absorbs, and systematics do not move it.
            regions: The layout: the config's, or that of a closure test.

        Returns:
            A prediction for each of `regions.signal`, and any closure tests of the method's own.
        """

    def bins(self, job: "Job", samples: Samples, estimate: Estimate) -> Mapping[str, Binning]:
        """Choose the bins that the config leaves open.

        Args:
            job: The run.
            samples: One category's events.
            estimate: Its estimate.

        Returns:
            Each feature's bins: by default, from the predicted events.
        """
        predicted = concatenate(prediction.events() for prediction in estimate.predictions.values())
        return binnings(job.config, predicted, list(samples.signals.values()))

    def tests_yield(self, layout: Regions, real: Regions) -> bool:
        """Say whether a validation region's yield tests the signal region's.

        Args:
            layout: The grid with the validation region as its signal region.
            real: The config's grid.

        Returns:
            False if that yield has only a cruder formula. By default True.
        """
        return True

    def finish(self, job: "Job", samples: Samples, outcome: CategoryOutcome, category: str) -> CategoryOutcome:
        """Add further outputs, once every category is estimated.

        Args:
            job: The run.
            samples: What `predict` was given for the signal regions.
            outcome: The category's outcome so far.
            category: Its name, or "" if there are none.

        Returns:
            The outcome, with any more `files` or `record`.
        """
        return outcome

    @property
    def uses_simulation(self) -> bool:
        """Whether `predict` needs `Samples.simulation`. If not, that sample serves for a closure test."""
        return False

    def check_inputs(self, settings: AnalysisSettings) -> None:
        regions, part = settings.grid, settings.unblind_part
        self.refuse_roles(settings, ("recipients", "validation"), "That role is for `method: mixing`.")
        settings.check_observables(regions.edges)
        list(_validation_layouts(settings))
        for name in (part and part.regions) or ():
            if name not in regions.signal:
                raise InputError(f"unblind_part: there is no signal region {name!r}. {suggest(name, regions.signal)}")
        if settings.validation.simulation and "simulation" not in settings.roles.values():
            raise InputError("validation.simulation needs a sample with `role: simulation`.")

    def check_used(self, settings: AnalysisSettings) -> None:
        if shifted := [name for name, sample in settings.samples.items() if sample.shift]:
            raise InputError(
                f"This method would ignore the `shift` of {shifted[0]!r}: that is for `source: simulation`."
            )
        if settings.validation.simulation is False:
            self.refuse_roles(settings, ("simulation",), "It serves only for the closure test, and that is turned off.")
        others = [name for name, role in settings.roles.items() if role != "simulation"]
        for name, systematic in settings.systematics.items():
            if not systematic.acts_on(*others) and systematic.acts_on(*settings.samples.keys() - set(others)):
                raise InputError(f"systematics.{name} acts only on a simulation that this prediction does not use.")
        if settings.friends == "beside":
            raise InputError(
                "`friends` are written only by ABCDnn, with `source: simulation` or `transform: reweight`."
            )

    def chunk_reader(self, settings: AnalysisSettings, datasets: Sequence["Dataset"]) -> ChunkReader:
        from coffea_abcdnn.extraction.grid_reader import GridReader

        return GridReader(settings)

    def run(self, job: "Job") -> Outcome:
        from coffea_abcdnn.extraction.grid import extract_grid

        extraction = extract_grid(job)
        parts = {name: extraction.category(number) for number, name in enumerate(job.config.categories)}
        parts = parts or {"": extraction}
        outcomes = {name: self._estimate(job, part, name) for name, part in parts.items()}
        job.steps.finish("estimate")
        outcomes = {name: self.finish(job, perturbed(each.samples), each, name) for name, each in outcomes.items()}
        return Outcome(outcomes, job.config.grid, {"cutflow": extraction.cutflow})

    def _estimate(self, job: "Job", extraction: "Extraction", category: str) -> CategoryOutcome:
        samples = extraction.samples
        try:
            estimate = with_systematics(self.predict(job, perturbed(samples), job.config.grid), samples)
            closures = (*self._validation_regions(job, samples), *self._simulation_closure(job, samples))
            injected = {name: self._injected(job, samples, name) for name in job.config.validation.injection}
            pseudo_data = self._pseudo_data(job, extraction, estimate)
        except InputError as error:
            raise InputError(f"In the category {category!r}: {error}") if category else error from None
        # A region of the user's that the method tests by itself would count twice.
        named = {
            layout.label(cells[0])
            for name, layout in _validation_layouts(job.config)
            if not (cells := layout.signal[name])[1:]
        }
        own = (closure for closure in estimate.closures if closure.region not in named)
        estimate = replace(estimate, closures=(*own, *closures))
        bins = self.bins(job, samples, estimate)
        return CategoryOutcome(estimate, samples, bins, extraction.observed, injected, pseudo_data=pseudo_data)

    def _pseudo_data(self, job: "Job", extraction: "Extraction", nominal: Estimate) -> PseudoData | None:
        if extraction.pseudo_data is None:
            return None
        regions, samples = job.config.grid, extraction.samples
        return predict_pseudo_data(
            extraction.pseudo_data,
            samples if self.uses_simulation else replace(samples, simulation=None),
            regions,
            nominal,
            lambda inputs: self.predict(job, perturbed(inputs), regions),
            job.config.validation.pseudo_data_sets,
        )

    def _validation_regions(self, job: "Job", samples: Samples) -> Iterator[Closure]:
        """Predict each of the user's regions without its data."""
        inputs = replace(samples, signals={}, variations={})
        known = [scaled(each.events, -1.0) for each in samples.backgrounds.values()]
        for name, layout in _validation_layouts(job.config):
            try:
                estimate = self.predict(job, perturbed(replace(inputs, data=_within(samples.data, layout))), layout)
            except InputError as error:
                raise InputError(f"validation.regions.{name}: {error}") from error
            observed = _within(concatenate([samples.data, *known]), layout, name)
            yield Closure(name, estimate.predictions[name], observed, self.tests_yield(layout, job.config.grid))

    def _simulation_closure(self, job: "Job", samples: Samples) -> Iterator[Closure]:
        """Take the simulation for data, and predict its signal regions from its control regions."""
        wanted = job.config.validation.simulation
        if samples.simulation is not None and (not self.uses_simulation if wanted is None else wanted):
            regions, events = job.config.grid, without_varied_weights(samples.simulation)
            try:
                estimate = self.predict(job, Samples(_within(events, regions)), regions)
            except InputError as error:
                raise InputError(f"In the closure test that takes the simulation for data: {error}") from error
            for name, prediction in estimate.predictions.items():
                label = ("the signal region" if name == "signal" else name) + " in simulation"
                yield Closure(label, prediction, _within(events, regions, name))

    def _injected(self, job: "Job", samples: Samples, signal: str) -> Estimate:
        """Estimate again, with a signal among the data."""
        regions, events = job.config.grid, samples.signals[signal]
        added = scaled(_within(events, regions), job.config.validation.injection[signal])
        spoilt = replace(samples, data=concatenate([samples.data, added]), signals={signal: events})
        return with_systematics(self.predict(job, perturbed(spoilt), regions), spoilt)


def _validation_layouts(settings: AnalysisSettings) -> Iterator[tuple[str, Regions]]:
    """For each of the user's validation regions, the grid with that as its signal region."""
    grid = settings.grid
    for name, cells in settings.validation.regions.items():
        chosen = grid.select(cells)
        if blind := set(chosen) - set(grid.control):
            raise InputError(f"validation.regions.{name} holds {grid.label(min(blind))}, which is blind.")
        yield name, replace(grid, signal={name: chosen}, excluded=grid.blind)


def _within(table: Columns, regions: Regions, signal: str | None = None) -> Columns:
    """The events of the control regions, or of one signal region."""
    return in_cells(table, regions, regions.control if signal is None else regions.signal[signal])
