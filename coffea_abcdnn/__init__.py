"""Data-driven background estimates for coffea: ABCDnn, extended ABCD and hemisphere mixing."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coffea_abcdnn.config import Config
    from coffea_abcdnn.core.errors import InputError
    from coffea_abcdnn.core.prediction import Prediction
    from coffea_abcdnn.core.regions import Regions
    from coffea_abcdnn.core.samples import Samples
    from coffea_abcdnn.core.template import Binning
    from coffea_abcdnn.fit import limits, measure
    from coffea_abcdnn.hemispheres import Hemispheres
    from coffea_abcdnn.methods.abcd.estimate import estimate_abcd
    from coffea_abcdnn.methods.abcd.formula import extended_abcd
    from coffea_abcdnn.methods.abcdnn.estimate import estimate_abcdnn
    from coffea_abcdnn.methods.abcdnn.model import Model
    from coffea_abcdnn.result import Result, combine
    from coffea_abcdnn.workflow import Morpher, apply_model, extract, run

__all__ = [
    "Binning",
    "Config",
    "Hemispheres",
    "InputError",
    "Model",
    "Morpher",
    "Prediction",
    "Regions",
    "Result",
    "Samples",
    "apply_model",
    "combine",
    "estimate_abcd",
    "estimate_abcdnn",
    "extended_abcd",
    "extract",
    "limits",
    "measure",
    "run",
]
__version__ = "0.1.0"

# Names load on first use, so that importing the package costs neither coffea nor torch.
_HOMES = {
    "Binning": "core.template",
    "Config": "config",
    "Hemispheres": "hemispheres",
    "InputError": "core.errors",
    "Model": "methods.abcdnn.model",
    "Morpher": "workflow",
    "Prediction": "core.prediction",
    "Regions": "core.regions",
    "Result": "result",
    "Samples": "core.samples",
    "apply_model": "workflow",
    "combine": "result",
    "estimate_abcd": "methods.abcd.estimate",
    "estimate_abcdnn": "methods.abcdnn.estimate",
    "extended_abcd": "methods.abcd.formula",
    "extract": "workflow",
    "limits": "fit",
    "measure": "fit",
    "run": "workflow",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
