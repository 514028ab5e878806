"""The steps of `method: mixing`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from coffea_abcdnn import storage
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.extraction.shipping import user_errors
from coffea_abcdnn.hemispheres.matching import VARIABLES, Matching
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.binning import binnings
from coffea_abcdnn.methods.mixing.analysis import SCORE, Analysis
from coffea_abcdnn.methods.mixing.classifier import Training
from coffea_abcdnn.methods.mixing.estimate import MixingSamples, estimate_mixing
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.mixing.splitting import split_samples
from coffea_abcdnn.methods.protocol import CategoryOutcome, Outcome

__all__ = ["run"]


def run(job: Job, method: MixingSettings) -> Outcome:
    config = job.config
    roles = {dataset.sample: dataset.role for dataset in job.datasets}
    training, matching = _training(job, method, roles), _matching(job.processor, method)
    names = dict.fromkeys([*config.features, *method.signal_region, *(training.inputs if training else ())])
    if training:
        names.pop(SCORE, None)
    columns = partial(job.processor.columns, names=tuple(names))
    analysis = Analysis(columns, method.signal_region, matching, method.boost, config.drop_invalid)
    settings = (list(names), method.model_copy(update={"replicas": 0}), config.drop_invalid)
    folder = job.shared_folder(settings) if method.write else None
    if method.write and folder is None:
        raise InputError("To `write` mixed events on this cluster, name an `execution.storage` that workers can reach.")

    split, cutflow = split_samples(job, matching)

    def of(role: str) -> dict[str, Sharded]:
        return {name: sample for name, sample in split.items() if roles[name] == role}

    def joined(role: str) -> Sharded:
        return Sharded(tuple(part for sample in of(role).values() for part in sample.parts))

    def step(name: str, own: object, compute: Callable[[], Any]) -> Any:
        done.append(own)
        value = job.checkpoint((name, settings, done), compute)
        job.steps.finish(name)
        return value

    done: list[object] = []
    backgrounds = {name: (sample, config.samples[name].uncertainty) for name, sample in of("background").items()}
    outcome = estimate_mixing(
        MixingSamples(joined("data"), joined("recipients") or None, of("validation"), of("signal"), backgrounds),
        analysis,
        partial(binnings, config),
        config.observable,
        training=training,
        replicas=method.replicas,
        seed=config.seed,
        unblind=config.unblind,
        target=folder and f"{folder}/application_{{}}.{method.write}",
        map=job.pool.map,
        step=step,
    )
    files = {f"mixed/{Path(file).name}": storage.read_bytes(file) for file in outcome.files}
    record = {"mixed_files": list(files)} if method.write else {}
    categories = {"": CategoryOutcome(outcome.estimate, outcome.samples, outcome.binnings, outcome.observed)}
    return Outcome(categories, None, {"cutflow": cutflow, **record}, files, tuple(method.signal_region))


def _training(job: Job, method: MixingSettings, roles: dict[str, Any]) -> Training | None:
    if method.classifier is None:
        return None
    signals = [name for name, role in roles.items() if role == "signal"]
    if not signals:
        raise InputError("The classifier needs a sample with `role: signal` to train against.")
    if (signal := method.classifier.signal or signals[0]) not in signals:
        raise InputError(f"The classifier's signal {signal!r} is no signal sample. {suggest(signal, signals)}")
    if SCORE in method.classifier.inputs:
        raise InputError(f"{SCORE!r} is the classifier's output, so it cannot be one of its inputs.")
    own = _Method(job.processor, "classifier") if hasattr(job.processor.instance, "classifier") else None
    return Training(tuple(method.classifier.inputs), signal, own)


def _matching(processor: UserProcessor, method: MixingSettings) -> Matching:
    def variable(name: str) -> str | Callable[..., Any]:
        return _Method(processor, name) if name not in VARIABLES and hasattr(processor.instance, name) else name

    return Matching(
        method.matching, None if method.variables is None else [variable(name) for name in method.variables]
    )


class _Method:
    """A method of the user's processor, which travels to workers as the processor does."""

    def __init__(self, processor: UserProcessor, name: str) -> None:
        self._processor, self.__name__ = processor, name

    def __call__(self, *arguments: Any) -> Any:
        with user_errors(f"The processor's {self.__name__} failed"):
            return getattr(self._processor.instance, self.__name__)(*arguments)
