"""The public calls that the command line wraps."""

import os
import platform
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.grid import extract_grid
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.pool import open_pool
from coffea_abcdnn.extraction.processes import signal_descriptions
from coffea_abcdnn.extraction.steps import StepFinished
from coffea_abcdnn.methods import Outcome
from coffea_abcdnn.storage import Location, write_json
from coffea_abcdnn.storage.publishing import OutputFolder, open_output
from coffea_abcdnn.workflow.config import Config, ConfigLike

if TYPE_CHECKING:
    from coffea_abcdnn.methods.abcdnn.model import Model

__all__ = ["apply_model", "combine_runs", "extract", "run", "run_steps"]

_LIBRARIES = ("coffea_abcdnn", "coffea", "awkward", "uproot", "numpy", "scipy", "numba", "torch", "hist", "pyhf")
_OPENED = "unblinded_part"


def run(
    config: ConfigLike, output: Location, *, client: Any = None, step: str | None = None, fresh: bool = False
) -> Any:
    """Run a config, and write its results.

    An unfinished run into the same folder is resumed. After a finished one the files are read again, and an estimate
    is reused only if the events and the settings are the same.

    Args:
        config: A YAML file, or a mapping of the same keys.
        output: A local folder: a new or empty one, or an earlier run's.
        client: A `distributed.Client` to work on, in place of the config's executor.
        step: The step to stop after, such as "extract".
        fresh: Whether to reuse nothing.

    Returns:
        A `Result`; a `Search` if the config has categories; or None if it stopped after a `step`.
    """
    return run_steps(Config.load(config), output, client=client, step=step, fresh=fresh)


def run_steps(
    config: Config,
    output: Location,
    *,
    client: Any = None,
    step: str | None = None,
    fresh: bool = False,
    collected: Sequence[tuple[Chunk, Any]] | None = None,
) -> Any:
    """As `run`. With `collected`, from what a `Collector` has read."""
    if step not in (None, *(steps := (*config.method.steps, "report"))):
        raise InputError(f"There is no step {step!r}. {suggest(str(step), steps)}")
    config.method.check_used(config)
    last = None if step == "report" else step
    try:
        with (
            open_output(output, "run") as folder,
            open_pool(config.execution, client) as pool,
            Job(config, pool, folder.work, last, fresh=fresh, collected=collected) as job,
        ):
            _check_signal_names(job)
            outcome = config.method.run(job)
            if last:
                raise InputError(f"This config has no step {step!r}.")
            return _report(config, job, outcome, folder)
    except StepFinished:
        return None


def extract(config: ConfigLike, *, client: Any = None) -> Samples:
    """Read a config's samples into tables.

    Args:
        config: A YAML file, or a mapping of the same keys. It needs `regions`.
        client: A `distributed.Client` to work on, in place of the config's executor.

    Returns:
        The tables. `data` holds the control regions alone. With `eras` or `categories`, the columns `era_index` and
        `category_index` number them in the config's order.
    """
    config = Config.load(config)
    with open_pool(config.execution, client) as pool, Job(config, pool) as job:
        return extract_grid(job).samples


def apply_model(
    config: ConfigLike, model: "Model", output: Location, *, client: Any = None
) -> dict[str, dict[str, str]]:
    """Write a trained model's friend files for a config's simulation and its shifted copies.

    Args:
        config: A YAML file, or a mapping of the same keys.
        model: The model to apply.
        output: A local folder: a new or empty one, or that of an earlier call.
        client: A `distributed.Client` to work on, in place of the config's executor.

    Returns:
        Each input file's friend, by sample, as friends.json in `output` lists them.
    """
    from coffea_abcdnn.methods.abcdnn.friends import write_friends

    config = Config.load(config)
    with (
        open_output(output, "friends") as folder,
        open_pool(config.execution, client) as pool,
        Job(config, pool, folder.work) as job,
    ):
        listed, files = write_friends(job, model)
        if not listed:
            raise InputError("No sample has `role: simulation`, so there is nothing to apply the model to.")
        with folder.publishing() as staging:
            _stage(files, staging)
            write_json(staging / "friends.json", {"friends": _without_secrets(listed)}, "friends")
    return listed


def combine_runs(runs: Iterable[Location], output: Location) -> None:
    """Write one fit and its report for the folders of several `runs`, as `combine` does."""
    from coffea_abcdnn.report.overview import write_overview
    from coffea_abcdnn.search import load_run, stage_combination

    places = [Path(folder).resolve() for folder in runs]
    results = list(map(load_run, places))
    with open_output(output, "combination") as folder, folder.publishing() as staging:
        reports = [Path(os.path.relpath(place / "report.html", folder.folder)).as_posix() for place in places]
        stage_combination(results, staging, reports=reports)
        write_overview(staging, "Combination")


def _check_signal_names(job: Job) -> None:
    """Refuse a setting that names no signal, before any event is read."""
    given = {
        "figures.signals": job.config.figures.signals or (),
        "validation.injection": job.config.validation.injection,
    }
    for key, names in given.items():
        for name in names:
            if name not in (known := {dataset.process for dataset in job.datasets if dataset.role == "signal"}):
                raise InputError(f"{key}: there is no signal {name!r}. {suggest(name, known)}")


def _report(config: Config, job: Job, outcome: Outcome, output: OutputFolder) -> Any:
    from coffea_abcdnn.result import SAVED
    from coffea_abcdnn.search import Search
    from coffea_abcdnn.workflow.results import assemble

    record = {
        "method": config.method.name,
        "config": config.record(),
        "inputs": _inputs(job),
        "versions": {"python": platform.python_version(), **_versions()},
        "signals": signal_descriptions(job.datasets),
        **outcome.record,
    }
    categories = {
        name: replace(each, record=_without_secrets(each.record)) for name, each in outcome.categories.items()
    }
    result, opened = assemble(job, replace(outcome, categories=categories), _without_secrets(record))
    with output.publishing() as staging:
        result.stage(staging)
        if opened is not None:
            opened.stage(staging / _OPENED)
        _stage(outcome.files, staging)
        for name, each in categories.items():
            _stage(each.files, staging / Search.folder_of(name) if name else staging)
    saved = [output.folder / (Search.folder_of(name) if name else "") / SAVED for name in categories]
    job.steps.compact(saved)
    job.steps.mark_redone()
    job.steps.finish("report")
    return result


def _versions() -> dict[str, str]:
    """Of those libraries that are installed. Only ABCDnn needs torch."""
    return {name: found.version for name in _LIBRARIES for found in list(distributions(name=name))[:1]}


def _without_secrets(value: Any) -> Any:
    """Reports get passed around, and a URL's login or query may hold a token."""
    if isinstance(value, str):
        return re.sub(r"://([^/@\s]*@)?([^?\s]*)(\?\S*)?", r"://\2", value)
    if isinstance(value, Mapping):
        return {_without_secrets(key): _without_secrets(item) for key, item in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value


def _stage(files: Mapping[str, bytes | Path], staging: Path) -> None:
    for name, content in files.items():
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, staging / name)
        else:
            (staging / name).write_bytes(content)


def _inputs(job: Job) -> dict[str, list[str]]:
    inputs: dict[str, list[str]] = {}
    for dataset in job.datasets:
        inputs.setdefault(dataset.sample, []).extend(dict.fromkeys(file.url for file in dataset.read_files))
    return inputs
