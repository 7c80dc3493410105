"""Features and visualizations for ADMA's analyses, recorded under `TEST.ANALYSE`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tta_methods.base import Method
from tta_methods.benchmark.stream import SegmentBatch, Stream
from tta_methods.engine.loop import Callback
from tta_methods.io.files import atomic_write
from tta_methods.io.results import ANALYSIS_DIRECTORY, FORMAT_VERSION
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.backbones.patches import PatchBackbone
from tta_methods.models.backbones.vit import ViT
from tta_methods.ops.hog import BINS, get_cell_size, hog
from tta_methods.ops.masking import forward_with_uncertainty, mask_top_scores

FEATURE_IMAGE_COUNT = 128
VISUALIZED_IMAGE_COUNT = 4
CLASSIFIER_BATCH_SIZE = 32
DEFAULT_MASK_RATIO = 0.5  # ADMA's


@dataclass(frozen=True)
class AnalysisCallback(Callback[SegmentBatch]):
    """Store the features of each segment's first images after it, and visualizations after the last segment.

    It does not change the method's state.

    Attributes:
        directory: The run directory.
        stream: The images.
        method: The adapting method.
        source_model: The model before adaptation.
    """

    directory: Path
    stream: Stream
    method: Method
    source_model: Backbone

    def on_batch_end(self, batch: SegmentBatch, outputs: Sequence[Tensor]) -> None:
        if not batch.is_segment_end:
            return
        model = self.method.get_inference_model()
        pixels = self.stream.read_pixels(batch.segment_index, 0, FEATURE_IMAGE_COUNT).to(model.runtime.device)
        chunks = pixels.split(VISUALIZED_IMAGE_COUNT if model.segments else CLASSIFIER_BATCH_SIZE)
        preprocess = self.stream.preprocessing.apply_on_device
        with torch.no_grad():
            features = [model(preprocess(chunk), tokens=False).feature.clone() for chunk in chunks]
        tensors = {"features": torch.cat(features)}
        if batch.stream_position == len(self.stream):
            tensors |= self._compute_visualizations(preprocess(pixels[:VISUALIZED_IMAGE_COUNT]), model)
        with atomic_write(self.directory / ANALYSIS_DIRECTORY / f"{batch.segment_index}.npz") as path:
            arrays: dict[str, Any] = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
            np.savez_compressed(path, format_version=FORMAT_VERSION, **arrays)

    def _compute_visualizations(self, images: Tensor, adapted_model: Backbone) -> dict[str, Tensor]:
        tensors = {"images": (255 * images).round().clamp(0, 255).byte()}
        for name, model in (("activation_before", self.source_model), ("activation_after", adapted_model)):
            if (heatmaps := compute_grad_cam(model, images)) is not None:
                tensors[name] = heatmaps
        if isinstance(adapted_model, PatchBackbone):
            grid = adapted_model.get_patch_grid(images)
            uncertainty = forward_with_uncertainty(adapted_model, images)[1]
            mask_ratio = getattr(self.method.settings, "mask_ratio", DEFAULT_MASK_RATIO)
            tensors["mask"] = mask_top_scores(uncertainty, mask_ratio).unflatten(1, grid)
            tensors["hog"] = compute_hog_cells(images, adapted_model.patch_size, grid)
        return tensors


def compute_grad_cam(model: Backbone, images: Tensor) -> Tensor | None:
    """Compute Grad-CAM for the predicted class, before a ViT's last block or after a CNN's last convolution.

    Args:
        model: A classifier.
        images: Shape `(N, 3, H, W)`.

    Returns:
        Heatmaps of shape `(N, h, w)`, or `None` for a segmentation model or one without such a layer.
    """
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    layers = list(model.encoder.blocks[-2:-1]) if isinstance(model, ViT) else convolutions[-1:]
    if model.segments or not layers:
        return None
    outputs: list[Tensor] = []
    with torch.enable_grad(), layers[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        logits = model.logits(images.detach().requires_grad_())
        (gradient,) = torch.autograd.grad(logits.amax(1).sum(), outputs[0])
    activation = outputs[0].detach()
    if isinstance(model, ViT):
        grid = model.get_patch_grid(images)
        activation, gradient = (
            tokens[:, -grid[0] * grid[1] :].mT.unflatten(2, grid) for tokens in (activation, gradient)
        )
    return (gradient.float().mean((2, 3), keepdim=True) * activation).sum(1).relu()


def compute_hog_cells(images: Tensor, patch_size: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """Compute ADMA's HOG target, averaged over the color channels.

    Args:
        images: Shape `(N, 3, H, W)`.
        patch_size: Patch height and width in pixels.
        grid: Number of patch rows and columns.

    Returns:
        Histograms of shape `(N, bins, cell rows, cell columns)`.
    """
    cell_rows, cell_columns = (side // get_cell_size(side) for side in patch_size)
    cells = hog(images, patch_size, grid).reshape(len(images), *grid, -1, BINS, cell_rows, cell_columns)
    return cells.mean(3).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
