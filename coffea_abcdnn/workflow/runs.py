"""The public calls that the command line wraps."""

import platform
import re
import shutil
from collections.abc import Iterable, Mapping
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from coffea_abcdnn.config import Config, ConfigLike
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.extraction.pool import open_pool
from coffea_abcdnn.storage import Location, write_json
from coffea_abcdnn.storage.publishing import OutputFolder, open_output
from coffea_abcdnn.workflow.extraction import extract_samples
from coffea_abcdnn.workflow.friends import write_friends
from coffea_abcdnn.workflow.job import Job, Outcome, StepFinished

if TYPE_CHECKING:
    from coffea_abcdnn.methods.abcdnn.model import Model
    from coffea_abcdnn.result import Result

__all__ = ["apply_model", "combine_runs", "extract", "run"]

_LIBRARIES = ("coffea_abcdnn", "coffea", "awkward", "uproot", "numpy", "scipy", "numba", "torch", "hist", "pyhf")


@overload
def run(config: ConfigLike, output: Location, *, client: Any = ..., fresh: bool = ...) -> "Result": ...
@overload
def run(
    config: ConfigLike, output: Location, *, client: Any = ..., step: str | None, fresh: bool = ...
) -> "Result | None": ...
def run(
    config: ConfigLike, output: Location, *, client: Any = None, step: str | None = None, fresh: bool = False
) -> "Result | None":
    """Run a config, from a YAML file or a dict, and write its results into the folder `output`.

    Steps that an earlier run into that folder finished are reused, unless `fresh`. `client` is a
    `distributed.Client` to work on. With `step`, it stops after that one and returns None.
    """
    config = Config.load(config)
    method = import_module(f"{__package__}.{'mixing' if config.method.name == 'mixing' else 'grid'}")
    if step not in (None, *(steps := (*method.STEPS, "report"))):
        raise InputError(f"There is no step {step!r}. {suggest(str(step), steps)}")
    with open_output(output, "run") as folder:
        with open_pool(config.execution, client) as pool:
            job = Job(config, pool, folder.work, None if step == "report" else step, fresh=fresh)
            try:
                outcome = method.run(job)
            except StepFinished:
                return None
        if step not in (None, "report"):
            raise InputError(f"This config has no step {step!r}.")
        return _report(job, outcome, folder)


def extract(config: ConfigLike, *, client: Any = None) -> Samples:
    """Read the config's samples into tables. `data` holds the control regions alone."""
    config = Config.load(config)
    with open_pool(config.execution, client) as pool:
        return extract_samples(Job(config, pool)).samples


def apply_model(
    config: ConfigLike, model: "Model", output: Location, *, client: Any = None
) -> dict[str, dict[str, str]]:
    """Write a trained model's friend files for the config's simulation and its shifted copies.

    Returns each input file's friend, by sample, as friends.json in `output` lists them.
    """
    config = Config.load(config)
    with open_output(output, "friends") as folder, open_pool(config.execution, client) as pool:
        job = Job(config, pool, folder.work)
        listed, files = write_friends(job, model)
        if not listed:
            raise InputError("No sample has `role: simulation`, so there is nothing to apply the model to.")
        with folder.publishing() as staging:
            _stage(files, staging)
            write_json(staging / "friends.json", {"friends": _without_secrets(listed)}, "friends")
        job.prune()
    return listed


def combine_runs(runs: Iterable[Location], output: Location) -> None:
    """Write one datacard and workspace, with a channel for each run's signal regions."""
    from coffea_abcdnn.result import Result, combine

    results = [Result.load(Path(folder)) for folder in runs]
    with open_output(output, "combination") as folder, folder.publishing():
        pass
    combine(results, output)


def _report(job: Job, outcome: Outcome, output: OutputFolder) -> "Result":
    from coffea_abcdnn.result import Result

    config = job.config
    record = {
        "method": config.method.name,
        "config": config.record(),
        "inputs": _inputs(job),
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        "cutflow": outcome.cutflow,
        **outcome.record,
    }
    result = Result.build(
        outcome.estimate,
        outcome.samples,
        outcome.regions,
        outcome.binnings,
        observed=outcome.observed,
        observable=config.observable,
        name=config.name,
        record=_without_secrets(record),
    )
    with output.publishing() as staging:
        result.stage(staging)
        _stage(outcome.files, staging)
    job.prune()
    job.finished("report")
    return result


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
        inputs.setdefault(dataset.sample, []).extend(url for url in dataset.trees if url not in dataset.skipped)
    return inputs
