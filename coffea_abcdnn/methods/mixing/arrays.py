"""The whole method on events in memory, with no config."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import awkward as ak
import numpy as np
from pydantic import ValidationError

from coffea_abcdnn.config.reading import explain
from coffea_abcdnn.core.columns import length
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.matching import VARIABLES, Matching
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import SCORE, Analysis
from coffea_abcdnn.methods.mixing.category import Plan
from coffea_abcdnn.methods.mixing.classifier import ClassifierRecipe
from coffea_abcdnn.methods.mixing.estimate import Extras, predict
from coffea_abcdnn.methods.mixing.samples import MixingSamples, Process, Simulated
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.protocol import CategoryOutcome

__all__ = ["estimate_mixing"]


def estimate_mixing(
    data: Hemispheres,
    process: Callable[[ak.Array], Mapping[str, Any]],
    binnings: Mapping[str, Binning],
    settings: Mapping[str, Any],
    *,
    recipients: Hemispheres | None = None,
    validation: Mapping[str, Hemispheres] | None = None,
    signals: Mapping[str, Hemispheres] | None = None,
    backgrounds: Mapping[str, Hemispheres] | None = None,
    parts: Mapping[str, Hemispheres] | None = None,
    uncertainties: Mapping[str, float] | None = None,
    seed: int = 0,
    unblind: bool = False,
) -> CategoryOutcome:
    """Predict the signal windows by hemisphere mixing.

    Args:
        data: The data, as `Hemispheres.from_jets` splits them.
        process: From recorded or mixed events to their columns, as a processor's method of this name.
        binnings: The bins of each feature, by its column. The first is the one to fit.
        settings: The keys of a config's `method`, but for `write` and the matching, which `from_jets` has chosen.
        recipients: Other events to make the prediction from, such as data with three tags.
        validation: By name, samples that are mixed with themselves and are not blind.
        signals: By name, weighted as they would appear in the data at μ = 1.
        backgrounds: By name, the well-known ones, which are subtracted.
        parts: By the name of a signal or a background, that process among the `recipients`.
        uncertainties: By the name of a background, the relative uncertainty of its normalisation.
        seed: Of the classifier and the replicas.
        unblind: Whether to return the windows' data as `observed`.

    Returns:
        The `estimate`, and the `samples`, `binnings` and `observed` data that `Result.build` takes with it.
    """
    try:
        method = MixingSettings.model_validate(settings)
    except ValidationError as error:
        raise explain(error, "The settings") from None
    if unused := method.model_fields_set & {"write", "matching", "variables"}:
        raise InputError(f"`{min(unused)}` is for a run. Use `Hemispheres.from_jets` and `write_events` here.")
    signals, backgrounds, parts, uncertainties = signals or {}, backgrounds or {}, parts or {}, uncertainties or {}
    takers = {*signals, *backgrounds} if recipients else set()
    if stray := (parts.keys() - takers) | (uncertainties.keys() - backgrounds.keys()):
        raise InputError(f"{min(stray)!r} is no process that `parts` or `uncertainties` can name with these samples.")
    if method.replica_count and not set(data.keys.variables) <= set(VARIABLES):
        raise InputError("Replicas would need your own matching functions again. Set `replicas` to 0, or use a config.")

    def processes(given: Mapping[str, Hemispheres]) -> dict[str, Process]:
        return {
            name: Process(
                _simulated(each), _simulated(parts[name]) if name in parts else None, uncertainties.get(name, 0)
            )
            for name, each in given.items()
        }

    samples = MixingSamples(
        Sharded.of(data),
        Sharded.of(recipients) if recipients else None,
        {name: Sharded.of(each) for name, each in (validation or {}).items()},
        processes(signals),
        processes(backgrounds),
    )
    recipe = ClassifierRecipe.of(method, list(signals), {})
    names = [name for name in dict.fromkeys([*binnings, *method.columns]) if name != SCORE or not recipe]
    matching = Matching(data.keys.matching, data.keys.variables if method.replica_count else None)
    analysis = Analysis(partial(UserProcessor(process).columns, names=names), method.windows, matching, method.boost)
    plan = Plan(method, tuple(binnings), lambda *_: binnings, seed, not unblind)
    extras = Extras(recipe, opened=(lambda table: np.ones(length(table), bool)) if unblind else None)
    return predict(samples, analysis, plan, extras).categories[""]


def _simulated(events: Hemispheres) -> Simulated:
    return Simulated({"": Sharded.of(events)})
