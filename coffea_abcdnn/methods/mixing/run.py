"""`method: mixing` in a run: from the config and the processor to the method's own inputs, and back."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import Array, Columns, take, varied_weight, without_varied_weights
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.nuisance import SIDES
from coffea_abcdnn.core.variations import Variations
from coffea_abcdnn.extraction.blinding import Opening
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.processes import check_systematics, joined_process
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.extraction.selection import category_index
from coffea_abcdnn.extraction.shipping import user_errors
from coffea_abcdnn.hemispheres.matching import VARIABLES, Matching
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.binning import binnings
from coffea_abcdnn.methods.mixing.analysis import SCORE, Analysis
from coffea_abcdnn.methods.mixing.category import Plan
from coffea_abcdnn.methods.mixing.classifier import ClassifierRecipe
from coffea_abcdnn.methods.mixing.estimate import Extras, predict
from coffea_abcdnn.methods.mixing.samples import MixingSamples, Process, Simulated
from coffea_abcdnn.methods.mixing.scheme import Scheme
from coffea_abcdnn.methods.mixing.secrecy import Secret
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.mixing.splitting import DatasetKey, split_datasets
from coffea_abcdnn.methods.mixing.windows import WINDOW
from coffea_abcdnn.methods.mixing.writing import write_application_set
from coffea_abcdnn.methods.protocol import Outcome

__all__ = ["matching_of", "run"]

_PROBED_EVENTS = 2000


def run(job: Job, method: MixingSettings) -> Outcome:
    """Run the `method` on the samples of a `job`."""
    config = job.config
    _check_parts(job.datasets)
    recipe, matching = _recipe(job, method), matching_of(job.processor, method)
    names = tuple(name for name in dict.fromkeys([*config.features, *method.columns]) if name != SCORE or not recipe)
    weight_columns = {
        key: name for at, each in config.systematics.items() for key, name in each.weight_columns(at).items()
    }
    columns = partial(_columns, job.processor, names, weight_columns, tuple(config.categories))
    analysis = Analysis(partial(columns, None), method.windows, matching, method.boost, config.drop_invalid)
    if method.write and job.shared_folder(None) is None:
        raise InputError("To `write` mixed events on this cluster, name an `execution.storage` that workers can reach.")

    split, cutflow = split_datasets(job, matching)
    _check_systematics(job, split, analysis, names)
    state = (
        method.model_copy(update={"replicas": 0, "write": None}),
        (
            names,
            config.observable,
            config.categories,
            config.systematics,
            config.drop_invalid,
            config.unblind,
            config.seed,
        ),
        [(each.checksum, each.weight) for each in split.values()],
        method.write is None,
    )
    plan = Plan(
        method,
        tuple(sorted(config.features, key=lambda name: name != config.observable)),
        partial(binnings, config),
        config.seed,
        not config.unblind,
        job.pool.map,
        lambda key, compute: job.checkpoint((state, key), compute),
        job.steps.finish,
    )
    categories = {
        name: partial(replace, columns=partial(columns, number)) for number, name in enumerate(config.categories)
    }
    tests = config.validation
    extras = Extras(
        recipe, categories, _opened(job, method), tests.injection, _numbered(job.datasets), tests.pseudo_data_sets
    )
    samples = _samples(job, split)
    outcome = predict(samples, analysis, plan, extras)
    files, record = dict(outcome.files), dict[str, Any](cutflow=cutflow)
    if method.write:
        written, listed = _write(job, outcome.scheme, method.write, None if config.unblind else Secret.of(samples.data))
        files, record = files | written, record | {"mixed_files": listed}
    return Outcome(outcome.categories, None, record, files, method.windows.columns)


def _columns(
    processor: UserProcessor,
    names: tuple[str, ...],
    weight_columns: Mapping[str, str],
    categories: tuple[str, ...],
    category: int | None,
    events: ak.Array,
) -> tuple[Array, Columns]:
    """The processor's columns, for the events of one `category` or of all."""
    rows, table = processor.columns(events, [*names, *categories], weight_columns=weight_columns)
    table = without_varied_weights(table) if "donor1" in events.fields else table
    if category is not None:
        chosen = category_index(table, categories, np.ones(len(rows), bool)) == category
        rows, table = rows[chosen], take(table, chosen)
    return rows, {name: values for name, values in table.items() if name in names or name not in categories}


def _samples(job: Job, split: Mapping[DatasetKey, Sharded]) -> MixingSamples:
    def grouped(role: str, *, parts: bool = False) -> dict[str, list[Dataset]]:
        groups: dict[str, list[Dataset]] = {}
        for dataset in job.datasets:
            if dataset.role == role and bool(dataset.settings.part_of) == parts and len(split[dataset.key]):
                groups.setdefault(dataset.process, []).append(dataset)
        return groups

    def joined(role: str) -> dict[str, Sharded]:
        return {name: Sharded.joined(split[each.key] for each in group) for name, group in grouped(role).items()}

    def simulated(datasets: Sequence[Dataset]) -> Simulated:
        nominal = {each.key: split[each.key] for each in datasets}
        shifted = {key: each for key, each in split.items() if key[2] and (*key[:2], None) in nominal}
        return Simulated(dict(nominal.items()), dict(shifted.items()), partial(_joined, job, datasets))

    def processes(role: str) -> dict[str, Process]:
        parts = {name: simulated(group) for name, group in grouped("recipients", parts=True).items()}
        return {
            name: Process(simulated(group), parts.get(name), group[0].settings.uncertainty)
            for name, group in grouped(role).items()
        }

    signals, backgrounds = processes("signal"), processes("background")
    if both := signals.keys() & backgrounds.keys():
        raise InputError(f"{min(both)!r} is the name of both a background and a signal hypothesis.")
    data, recipients, stand_in = (
        Sharded.joined(joined(each).values()) for each in ("data", "recipients", "pseudo_data")
    )
    return MixingSamples(
        data, recipients or None, joined("validation"), signals, backgrounds, joined("simulation"), stand_in or None
    )


def _joined(job: Job, datasets: Sequence[Dataset], tables: Mapping[Any, Columns]) -> tuple[Columns, Variations]:
    return joined_process(datasets, {key: dict(table) for key, table in tables.items()}, job.config)


def _check_parts(datasets: Sequence[Dataset]) -> None:
    known = [each.process for each in datasets if each.role in ("signal", "background")]
    for part in (each for each in datasets if each.settings.part_of):
        if part.process not in known:
            hint = suggest(part.process, known)
            raise InputError(f"{part.sample!r} is `part_of` {part.process!r}, which is no signal or background. {hint}")
        if not any(each.role == "recipients" and not each.settings.part_of for each in datasets):
            raise InputError(f"{part.sample!r} is a part of the recipients, but no sample holds the recorded ones.")


def _check_systematics(job: Job, split: Mapping[DatasetKey, Sharded], analysis: Analysis, names: Sequence[str]) -> None:
    """Try them on the first events of each simulated dataset, so that a mistake shows before any mixing."""
    if not job.config.systematics:
        return
    plain = replace(analysis, windows=analysis.windows.on(names))
    datasets, tables = [each for each in job.datasets if each.simulated], {}
    for dataset in (*datasets, *job.shifted_datasets):
        events = split[dataset.key].shards[0].load()
        table = tables[dataset.key] = plain.tabulate(events.take(np.arange(min(len(events), _PROBED_EVENTS))))[1]
        for name, systematic in dataset.systematics.items():
            for side, column in zip(SIDES, systematic.weight or (), strict=False):
                if varied_weight(name + side) not in table:
                    raise InputError(f"systematics.{name}: the processor returns no {column!r} for {dataset.name!r}.")
    check_systematics(datasets, tables, job.config)


def _numbered(datasets: Sequence[Dataset]) -> set[str]:
    """The recorded samples that have real event numbers, if the data have. They are named as in `others`."""
    recorded = [each for each in datasets if not each.metadata["isMC"] and any(file.identity for file in each.files)]
    names = {
        each.role if each.role in ("recipients", "pseudo_data") else each.process
        for each in recorded
        if each.role != "data"
    }
    return names if any(each.role == "data" for each in recorded) else set()


def _opened(job: Job, method: MixingSettings) -> Callable[[Columns], Array] | None:
    if (opening := Opening.of(job.config, job.observables)) is None:
        return None
    windows, part = list(method.windows.ranges), job.config.unblind_part
    numbers = [windows.index(name) for name in (part and part.regions) or windows]
    return lambda table: opening.chosen(table) & np.isin(table[WINDOW], numbers)


def _write(job: Job, scheme: Scheme, ending: str, secret: Secret | None) -> tuple[dict[str, bytes], list[str]]:
    """The files for the output folder, and the list of all. In a storage, each run has a folder of its own."""
    folder = f"{job.storage}/mixed-{uuid.uuid4().hex[:12]}" if job.storage else job.shared_folder("mixed")
    urls = write_application_set(scheme, f"{folder}/application_{{}}.{ending}", secret, job.pool.map)
    files = {} if job.storage else {f"mixed/{PurePosixPath(url).name}": storage.read_bytes(url) for url in urls}
    return files, list(files) or urls


def _recipe(job: Job, method: MixingSettings) -> ClassifierRecipe | None:
    own = _Method(job.processor, "classifier") if hasattr(job.processor.instance, "classifier") else None
    hypotheses = {
        each.sample: each.process for each in job.datasets if each.role == "signal" and not each.settings.scan
    }
    signals = [each.process for each in job.datasets if each.role == "signal"]
    recipe = ClassifierRecipe.of(method, signals, hypotheses)
    return recipe and replace(recipe, model=own)


def matching_of(processor: UserProcessor, method: MixingSettings) -> Matching:
    def variable(name: str) -> str | Callable[..., Any]:
        return _Method(processor, name) if name not in VARIABLES and hasattr(processor.instance, name) else name

    variables = None if method.variables is None else [variable(name) for name in method.variables]
    return Matching(method.matching, variables)


class _Method:
    """A method of the user's processor, which travels to workers as the processor does."""

    def __init__(self, processor: UserProcessor, name: str) -> None:
        self._processor, self.__name__ = processor, name

    def __call__(self, *arguments: Any) -> Any:
        with user_errors(f"The processor's {self.__name__} failed"):
            return getattr(self._processor.instance, self.__name__)(*arguments)
