"""`check_adaptation`: the command `check` as a function."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from tta_methods.config.schema import IgnoreIndex
from tta_methods.data.segmentation_dataset import DEFAULT_IGNORE_INDEX
from tta_methods.diagnostics.adaptation_check import STATISTICS_KEY, AdaptationCheck
from tta_methods.diagnostics.check_report import CheckReport, run_check
from tta_methods.diagnostics.check_result import Metric
from tta_methods.diagnostics.output_files import STATISTICS_FILE_NAME
from tta_methods.diagnostics.reference import Reference
from tta_methods.errors import resolve_choice
from tta_methods.inference.video import open_frames
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.ops.class_prior import ClassPrior
from tta_methods.settings import validate_value

PathLike = str | os.PathLike
# The config key of each keyword that `check_adaptation` shares with `Predictor`.
KEYS_BY_OPTION = {
    "classes": "MODEL.CLASSES",
    "prompt_template": "CLIP.PROMPT_TEMPLATE",
    "architecture": "MODEL.ARCH",
    "image_size": "MODEL.IMAGE_SIZE",
    "mean": "MODEL.MEAN",
    "std": "MODEL.STD",
    "white_level": "INPUT.WHITE_LEVEL",
    "quick": "INPUT.QUICK",
    "batch_size": "TEST.BATCH_SIZE",
    "num_workers": "TEST.NUM_WORKERS",
    "seed": "RNG_SEED",
    "device": "DEVICE",
    "precision": "PRECISION",
    "engine": "ENGINE",
}


class PythonFormatter:
    """Writes the next steps as Python calls, in which `...` stands for the caller's other arguments."""

    def format_check(self, labels_path: Path) -> str:
        """Return the call that repeats the check with the labels at `labels_path`."""
        return f"tta_methods.check_adaptation(..., labels={str(labels_path)!r})"

    def format_adapt(self, arguments: Sequence[str], predictor_options: dict[str, str]) -> str:
        """Return the construction of a `Predictor` with `predictor_options`. `arguments` are not used."""
        keywords = ", ".join(f"{name}={value!r}" for name, value in predictor_options.items())
        return f"tta_methods.Predictor(..., {keywords})"


def check_adaptation(
    model: PathLike | nn.Module,
    images: PathLike,
    *,
    transform: Callable | None = None,
    reference: PathLike | None = None,
    labels: PathLike | None = None,
    val: PathLike | None = None,
    metric: Metric | None = None,
    methods: str | Sequence[str] = (),
    class_shares: str | Sequence[float] | Mapping[str, float] | None = None,
    source_statistics: SourceStatistics | PathLike | None = None,
    output_directory: PathLike = "check",
    ignore_index: int = DEFAULT_IGNORE_INDEX,
    **model_options: Any,
) -> CheckReport:
    """Find out whether `images` have drifted, and whether adapting to them helps `model`.

    Args:
        model: A module, a model name, or the path of a checkpoint. A module is not changed.
        images: A directory of images, or a video file.
        transform: The model's evaluation preprocessing, as for `Predictor`.
        reference: A directory of images from the conditions of training.
        labels: A CSV file with the columns image and class, class directories, or a directory of label maps.
        val: Class directories from the conditions of training, on which the model was not trained.
        metric: "accuracy" or "balanced_accuracy". Defaults to the latter if the reference is imbalanced.
        methods: The methods to compare. Defaults to those that suit the model and its source statistics.
        class_shares: A class prior to try with Keel. Defaults to "balanced".
        source_statistics: Statistics, their file, or "none". Defaults to the reference's or the model's.
        output_directory: Receives the page, check.json, the images to label, and the caches.
        ignore_index: The label that label maps leave out.
        **model_options: `num_workers`, and the keywords of `Predictor` that describe the model, its input and
            the device, such as `classes`, `image_size` and `batch_size`.

    Returns:
        The report. A notebook shows its page, on which the requested images can be labeled.
    """
    directory, labels_path = Path(output_directory), Path(labels) if labels else None
    config_values = {
        KEYS_BY_OPTION[resolve_choice(name, KEYS_BY_OPTION, "keyword")]: _convert_option(name, value)
        for name, value in model_options.items()
        if value is not None
    }
    prior = None if class_shares is None else validate_value("class_shares", ClassPrior, class_shares)
    if isinstance(source_statistics, SourceStatistics):  # The recommended call needs a file.
        source_statistics.save(directory / STATISTICS_FILE_NAME)
        source_statistics = directory / STATISTICS_FILE_NAME
    if source_statistics is not None:
        config_values[STATISTICS_KEY] = str(source_statistics)
    check = AdaptationCheck(
        frames=open_frames(Path(images)),
        output_directory=directory,
        model=model if isinstance(model, nn.Module) else str(model),
        config_values=config_values,
        method_names=methods.replace(",", " ").split() if isinstance(methods, str) else list(methods),
        class_prior=",".join(map(str, prior)) if isinstance(prior, tuple) else prior,
        ignore_index=validate_value("ignore_index", IgnoreIndex, ignore_index),
        labels_path=labels_path,
        reference=Reference(Path(reference), "reference") if reference else None,
        validation=Reference(Path(val), "val") if val else None,
        metric=validate_value("metric", Metric | None, metric),
        transform=transform,
    )
    inputs = [Path(path) for path in (images, model, labels) if isinstance(path, PathLike)]
    return run_check(check, PythonFormatter(), inputs)


def _convert_option(name: str, value: Any) -> Any:
    if name in ("mean", "std"):
        return np.ravel(value).tolist()
    if name == "device" or isinstance(value, os.PathLike):
        return str(value)
    return list(value) if name == "classes" and not isinstance(value, str) else value
