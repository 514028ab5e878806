"""The config's `observables` and selections, as functions of a table."""

import io
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import Array, Columns, matrix
from coffea_abcdnn.core.derived import Derived
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.listing import locate
from coffea_abcdnn.extraction.shipping import UserCode, user_errors

__all__ = ["Observables", "SavedModel"]

_BLOCK = 100_000  # events that a model sees at a time
_REMEMBERED = 64  # tables whose scores are kept


class SavedModel:
    """A trained discriminant in a file. Loading one may run its code, as a processor's does.

    Args:
        location: The path or URL of an ONNX file (.onnx), a torch program or TorchScript module (.pt2, .pt), or a
            scikit-learn estimator (.joblib, .pkl).
        inputs: The columns that it takes, in order, as one float32 array of (events, inputs).
        output: Which of several outputs is the discriminant. By default the last, which is a classifier's signal.
    """

    def __init__(self, location: storage.Location, inputs: list[str], output: int = -1) -> None:
        self._location, self._inputs, self._output = str(location), inputs, output
        if (suffix := Path(self._location).suffix.lower()) not in _LOADERS:
            raise InputError(f"{location}: a model's file ends in one of {', '.join(_LOADERS)}.")
        self._scores: dict[str, Array] = {}
        self._load, self._content = _LOADERS[suffix], storage.read_bytes(location)

    def __call__(self, table: Columns) -> Array:
        """The discriminant of each event of `table`."""
        inputs = matrix(table, self._inputs).astype(np.float32)
        # The same events are binned again and again: for the fit, the tests and the figures.
        if (scores := self._scores.pop(key := digest(inputs), None)) is None:
            with user_errors(f"The model {self._location} failed"):
                blocks = (inputs[start : start + _BLOCK] for start in range(0, len(inputs), _BLOCK))
                parts = [np.asarray(self._model(block)).reshape(len(block), -1)[:, self._output] for block in blocks]
            scores = np.concatenate([np.zeros(0), *parts], dtype=np.float32)
        self._scores = dict([*self._scores.items(), (key, scores)][-_REMEMBERED:])
        return scores

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"} | {"_scores": {}}

    @cached_property
    def _model(self) -> Callable[[Array], Any]:
        return self._load(self._content, self._inputs)


class Observables:
    """The config's `observables` of one dimension. Each may use the features, the controls and those before it."""

    def __init__(self, config: AnalysisSettings) -> None:
        self.derived: dict[str, Derived] = {}
        for name, each in config.observables.items():
            function: Callable[[Columns], Any] | None = None
            if each.model:
                function = SavedModel(locate(each.model, config.folder), each.inputs, each.output)
            elif each.function:
                function = partial(_call, UserCode(each.function, config.folder, f"observable {name}"), name)
            if not each.axes:
                uses = tuple(d for key, d in self.derived.items() if each.function or key in each.needs)
                self.derived[name] = Derived(name, each.expression, uses, function=function)

    def selection(self, formula: str) -> Derived:
        """A cut, which may use the observables."""
        return Derived.selection(formula, self.derived.values())


def _call(function: UserCode, name: str, table: Columns) -> Any:
    with user_errors(f"The observable {name!r} failed"):
        return function.instance(table)


def _onnx(content: bytes, names: list[str]) -> Callable[[Array], Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    [given] = session.get_inputs()

    def predict(inputs: Array) -> Any:
        # A converted scikit-learn classifier gives labels and then probabilities, the latter as a dict for each event.
        scores = session.run(None, {given.name: inputs.astype(np.float64) if "double" in given.type else inputs})[-1]
        return [list(row.values()) for row in scores] if isinstance(scores, list) else scores

    return predict


def _torch(module: Any) -> Callable[[Array], Any]:
    import torch

    return torch.no_grad()(lambda inputs: module(torch.from_numpy(inputs)).numpy())


def _torch_program(content: bytes, names: list[str]) -> Callable[[Array], Any]:
    import torch

    return _torch(torch.export.load(io.BytesIO(content)).module())


def _torch_module(content: bytes, names: list[str]) -> Callable[[Array], Any]:
    import torch

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*looks like a TorchScript archive")  # It then loads that too.
        module = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
    if isinstance(module, Mapping):
        raise InputError("This file holds a model's weights alone. Save the whole model, with torch.export.save.")
    return _torch(module.eval())


def _scikit_learn(content: bytes, names: list[str]) -> Callable[[Array], Any]:
    import joblib

    model = joblib.load(io.BytesIO(content))
    methods = (getattr(model, name, None) for name in ("predict_proba", "decision_function", "predict"))
    predict: Callable[[Array], Any] = next(filter(None, methods))
    if (fitted := list(getattr(model, "feature_names_in_", ()))) == []:
        return predict
    import pandas

    # A model that knows its columns by name gets them in its own order.
    order = fitted if set(fitted) == set(names) else names
    return lambda inputs: predict(pandas.DataFrame(inputs[:, [names.index(name) for name in order]], columns=fitted))


_LOADERS = {
    ".onnx": _onnx,
    ".pt2": _torch_program,
    ".pt": _torch_module,
    ".pth": _torch_module,
    ".joblib": _scikit_learn,
    ".pkl": _scikit_learn,
}
