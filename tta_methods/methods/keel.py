"""Keel, our own method: selected input and feature alignment, then logit centering and self-training."""

import copy
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone, is_norm
from tta_methods.models.batch_norm import (
    TrackingBatchNorm,
    convert_batch_norms,
    get_running_statistics,
    track_statistics,
)
from tta_methods.models.input_correction import QuantileMatching
from tta_methods.models.loader_registry import find_model_metadata
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.models.wrapping import convert_to_patch_model
from tta_methods.ops.class_prior import (
    MARGINAL_EMA_DECAY,
    MAX_CLASS_IMBALANCE,
    ClassPrior,
    HysteresisImbalanceGate,
    resolve_class_prior,
)
from tta_methods.ops.ema import clone_frozen_parameters
from tta_methods.ops.feature_alignment import FeatureAlignment, find_alignment_layers
from tta_methods.ops.input_alignment import InputAlignment
from tta_methods.ops.logit_centering import LogitCentering
from tta_methods.ops.losses import cross_entropy
from tta_methods.ops.masking import forward_partial_view, supports_patch_dropping
from tta_methods.ops.selective_alignment import AlignmentMode, SelectiveAlignment
from tta_methods.ops.temporal_filter import TemporalHMMFilter
from tta_methods.registry import register
from tta_methods.runtime.engine import can_read_without_sync
from tta_methods.settings import (
    BelowOne,
    Fraction,
    NonNegative,
    OptimizerName,
    OptimSettings,
    Positive,
    setting,
)

REFERENCE_BATCH_SIZE = 16
# Higher confidence gives a small gradient; lower confidence gives noisy pseudo-labels.
TARGET_CONFIDENCE = 0.6
REFERENCE_WEIGHT_SCALE = 0.0026  # `compute_weight_scale` of ViT-S, for which `lr` is stated
MAX_MODEL_LR_SCALE = 2.0
ZERO_SHOT_LR_SCALE = 0.25  # at the full rate, training raises the error of CLIP
MIN_UNCERTAINTY_LR_SCALE = 0.36  # below it, steps become less frequent instead of smaller
PIXEL_STRIDE = 8  # of the pixels that enter a segmentation model's running statistics
MIN_DOMINANT_IMAGE_COUNT = 3


class AdaptationMode(IntEnum):
    """What Keel's step does behind the imbalance gate."""

    PAUSED = 0
    ADAPTING = 1  # logit centering and batch norm statistics
    TRAINING = 2  # and a gradient step


@dataclass(frozen=True, kw_only=True)
class KeelSettings(OptimSettings):
    """The learning rate and Adam's betas are for a batch of 16. The other decays are per image."""

    input_alignment_strength: Fraction = setting(
        0.85, "Corrected fraction of the difference from the training images; 0 disables input alignment."
    )
    feature_alignment: bool = setting(True, "Align the inputs of the shallow batch norms.")
    class_shares: ClassPrior = setting(
        "unknown",
        "Class prior: unknown, balanced, training, or a number per class, as in 3,1 or dog=3,cat=1.",
    )
    optimizer: OptimizerName = setting("Adam", "The optimizer: SGD, Adam or AdamW.")
    lr: NonNegative = setting(7e-5, "Learning rate for ViT-S at a batch of 16; it is scaled to both.")
    train_share: Annotated[float, Field(ge=1 / 1024, le=1)] = setting(
        3 / 16, "Fraction of the images to train on, counted in whole-image equivalents."
    )
    keep: Fraction = setting(0.6, "Fraction of the patches that the training view keeps.")
    temperature: Positive = setting(0.25, "Temperature that sharpens the training target.")
    centring: bool = setting(True, "Subtract the running bias of the logits.")
    shrinkage: NonNegative = setting(0.04, "Shrinkage of that bias toward zero; 0 subtracts all of it.")
    bn_target_weight: Fraction = setting(0.3, "Mean weight of the stream in the batch norm statistics.")
    runs: bool = setting(True, "Smooth the predictions while the stream is temporally correlated.")
    uncertainty_exponent: NonNegative = setting(
        2.0, "The learning rate is scaled by the mean Gini impurity to this power."
    )
    max_class_imbalance: NonNegative = setting(
        MAX_CLASS_IMBALANCE, "Pause above this class imbalance of the predictions; 1 or more never pauses."
    )
    memory_decay: BelowOne = setting(MARGINAL_EMA_DECAY, "EMA decay of the running statistics, per image.")
    source_decay: Fraction = setting(0.999, "Decay of the weights toward the source's, per image; 1 is none.")

    presets: ClassVar = {
        "segmentation": {
            "lr": 2e-5,
            "train_share": 0.25,
            "keep": 0.5,
            "input_alignment_strength": 0.7,
            "temperature": 1.0,
            "uncertainty_exponent": 0.0,
            "source_decay": 0.995,
        }
    }

    def get_unused_fields(self) -> dict[str, str]:
        unused = {} if self.class_shares == "unknown" else {"max_class_imbalance": "class_shares is stated"}
        return super().get_unused_fields() | unused

    def get_timing_settings(self) -> Self:
        return replace(self, max_class_imbalance=1)

    def count_images_per_update(self, batch_size: int) -> int:
        """Return the images between gradient steps: several batches if `batch_size` is too small for one."""
        return batch_size * max(1, round(1 / (self.train_share * batch_size)))

    def get_learning_rate(self, batch_size: int) -> float:
        return self.lr * math.sqrt(self.count_images_per_update(batch_size) / REFERENCE_BATCH_SIZE)

    def get_adam_betas(self, batch_size: int) -> tuple[float, float]:
        beta1, beta2 = super().get_adam_betas(batch_size)
        exponent = self.count_images_per_update(batch_size) / REFERENCE_BATCH_SIZE
        return beta1**exponent, beta2**exponent


def compute_weight_scale(parameters: Iterable[Tensor]) -> Tensor:
    """Return the median of RMS / √fan_in over the matrices in `parameters`.

    An Adam step changes a layer's output, relative to its size, by about the learning rate over this scale.
    """
    scales = [
        weight.detach().square().mean().div(weight[0].numel()).sqrt()
        for weight in parameters
        if weight.ndim > 1
    ]
    return torch.stack(scales).median() if scales else torch.tensor(REFERENCE_WEIGHT_SCALE)


@register("keel")
class Keel(TTAMethod):
    """Aligns the input and shallow features while that helps, and self-trains on a balanced stream."""

    version = 3
    settings_class = KeelSettings
    cost = "1.3 F + 0.2 B"
    writes_only_through_ops = True
    segments = True
    needs_head = True
    accepts_source_statistics = True
    supports_black_box = True
    takes_single_images = True
    predicts_with = "model"
    settings: KeelSettings
    model_lr_scale: Tensor
    used_source_model: Tensor
    update_credit: Tensor  # a gradient step is due when it reaches 1

    @classmethod
    def prepare_model(cls, model: nn.Module) -> nn.Module:
        # A ViT that can drop patches trains faster.
        return convert_to_patch_model(super().prepare_model(model))

    def setup(self) -> None:
        settings, model = self.settings, self.model
        num_classes = model.num_classes
        if model.segments and settings.class_shares != "unknown":
            raise InputError(f"class_shares is for classifiers only, got {settings.class_shares!r}.")
        statistics = self.get_source_statistics()
        self.alignment = self._build_alignment(statistics)
        self.quantile_matching = self._build_quantile_matching()
        self.class_shares = resolve_class_prior(
            settings.class_shares, model, statistics.class_prior if statistics else None
        )
        self.logit_centering = LogitCentering(
            torch.full((num_classes,), 1 / num_classes) if self.class_shares is None else self.class_shares,
            statistics.class_logit_means if statistics else None,
            settings.shrinkage,
        )
        self.ignores_imbalance = self.class_shares is not None or model.segments
        self.is_always_adapting = settings.max_class_imbalance >= 1 or (
            self.ignores_imbalance and self.alignment.input is None
        )
        self.imbalance_gate = HysteresisImbalanceGate(
            num_classes, settings.max_class_imbalance, self.is_always_adapting
        )
        self.temporal_filter = TemporalHMMFilter(num_classes)
        self.batch_norms = [] if model.segments else model.get_batch_norms()
        self.with_buffers = [self.imbalance_gate, self.logit_centering, self.temporal_filter]
        self.with_buffers += [*self.alignment.get_rollback_modules(), *self.batch_norms]
        convert_batch_norms(self.batch_norms, TrackingBatchNorm)

        # Where most norm layers are batch norms, tracking their statistics leaves no gain for training.
        is_batch_norm_network = 2 * len(self.batch_norms) > sum(map(is_norm, model.modules()))
        self.trained_parameters = [] if is_batch_norm_network else model.get_body_parameters()
        if self.trained_parameters:
            self.optimize(self.trained_parameters)
        lr_scale = compute_weight_scale(self.trained_parameters) / REFERENCE_WEIGHT_SCALE
        lr_scale = lr_scale.clamp(max=MAX_MODEL_LR_SCALE)
        if (metadata := find_model_metadata(model.network)) and metadata.is_zero_shot:
            lr_scale = lr_scale * ZERO_SHOT_LR_SCALE
        self.register_buffer("model_lr_scale", lr_scale, persistent=False)
        self.source_weights = clone_frozen_parameters(self.trained_parameters)
        self.source_bn_statistics = clone_frozen_parameters(get_running_statistics(self.batch_norms))
        self.register_buffer("used_source_model", torch.tensor(False))
        self.register_buffer("update_credit", torch.zeros(()))

    def _get_input_strength(self) -> float:
        """An export that holds an input correction gets no second one."""
        return 0 if self.model.has_input_correction else self.settings.input_alignment_strength

    def _build_alignment(self, statistics: SourceStatistics | None) -> SelectiveAlignment:
        settings, network = self.settings, self.model.network
        input_alignment = feature_alignment = None
        if statistics and self._get_input_strength() and not self.model.segments:
            input_alignment = InputAlignment(statistics.input, self._get_input_strength())
        if settings.feature_alignment and not self.model.segments and find_alignment_layers(network):
            feature_alignment = FeatureAlignment(network, statistics.layer_moments if statistics else {})
        centroids = statistics.centroids if statistics and self.model.has_head else None
        return SelectiveAlignment(input_alignment, feature_alignment, centroids)

    def _build_quantile_matching(self) -> QuantileMatching | None:
        """A segmenter's certainty does not predict its mIoU, so its alignment needs no selection."""
        strength = self._get_input_strength()
        quantile_range = self.get_source_quantile_range() if self.model.segments and strength else None
        return None if quantile_range is None else QuantileMatching(quantile_range, strength)

    def choose_branch(self, images: Tensor) -> Tensor:
        is_update_due = self.update_credit + self.compute_update_credit(len(images)) >= 1 - 1e-4
        can_train = bool(self.trained_parameters and self.settings.lr)
        mode = torch.where(
            is_update_due & can_train, int(AdaptationMode.TRAINING), int(AdaptationMode.ADAPTING)
        )
        alignment_mode = self.alignment.choose_mode(self.model.convert_channels(images))
        return len(AdaptationMode) * alignment_mode + self.imbalance_gate.is_open * mode

    @property
    def mode(self) -> AdaptationMode:
        """The mode that `choose_branch` selected for the current batch."""
        return AdaptationMode(self.branch_taken % len(AdaptationMode))

    def step(self, images: Tensor) -> Tensor:
        was_adapting = self.mode != AdaptationMode.PAUSED
        is_adapting = self.imbalance_gate.is_open  # the forward pass updates it in place
        is_training = self.mode == AdaptationMode.TRAINING
        self.update_credit.add_(self.compute_update_credit(len(images)) - int(is_training)).clamp_(0, 1)
        logits, images = self.forward_corrected(images)
        if is_training and (not can_read_without_sync(is_adapting) or is_adapting):
            self.train_on_partial_view(images, logits)
        if was_adapting:
            self.restore_source_model(condition=~is_adapting)
        logits = self.apply_temporal_filter(logits)
        is_changed = is_adapting | was_adapting | self.alignment.is_active | self.temporal_filter.is_active
        self.used_source_model.copy_(~is_changed)
        self.log("adapting", is_adapting)
        self.log("alignment", self.alignment.selection.selected)
        return logits

    def answer(self, images: Tensor) -> Tensor:
        return self.apply_temporal_filter(self.forward_corrected(images)[0])

    def forward_corrected(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Update the alignment, the running means and the gate; return logits and aligned `images`."""
        alignment_mode = AlignmentMode(self.branch_taken // len(AdaptationMode))
        images = self.model.convert_channels(images)
        if self.quantile_matching is not None:
            images = self.quantile_matching(images)
        logits, images = self.alignment(self.model, images, alignment_mode, self.track_batch_norms)
        self.finite.require(logits.sum().isfinite())
        if can_read_without_sync(logits) and self.is_source_pass():
            self.source_logits = logits

        rows, momentum = logits, 1 - self.settings.memory_decay ** len(images)
        if self.model.segments:
            rows = logits[..., ::PIXEL_STRIDE, ::PIXEL_STRIDE].movedim(1, -1).flatten(0, -2)
        centered = self.logit_centering.update(rows, momentum, self.alignment.may_be_shifted)
        self.imbalance_gate.update(rows, centered, momentum)
        self.imbalance_gate.is_open.copy_(self.should_adapt())
        return logits if self.model.segments else logits - self.compute_logit_correction(), images

    def is_source_pass(self) -> bool:
        """Return whether this step's logits are finite and, before any correction, the source model's."""
        is_aligned = self.quantile_matching is not None or self.alignment.is_active
        has_source_weights = self.mode == AdaptationMode.PAUSED or not (
            self.trained_parameters or self.batch_norms
        )
        return has_source_weights and not (is_aligned or self.finite.tripped)

    def track_batch_norms(self, image_count: int) -> AbstractContextManager[None]:
        """Return a context in which, unless paused, all batch norms follow a pass of `image_count` images."""
        if self.mode == AdaptationMode.PAUSED:
            return nullcontext()
        settings, source = self.settings, list(self.source_bn_statistics)
        momentum = 1 - settings.memory_decay**image_count
        return track_statistics(self.batch_norms, source, settings.bn_target_weight, momentum)

    def should_adapt(self) -> Tensor:
        """Return whether to center and train: on a shifted stream that is balanced or has a stated prior."""
        gate, alignment = self.imbalance_gate, self.alignment
        has_bias = self.logit_centering.has_significant_bias | gate.is_open  # adapting removes the evidence
        is_shifted = alignment.may_be_shifted
        if alignment.input is not None:  # a geometric shift or a codec hardly changes the input statistics
            is_shifted = is_shifted | has_bias
        should_adapt = is_shifted & (gate.is_balanced | self.ignores_imbalance)
        if self.class_shares is None and not self.trained_parameters:
            # After an alignment, only a remaining bias justifies the cost.
            should_adapt &= has_bias | ~alignment.is_active
        return should_adapt | self.is_always_adapting

    def compute_logit_correction(self) -> Tensor:
        """Return the vector to subtract from the logits, shape `(C,)`."""
        enabled = self.imbalance_gate.is_open & self.settings.centring
        return self.logit_centering.compute_correction(enabled, self.alignment.may_be_shifted)

    def compute_uncertainty_lr_scale(self) -> Tensor:
        """Return the scalar learning rate factor of the running uncertainty, before its lower bound."""
        return self.imbalance_gate.uncertainty**self.settings.uncertainty_exponent

    def compute_update_credit(self, batch_size: int) -> Tensor:
        """Return the fraction of a gradient step that a batch of `batch_size` images earns."""
        frequency = (self.compute_uncertainty_lr_scale() / MIN_UNCERTAINTY_LR_SCALE).clamp(max=1)
        return frequency * batch_size / self.settings.count_images_per_update(batch_size)

    def train_on_partial_view(self, images: Tensor, target_logits: Tensor) -> None:
        """Take a gradient step toward `target_logits` on the `images` nearest to `TARGET_CONFIDENCE`."""
        settings = self.settings
        train_fraction = settings.train_share
        if supports_patch_dropping(self.model):  # a partial view is cheaper, so more images fit the budget
            train_fraction /= max(settings.keep, settings.train_share)
        confidences = target_logits.softmax(1).amax(1).view(len(images), -1).mean(1)
        ranking = (confidences - TARGET_CONFIDENCE).abs().argsort(stable=True)
        selected = ranking[: max(1, round(train_fraction * len(images)))]

        # The student's logits are not centered, so that the network itself unlearns its bias.
        with self.alignment.attach(self.model):
            student_logits = forward_partial_view(self.model, images[selected], settings.keep, self.generator)
        loss = cross_entropy(target_logits[selected] / settings.temperature, student_logits).mean()
        # Adam's step size does not shrink with the gradient, which harms a model that is already confident.
        lr_scale = self.compute_uncertainty_lr_scale().clamp(min=MIN_UNCERTAINTY_LR_SCALE)
        self.update(loss, lr_scale=self.model_lr_scale * lr_scale)
        decay = settings.source_decay ** settings.count_images_per_update(len(images))
        self.moving_average(self.trained_parameters, self.source_weights, decay).update()

    def restore_source_model(self, condition: Tensor) -> None:
        """Reset the weights and the batch norm statistics if the boolean scalar `condition` is true."""
        adapted = [*self.trained_parameters, *get_running_statistics(self.batch_norms)]
        source = [*self.source_weights, *self.source_bn_statistics]
        self.moving_average(adapted, source, 0).update(only_if=condition)

    def apply_temporal_filter(self, logits: Tensor) -> Tensor:
        """Return a classifier's `logits` after temporal smoothing, if that is enabled."""
        return self.temporal_filter(logits) if self.settings.runs and not self.model.segments else logits

    @property
    def answered_by_source(self) -> bool:
        return bool(self.used_source_model)

    @property
    def active_corrections(self) -> tuple[str, ...]:
        """The names of the corrections that are in effect."""
        alignment, is_adapting = self.alignment, bool(self.imbalance_gate.is_open)
        is_active = {
            "input_alignment": self.quantile_matching or (alignment.input and alignment.is_active),
            "feature_alignment": alignment.is_feature_active,
            "batch_norm_statistics": is_adapting and self.batch_norms and self.settings.bn_target_weight,
            "logit_centering": is_adapting and self.settings.centring and not self.model.segments,
            "self_training": is_adapting and self.trained_parameters and self.settings.lr,
            "temporal_filter": self.temporal_filter.is_active,
        }
        return tuple(name for name, value in is_active.items() if value)

    @property
    def requires_audit(self) -> bool:
        return bool(self.imbalance_gate.is_open | ~self.alignment.is_active)

    @property
    def filling_class(self) -> tuple[int, float] | None:
        marginal = self.imbalance_gate.prediction_marginal_ema
        min_weight = MIN_DOMINANT_IMAGE_COUNT * (1 - self.settings.memory_decay)
        if self.imbalance_gate.is_open or self.imbalance_gate.is_balanced or marginal.max() < min_weight:
            return None
        return int(marginal.argmax()), float(marginal.max() / marginal.sum())

    def build_input_transform(self, height: int, width: int) -> nn.Module | None:
        """Return the selected input correction of `height` × `width` images, if any."""
        return copy.deepcopy(self.quantile_matching) or self.alignment.build_input_correction(height, width)

    def validate_export(self) -> None:
        """Raise `InputError` unless the model's head can hold the logit correction."""
        if not (self.model.has_head or self.model.segments or self.model.is_black_box):
            raise InputError(
                "keel cannot export this model: it has no linear head for the logit correction. "
                "Save its state instead."
            )

    def finalize_export(self, network: nn.Module) -> None:
        """Fold the current feature alignment and logit correction into `network`, in place."""
        if self.alignment.features is not None and self.alignment.is_feature_active:
            self.alignment.features.fold_into(network)
        if not self.model.segments and (correction := self.compute_logit_correction().cpu()).any():
            self.model.shift_logits(network, -correction)

    def compute_frozen_logits(self, model: Backbone, images: Tensor) -> Tensor:
        """Return the logits of `images` from `model`, a copy, with the corrections that an export folds."""
        with self.alignment.attach(model):
            logits = model.logits(images)
        return logits if model.segments else logits - self.compute_logit_correction()
