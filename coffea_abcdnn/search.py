"""Several results in one fit: the categories of a run, or separate runs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coffea_abcdnn import storage
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.prediction import Axis
from coffea_abcdnn.core.template import Binning, Observable
from coffea_abcdnn.fit.inputs import FitInputs
from coffea_abcdnn.report.refitting import replacing_fit
from coffea_abcdnn.result import CATEGORIES, Result
from coffea_abcdnn.validation.assessment import Label
from coffea_abcdnn.validation.verdict import VERDICTS

if TYPE_CHECKING:
    from rich.console import RenderableType

__all__ = ["Search", "combine", "load_run", "stage_combination"]

_SUMMARY = "summary.json"


@dataclass(frozen=True, repr=False, eq=False)
class Search:
    """The result of a run with categories. `search["central"]` is one category's `Result`.

    Attributes:
        name: The run's name.
        results: Each category's result, by its name.
        record: Further content of summary.json, such as the config and the cutflow.
    """

    name: str
    results: Mapping[str, Result]
    record: Mapping[str, Any]

    @classmethod
    def load(cls, folder: storage.Location) -> "Search":
        """Read the output of a run with categories.

        Args:
            folder: Its folder.

        Returns:
            The search.
        """
        saved = storage.read_json(f"{os.fspath(folder)}/{_SUMMARY}", "summary")
        if CATEGORIES not in saved:
            raise InputError(f"{folder} has no categories. Use Result.load.")
        results = {name: Result.load(f"{os.fspath(folder)}/{cls.folder_of(name)}") for name in saved[CATEGORIES]}
        search = cls(saved["name"], results, {})
        derived = {"format", "format_version", *search.summary()}
        return replace(search, record={key: value for key, value in saved.items() if key not in derived})

    @staticmethod
    def folder_of(category: str) -> str:
        """Say where a category's outputs are.

        Args:
            category: Its name.

        Returns:
            The path within the run's folder.
        """
        return f"{CATEGORIES}/{storage.file_name(category)}"

    def __getitem__(self, category: str) -> Result:
        if category not in self.results:
            raise InputError(f"There is no category {category!r}. {suggest(category, self.results)}")
        return self.results[category]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    @property
    def passed(self) -> bool | None:
        """False if any category fails its validation, and otherwise None if any has none."""
        verdicts = {result.passed for result in self.results.values()}
        return False if False in verdicts else None if None in verdicts else True

    @property
    def blind(self) -> bool:
        """Whether the data of the signal regions are hidden."""
        return all(result.blind for result in self.results.values())

    def fit_inputs(self, observable: Observable | Binning | None = None, axis: Axis = None) -> FitInputs:
        """Make the templates of a fit.

        Args:
            observable: As for `Result.hist`. By default the run's fit observable.
            axis: As for `Result.hist`.

        Returns:
            A channel for each category, era and signal region.
        """
        parts = [result.fit_inputs(observable, axis) for result in self.results.values()]
        return FitInputs.joined(parts, parts[0].label)

    def summary(self) -> dict[str, Any]:
        """Collect the numbers.

        Returns:
            The contents of summary.json. Each category's own has its tests and uncertainties.
        """
        own = {name: result.summary() for name, result in self.results.items()}
        verdict = VERDICTS[self.passed]
        explanation = " ".join(f"{name}: {each['validation']['explanation']}" for name, each in own.items())
        return {
            "name": self.name,
            "blind": self.blind,
            "validation": {"verdict": verdict, "passed": self.passed, "explanation": explanation},
            CATEGORIES: {
                name: {"folder": self.folder_of(name), "yield": each["yield"], "verdict": each["validation"]["verdict"]}
                for name, each in own.items()
            },
            **self.fit_inputs().summary(),
            **self.record,
        }

    def write_fit(
        self, folder: str | os.PathLike[str], observable: Observable | Binning | None = None, axis: Axis = None
    ) -> None:
        """Write a datacard, its shapes and a workspace with all channels, for each signal hypothesis.

        Args:
            folder: A local folder. Other files in it are left alone, and an edited output is kept under a new name.
            observable: As for `Result.hist`. By default the run's fit observable.
            axis: As for `Result.hist`.
        """
        combine([self], folder, observable, axis)

    def stage(self, folder: Path) -> None:
        """Write all outputs, for the caller to publish.

        Args:
            folder: An empty folder.
        """
        from coffea_abcdnn.report.overview import write_overview

        for name, result in self.results.items():
            result.stage(folder / self.folder_of(name), fit=False)
        self.fit_inputs().linked([f"{self.folder_of(name)}/report.html" for name in self.results]).stage(folder / "fit")
        storage.write_json(folder / _SUMMARY, self.summary(), "summary")
        write_overview(folder, self.name)

    def __repr__(self) -> str:
        return f"<Search {self.name!r}: {', '.join(map(repr, self.results.values()))}>"

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.rule import Rule
        from rich.text import Text

        return Group(*(part for name, result in self.results.items() for part in (Rule(Text(name)), result)))


def load_run(folder: storage.Location) -> Result | Search:
    """The output of a run, with categories or without."""
    has_summary = storage.exists(summary := f"{os.fspath(folder)}/{_SUMMARY}")
    return (
        Search.load(folder)
        if has_summary and CATEGORIES in storage.read_json(summary, "summary")
        else Result.load(folder)
    )


def combine(
    results: Sequence[Result | Search],
    folder: str | os.PathLike[str],
    observable: Observable | Binning | None = None,
    axis: Axis = None,
) -> None:
    """Write one datacard and one workspace for several runs, such as years or channels.

    Signals, backgrounds and systematics are matched by name. Runs with the same method and observable share the
    parameters of that method's bias, and each keeps its statistical ones. Runs of the same name are numbered.

    Args:
        results: The runs' results.
        folder: A local folder. Other files in it are left alone, and an edited output is kept under a new name.
        observable: As for `Result.hist`. By default each run's fit observable.
        axis: As for `Result.hist`.
    """
    with replacing_fit(folder) as staging:
        stage_combination(results, staging, observable, axis)


def stage_combination(
    results: Sequence[Result | Search],
    folder: Path,
    observable: Observable | Binning | None = None,
    axis: Axis = None,
    reports: Sequence[str] = (),
) -> None:
    """As `combine`, into an empty `folder` that the caller publishes. `reports` are links to the results' own."""
    if not results:
        raise InputError("Give at least one result to combine.")
    parts = [result.fit_inputs(observable, axis) for result in results]
    parts = [part.linked([link] * len(part.verdicts)) for part, link in zip(parts, reports, strict=False)] or parts
    labels = [part.label for part in parts]
    shared = {
        key: getattr(labels[0], key) for key in ("experiment", "energy") if len({getattr(e, key) for e in labels}) == 1
    }
    # Separate runs may be other years, or other events of the same year: their luminosity cannot be told.
    FitInputs.joined(parts, labels[0] if len(parts) == 1 else Label(**shared)).stage(folder)
