"""Export of an adapted method as a plain model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.batch_norm import freeze_bn_statistics, is_pooled
from tta_methods.models.input_correction import NormalizedCorrection
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE
from tta_methods.models.timm_conversion import convert_from_timm_vit
from tta_methods.ops.adapters import merge_adapters
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.engine import use_engine

if TYPE_CHECKING:
    from tta_methods.base import TTAMethod


@runtime_checkable
class CustomExport(Protocol):
    """Implemented by a method that transforms the input or the output of its inference model."""

    def validate_export(self) -> None:
        """Raise `InputError` if `finalize_export` does not support the model."""

    def finalize_export(self, network: nn.Module) -> None:
        """Fold the output transform into `network`, the exported CPU copy, in place."""

    def build_input_transform(self, height: int, width: int) -> nn.Module | None:
        """Return the current transform of `height` × `width` images in [0, 1], if there is one."""


@runtime_checkable
class FoldedCorrections(Protocol):
    """Implemented by a method whose `finalize_export` changes the network."""

    def compute_frozen_logits(self, model: Backbone, images: Tensor) -> Tensor:
        """Return the logits of the transformed `images` from `model`, a copy, without any update."""


def validate_export(method: "TTAMethod") -> None:
    """Raise `InputError` unless one fixed network can reproduce the predictions of `method`."""
    cause = None
    if method.predicts_with is None:
        cause = "its prediction is not the output of one fixed network"
    elif not all(map(is_pooled, method.get_inference_model().get_test_time_batch_norms())):
        cause = "its batch norms use each batch's own statistics, and keep none unless they are pooled"
    if cause:
        raise InputError(f"{method.name} cannot be exported as a model: {cause}. Keep its state instead.")
    if isinstance(method, CustomExport):
        method.validate_export()


def export_model(method: "TTAMethod", initial_tensors: Mapping[str, Tensor]) -> nn.Module:
    """Return a CPU copy of the inference model of `method`, in the class of the original model.

    Adapters are merged, batch norms are frozen, and an input correction is embedded for the size of the
    latest batch. If the copy differs from the model in `initial_tensors`, the initial state, it keeps only
    the source statistics that do not depend on the weights.
    """
    validate_export(method)
    backbone = method.get_inference_model()
    network = merge_adapters(backbone.network).cpu()
    for parameter in network.parameters():  # safetensors rejects channels-last weights
        parameter.data = parameter.data.contiguous()
    freeze_bn_statistics(network, method.last_batch_size)
    if isinstance(method, CustomExport):
        method.finalize_export(network)
    exported = convert_from_timm_vit(network)
    if statistics := method.source_statistics or getattr(network, STATISTICS_ATTRIBUTE, None):
        is_unchanged = all(
            (initial := initial_tensors.get(f"model.network.{name}")) is not None and tensor.equal(initial)
            for name, tensor in network.state_dict().items()
        )
        setattr(
            exported, STATISTICS_ATTRIBUTE, statistics if is_unchanged else statistics.drop_model_statistics()
        )
    image_size = method.last_image_size or backbone.outputs.image_size
    correction = build_input_correction(method, image_size) if image_size else backbone.input_correction
    if correction is not None:
        correction.embed_in(exported)
    return exported


@torch.no_grad()
def compute_frozen_logits(method: "TTAMethod", images: Tensor) -> Tensor:
    """Return the logits that an export of `method` must give for `images` in [0, 1], in fp32 on the CPU.

    Unlike `predict`, it adds `images` to no running estimate. Unlike an export, it merges and folds nothing.
    """
    runtime = Runtime(method.runtime.device, "fp32", "plain")
    with runtime.select_device(), runtime.use_full_precision(), use_engine(runtime.engine):
        model = method.get_inference_model().frozen_copy()
        model.runtime = runtime
        freeze_bn_statistics(model.network, method.last_batch_size)
        images = model.convert_channels(images.to(runtime.device))
        if (transform := build_input_transform(method, images.shape[2:])) is not None:
            images = transform(images)
        if isinstance(method, FoldedCorrections):
            return method.compute_frozen_logits(model, images).cpu()
        return model.logits(images).cpu()


def build_input_correction(method: "TTAMethod", image_size: Sequence[int]) -> NormalizedCorrection | None:
    """Return the correction of normalized images of `image_size` by `method` or by its model, if any."""
    backbone, transform = method.get_inference_model(), build_input_transform(method, image_size)
    if transform is None:
        return backbone.input_correction
    return NormalizedCorrection(transform, backbone.mean, backbone.std)


def build_input_transform(method: "TTAMethod", image_size: Sequence[int]) -> nn.Module | None:
    """Return the fixed module that `method` now applies to images of `image_size`, (H, W), if any."""
    return method.build_input_transform(*image_size) if isinstance(method, CustomExport) else None
