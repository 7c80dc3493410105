"""`create_zero_shot_classifier`: CLIP or SigLIP as an image classifier."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tta_methods.config.loader import resolve_class_names
from tta_methods.config.schema import DEFAULT_CACHE
from tta_methods.errors import InputError
from tta_methods.factory import override_settings
from tta_methods.models.loader_registry import create_model
from tta_methods.models.loaders.clip_models import convert_transformers_model, is_transformers_clip
from tta_methods.models.model_copy import unwrap_model
from tta_methods.models.prompts import PromptSettings
from tta_methods.models.zero_shot import build_zero_shot_head, needs_class_names


def create_zero_shot_classifier(
    model: str | os.PathLike | nn.Module,
    classes: Sequence[str] | os.PathLike,
    *,
    processor: Any = None,
    device: str | torch.device = "auto",
    **prompts: Any,
) -> nn.Module:
    """Return the image tower of CLIP or SigLIP with a linear head that is computed from class names.

    Args:
        model: A name or directory of `transformers`, a name of `open_clip`, or a `CLIPModel` or
            `SiglipModel`, which is not modified.
        classes: The class names, or a text file with one per line.
        processor: The tokenizer and image processor of a module that was not loaded by name.
        device: The device on which the prompts are encoded. The result is on the CPU.
        **prompts: The keys of the config group CLIP in lower case: `prompt_mode`, `prompt_template`,
            `prompt_path` and `imagenet_names`.

    Returns:
        A model for `create`, `Predictor`, `check_adaptation` and `run_benchmark`.
    """
    settings = override_settings(PromptSettings(), prompts, "prompt")
    names = resolve_class_names((str(classes),)) if isinstance(classes, str | os.PathLike) else list(classes)
    if not isinstance(model, nn.Module):
        name = str(Path(model).expanduser()) if Path(model).expanduser().is_dir() else str(model)
        model = create_model(name, pretrained=True)
    elif is_transformers_clip(unwrap_model(model)):
        model = convert_transformers_model(unwrap_model(model), processor)
    if not needs_class_names(model):
        raise InputError(f"model must be CLIP or SigLIP with its text tower, not a {type(model).__name__}.")
    return build_zero_shot_head(model, names, settings, DEFAULT_CACHE, device)
