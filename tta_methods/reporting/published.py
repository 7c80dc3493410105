"""Published errors, and the conditions under which a run is comparable with them."""

from dataclasses import asdict
from functools import cache
from typing import Any

from tta_methods.config.departures import find_harness_departures
from tta_methods.config.loader import load_config
from tta_methods.data.corruptions.imagenet_c import STANDARD_CORRUPTIONS
from tta_methods.data.datasets.cifar_c import PAPERS_CIFAR_MODEL
from tta_methods.data.datasets.imagenet_c import PAPERS_IMAGENET_MODEL
from tta_methods.io.files import normalize_json
from tta_methods.io.results import RunResult

BENCHMARKS = ("imagenet_c", "cifar10_c", "cifar100_c")
# From Table 2 of the MiDEA paper: the mean error on each of BENCHMARKS, by shipped config.
PUBLISHED_ERRORS = {
    "source": (55.8, 28.1, 35.4),
    "tent": (51.0, 23.5, 32.1),
    "cotta": (54.8, 24.6, 34.8),
    "vdp": (50.0, 24.1, 32.0),
    "vida": (43.4, 20.7, 27.3),
    "adma": (42.5, 12.6, 26.4),
    "versatile": (42.7, 8.9, 24.0),
    "midea_u": (40.2, 11.5, 27.0),
    "midea": (38.1, 10.3, 24.7),
}


def get_published_error(result: RunResult) -> float | None:
    """Return the published error if `result` has the papers' protocol and a shipped config's settings."""
    protocol = result.protocol
    if (
        result.reset_after_updates
        or find_harness_departures(vars(result))
        or not is_papers_protocol(protocol)
    ):
        return None
    dataset = protocol["dataset"]
    name = next(
        (
            name
            for name in PUBLISHED_ERRORS
            if _matches_shipped_config(result, *_load_shipped_config(dataset, name))
        ),
        None,
    )
    return PUBLISHED_ERRORS[name][BENCHMARKS.index(dataset)] if name else None


def is_papers_protocol(protocol: dict[str, Any]) -> bool:
    """Return whether `protocol` has the papers' data set, images, order, preprocessing and model."""
    is_imagenet = protocol["dataset"] == "imagenet_c"
    expected_images = ("robustbench", 5_000) if is_imagenet else ("all", 10_000)
    return (
        protocol["dataset"] in BENCHMARKS
        and (protocol["subset"], protocol["samples"]) == expected_images
        and protocol["segments"] == [f"{corruption} 5" for corruption in STANDARD_CORRUPTIONS]
        and not (protocol["ordering"]["shuffle"] or protocol["ordering"]["by_label"])
        and protocol["preprocessing"]["kind"] == "paper"
        and protocol["model"].startswith(PAPERS_IMAGENET_MODEL if is_imagenet else PAPERS_CIFAR_MODEL)
    )


def _matches_shipped_config(result: RunResult, method: str, batch_size: int, settings: Any) -> bool:
    is_same_batch_size = result.batch_size == batch_size or method == "source"
    return result.method == method and is_same_batch_size and result.settings.items() <= settings.items()


@cache
def _load_shipped_config(dataset: str, name: str) -> tuple[str, int, Any]:
    cfg = load_config(f"{dataset}/{name}")
    return cfg.model.adaptation, cfg.test.batch_size, normalize_json(asdict(cfg.settings))
