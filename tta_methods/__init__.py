"""Continual test-time adaptation of vision models to unlabelled, changing streams."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tta_methods.models.timm_compat import enable_timm_downloads
from tta_methods.version import VERSION

if TYPE_CHECKING:
    from tta_methods.base import TTAMethod
    from tta_methods.benchmark.api import run_benchmark
    from tta_methods.config.node import get_cfg
    from tta_methods.data.dataset import Dataset, register_dataset
    from tta_methods.data.labelled import LabelledImages
    from tta_methods.diagnostics.api import check_adaptation
    from tta_methods.errors import InputError
    from tta_methods.factory import create, guard
    from tta_methods.inference.calibration import compute_source_statistics
    from tta_methods.inference.predictor import Predictor
    from tta_methods.inference.zero_shot_classifier import create_zero_shot_classifier
    from tta_methods.io.results import RunResult, load_results
    from tta_methods.metrics import register_metric
    from tta_methods.models.checkpoint import load_model
    from tta_methods.models.source_statistics import SourceStatistics
    from tta_methods.protocols.base import Segment, StreamProtocol, register_protocol
    from tta_methods.registry import available, register
    from tta_methods.settings import OptimSettings, Settings

enable_timm_downloads()  # at import, so that it also covers the caller's own timm.create_model

__version__ = VERSION
__all__ = [
    "Dataset", "InputError", "LabelledImages", "OptimSettings", "Predictor", "RunResult",
    "Segment", "Settings", "SourceStatistics", "StreamProtocol", "TTAMethod",
    "available", "check_adaptation",
    "compute_source_statistics", "create", "create_zero_shot_classifier",
    "get_cfg", "guard", "load_model", "load_results",
    "register", "register_dataset", "register_metric", "register_protocol", "run_benchmark",
]  # fmt: skip

# Names resolve on first use, so that `--help` and the corruption workers never import torch.
_MODULE_BY_NAME = {
    "Dataset": "data.dataset",
    "InputError": "errors",
    "LabelledImages": "data.labelled",
    "OptimSettings": "settings",
    "Predictor": "inference.predictor",
    "RunResult": "io.results",
    "Segment": "protocols.base",
    "Settings": "settings",
    "SourceStatistics": "models.source_statistics",
    "StreamProtocol": "protocols.base",
    "TTAMethod": "base",
    "available": "registry",
    "check_adaptation": "diagnostics.api",
    "compute_source_statistics": "inference.calibration",
    "create": "factory",
    "create_zero_shot_classifier": "inference.zero_shot_classifier",
    "get_cfg": "config.node",
    "guard": "factory",
    "load_model": "models.checkpoint",
    "load_results": "io.results",
    "register": "registry",
    "register_dataset": "data.dataset",
    "register_metric": "metrics",
    "register_protocol": "protocols.base",
    "run_benchmark": "benchmark.api",
}


def __getattr__(name: str) -> Any:
    if name == "methods":
        return import_module(f"{__name__}.methods")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
