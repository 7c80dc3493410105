"""The source statistics that a state embeds, so that it continues without their file."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from tta_methods.base import Method
from tta_methods.errors import InputError
from tta_methods.fallback.wrapper import unwrap_method
from tta_methods.io.tensor_files import read_metadata
from tta_methods.models.source_statistics import STATISTICS_KEY, SourceStatistics


def pack_statistics(method: Method) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and header entries that embed the statistics of `method`, if any, in its state."""
    method = unwrap_method(method)
    if (statistics := method.source_statistics) is None:
        return {}, {}
    if method.model.segments:  # its weights depend on the image size, and its input statistics do not
        statistics = replace(statistics, model_fingerprint=None)
    return statistics.to_tensors()


def has_embedded_statistics(path: Path) -> bool:
    """Return whether the state at `path` embeds source statistics."""
    return STATISTICS_KEY in read_metadata(path)


def validate_state_statistics(path: Path, method: Method) -> None:
    """Raise `InputError` if the state at `path` was adapted with other statistics than those of `method`."""
    if not has_embedded_statistics(path):
        return
    statistics = unwrap_method(method).source_statistics
    if statistics is None or statistics.compute_hash() != SourceStatistics.load(path).compute_hash():
        raise InputError(
            f"{path} belongs to other source statistics, which it embeds. To resume it, omit "
            "--source-statistics or source_statistics=. Otherwise choose another state."
        )
