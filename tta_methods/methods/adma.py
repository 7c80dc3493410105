"""ADMA (Continual-MAE): distribution-aware masking with HOG reconstruction. Equations are the paper's."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, cast

import torch
from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.errors import require_extra
from tta_methods.method_validation import validate_model
from tta_methods.models.backbones.blocks import gather_tokens
from tta_methods.models.backbones.patches import PatchBackbone
from tta_methods.models.loader_registry import create_model
from tta_methods.models.wrapping import build_backbone
from tta_methods.ops.adapters import inject_adapters
from tta_methods.ops.class_prior import ClassImbalanceGate
from tta_methods.ops.losses import cross_entropy, mean_or_zero
from tta_methods.ops.masking import convert_indices_to_mask, forward_with_uncertainty, select_top_indices
from tta_methods.ops.scales import NEAR_SCALES, average_view_probabilities, forward_multi_scale
from tta_methods.ops.targets import PIXEL_TARGETS, REQUIRED_MODULES, compute_feature_target
from tta_methods.ops.views import forward_augmented_views
from tta_methods.registry import register
from tta_methods.settings import (
    AtLeastTwo,
    BelowOne,
    Count,
    Fraction,
    NonNegative,
    OptimizerName,
    OptimSettings,
    Scales,
    setting,
)

# The class counts between which the learning rate rises from `few_classes_rate` times `lr` to `lr`.
FEW_CLASSES = 10
MANY_CLASSES = 1000
DECODER_INIT_STD = 0.02


@dataclass(frozen=True, kw_only=True)
class ADMASettings(OptimSettings):
    """The defaults are the paper's method. Its released code has masking="augmentation" and restore=0.01."""

    optimizer: OptimizerName = setting("Adam", "The optimizer: SGD, Adam or AdamW.")
    lr: NonNegative = setting(1e-5, "Learning rate.")
    masking: Literal["dropout", "augmentation", "random"] = setting(
        "dropout", "Patch ranking: dropout (the paper), augmentation (the released code) or random."
    )
    views: AtLeastTwo = setting(10, "Number of augmented views, for masking=augmentation.")
    scales: Scales = setting(
        (), "A segmentation model predicts the mean over these scales; empty is one pass."
    )
    mask_ratio: Fraction = setting(0.5, "Fraction of the patches to mask.")
    hog_weight: NonNegative = setting(0.5, "Weight λ of the reconstruction loss; 0 drops it.")
    target: Literal["hog", "rgb", "sobel", "laplacian", "sift", "orb", "teacher", "frozen"] = setting(
        "hog", "Reconstruction target, from the paper's Table 6."
    )
    target_ema: Fraction = setting(0.999, "EMA decay of the network for target=teacher.")
    target_model: str = setting(
        "", "Name of the ViT for target=frozen, such as CLIP's; empty is the source model."
    )
    restore: BelowOne = setting(0.0, "Probability that stochastic restore resets a weight at each step.")
    max_class_imbalance: NonNegative = setting(
        1.0, "Skip updates above this class imbalance of the predictions; 1 or more never skips."
    )
    few_classes_rate: Fraction = setting(
        1.0, "Learning rate factor for 10 classes or fewer; it rises to 1 at 1,000."
    )
    adapters: bool = setting(False, "Train ViDA adapters as well.")
    adapter_ranks: tuple[Count, ...] = setting((1, 128), "Ranks of the adapters.")
    adapter_lr: NonNegative | None = setting(None, "Learning rate of the adapters; None uses lr.")

    presets: ClassVar = {
        "segmentation": {"lr": 3e-6, "restore": 0.01, "scales": NEAR_SCALES},
        # Tuned for users' classifiers. The full rate harms a model with ten classes, and the update gate
        # skips batches while a few classes dominate.
        "custom_model": {"lr": 3e-5, "few_classes_rate": 0.1, "max_class_imbalance": 0.045},
    }


@register("adma")
class ADMA(TTAMethod):
    """Masks the most uncertain patches, and trains to keep the prediction and reconstruct their HOG."""

    citation = Citation(
        "Liu et al.",
        "Continual-MAE: Adaptive Distribution Masked Autoencoders for Continual Test-Time Adaptation",
        "CVPR",
        "2024",
    )
    settings_class = ADMASettings
    cost = "2 F + 1 B"
    writes_only_through_ops = True
    predicts_with: str | None = "model"
    segments = True
    needs_patches = True
    settings: ADMASettings
    model: PatchBackbone

    def setup(self) -> None:
        settings = self.settings
        weights = self.model.weights_and_biases()
        self.mask_token = nn.Parameter(torch.zeros(self.model.mask_width))
        self.decoder = nn.Linear(self.model.width, self._setup_target())
        nn.init.normal_(self.decoder.weight, std=DECODER_INIT_STD)
        nn.init.zeros_(self.decoder.bias)
        self.optimize([*weights, self.mask_token, *self.decoder.parameters()])
        if self.model.segments and settings.scales:
            self.predicts_with = None
        self.restore = self.stochastic_restore(weights, settings.restore)
        self.update_gate = ClassImbalanceGate(self.model, settings.max_class_imbalance)
        self.lr_scale = self._compute_lr_scale()
        if settings.adapters:
            self.optimize(
                inject_adapters(self.model.get_adapter_layers(), settings.adapter_ranks), settings.adapter_lr
            )

    def _compute_lr_scale(self) -> float:
        if self.settings.few_classes_rate == 1:
            return 1.0
        exponent = math.log(MANY_CLASSES / self.model.num_classes, MANY_CLASSES // FEW_CLASSES)
        return self.settings.few_classes_rate ** min(1, max(0, exponent))

    def _setup_target(self) -> int:
        """Create the target network, if there is one, and return the width of the target."""
        settings = self.settings
        model = self.model
        if settings.target in REQUIRED_MODULES:
            require_extra(REQUIRED_MODULES[settings.target], "targets", f"ADMA's target {settings.target}")
        if settings.target in PIXEL_TARGETS:
            patch = torch.zeros(1, max(3, len(model.mean)), *model.patch_size)
            return self.compute_target(patch, (1, 1)).shape[2]
        self.target_network = model.frozen_copy()
        if settings.target == "teacher":
            weights = (self.target_network.weights_and_biases(), model.weights_and_biases())
            self.ema = self.moving_average(*weights, settings.target_ema)
        elif settings.target_model:
            network = create_model(settings.target_model, None, pretrained=True)
            validate_model(type(self), network)
            self.target_network = cast(PatchBackbone, build_backbone(network, self.runtime, None, None))
        return self.target_network.width

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        logits, dropout_variance = forward_with_uncertainty(self.model, images)
        uncertainty = self.compute_patch_uncertainty(images, dropout_variance)
        masked_indices = select_top_indices(uncertainty, settings.mask_ratio)
        if self.model.segments and settings.scales:
            logits = average_view_probabilities(forward_multi_scale(self.model, images, settings.scales))

        mask = convert_indices_to_mask(masked_indices, math.prod(self.model.get_patch_grid(images)))
        masked = self.model(images, mask, self.mask_token, tokens=masked_indices)
        loss = self.compute_consistency_loss(logits, masked.logits)
        if settings.hog_weight:  # Equation 4
            target = gather_tokens(self.compute_target(images, masked.grid), masked_indices)
            loss = loss + settings.hog_weight * self.compute_reconstruction_loss(target, masked.tokens)

        ema = self.ema if settings.target == "teacher" else None
        self.update(loss, only_if=self.update_gate(logits), lr_scale=self.lr_scale, then=ema)
        self.restore()
        return logits

    def compute_target(self, images: Tensor, grid: tuple[int, int]) -> Tensor:
        """Return the reconstruction target of `images` on the patch `grid`, shape `(B, N, width)`."""
        if self.settings.target in PIXEL_TARGETS:
            return PIXEL_TARGETS[self.settings.target](
                self.model.convert_channels(images), self.model.patch_size, grid
            )
        return compute_feature_target(self.target_network, images, grid)

    @torch.no_grad()
    def compute_patch_uncertainty(self, images: Tensor, dropout_variance: Tensor) -> Tensor:
        """Equation 1: return the scores by which patches are masked, highest first, shape `(B, N)`.

        Args:
            images: Shape `(B, C, H, W)`.
            dropout_variance: The equation's variance in closed form, shape `(B, N)`.
        """
        if self.settings.masking == "dropout":
            return dropout_variance
        if self.settings.masking == "random":
            return self.generator.uniform(*dropout_variance.shape)
        token_means = forward_augmented_views(
            self.model,
            images,
            self.generator,
            self.settings.views,
            lambda view: self.model(view).tokens.mean(2),
        )
        return token_means.var(0)

    def compute_consistency_loss(self, clean_logits: Tensor, masked_logits: Tensor) -> Tensor:
        """Equation 2: return the mean cross-entropy, without the factor 1/C, as in the released code.

        Args:
            clean_logits: The target, shape `(B, C)` or `(B, C, H, W)`.
            masked_logits: For the masked images, of the same shape.
        """
        return cross_entropy(clean_logits, masked_logits).mean()

    def compute_reconstruction_loss(self, target: Tensor, masked_tokens: Tensor) -> Tensor:
        """Equation 3: return the squared error, as a mean over tokens and components like the released code.

        Args:
            target: `compute_target` at the K masked positions, shape `(B, K, width)`.
            masked_tokens: The model's output at those positions, shape `(B, K, D)`.
        """
        return mean_or_zero((self.decoder(masked_tokens) - target).square())
