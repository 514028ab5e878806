"""A trained classifier as plain data, which can be saved and applied to other samples."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import Array, Floats, matrix
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres.compiled import compiled

__all__ = ["CLASSIFIER_FILE", "MixingClassifier", "exported"]

CLASSIFIER_FILE = "classifier.safetensors"
_BLOCK = 256
_KIND = "mixing classifier"


@dataclass(frozen=True)
class MixingClassifier:
    """The classifier of a mixing run: score = 1 / (1 + exp(−offset − slopes · x − Σ leaves)).

    Args:
        inputs: The columns that make x, in order.
        offset: The constant term.
        slopes: The linear terms.
        roots: Each tree's first node.
        nodes: As (nodes, 3): the input that a node cuts on, or −1 for a leaf, and the next node at or below the cut,
            and above it.
        values: Each node's cut, or each leaf's value.
    """

    inputs: tuple[str, ...]
    offset: float
    slopes: Floats
    roots: Array
    nodes: Array
    values: Floats

    @classmethod
    def load(cls, location: storage.Location) -> "MixingClassifier":
        """Read the classifier of a run.

        Args:
            location: The run's output folder, or its classifier.safetensors.

        Returns:
            The classifier.
        """
        path = os.fspath(location)
        path = path if path.endswith(".safetensors") else f"{path}/{CLASSIFIER_FILE}"
        if not storage.exists(path):
            raise InputError(f"There is no {path}. A run saves its classifier if that is the default one or is linear.")
        loaded: MixingClassifier = storage.load(path, _KIND)
        return loaded

    def score(self, columns: Mapping[str, Any]) -> Array:
        """Apply the classifier.

        Args:
            columns: An array for each of the `inputs`, as the processor's `process` returns them.

        Returns:
            The column `score`.
        """
        given = {name: np.asarray(columns[name]) for name in self.inputs if name in columns}
        return self.predict_proba(matrix(given, self.inputs))[:, 1].astype(np.float32)

    def predict_proba(self, x: Floats) -> Floats:
        """As scikit-learn's method of this name.

        Args:
            x: The inputs, as (events, inputs).

        Returns:
            The probabilities of background and of signal, as (events, 2).
        """
        signal = expit(self.offset + x @ self.slopes + _leaves(x, self.roots, self.nodes, self.values))
        return np.stack([1 - signal, signal], axis=1)

    def _content(self) -> bytes:
        return storage.dumps(self, _KIND)


def exported(model: Any, inputs: tuple[str, ...], x: Floats) -> MixingClassifier | None:
    """A linear `model` or scikit-learn's histogram-based trees, if the copy scores the events `x` alike."""
    try:
        trees = [predictor.nodes for (predictor,) in getattr(model, "_predictors", ())]
        offset = float(np.ravel(model._baseline_prediction if trees else model.intercept_)[0])
        slopes = np.zeros(len(inputs)) if trees else np.asarray(model.coef_, np.float64).reshape(len(inputs))
        roots = np.cumsum([0, *map(len, trees)])[:-1]
        nodes, values = [np.zeros((0, 3), np.int64)], [np.zeros(0)]
        for root, tree in zip(roots, trees, strict=True):
            leaf = tree["is_leaf"] > 0
            nodes.append(np.c_[np.where(leaf, -1, tree["feature_idx"]), root + tree["left"], root + tree["right"]])
            values.append(np.where(leaf, tree["value"], tree["num_threshold"]))
    except (AttributeError, ValueError):
        return None
    copy = MixingClassifier(inputs, offset, slopes, roots, np.concatenate(nodes), np.concatenate(values))
    return copy if np.allclose(copy.predict_proba(x), model.predict_proba(x), atol=1e-6) else None


@compiled
def _leaves(x: Floats, roots: Array, nodes: Array, values: Floats) -> Floats:
    """Every cut is made on a block of events at once, from the leaves up: following one path would mispredict."""
    total, bounds = np.zeros(len(x)), np.append(roots, len(nodes))
    most = max([bounds[tree + 1] - bounds[tree] for tree in range(len(roots))] + [1])
    block, below = np.zeros((x.shape[1], _BLOCK)), np.zeros((most, _BLOCK))
    for start in range(0, len(x), _BLOCK):
        size = min(_BLOCK, len(x) - start)
        for event in range(size):
            for column in range(x.shape[1]):
                block[column, event] = x[start + event, column]
        for tree, root in enumerate(roots):
            for node in range(bounds[tree + 1] - 1, root - 1, -1):  # A node comes before its children.
                value, own = values[node], below[node - root]
                if nodes[node, 0] < 0:
                    for event in range(size):
                        own[event] = value
                else:
                    inputs, low, high = (
                        block[nodes[node, 0]],
                        below[nodes[node, 1] - root],
                        below[nodes[node, 2] - root],
                    )
                    for event in range(size):
                        if_low, if_high = low[event], high[event]
                        own[event] = if_high if inputs[event] > value else if_low
            for event in range(size):
                total[start + event] += below[0, event]
    return total
