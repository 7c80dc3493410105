"""Creation of methods, and of the source fallback around them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tta_methods.base import TTAMethod
from tta_methods.data.classes import match_classes
from tta_methods.errors import InputError, format_truncated_list, resolve_choice
from tta_methods.fallback.collapse import GuardSettings
from tta_methods.fallback.wrapper import SourceFallbackWrapper
from tta_methods.io.migrations import validate_not_renamed
from tta_methods.models.batch_norm import BatchNormMode
from tta_methods.models.loader_registry import get_model_metadata
from tta_methods.models.model_copy import unwrap_model
from tta_methods.models.probe import get_backbone_class, probe_model
from tta_methods.models.source_statistics import SourceStatistics, StatisticsChoice, resolve_statistics_choice
from tta_methods.models.wrapping import PerChannel, build_backbone, find_observed_metadata
from tta_methods.registry import METHODS
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import Count, Natural, Seed, Settings, resolve_method_config, validate_value


def create(
    name: str,
    model: nn.Module,
    *,
    seed: int = 1,
    device: str | torch.device = "auto",
    precision: str = "auto",
    engine: str = "auto",
    batch_norm: str = "pooled",
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    classes: Sequence[str | int] | None = None,
    source: Any = None,
    source_batch_size: int = 64,
    source_statistics: SourceStatistics | str | Path | None = None,
    **settings: Any,
) -> TTAMethod:
    """Create a method on a copy of a model.

    Args:
        name: The method's name; see `available`.
        model: The source model. It is not modified.
        seed: The seed of the method's random numbers.
        device: "auto", "cpu", "cuda" or "cuda:<index>".
        precision: "auto", "fp32", "bf16" or "int8".
        engine: "auto", "plain", "eager", "graphs" or "compiled".
        batch_norm: "pooled" to pool batch norm statistics over small batches, or "batch".
        mean: The normalization mean, one value or one per channel. Models of timm and transformers have one.
        std: The normalization standard deviation, as for `mean`.
        classes: The names or indices of the outputs to predict, in order. By default, all.
        source: A sequence of (CHW image in [0, 1], label) pairs, for methods that use source data.
        source_batch_size: The batch size for `source`.
        source_statistics: Statistics of the training images, or their file. By default, those in the model's
            checkpoint, or those of natural photos for an ImageNet or CLIP model. "none" uses none.
        **settings: Values for the fields of the method's settings class.

    Returns:
        The method, on `device`.
    """
    method_class = METHODS[name]
    resolved = override_settings(
        resolve_method_config(
            method_class.settings_class, is_segmentation=get_backbone_class(model).segments
        ).settings,
        settings,
        method_class.name,
    )
    runtime = Runtime.resolve(device, precision, engine)
    runtime = replace(runtime, batch_norm=validate_value("batch_norm", BatchNormMode, batch_norm))
    seed = validate_value("seed", Seed, seed)
    batch_size = validate_value("source_batch_size", Count, source_batch_size)
    return build_method(
        method_class,
        model,
        resolved,
        runtime,
        seed,
        mean,
        std,
        source,
        batch_size,
        _resolve_class_indices(model, classes),
        resolve_statistics_choice(source_statistics),
    )


def build_method(
    method_class: type[TTAMethod],
    model: nn.Module,
    settings: Settings,
    runtime: Runtime,
    seed: int,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    source: Any = None,
    source_batch_size: int = 64,
    class_indices: Sequence[int] | None = None,
    source_statistics: StatisticsChoice = "auto",
) -> TTAMethod:
    """Return an instance of `method_class` on a copy of `model`, from validated arguments.

    `settings` and `runtime` are resolved objects, and `class_indices` selects the outputs. `seed`, `mean`,
    `std`, `source`, `source_batch_size` and `source_statistics` are as for `create`.
    """
    with torch.inference_mode(False):
        backbone = build_backbone(method_class.prepare_model(model), runtime, mean, std, class_indices)
        source_data = None
        if source is not None and settings.source_use() != "none":
            source_data = SourceData(
                source, backbone.num_classes, source_batch_size, seed, runtime.device, backbone.segments
            )
        return method_class(backbone, settings, seed, source_data, source_statistics)


def guard(method: TTAMethod, model: nn.Module, **settings: Any) -> SourceFallbackWrapper:
    """Wrap a method so that the source model predicts after a collapse is detected.

    Args:
        method: A result of `create`.
        model: The model that `method` was created from.
        **settings: Values for the fields of `GuardSettings`.

    Returns:
        A wrapper with the members of a method.
    """
    return SourceFallbackWrapper(
        method, build_source_method(method, model), override_settings(GuardSettings(), settings, "guard")
    )


def build_source_method(method: TTAMethod, model: nn.Module) -> TTAMethod:
    """Return the method `source` on `model`, with the runtime, normalization and classes of `method`."""
    backbone = method.model
    runtime = method.runtime
    engine = "graphs" if runtime.engine == "compiled" else runtime.engine  # compiling gains little
    runtime = Runtime.resolve(runtime.device, runtime.precision, engine)
    class_indices = backbone.class_indices
    return build_method(
        METHODS["source"],
        model,
        Settings(),
        runtime,
        seed=1,
        mean=backbone.mean,
        std=backbone.std,
        class_indices=None if class_indices is None else class_indices.tolist(),
    )


def _resolve_class_indices(model: nn.Module, classes: Sequence[Any] | None) -> list[int] | None:
    """Return the output index of each of `classes`, in order."""
    if classes is None:
        return None
    if get_backbone_class(model).segments:
        raise InputError("Only a classifier can be restricted to some of its classes.")
    model = unwrap_model(model)
    if all(isinstance(name, str) for name in classes):
        label_space = (find_observed_metadata(model) or get_model_metadata(model)).label_space
        class_indices = match_classes(classes, replace(label_space, class_indices=None), ordered=True)
    else:
        class_indices = [validate_value("classes", Natural, int(index)) for index in classes]
    num_classes = probe_model(model).outputs.num_outputs
    if (
        len(set(class_indices)) != len(class_indices)
        or len(class_indices) < 2
        or (num_classes and max(class_indices) >= num_classes)
    ):
        raise InputError(
            "classes must be two or more of the model's outputs, each once, "
            f"got {format_truncated_list(classes)}."
        )
    return class_indices


def override_settings(defaults: Settings, keywords: dict[str, Any], owner: str) -> Any:
    """Return `defaults` with the values of `keywords`. `owner` names the method in error messages.

    Raises:
        InputError: If a keyword is unknown, invalid, or has no effect with the other settings.
    """
    field_names = defaults.get_annotations()
    for key in keywords:
        validate_not_renamed(key, field_names)
    resolved = replace(
        defaults,
        **{resolve_choice(key, field_names, f"{owner} setting"): value for key, value in keywords.items()},
    )
    for name, reason in resolved.get_unused_fields().items():
        if getattr(resolved, name) != getattr(defaults, name):
            raise InputError(f"{name} has no effect here: {reason}.")
    return resolved
