"""Shallow feature alignment: move each channel's mean and deviation to the source's, at early batch norms."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

MEMORY_IMAGES = 32
MAX_GAIN = 3.0
SHALLOW_FRACTION = 0.5  # Deeper layers encode the class, so their moments depend on the class prior.
EPSILON = 1e-5


def find_alignment_layers(network: nn.Module) -> dict[str, Any]:
    """Return by name the batch norms with running statistics in the first half of `network`."""
    modules = list(network.named_modules())
    depths = list(accumulate(int(isinstance(module, nn.Conv2d | nn.Linear)) for _, module in modules))
    return {
        name: module
        for (name, module), depth in zip(modules, depths, strict=True)
        if isinstance(module, _BatchNorm)
        and not isinstance(module, nn.BatchNorm1d)
        and module.running_mean is not None
        and depth <= SHALLOW_FRACTION * depths[-1]
    }


def compute_channel_moments(features: Tensor) -> Tensor:
    """Return the mean and biased variance of each channel (axis 1) of `features`, shape `(2, channels)`."""
    return torch.stack(torch.batch_norm_update_stats(features.detach().float(), None, None, 0))


class FeatureAlignment(nn.Module):
    """Keeps the stream's moments at the inputs of shallow batch norms, and maps them to the source's.

    Args:
        network: The network whose layers `find_alignment_layers` lists.
        source_moments: `SourceStatistics.layer_moments`. Other layers use their running statistics.
    """

    source_moments: Tensor  # All layers' channels, concatenated: shape `(2, channel_count)`.
    stream_moments: Tensor
    image_weight: Tensor  # Of `stream_moments`; it decays with the age of each image.

    def __init__(self, network: nn.Module, source_moments: Mapping[str, Tensor]) -> None:
        super().__init__()
        layers = find_alignment_layers(network)
        moments = [
            source_moments.get(name, torch.stack([layer.running_mean, layer.running_var])).to(
                layer.running_mean
            )
            for name, layer in layers.items()
        ]
        self.channel_counts = {name: layer.num_features for name, layer in layers.items()}
        self.register_buffer("source_moments", torch.cat(moments, dim=1), persistent=False)
        self.register_buffer("stream_moments", self.source_moments.clone())
        self.register_buffer("image_weight", torch.zeros(()))

    def advance(self, batch_size: int, restart: Tensor) -> None:
        """Age the estimate by `batch_size` images, or discard it if the boolean `restart` holds."""
        self.image_weight.mul_((1 - 1 / MEMORY_IMAGES) ** batch_size * ~restart)

    @contextmanager
    def attach(self, network: nn.Module, enabled: Tensor, image_count: int) -> Iterator[None]:
        """Align one forward pass of `network`, if the boolean `enabled` holds.

        Each layer first adds its input to the estimate, with the weight of `image_count` images. An
        `image_count` of 0 leaves the estimate unchanged.
        """
        momentum = None
        if image_count:
            self.image_weight.add_(image_count * enabled)
            momentum = image_count * enabled / self.image_weight.clamp(min=1)
        with ExitStack() as hooks:
            for layer, source, stream in self._iterate_layers(network):
                align = partial(_align_input, source, stream, enabled, momentum)
                hooks.enter_context(layer.register_forward_pre_hook(align))
            yield

    def fold_into(self, network: nn.Module) -> None:
        """Write the present alignment into the running statistics of `network`, a copy on the CPU."""
        for layer, source, stream in self._iterate_layers(network):
            gain, offset = _compute_affine_map(source.cpu(), stream.cpu())
            layer.running_mean = (layer.running_mean - offset) / gain
            layer.running_var = (layer.running_var + layer.eps) / gain.square() - layer.eps

    def _iterate_layers(self, network: nn.Module) -> Iterator[tuple[Any, Tensor, Tensor]]:
        sizes = list(self.channel_counts.values())
        layers = map(network.get_submodule, self.channel_counts)
        return zip(
            layers, self.source_moments.split(sizes, 1), self.stream_moments.split(sizes, 1), strict=True
        )


def _compute_affine_map(source: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gain and offset per channel that map the moments `stream` to the moments `source`."""
    gain = ((source[1] + EPSILON) / (stream[1] + EPSILON)).sqrt().clamp(max=MAX_GAIN)
    return gain, source[0] - gain * stream[0]


def _align_input(
    source: Tensor, stream: Tensor, enabled: Tensor, momentum: Tensor | None, _layer: Any, inputs: Any
) -> Tensor:
    features = inputs[0]
    if momentum is not None:
        batch = compute_channel_moments(features)
        between_variance = momentum * (1 - momentum) * (batch[0] - stream[0]).square()
        stream.lerp_(batch, momentum)[1].add_(between_variance)
    gain, offset = _compute_affine_map(source, stream)
    shape = (-1, *[1] * (features.ndim - 2))
    gain, offset = gain.where(enabled, 1).view(shape), offset.where(enabled, 0).view(shape)
    return torch.addcmul(offset, features, gain).to(features.dtype)
