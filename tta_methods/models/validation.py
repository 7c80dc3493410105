"""Reject models whose predictions would be wrong without any error."""

from collections.abc import Mapping, Sequence
from typing import Any

from tta_methods.errors import InputError
from tta_methods.models.probe import probe_model
from tta_methods.models.zero_shot import NO_CLASSES_MESSAGE, needs_class_names

# timm reports the projection width of a CLIP image encoder as its `num_classes`.
EMBEDDING_WIDTHS = {384, 512, 640, 768, 1024, 1152, 1280}


def validate_classifier(network: Any, image_size: Sequence[int] | None = None) -> None:
    """Raise `InputError` if `network` has no head or is multi-label. `image_size` is as for `probe_model`."""
    if needs_class_names(network):
        raise InputError(NO_CLASSES_MESSAGE.format(name="This"))
    cfg = getattr(network, "pretrained_cfg", {})
    validate_single_label(
        type(network).__name__, cfg, getattr(getattr(network, "config", None), "__dict__", {})
    )
    outputs = probe_model(network, image_size).outputs
    is_unlabeled_timm_model = str(cfg.get("hf_hub_id")).startswith("timm/") and not cfg.get("label_names")
    has_embedding_width = outputs.num_outputs in EMBEDDING_WIDTHS & {cfg.get("num_classes")}
    if outputs.is_head_removed or (is_unlabeled_timm_model and has_embedding_width):
        name = get_timm_model_name(network)
        raise InputError(
            f"{name} has no classification head: it returns features, not logits. Train one on your labelled "
            f"images with `tta-bench fit DIRECTORY --arch {name if cfg else 'NAME'} --out model.safetensors`."
        )
    if outputs.activation == "sigmoid" and outputs.num_outputs > 1:
        raise InputError(
            f"This model applies a sigmoid to each of its {outputs.num_outputs} outputs, as multi-label "
            "models do, but every method assumes a softmax with one class per image."
        )


def validate_single_label(name: str, *configs: Mapping[str, Any]) -> None:
    """Raise `InputError` if one of `configs`, or hub metadata, marks `name` as multi-label or regression."""
    for config in configs:
        if config.get("problem_type") == "regression":
            raise InputError(
                f"{name} is a regression model (problem_type), but every method needs a classifier."
            )
        text = str([config.get(key) for key in ("problem_type", "task", "tags")]).lower()
        if "multilabel" in text.replace("_", "").replace("-", "") or config.get("multi_label"):
            raise InputError(
                f"{name} is a multi-label model. Every method assumes a softmax with one class per image, "
                "and would degrade it."
            )


def get_timm_model_name(network: Any) -> str:
    """Return "architecture.tag" from the `pretrained_cfg` of `network`, or else its class name."""
    cfg = getattr(network, "pretrained_cfg", {})
    return ".".join(filter(None, [cfg.get("architecture", type(network).__name__), cfg.get("tag")]))
