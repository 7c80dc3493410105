"""The cases of the speed benchmark."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from tta_methods.registry import list_classifier_methods

VIT_B = "vit_base_patch16_224"
VIT_S = "vit_small_patch16_224"
VIT_TI = "vit_tiny_patch16_224"
RESNET = "resnet50"
SEGFORMER = "segformer_b5"
SMALL_SEGFORMER = "segformer_b0"
PRIMARY_METHODS = ("keel", "midea", "adma")
PER_IMAGE_METHODS = ("memo", "vte", "zero")  # they make 64 views of one image at a time
RELEASED_ADMA_OVERRIDES = {"ADMA.MASKING": "augmentation", "ADMA.RESTORE": "0.01"}
# Random weights are never confident, so CoTTA would always average its 32 augmentations.
CONFIDENT_COTTA_OVERRIDES = {"COTTA.THRESHOLD": "0"}


@dataclass(frozen=True)
class SpeedCase:
    """One method on one model at one batch size. The fields are stored in the speed file."""

    method: str
    model: str
    batch_size: int
    image_size: int = 0  # 0: the model's default
    engine: str = "auto"
    overrides: dict[str, str] = field(default_factory=dict)  # by config key


def list_all_cases(on_gpu: bool) -> list[SpeedCase]:
    """Return the cases of `speed --all`, with `PRIMARY_METHODS` first. `on_gpu` selects large models."""
    baselines = [name for name in list_classifier_methods() if name not in PRIMARY_METHODS]
    vit, large_batch_vit = (VIT_B, VIT_B) if on_gpu else (VIT_S, VIT_TI)
    cases = [
        SpeedCase(name, vit, 8, engine=engine)
        for engine in (("auto", "compiled") if on_gpu else ("auto",))
        for name in PRIMARY_METHODS
    ]
    cases += [
        SpeedCase(name, model, size)
        for model, size in ((vit, 1), (large_batch_vit, 64))
        for name in PRIMARY_METHODS
    ]
    if find_spec("transformers"):
        cases += [SpeedCase(name, SEGFORMER if on_gpu else SMALL_SEGFORMER, 1) for name in PRIMARY_METHODS]
    cases += [SpeedCase("midea", VIT_B, 4 if on_gpu else 1, 384)]
    cases += [
        SpeedCase("adma", vit, 8, overrides=RELEASED_ADMA_OVERRIDES),
        SpeedCase("cotta", vit, 8, overrides=CONFIDENT_COTTA_OVERRIDES),
    ]
    cases += [
        SpeedCase(name, RESNET, 64 if on_gpu else 8) for name in ("source", "keel", "norm", "tent", "roid")
    ]
    for model, size in ((vit, 8), (vit, 1), (large_batch_vit, 64)):
        cases += [
            SpeedCase(name, model, size) for name in baselines if size == 1 or name not in PER_IMAGE_METHODS
        ]
    return cases
