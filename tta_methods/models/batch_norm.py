"""Batch norm layers for test-time adaptation, and the function that installs them.

`convert_batch_norms` gives a layer a class that derives from both an `AdaptiveBatchNorm` and its original
class, such as `PooledBatchNorm2d` or `RobustBatchNormAct2d`. Parameters, state-dict keys and the original
`forward` (a fused activation, for example) are preserved. `freeze_bn_statistics` reverts the conversion.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

BatchNormMode = Literal["pooled", "batch"]
Statistics = tuple[Tensor, Tensor]  # mean and variance, each of shape (num_channels,)

# The batch size with which the methods were published.
POOLED_BATCH_SIZE = 64
# The weight of the source statistics as the batch size approaches 0. Without it, the estimation noise of
# each layer propagates to the next.
SOURCE_STATISTICS_WEIGHT = 0.25
# The target weight of `TrackingBatchNorm` at the output of a network, relative to that at its input.
TARGET_WEIGHT_DEPTH_RATIO = 5


class BatchNormCall(NamedTuple):
    """The arguments with which the `forward` of the original class runs."""

    inputs: Tensor
    statistics: Statistics | None = None  # used instead of the running statistics
    training: bool = False


class AdaptiveBatchNorm(_BatchNorm):
    """Base class of the converted layers. Subclasses implement `configure` and `prepare_call`."""

    adaptive_class: ClassVar[type["AdaptiveBatchNorm"]]
    original_class: ClassVar[type[_BatchNorm]]
    running_mean: Tensor
    running_var: Tensor

    def configure(self, *args: Any, **kwargs: Any) -> None:
        """Initialize a converted layer. `args` and `kwargs` are the options that a subclass defines."""

    def prepare_call(self, inputs: Tensor) -> BatchNormCall:
        """Return how to normalize `inputs`, shape `(batch_size, num_channels, ...)`."""
        raise NotImplementedError

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Normalize `inputs`, shape `(batch_size, num_channels, ...)`. `args` and `kwargs` are passed on."""
        call = self.prepare_call(inputs)
        if call.statistics is None and call.training == self.training:
            return super().forward(call.inputs, *args, **kwargs)
        # The original `forward` reads its mode and statistics from `self`, so it runs on a shallow copy.
        layer = object.__new__(self.original_class)
        vars(layer).update(vars(self), training=call.training)
        if call.statistics is not None:
            vars(layer).update(running_mean=call.statistics[0], running_var=call.statistics[1])
        return layer.forward(call.inputs, *args, **kwargs)

    @property
    def running_statistics(self) -> Statistics:
        """The running mean and variance."""
        return self.running_mean, self.running_var

    def restore_original_class(self) -> None:
        """Revert the conversion, keeping the current running statistics."""
        self.__class__ = self.original_class  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle cannot import a class that was created at run time.
        return _create_empty_layer, (self.adaptive_class, self.original_class), self.__getstate__()


class SubsetBatchNorm(AdaptiveBatchNorm):
    """Base class of the layers whose batch statistics `restrict_statistics` can limit to some samples."""

    sample_mask: Tensor | None = None

    def configure(self) -> None:
        """Stop the original `forward` from updating the running statistics."""
        self.track_running_stats = False

    def prepare_batch_call(self, inputs: Tensor, fallback: Statistics | None) -> BatchNormCall:
        """Normalize `inputs` by batch statistics, or by `fallback` if each channel has a single value."""
        if not _has_variance(inputs):
            return BatchNormCall(inputs, fallback)
        if self.sample_mask is None:
            return BatchNormCall(inputs, training=True)
        mean, variance = _compute_subset_statistics(inputs, self.sample_mask)
        if fallback is not None and not _has_variance(inputs[:1]):
            is_single_sample = self.sample_mask.sum() == 1
            mean = fallback[0].where(is_single_sample, mean)
            variance = fallback[1].where(is_single_sample, variance)
        # Excluded samples become zero, because statistics of other samples could make them overflow.
        scale = self.sample_mask[:, None] * (variance + self.eps).rsqrt()
        broadcast_index = (..., *[None] * (inputs.ndim - 2))
        normalized = (inputs - mean.to(inputs)[broadcast_index]) * scale.to(inputs)[broadcast_index]
        # With identity statistics, the original `forward` applies only its affine transform.
        return BatchNormCall(normalized, (torch.zeros_like(mean), torch.full_like(mean, 1 - self.eps)))


class BatchStatisticsBatchNorm(SubsetBatchNorm):
    """Normalizes each batch by its own statistics, as in Tent. The running statistics do not change."""

    def prepare_call(self, inputs: Tensor) -> BatchNormCall:
        """Return the call that normalizes `inputs` by their batch statistics."""
        return self.prepare_batch_call(inputs, None if self.running_mean is None else self.running_statistics)


class PooledBatchNorm(SubsetBatchNorm):
    """Pools the statistics of about the last `POOLED_BATCH_SIZE` images.

    A batch of at least that size is normalized by its own statistics. The running statistics change only
    under `pool_statistics`.
    """

    source_mean: Tensor
    source_var: Tensor
    step_batch_size: int | None = None
    pending_statistics: dict[nn.Module, Statistics] | None = None

    def configure(self) -> None:
        """Store the source statistics, in buffers that are not part of the state dict."""
        super().configure()
        self.register_buffer("source_mean", self.running_mean.clone(), persistent=False)
        self.register_buffer("source_var", self.running_var.clone(), persistent=False)

    def prepare_call(self, inputs: Tensor) -> BatchNormCall:
        """Return the call that normalizes `inputs` by the pooled statistics."""
        batch_weight = min(1, (self.step_batch_size or len(inputs)) / POOLED_BATCH_SIZE)
        if self.sample_mask is None:
            batch_statistics = _compute_statistics(inputs)
        else:
            batch_statistics = _compute_subset_statistics(inputs.detach(), self.sample_mask)
        pooled = mix_statistics(self.running_statistics, batch_statistics, batch_weight)
        if self.pending_statistics is not None:
            self.pending_statistics.setdefault(self, pooled)
        statistics = self._mix_with_source(pooled, batch_weight)
        if batch_weight == 1:
            return self.prepare_batch_call(inputs, statistics)
        return BatchNormCall(inputs, statistics)

    def freeze_statistics(self, batch_size: int) -> None:
        """Store the statistics that normalized the latest batch, of `batch_size` images, as running ones."""
        batch_weight = min(1, batch_size / POOLED_BATCH_SIZE)
        self.running_mean, self.running_var = self._mix_with_source(self.running_statistics, batch_weight)
        self.track_running_stats = True
        del self.source_mean, self.source_var

    def _mix_with_source(self, pooled: Statistics, batch_weight: float) -> Statistics:
        source_weight = SOURCE_STATISTICS_WEIGHT * (1 - batch_weight)
        return mix_statistics(pooled, (self.source_mean, self.source_var), source_weight)


class AlphaBatchNorm(AdaptiveBatchNorm):
    """BN-α: interpolates between the source statistics and the batch's mean and unbiased variance.

    The statistics carry no gradient. Only 4D inputs are adapted.
    """

    def configure(self, alpha: float) -> None:
        """Set `alpha`, the weight of the batch statistics."""
        self.track_running_stats = False
        self.bn_alpha = alpha

    def prepare_call(self, inputs: Tensor) -> BatchNormCall:
        """Return the call that normalizes `inputs` by the interpolated statistics."""
        if inputs.ndim != 4 or not _has_variance(inputs):
            return BatchNormCall(inputs)
        mean, variance = _compute_statistics(inputs)
        value_count = inputs[:, 0].numel()
        mean = self.running_mean.lerp(mean, self.bn_alpha)
        variance = self.running_var.lerp(variance * value_count / (value_count - 1), self.bn_alpha)
        return BatchNormCall(inputs, (mean, variance))

    def extra_repr(self) -> str:
        """Return the original description, followed by `alpha`."""
        return f"{super().extra_repr()}, alpha={self.bn_alpha}"


class TrainingBatchNorm(AdaptiveBatchNorm):
    """Runs in training mode under `update_running_statistics`, and otherwise in evaluation mode."""

    is_updating = False

    def configure(self, momentum: float) -> None:
        """Set `momentum`, the weight of a batch in the running statistics."""
        self.momentum = momentum

    def prepare_call(self, inputs: Tensor) -> BatchNormCall:
        """Return the call for `inputs`. A single value per channel uses the running statistics."""
        return BatchNormCall(inputs, training=self.is_updating and _has_variance(inputs))


class RobustBatchNorm(AdaptiveBatchNorm):
    """RoTTA's layer: under `update_running_statistics`, updates them and normalizes by the result."""

    is_updating = False

    def configure(self, momentum: float) -> None:
        """Set `momentum`, the weight of a batch in the running statistics."""
        self.bn_momentum = momentum

    def prepare_call(self, inputs: Tensor) -> BatchNormCall:
        """Return the call for `inputs`, whose gradient includes the path through the updated statistics."""
        if not self.is_updating:
            return BatchNormCall(inputs)
        values = inputs.movedim(1, -1).float()
        variance, mean = torch.var_mean(values.flatten(0, -2), dim=0, correction=0)
        mean = self.running_mean.lerp(mean, self.bn_momentum)
        variance = self.running_var.lerp(variance, self.bn_momentum)
        detached_mean, detached_variance = statistics = mean.detach(), variance.detach()
        torch._foreach_copy_(list(self.running_statistics), list(statistics))
        # The identity in value, but differentiable with respect to the statistics.
        scale = ((detached_variance + self.eps) / (variance + self.eps)).sqrt()
        return BatchNormCall(((values - mean) * scale + detached_mean).movedim(-1, 1), statistics)

    def extra_repr(self) -> str:
        """Return the original description, followed by the momentum that this class uses."""
        return f"{super().extra_repr()}, bn_momentum={self.bn_momentum}"


class TrackingBatchNorm(AdaptiveBatchNorm):
    """Keel's layer: under `track_statistics`, moves its running statistics toward a source-batch mixture."""

    source_statistics: Statistics | None = None
    target_weight: float
    tracking_momentum: float

    def prepare_call(self, inputs: Tensor) -> BatchNormCall:
        """Update the running statistics from `inputs`, and return the call that normalizes by them."""
        if self.source_statistics is not None:
            target = mix_statistics(self.source_statistics, _compute_statistics(inputs), self.target_weight)
            updated = mix_statistics(self.running_statistics, target, self.tracking_momentum)
            torch._foreach_copy_(list(self.running_statistics), list(updated))
        return BatchNormCall(inputs)


def convert_batch_norms(
    norms: Iterable[Any], adaptive_class: type[AdaptiveBatchNorm], **options: Any
) -> None:
    """Convert batch norm layers in place. References to the layers and their parameters stay valid.

    Args:
        norms: The layers, of any subclass of torch's `_BatchNorm`. An earlier conversion is replaced.
        adaptive_class: The behavior to install.
        **options: The arguments of `adaptive_class.configure`.
    """
    for norm in norms:
        original_class: Any = norm.original_class if isinstance(norm, AdaptiveBatchNorm) else type(norm)
        norm.__class__ = _create_layer_class(adaptive_class, original_class)  # type: ignore[arg-type]
        norm.configure(**options)


@cache
def _create_layer_class(adaptive_class: type[AdaptiveBatchNorm], original_class: type) -> type:
    name = adaptive_class.__name__.removesuffix("BatchNorm") + original_class.__name__
    attributes = {"adaptive_class": adaptive_class, "original_class": original_class}
    return type(name, (adaptive_class, original_class), attributes)


def _create_empty_layer(adaptive_class: Any, original_class: Any) -> Any:
    return object.__new__(_create_layer_class(adaptive_class, original_class))


def enable_test_time_bn(norms: Iterable[Any], mode: str) -> None:
    """Make `norms` use test statistics in `mode`. Layers without running statistics cannot be pooled."""
    for norm in norms:
        can_pool = mode == "pooled" and norm.running_mean is not None
        convert_batch_norms([norm], PooledBatchNorm if can_pool else BatchStatisticsBatchNorm)


def freeze_bn_statistics(network: nn.Module, batch_size: int) -> None:
    """Restore the original batch norm classes of `network`, whose latest batch had `batch_size` images."""
    for norm in network.modules():
        if isinstance(norm, PooledBatchNorm):
            norm.freeze_statistics(batch_size)
        if isinstance(norm, AdaptiveBatchNorm):
            norm.restore_original_class()


def is_pooled(module: nn.Module) -> bool:
    """Return whether `module` is a `PooledBatchNorm`."""
    return isinstance(module, PooledBatchNorm)


def get_running_statistics(norms: Sequence[Any]) -> list[Tensor]:
    """Return the running mean and variance of each layer in `norms`, as one flat list."""
    return [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]


@contextmanager
def pool_statistics(norms: Sequence[nn.Module], batch_size: int, skip_update: Tensor) -> Iterator[None]:
    """Span one adaptation step, and then store the statistics of each layer's first forward pass.

    Args:
        norms: The `PooledBatchNorm` layers.
        batch_size: The number of images in the step, which a pass over views or subsets does not show.
        skip_update: A scalar that is read on exit. If it is nonzero, the running statistics do not change.
    """
    pending: dict[Any, Statistics] = {}
    with _set_attributes(norms, step_batch_size=batch_size, pending_statistics=pending):
        yield
    for norm, statistics in pending.items():
        for buffer, updated in zip(norm.running_statistics, statistics, strict=True):
            buffer.copy_(torch.where(skip_update > 0, buffer, updated))


def restrict_statistics(norms: Sequence[nn.Module], sample_mask: Tensor) -> AbstractContextManager[None]:
    """Normalize the selected samples as if the others were absent, without changing any shape.

    Args:
        norms: The `SubsetBatchNorm` layers.
        sample_mask: A boolean tensor of shape `(batch_size,)`. Outputs where it is false are meaningless.
    """
    return _set_attributes(norms, sample_mask=sample_mask)


def update_running_statistics(norms: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Make `norms`, of class `TrainingBatchNorm` or `RobustBatchNorm`, update on each forward pass."""
    return _set_attributes(norms, is_updating=True)


@contextmanager
def track_statistics(
    norms: Sequence[nn.Module], source_statistics: Sequence[Tensor], target_weight: float, momentum: float
) -> Iterator[None]:
    """Make `TrackingBatchNorm` layers update their running statistics on each forward pass.

    Args:
        norms: The layers, in order of depth.
        source_statistics: `get_running_statistics` of the source model's layers.
        target_weight: The mean weight of the batch in the mixture. It grows linearly with depth.
        momentum: The weight of the mixture in the running statistics.
    """
    mean_depth_scale = (1 + TARGET_WEIGHT_DEPTH_RATIO) / 2
    with _set_attributes(norms, source_statistics=None, target_weight=0.0, tracking_momentum=momentum):
        for index, norm in enumerate(norms):
            depth_scale = 1 + (TARGET_WEIGHT_DEPTH_RATIO - 1) * ((index + 0.5) / len(norms))
            vars(norm).update(
                source_statistics=(source_statistics[2 * index], source_statistics[2 * index + 1]),
                target_weight=min(1, target_weight * depth_scale / mean_depth_scale),
            )
        yield


@contextmanager
def _set_attributes(norms: Sequence[nn.Module], **attributes: Any) -> Iterator[None]:
    """Shadow class-level defaults. They are removed on exit: a changed attribute prevents a CUDA graph."""
    for norm in norms:
        vars(norm).update(attributes)
    try:
        yield
    finally:
        for norm in norms:
            for name in attributes:
                vars(norm).pop(name, None)


def mix_statistics(first: Statistics, second: Statistics, weight: float | Tensor) -> Statistics:
    """Return the mean and variance of the mixture `(1 - weight) * first + weight * second`."""
    between_variance = weight * (1 - weight) * (second[0] - first[0]).square()
    return first[0].lerp(second[0], weight), first[1].lerp(second[1], weight) + between_variance


def _has_variance(inputs: Tensor) -> bool:
    return inputs.numel() > inputs.shape[1]


def _compute_statistics(inputs: Tensor) -> Statistics:
    return torch.batch_norm_update_stats(inputs.detach().float(), None, None, 0)  # `var_mean` is far slower


def _compute_subset_statistics(inputs: Tensor, sample_mask: Tensor) -> Statistics:
    variances, means = torch.var_mean(inputs.reshape(*inputs.shape[:2], -1), dim=2, correction=0)
    weights = sample_mask[:, None] / sample_mask.sum().clamp(min=1)
    mean = (weights * means).sum(0)
    return mean, (weights * (variances + (means - mean).square())).sum(0)
