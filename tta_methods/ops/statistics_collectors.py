"""The source statistics of the baselines, which `SourceStatistics.extras` stores."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tta_methods.models.backbones.backbone import Backbone, is_norm
from tta_methods.models.backbones.vit import ViT
from tta_methods.ops.losses import entropy
from tta_methods.ops.moments import RunningMoments
from tta_methods.runtime.source_data import SourceData

CLASS_TOKEN_MOMENTS = "class_token_moments"
CONFIDENT_FEATURE_MOMENTS = "confident_feature_moments"
BLOCK_MEAN = "block_mean"
BLOCK_COVARIANCE = "block_covariance"
NORM_OUTPUT_MOMENTS = "norm_output_moments"
CONFIDENT_ENTROPY_MARGIN = 0.5 - 1 / math.log(1000)  # as a fraction of ln C
MIN_CONFIDENT_IMAGE_COUNT = 16  # the moments of fewer would reveal single images
MAX_CHANNEL_GROUP_SIZE = 32  # in a network other than a ViT
_BLOCK_CLASS_NAME = re.compile("Block|Bottle[Nn]eck|BasicLayer|Residual|MBConv|SeparableConv|ConvNextLayer")


@contextmanager
def hook_outputs(layers: Sequence[nn.Module], hook: Callable[[int, Tensor], Tensor | None]) -> Iterator[None]:
    """Call `hook(index, output)` on each tensor that one of `layers` returns. A result replaces it."""

    def call_hook(index: int, _layer: nn.Module, _inputs: Any, output: Any) -> Tensor | None:
        return hook(index, output) if isinstance(output, Tensor) else None

    with ExitStack() as handles:
        for index, layer in enumerate(layers):
            handles.enter_context(layer.register_forward_hook(partial(call_hook, index)))
        yield


def select_indexed(tensors: Any, name: str) -> dict[int, Tensor]:
    """Return by index the values of the mapping `tensors` whose keys are `name`, a dot and an index."""
    return {
        int(key.rpartition(".")[2]): value for key, value in tensors.items() if key.startswith(f"{name}.")
    }


def is_confident(logits: Tensor) -> Tensor:
    """Return whether each row of `logits` is below DPCore's entropy limit for source images."""
    return entropy(logits) < CONFIDENT_ENTROPY_MARGIN * math.log(logits.shape[1])


def find_norm_layers(model: Backbone) -> list[nn.Module]:
    """Return the 2-D batch norms of `model` or, if it has none, all its normalization layers."""
    norms = list(filter(is_norm, model.modules()))
    return [norm for norm in norms if isinstance(norm, nn.BatchNorm2d)] or norms


class Blocks:
    """A model's blocks or, if it has none, its convolutions, and the channel groups of their outputs.

    Args:
        model: The model.
    """

    def __init__(self, model: Backbone) -> None:
        self.is_vit = isinstance(model, ViT)
        blocks = list(model.encoder.blocks) if isinstance(model, ViT) else _find_blocks(model.network)
        convolutions: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
        self.layers = blocks or convolutions
        self._is_convolutional = [
            any(isinstance(layer, nn.Conv2d) for layer in block.modules()) for block in self.layers
        ]

    def get_channel_axis(self, index: int, output: Tensor) -> int:
        """Return the channel axis of `output`, which block `index` returned."""
        return 1 if output.ndim == 4 and self._is_convolutional[index] else -1

    def split_groups(self, index: int, output: Tensor) -> Tensor:
        """Return `output` of block `index` in fp32, shape `(group_count, position_count, group_size)`."""
        rows = output.movedim(self.get_channel_axis(index, output), -1).flatten(0, -2).float()
        width = rows.shape[1]
        group_size = width if self.is_vit else math.gcd(width, MAX_CHANNEL_GROUP_SIZE)
        return rows.unflatten(1, (-1, group_size)).transpose(0, 1)

    def merge_groups(self, index: int, groups: Tensor, output: Tensor) -> Tensor:
        """Return `groups`, as from `split_groups(index, output)`, in the shape and type of `output`."""
        axis = self.get_channel_axis(index, output)
        return (
            groups.transpose(0, 1).reshape(output.movedim(axis, -1).shape).movedim(-1, axis).to(output.dtype)
        )


def _find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the outermost descendants of `module` whose class is named like a block."""
    return [
        block
        for child in module.children()
        for block in ([child] if _BLOCK_CLASS_NAME.search(type(child).__name__) else _find_blocks(child))
    ]


class OutputCollector(ABC):
    """A `StatisticsCollector` of the outputs of some layers.

    Args:
        layers: The layers of the model that `attach` will receive.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.layers = layers

    def attach(self, model: Backbone) -> AbstractContextManager[None]:
        """Return a context that collects from the forward passes of `model`."""
        return hook_outputs(self.layers, self.add_output)

    def collect_from(self, model: Backbone, source: SourceData, max_image_count: int) -> dict[str, Tensor]:
        """Return the tensors of `compute` for `model` on at most `max_image_count` images of `source`."""
        with torch.no_grad(), self.attach(model):
            for images, _ in source.batches(max_image_count):
                model(images)  # with all tokens, whatever the engine
        return self.compute()

    @abstractmethod
    def add_output(self, index: int, output: Tensor) -> None:
        """Add the `output` of layer `index`."""

    @abstractmethod
    def compute(self) -> dict[str, Tensor]:
        """Return the tensors for `SourceStatistics.extras`."""


class ClassTokenCollector(OutputCollector):
    """Moments of the class token after each block of the ViT `model`, through the next norm."""

    def __init__(self, model: ViT) -> None:
        super().__init__(list(model.encoder.blocks))
        self._norms = model.get_block_output_norms()
        self._moments = [RunningMoments() for _ in self.layers]

    def add_output(self, index: int, output: Tensor) -> None:
        self._moments[index].add_rows(self._norms[index](output[:, 0]))

    def compute(self) -> dict[str, Tensor]:
        return {CLASS_TOKEN_MOMENTS: torch.cat([moments.compute_moments() for moments in self._moments], 1)}


class NormOutputCollector(OutputCollector):
    """Moments over the images of each element of the outputs of `find_norm_layers(model)`."""

    def __init__(self, model: Backbone) -> None:
        super().__init__(find_norm_layers(model))
        self._moments: dict[int, RunningMoments] = defaultdict(RunningMoments)

    def add_output(self, index: int, output: Tensor) -> None:
        self._moments[index].add_rows(output)

    def compute(self) -> dict[str, Tensor]:
        return {
            f"{NORM_OUTPUT_MOMENTS}.{i}": moments.compute_moments() for i, moments in self._moments.items()
        }


class BlockCovarianceCollector(OutputCollector):
    """Mean and covariance, over all positions, of each channel group of `Blocks(model)`.

    A covariance is stored as its upper triangle; see `unpack_symmetric`.
    """

    def __init__(self, model: Backbone) -> None:
        self._blocks = Blocks(model)
        super().__init__(self._blocks.layers)
        self._sums: dict[int, tuple[int, Tensor, Tensor]] = {}  # row count, sum, sum of outer products

    def add_output(self, index: int, output: Tensor) -> None:
        groups = self._blocks.split_groups(index, output)
        mean, scatter = (tensor.cpu().double() for tensor in compute_mean_and_scatter(groups))
        count = groups.shape[1]
        total, first, second = self._sums.get(index, (0, 0, 0))
        self._sums[index] = total + count, first + count * mean, second + scatter + count * mean.mT @ mean

    def compute(self) -> dict[str, Tensor]:
        tensors = {}
        for index, (count, first, second) in self._sums.items():
            covariance = (second - first.mT @ first / count) / max(1, count - 1)
            rows, columns = torch.triu_indices(*covariance.shape[1:])
            tensors[f"{BLOCK_MEAN}.{index}"] = (first / count).float()
            tensors[f"{BLOCK_COVARIANCE}.{index}"] = covariance[:, rows, columns].float()
        return tensors


def compute_mean_and_scatter(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means, `(G, 1, D)`, and scatter matrices, `(G, D, D)`, of `groups`, shape `(G, N, D)`."""
    with torch.autocast(groups.device.type, enabled=False):
        mean = groups.mean(1, keepdim=True)
        centered = groups - mean
        return mean, centered.mT @ centered


def unpack_symmetric(triangles: Tensor, size: int) -> Tensor:
    """Return the symmetric matrices, `(G, size, size)`, whose upper triangles are the rows of `triangles`."""
    rows, columns = torch.triu_indices(size, size)
    matrices = triangles.new_empty(len(triangles), size, size)
    matrices[:, rows, columns] = matrices[:, columns, rows] = triangles
    return matrices


class ConfidentFeatureCollector:
    """Moments of the features for which `is_confident` holds, if at least `MIN_CONFIDENT_IMAGE_COUNT` do."""

    def __init__(self) -> None:
        self._moments = RunningMoments()

    def attach(self, model: Backbone) -> AbstractContextManager[Any]:
        """Return a context that collects from the forward passes of `model`."""
        return model.register_forward_hook(
            lambda _model, _inputs, output: self._moments.add_rows(
                output.feature[is_confident(output.logits)]
            )
        )

    def compute(self) -> dict[str, Tensor]:
        """Return the tensors for `SourceStatistics.extras`."""
        if self._moments.row_count < MIN_CONFIDENT_IMAGE_COUNT:
            return {}
        return {CONFIDENT_FEATURE_MOMENTS: self._moments.compute_moments()}


def create_collectors(model: Backbone) -> list[Any]:
    """Return the collectors of a statistics file for `model`.

    `NormOutputCollector` is left out, because its tensors can be as large as the model.
    """
    if model.segments or isinstance(model.network, torch.jit.ScriptModule):
        return []
    collectors: list[Any] = [BlockCovarianceCollector(model)]
    if isinstance(model, ViT) and ViT.has_class_attention(model.encoder):
        collectors += [ClassTokenCollector(model), ConfidentFeatureCollector()]
    return collectors
