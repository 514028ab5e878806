"""Data-driven background estimates for coffea: ABCDnn, extended ABCD and hemisphere mixing."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coffea_abcdnn.core.derived import unrolled
    from coffea_abcdnn.core.errors import InputError
    from coffea_abcdnn.core.prediction import Prediction
    from coffea_abcdnn.core.regions import Regions
    from coffea_abcdnn.core.samples import Samples
    from coffea_abcdnn.core.template import Binning
    from coffea_abcdnn.extraction.observables import SavedModel
    from coffea_abcdnn.fit import limits, measure
    from coffea_abcdnn.hemispheres import Hemispheres
    from coffea_abcdnn.methods import GridMethod, Method, register_method
    from coffea_abcdnn.methods.abcd.estimate import estimate_abcd
    from coffea_abcdnn.methods.abcd.formula import extended_abcd
    from coffea_abcdnn.methods.abcdnn.estimate import estimate_abcdnn
    from coffea_abcdnn.methods.abcdnn.friends import Morpher
    from coffea_abcdnn.methods.abcdnn.model import Model
    from coffea_abcdnn.methods.mixing.arrays import estimate_mixing
    from coffea_abcdnn.methods.mixing.trees import MixingClassifier
    from coffea_abcdnn.result import Result
    from coffea_abcdnn.search import Search, combine
    from coffea_abcdnn.workflow.config import Config
    from coffea_abcdnn.workflow.plugin import Collector
    from coffea_abcdnn.workflow.runs import apply_model, extract, run

__all__ = [
    "Binning",
    "Collector",
    "Config",
    "GridMethod",
    "Hemispheres",
    "InputError",
    "Method",
    "MixingClassifier",
    "Model",
    "Morpher",
    "Prediction",
    "Regions",
    "Result",
    "Samples",
    "SavedModel",
    "Search",
    "apply_model",
    "combine",
    "estimate_abcd",
    "estimate_abcdnn",
    "estimate_mixing",
    "extended_abcd",
    "extract",
    "limits",
    "measure",
    "register_method",
    "run",
    "unrolled",
]
__version__ = "0.1.0"

# Names load on first use, so that importing the package costs neither coffea nor torch.
_HOMES = {
    "Binning": "core.template",
    "Collector": "workflow.plugin",
    "Config": "workflow.config",
    "GridMethod": "methods",
    "Hemispheres": "hemispheres",
    "InputError": "core.errors",
    "Method": "methods",
    "MixingClassifier": "methods.mixing.trees",
    "Model": "methods.abcdnn.model",
    "Morpher": "methods.abcdnn.friends",
    "Prediction": "core.prediction",
    "Regions": "core.regions",
    "Result": "result",
    "Samples": "core.samples",
    "SavedModel": "extraction.observables",
    "Search": "search",
    "apply_model": "workflow.runs",
    "combine": "search",
    "estimate_abcd": "methods.abcd.estimate",
    "estimate_abcdnn": "methods.abcdnn.estimate",
    "estimate_mixing": "methods.mixing.arrays",
    "extended_abcd": "methods.abcd.formula",
    "extract": "workflow.runs",
    "limits": "fit",
    "measure": "fit",
    "register_method": "methods",
    "run": "workflow.runs",
    "unrolled": "core.derived",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
