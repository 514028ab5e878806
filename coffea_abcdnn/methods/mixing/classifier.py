"""A classifier of signal against the training set of mixed events."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Columns, length, matrix
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.mixer import Mixer
from coffea_abcdnn.hemispheres.pairs import as_pairs
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import HASH, SCORE, Analysis, Mapper, by_hash, share_of
from coffea_abcdnn.methods.mixing.scheme import Scheme
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.mixing.trees import exported

__all__ = ["ClassifierRecipe", "half", "mixed_sets", "train"]

_RECIPIENTS = 50_000
_SETS = ("training", "validation")
_SEED = 2 << 40


@dataclass(frozen=True)
class ClassifierRecipe:
    """What to train.

    Args:
        inputs: The columns that the classifier takes.
        signal: The name of the signal to train against.
        model: Makes an untrained classifier with scikit-learn's `fit` and `predict_proba`. By default, boosted trees.
    """

    inputs: tuple[str, ...]
    signal: str
    model: Callable[[], Any] | None = None

    @classmethod
    def of(
        cls, settings: MixingSettings, signals: Sequence[str], aliases: Mapping[str, str]
    ) -> "ClassifierRecipe | None":
        """As the `settings` ask, against one of the `signals`, which may be named by one of its samples' `aliases`."""
        if (wanted := settings.classifier) is None:
            return None
        if not signals:
            raise InputError("The classifier needs a sample with `role: signal` to train against.")
        signal = wanted.signal or signals[0]
        if (signal := signal if signal in signals else aliases.get(signal, signal)) not in signals:
            raise InputError(f"The classifier's signal {signal!r} is no signal sample. {suggest(signal, signals)}")
        if SCORE in wanted.inputs:
            raise InputError(f"{SCORE!r} is the classifier's output, so it cannot be one of its inputs.")
        return cls(tuple(wanted.inputs), signal)


def half(signal: Sharded, *, seen: bool) -> Hemispheres:
    """The half of a `signal` that the classifier has `seen`, or the other, which is for the fit."""
    events = signal.load()
    rows = share_of(events, 0.5, _SEED)
    return events.take(rows if seen else np.delete(np.arange(len(events)), rows))


def mixed_sets(scheme: Scheme, analysis: Analysis, map: Mapper) -> list[Columns]:
    """The training and the validation set of a `scheme`. The former shares no neighbour with the prediction."""
    library = scheme.recipients if scheme.library is None else scheme.library
    work = partial(_mixed_sets, library, analysis, _RECIPIENTS / len(scheme.recipients))
    done = list(map(work, list(scheme.recipients.batches()), "Mixing the training set"))
    return [by_hash(tables) for tables in zip(*done, strict=True)]


def train(
    recipe: ClassifierRecipe, analysis: Analysis, signals: list[Columns], mixed: list[Columns], seed: int
) -> tuple[Analysis, float]:
    """Train the classifier.

    Args:
        recipe: What to train.
        analysis: The analysis without it.
        signals: The signal's half to train on, and the other.
        mixed: The training and the validation set.
        seed: Of the default model.

    Returns:
        The analysis with the classifier, and its ROC area on the validation set and the unseen signal.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score

    if recipe.model is None:
        model = HistGradientBoostingClassifier(
            learning_rate=0.2,
            max_iter=50,
            max_leaf_nodes=12,
            min_samples_leaf=100,
            early_stopping=False,
            random_state=seed,
        )
    elif not all(hasattr(model := recipe.model(), method) for method in ("fit", "predict_proba")):
        raise InputError("The processor's `classifier()` must return a model with `fit` and `predict_proba`.")
    (x, y, weight), (x_test, y_test, weight_test) = (
        _labelled(*pair, recipe.inputs) for pair in zip(mixed, signals, strict=True)
    )
    model.fit(x, y, sample_weight=weight)
    model = exported(model, recipe.inputs, x[:: 1 + len(x) // 5000]) or model
    area = roc_auc_score(y_test, model.predict_proba(x_test)[:, 1], sample_weight=weight_test)
    return replace(analysis, classifier=model, inputs=recipe.inputs), float(area)


def _labelled(mixed: Columns, signal: Columns, inputs: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """Both classes with the same total weight. Few models take negative weights, so these lose their sign."""
    if not length(mixed) or not length(signal):
        raise InputError(f"Too few {'signal' if length(mixed) else 'mixed'} events are selected to train a classifier.")
    tables, total = (mixed, signal), length(mixed) + length(signal)
    weights = [np.abs(table[WEIGHT]) * (total / 2 / np.abs(table[WEIGHT]).sum()) for table in tables]
    labels = np.repeat([0, 1], [length(table) for table in tables])
    # Single precision, lest the last digit of a sum change a tree.
    return (
        np.concatenate([matrix(table, inputs) for table in tables]),
        labels,
        np.concatenate(weights).astype(np.float32),
    )


def _mixed_sets(donors: Sharded, analysis: Analysis, share: float, batch: Sharded) -> list[Columns]:
    events = batch.load()
    events = events.take(share_of(events, share, _SEED))
    mixer, tables = Mixer(events, donors.library, 10, boost=analysis.boost), []
    for pairs in (as_pairs(name) for name in _SETS):
        rows, table = analysis.observe(mixer.every(pairs).events)
        tables.append({**table, HASH: np.tile(events.keys.hashes, len(pairs))[rows]})
    return tables
