"""A classifier of signal against the training set of mixed events."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Columns, length, matrix
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.pairs import as_pairs
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import Analysis, Mapper, share_of
from coffea_abcdnn.methods.mixing.application import HASH, in_order, tabulate

__all__ = ["Training", "halves", "mixed_sets", "train"]

_RECIPIENTS = 50_000
_SETS = ("training", "validation")
_SEED = 2 << 40


@dataclass(frozen=True)
class Training:
    """`model()` makes an untrained classifier with scikit-learn's `fit` and `predict_proba`."""

    inputs: tuple[str, ...]
    signal: str
    model: Callable[[], Any] | None = None


def halves(signal: Hemispheres) -> tuple[Hemispheres, Hemispheres]:
    """The half to train on, and the half for the fit, which takes the weight of the whole."""
    seen = share_of(signal, 0.5, _SEED)
    rest = signal.take(np.delete(np.arange(len(signal)), seen))
    if not len(seen) or not rest.weight.sum() > 0:
        raise InputError(f"The signal has {len(signal)} events: too few to train a classifier on half of them.")
    return signal.take(seen), replace(rest, weight=rest.weight * (signal.weight.sum() / rest.weight.sum()))


def mixed_sets(recipients: Sharded, donors: Sharded, analysis: Analysis, map: Mapper) -> list[Columns]:
    """The training and validation sets, which share no neighbour's rank with the application set."""
    work = partial(_mixed_sets, donors, analysis, _RECIPIENTS / len(recipients))
    done = list(map(work, list(recipients.batches()), "Mixing the training set"))
    return [in_order(tables) for tables in zip(*done, strict=True)]


def train(
    training: Training, analysis: Analysis, signal: Hemispheres, mixed: list[Columns], seed: int
) -> tuple[Analysis, float]:
    """The analysis with the trained classifier, and its ROC area on the validation set and the unseen signal."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score

    if training.model is None:
        model = HistGradientBoostingClassifier(
            learning_rate=0.2,
            max_iter=50,
            max_leaf_nodes=12,
            min_samples_leaf=100,
            early_stopping=False,
            random_state=seed,
        )
    elif not all(hasattr(model := training.model(), method) for method in ("fit", "predict_proba")):
        raise InputError("The processor's `classifier()` must return a model with `fit` and `predict_proba`.")
    signals = [in_order([tabulate(analysis, half)[1]]) for half in halves(signal)]
    (x, y, weight), (x_test, y_test, weight_test) = (
        _labelled(*pair, training.inputs) for pair in zip(mixed, signals, strict=True)
    )
    model.fit(x, y, sample_weight=weight)
    area = roc_auc_score(y_test, model.predict_proba(x_test)[:, 1], sample_weight=weight_test)
    return replace(analysis, classifier=model, inputs=training.inputs), float(area)


def _labelled(mixed: Columns, signal: Columns, inputs: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """Both classes with the same total weight. Few models take negative weights, so these lose their sign."""
    if not length(mixed) or not length(signal):
        raise InputError(f"The processor selects no {'signal' if length(mixed) else 'mixed'} events to train on.")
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
    mixer, tables = analysis.mixer(events, donors.library, 10), []
    for pairs in (as_pairs(name) for name in _SETS):
        rows, table = analysis.observe(mixer.every(pairs)[0])
        tables.append({**table, HASH: np.tile(events.keys.hashes, len(pairs))[rows]})
    return tables
