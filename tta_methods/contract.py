"""The contract that every method must satisfy, as checks on a tiny ViT. See `check_contract`."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.data.classes import CIFAR10
from tta_methods.factory import create
from tta_methods.fallback.wrapper import unwrap_method
from tta_methods.models.backbones.vit_segmenter import SegmentingViT
from tta_methods.models.loader_registry import get_model_metadata
from tta_methods.models.probe import get_backbone_class
from tta_methods.models.prompts import PromptSettings
from tta_methods.models.text_encoders import TextEncoder
from tta_methods.models.zero_shot import TEXT_TOWER_ATTRIBUTE, TextTower, ZeroShotHead, build_zero_shot_head
from tta_methods.registry import METHODS

IMAGE_SIZE = 32
NUM_CLASSES = 10
MethodFactory = Callable[[], TTAMethod]
Trajectory = dict[str, Any]  # the logits of some batches, and the state before and after them


class Reference(NamedTuple):
    """An undisturbed run of a method, with which the checks compare theirs.

    Attributes:
        initial: The trajectory of a new method on the first batches.
        snapshot: The result of `copy_state` after them.
        adapted: The trajectory on the later batches, which follow.
    """

    initial: Trajectory
    snapshot: dict[str, Any]
    adapted: Trajectory


def check_contract(name: str, model: nn.Module | None = None, **settings: Any) -> None:
    """Run every check in `CHECKS` on a method.

    Args:
        name: The method's registered name.
        model: A model for 32-pixel images. By default, a tiny random one.
        **settings: Keywords for `create`.

    Raises:
        AssertionError: If a check fails.
    """
    if model is None:
        model = create_tiny_model(name)
    settings = {
        "source": make_random_source(get_backbone_class(model).segments),
        "source_batch_size": 4,
        **settings,
    }
    run_checks(partial(create, name, model, **settings))


def run_checks(make_method: MethodFactory) -> None:
    """Run every check in `CHECKS` on new methods from `make_method`."""
    reference = record_reference(make_method)
    for check in CHECKS:
        check(make_method, reference)


def create_tiny_model(name: str) -> nn.Module:
    """Return a tiny random model of the kind that the method `name` supports."""
    if METHODS[name].needs_text_encoder:
        return create_tiny_zero_shot_model()
    return create_tiny_vit() if METHODS[name].classifies else create_tiny_segmenter()


def create_tiny_vit(**options: Any) -> nn.Module:
    """Return a random two-block ViT with confident predictions and non-uniform norm parameters.

    `options` override the keywords for `timm.create_model`.
    """
    import timm

    shape = {"img_size": IMAGE_SIZE, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = timm.create_model("vit_tiny_patch16_224", **(shape | {"num_classes": NUM_CLASSES} | options))
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        model.head.weight.mul_(8)
    return model.eval()


def create_tiny_segmenter() -> nn.Module:
    """Return `create_tiny_vit()` with a segmentation head. It takes any image size."""
    encoder: Any = create_tiny_vit(dynamic_img_size=True, dynamic_img_pad=True)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        encoder.reset_classifier(0)
        model = SegmentingViT(encoder, NUM_CLASSES)
        for parameter in model.decode_head.parameters():
            parameter.mul_(8)
    return model.eval()


class _ByteTextEncoder(TextEncoder):
    """Averages the normalized embeddings of a text's bytes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(256, width), nn.LayerNorm(width))

    @property
    def token_embedding(self) -> nn.Module:
        return self.layers[0]

    def tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        return [[*text.encode(), 0] for text in texts]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(tokens).mean(1)


def create_tiny_zero_shot_model() -> nn.Module:
    """Return `create_tiny_vit()` with a tiny text tower, and with a head for CIFAR-10's class names."""
    model: Any = create_tiny_vit()
    metadata = get_model_metadata(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model.head = ZeroShotHead(nn.Linear(model.embed_dim, 16), nn.Identity())
        setattr(model, TEXT_TOWER_ATTRIBUTE, TextTower(_ByteTextEncoder(16).requires_grad_(False), 30.0))
    return build_zero_shot_head(metadata.attach(model), CIFAR10, PromptSettings())


def make_random_batches(*sizes: int, side: int = IMAGE_SIZE) -> list[Tensor]:
    """Return one seeded batch of shape `(size, 3, side, side)` for each of `sizes`.

    The images differ in mean color, so that a model's predictions differ too.
    """
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    return [(rand(size, 3, side, side) + rand(size, 3, 1, 1)) / 2 for size in sizes]


def make_random_source(maps: bool = False) -> list[tuple[Tensor, Any]]:
    """Return eight seeded `(image, label)` pairs. If `maps`, each label is a label map."""
    images = make_random_batches(8)[0].flip(1)
    return [(image, (4 * image[0]).long() if maps else index % 4) for index, image in enumerate(images)]


def record_reference(make_method: MethodFactory) -> Reference:
    """Run a new method from `make_method` on the first batches and then on the later ones."""
    method = make_method()
    initial = _record_trajectory(method, _make_first_batches())
    snapshot = method.copy_state()
    return Reference(initial, snapshot, _record_trajectory(method, _make_later_batches()))


def check_batch_sizes(make_method: MethodFactory, _: Reference) -> None:
    """Assert that a method from `make_method` gives finite fp32 logits at any batch size."""
    for sizes in ((1, 1, 1), (4, 4, 3), (4, 1)):
        method = make_method()
        for images in make_random_batches(*sizes):
            logits = method(images)
            assert len(logits) == len(images) and logits.dtype == torch.float32 and not logits.requires_grad
            assert logits.isfinite().all(), f"the logits of a batch of {len(images)} are not finite"
        assert method.skipped_batches == 0, f"batches of {sizes} gave an update that is not finite"


def check_gradient_modes(make_method: MethodFactory, reference: Reference) -> None:
    """Assert that a method from `make_method` matches `reference` under `no_grad` and `inference_mode`."""
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            method = make_method()
            outputs = [method(images) for images in _make_first_batches()]
        _assert_equal(outputs, reference.initial["logits"], "logits")
        _assert_trajectory(method, _make_later_batches(), reference.adapted)


def check_reset(make_method: MethodFactory, reference: Reference) -> None:
    """Assert that `reset` returns a method from `make_method` to the start of `reference`."""
    method = make_method()
    for images in _make_later_batches():
        method(images)
    for _ in range(2):
        method.reset()
        _assert_trajectory(method, _make_first_batches(), reference.initial)


def check_state_round_trip(make_method: MethodFactory, reference: Reference) -> None:
    """Assert that a new method from `make_method` continues exactly from the snapshot of `reference`."""
    restored = make_method()
    file = io.BytesIO()
    torch.save(reference.snapshot, file)  # the steps that followed must not have modified it
    restored.load_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    _assert_trajectory(restored, _make_later_batches(), reference.adapted)


def check_non_finite_image(make_method: MethodFactory, reference: Reference) -> None:
    """Assert that a non-finite image gets NaN logits, and that `make_method` still matches `reference`."""
    method = make_method()
    for values, batches, trajectory in (
        ((torch.nan, torch.inf), _make_first_batches(), reference.initial),
        ((torch.nan,), _make_later_batches(), reference.adapted),
    ):
        for value in values:
            skipped_count = method.skipped_batches
            (images,) = make_random_batches(4)
            images[1, 0, 0, 0] = value
            logits = method(images)
            assert logits[1].isnan().all() and logits[[0, 2, 3]].isfinite().all()
            assert method.skipped_batches == skipped_count + 1
        _assert_trajectory(method, batches, trajectory)
    assert method.skipped_batches == 3


def check_predict(make_method: MethodFactory, reference: Reference) -> None:
    """Assert that `predict` of a method from `make_method` gives the next logits of `reference`.

    It must also change no state.
    """
    method = make_method()
    for images in _make_first_batches():
        method(images)
    predicted = method.predict(_make_later_batches()[0])
    adapted = reference.adapted["logits"][0]
    # A pass that omits the work for training may round differently.
    tolerance = (1e-4 if method.runtime.precision == "fp32" else 0.05) * float(adapted.abs().max())
    if not unwrap_method(method).predicts_after_adapting:
        torch.testing.assert_close(predicted, adapted, rtol=0, atol=tolerance)
    assert method.skipped_batches == 0
    _assert_trajectory(method, _make_later_batches(), reference.adapted)


def check_no_side_effects(make_method: MethodFactory, _: Reference) -> None:
    """Assert that a method from `make_method` modifies neither the global RNG nor the input images."""
    before = torch.get_rng_state()
    method = make_method()
    (images,) = make_random_batches(4)
    method(images)
    _assert_equal(torch.get_rng_state(), before, "torch's global generator")
    _assert_equal(images, make_random_batches(4)[0], "the caller's images")


CHECKS = (
    check_batch_sizes,
    check_gradient_modes,
    check_reset,
    check_state_round_trip,
    check_non_finite_image,
    check_predict,
    check_no_side_effects,
)


def _make_first_batches() -> list[Tensor]:
    return [images.flip(1) for images in make_random_batches(4, 4)]


def _make_later_batches() -> list[Tensor]:
    return make_random_batches(4, 2)


def _record_trajectory(method: TTAMethod, batches: list[Tensor]) -> Trajectory:
    return {
        "state": method.copy_state()["tensors"],
        "logits": [method(images) for images in batches],
        "later state": method.copy_state()["tensors"],
    }


def _assert_trajectory(method: TTAMethod, batches: list[Tensor], expected: Trajectory) -> None:
    for label, actual in _record_trajectory(method, batches).items():
        _assert_equal(actual, expected[label], label)


def _assert_equal(actual: Any, expected: Any, label: str) -> None:
    # `assert_close` is slow on many tensors, so it gets only those that differ in value or type.
    if isinstance(actual, dict) and actual.keys() == expected.keys():
        differing = [
            name
            for name, tensor in actual.items()
            if tensor.dtype != expected[name].dtype or not torch.equal(tensor, expected[name])
        ]
        actual, expected = ({name: tensors[name] for name in differing} for tensors in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda detail: f"{label}: {detail}")
