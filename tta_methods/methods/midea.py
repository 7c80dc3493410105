"""MiDEA: masked self-distillation with a dual-rate EMA teacher. Equation numbers are the paper's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.backbones.patches import PatchBackbone, View
from tta_methods.ops.augment import Warp, create_strong_view
from tta_methods.ops.class_prior import ClassImbalanceGate
from tta_methods.ops.losses import cross_entropy, mean_or_zero, symmetric_cross_entropy
from tta_methods.ops.masking import convert_indices_to_mask, select_top_indices
from tta_methods.registry import register
from tta_methods.runtime.cuda_graphs import run_on_parallel_streams
from tta_methods.settings import BelowOne, Fraction, NonNegative, OptimSettings, setting

HEAD_WIDTH = 256
HEAD_INIT_STD = 0.02


@dataclass(frozen=True, kw_only=True)
class DualRateSettings(OptimSettings):
    """The learning rate, teacher and augmentation settings that SCALAR shares."""

    lr: NonNegative | None = setting(None, "Fixed learning rate, in place of lr_per_image.")
    lr_per_image: NonNegative = setting(
        1.25e-6, "Learning rate divided by the batch size: 1e-5 at a batch of 8."
    )
    dual_ema: bool = setting(True, "Give attention its own EMA decay; False uses ema_other throughout.")
    ema_attention: Fraction = setting(0.9, "EMA decay of the teacher's attention layers.")
    ema_other: Fraction = setting(0.99, "EMA decay of the teacher's other layers.")
    shift: Fraction = setting(1 / 7, "Maximum translation, as a fraction of the side: 32 pixels at 224.")
    grey_probability: Fraction = setting(0.2, "Probability of the grayscale augmentation.")

    def get_learning_rate(self, batch_size: int) -> float:
        return self.lr_per_image * batch_size if self.lr is None else self.lr

    def get_unused_fields(self) -> dict[str, str]:
        unused = super().get_unused_fields()
        if self.lr is not None:
            unused["lr_per_image"] = f"a fixed rate of {self.lr:g} is set (lr, OPTIM.LR)"
        return unused

    def get_ema_decay_function(self, student: Backbone) -> Callable[[Tensor], float]:
        """Equation 5: return the function that maps a parameter of `student` to its EMA decay."""
        attention_parameters = student.attention_parameters() if self.dual_ema else set()
        return lambda parameter: self.ema_attention if parameter in attention_parameters else self.ema_other


@dataclass(frozen=True, kw_only=True)
class MiDEASettings(DualRateSettings):
    """The defaults are the paper's for ImageNet-C."""

    consistency_weight: NonNegative = setting(
        1.0, "Weight of the consistency loss; 0 drops the augmented view."
    )
    mim_weight: NonNegative = setting(6.0, "Weight λ of the masked loss; 0 drops the masked view.")
    mask_ratio: Fraction = setting(0.5, "Fraction of the patches to mask.")
    mim_over: Literal["head", "channels"] = setting(
        "head", "What Equation 4's softmax runs over: a frozen random head, or the channels."
    )
    masked_positions: bool = setting(True, "Add position embeddings to the mask tokens.")
    restore: BelowOne = setting(0.0, "Probability that stochastic restore resets a weight at each step.")
    max_class_imbalance: NonNegative = setting(
        1.0, "Skip updates above this class imbalance of the predictions; 1 or more never skips."
    )

    presets: ClassVar = {
        "segmentation": {"lr": 1e-4, "mim_weight": 0.1, "mim_over": "channels"},
        # Tuned for users' classifiers. The paper's rate suits a stream of 75,000 images. Restoration bounds
        # the drift at the higher rate, and the update gate skips batches while a few classes dominate.
        "custom_model": {"lr_per_image": 2.5e-5, "restore": 0.002, "max_class_imbalance": 0.045},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.consistency_weight or self.mim_weight):
            raise InputError("MiDEA has no loss: consistency_weight and mim_weight must not both be 0.")


@register("midea")
class MiDEA(TTAMethod):
    """Two-view consistency and masked self-distillation, under a dual-rate EMA teacher."""

    citation = Citation(
        "Anonymous",
        "Fast and Stable Continual Test-Time Adaptation via Masked Modeling and Momentum-Guided Updates",
        "under review",
        "",
    )
    settings_class = MiDEASettings
    cost = "3 F + 2 B"
    writes_only_through_ops = True
    predicts_with = "teacher"
    segments = True
    needs_patches = True
    settings: MiDEASettings
    model: PatchBackbone
    head: Tensor

    def setup(self) -> None:
        settings = self.settings
        student = self.model
        self.teacher = student.frozen_copy()
        self.mask_token = nn.Parameter(torch.zeros(student.mask_width))
        self.optimize([*student.parameters(), self.mask_token])
        self.ema = self.moving_average(
            self.teacher.parameters(), student.parameters(), settings.get_ema_decay_function(student)
        )
        self.restore = self.stochastic_restore(student.parameters(), settings.restore)
        self.update_gate = ClassImbalanceGate(student, settings.max_class_imbalance)
        # Independent of the seed, so that a state need not store it.
        head = torch.randn(student.width, HEAD_WIDTH, generator=torch.Generator().manual_seed(0))
        self.register_buffer("head", HEAD_INIT_STD * head, persistent=False)

    def step(self, images: Tensor) -> Tensor:
        """Algorithm 1: adapt to `images` and return the teacher's logits."""
        settings = self.settings
        views = {}
        masked_indices: Tensor | bool = False
        if settings.consistency_weight:
            augmented, warp = self.augment_images(images)
            views["augmented"] = View(augmented)
        if settings.mim_weight:
            patch_count = math.prod(self.model.get_patch_grid(images))
            masked_indices = self.select_masked_patches(images, patch_count)
            views["masked"] = View(images, convert_indices_to_mask(masked_indices, patch_count))

        mask_token: Tensor = self.mask_token
        if not settings.masked_positions:
            mask_token = mask_token - self.model.get_position_embeddings(images)
        teacher, student = run_on_parallel_streams(
            lambda: self.teacher(images, tokens=masked_indices),
            lambda: self.model.forward_views(views, mask_token, tokens=masked_indices),
        )

        loss = images.new_zeros(())
        if settings.consistency_weight:
            consistency_loss = self.compute_consistency_loss(
                teacher.logits, student["augmented"].logits, warp
            )
            loss = loss + settings.consistency_weight * consistency_loss
            self.log("consistency loss", consistency_loss)
        if settings.mim_weight:
            masked_loss = self.compute_masked_loss(teacher.tokens, student["masked"].tokens)
            loss = loss + settings.mim_weight * masked_loss
            self.log("masked loss", masked_loss)

        self.update(loss, only_if=self.update_gate(teacher.logits), then=self.ema)
        self.restore()
        return teacher.logits

    def augment_images(self, images: Tensor) -> tuple[Tensor, Warp]:
        """Equation 2: return the strong view of `images`, shape `(B, C, H, W)`, and its geometric warp."""
        return create_strong_view(images, self.generator, self.settings.shift, self.settings.grey_probability)

    def select_masked_patches(self, images: Tensor, patch_count: int) -> Tensor:
        """Return K random indices below `patch_count` for each of `images`, shape `(B, K)`."""
        return select_top_indices(self.generator.uniform(len(images), patch_count), self.settings.mask_ratio)

    def compute_consistency_loss(self, teacher_logits: Tensor, student_logits: Tensor, warp: Warp) -> Tensor:
        """Equation 3: return the mean symmetric cross-entropy between the two views.

        Args:
            teacher_logits: For the clean images, shape `(B, C)` or `(B, C, H, W)`.
            student_logits: For the augmented view, of the same shape.
            warp: The augmentation's geometry, which aligns the logits of a segmentation model.
        """
        return warp.compute_aligned_loss(symmetric_cross_entropy, teacher_logits, student_logits)

    def compute_masked_loss(self, teacher_tokens: Tensor, student_tokens: Tensor) -> Tensor:
        """Equation 4: return the cross-entropy at the masked patches, as a mean: the printed sum diverges.

        Args:
            teacher_tokens: For the clean images, at the K masked positions, shape `(B, K, D)`.
            student_tokens: For the masked view, of the same shape.
        """
        losses = cross_entropy(
            self.project_tokens(teacher_tokens), self.project_tokens(student_tokens), dim=2
        )
        return mean_or_zero(losses)

    def project_tokens(self, tokens: Tensor) -> Tensor:
        """Return Equation 4's logits for `tokens`. A softmax over their own channels is nearly one-hot."""
        if self.settings.mim_over == "channels":
            return tokens
        return F.layer_norm(tokens @ self.head, [HEAD_WIDTH])
