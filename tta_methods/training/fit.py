"""Fine-tune a model on labeled images, to get a source model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from tta_methods.console import create_progress_bar, logger
from tta_methods.data.images import FULL_FRAME_CROP, IMAGENET_C_CROP
from tta_methods.data.labelled import LabelledData
from tta_methods.errors import InputError
from tta_methods.label_space import IGNORE_LABEL
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.checkpoint import load_model
from tta_methods.models.loader_registry import create_model, get_model_metadata, override_metadata
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE, SourceStatistics
from tta_methods.models.user_models import attach_user_metadata, build_user_model, get_builder_file
from tta_methods.models.wrapping import build_backbone
from tta_methods.ops.losses import masked_mean
from tta_methods.ops.statistics_accumulator import SourceStatisticsAccumulator, get_min_image_count
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.generator import Generator
from tta_methods.settings import Count, Fraction, Positive, Seed, Settings, parse_image_size, setting
from tta_methods.tasks.task import Task
from tta_methods.training.clean import CleanImages

MAX_STATISTICS_IMAGES = 10_000
WARMUP_FRACTION = 0.1
DECODE_HEAD_LR_SCALE = 10  # as in SegFormer's recipe
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True, kw_only=True)
class FitSettings(Settings):
    """AdamW on all weights, with a linear warmup and a cosine decay."""

    epochs: Count = setting(5, "Number of passes over the training images.")
    batch_size: Count = setting(32, "Maximum number of images per optimizer step.")
    lr: Positive = setting(2e-4, "Peak learning rate.")
    # There is no color or noise augmentation: it would make the model robust to the measured corruptions.
    shift: Fraction = setting(1 / 16, "Maximum random translation, as a fraction of the image side.")
    seed: Seed = setting(1, "Seed of the initialization, the image order and the augmentation.")
    pretrained: bool = setting(True, "Start from the architecture's pretrained weights.")


def fit_model(
    architecture: str,
    image_size: int | str,
    task: type[Task],
    data: LabelledData,
    settings: FitSettings,
    runtime: Runtime,
    workers: int,
    use_full_frame: bool = False,
    initial_checkpoint: Path | None = None,
    normalization: tuple[Sequence[float], Sequence[float]] = ((), ()),
) -> nn.Module:
    """Train a model on `data`.

    Args:
        architecture: The model name, or a builder such as "my_model.py:build_model".
        image_size: The input side, or "WIDTHxHEIGHT". 0 uses the model's default.
        task: The task of the labels.
        data: The training images and labels.
        settings: The training hyperparameters.
        runtime: The device and precision.
        workers: The number of decoding processes.
        use_full_frame: Whether a classifier's images are resized without cropping.
        initial_checkpoint: Weights to start from, instead of the pretrained ones.
        normalization: A mean and standard deviation that replace the architecture's, unless empty.

    Returns:
        The model on the CPU in evaluation mode, with its metadata and source statistics attached.
    """
    num_classes = task.count_classes(data)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        size = parse_image_size(image_size)
        if get_builder_file(architecture):
            model = attach_user_metadata(*build_user_model(architecture), size, normalization[0])
            _validate_class_count(model, architecture, num_classes)
        else:
            pretrained = settings.pretrained and not initial_checkpoint
            model = create_model(architecture, size, pretrained, num_classes=num_classes, task=task.name)
        if initial_checkpoint:
            initial_model = load_model(initial_checkpoint, architecture, image_size)
            _copy_initial_weights(model, initial_model, initial_checkpoint)
        crop = FULL_FRAME_CROP if use_full_frame and not task.is_dense else IMAGENET_C_CROP
        metadata = override_metadata(get_model_metadata(model), (), *normalization)
        if metadata.transform:
            crop = {}
        metadata.attach(model, classes=data.classes and list(data.classes), **crop)
        backbone = build_backbone(model, runtime, None, None).requires_grad_(True).train()
        images = CleanImages.from_data(task, data, get_model_metadata(model))
        if settings.epochs > 1:
            images = images.with_pixel_cache()
        _train_backbone(backbone, images, settings, runtime, workers)
    if statistics := compute_training_statistics(backbone, images, settings.batch_size, workers):
        setattr(backbone.network, STATISTICS_ATTRIBUTE, statistics)
    return backbone.network.cpu().eval()


def compute_training_statistics(
    backbone: Backbone, images: CleanImages, batch_size: int, workers: int
) -> SourceStatistics | None:
    """Return the source statistics of at most `MAX_STATISTICS_IMAGES`, or None if there are too few images.

    Args:
        backbone: The trained model. It is set to evaluation mode.
        images: Its training images.
        batch_size: The number of images per forward pass.
        workers: The number of decoding processes.
    """
    if len(images) < get_min_image_count(backbone):
        return None
    accumulator = SourceStatisticsAccumulator(backbone.eval())
    indices = torch.arange(0, len(images), math.ceil(len(images) / MAX_STATISTICS_IMAGES))
    for batch, labels in images.load_batches(indices.split(batch_size), backbone.runtime.device, workers):
        accumulator.update(batch, labels)
    return accumulator.compute()


def _validate_class_count(model: nn.Module, builder: str, num_classes: int) -> None:
    if (output_count := get_model_metadata(model).num_classes) != num_classes:
        raise InputError(
            f"{builder} builds a model with {output_count} outputs, but the data has {num_classes} classes."
        )


def _copy_initial_weights(model: nn.Module, initial_model: nn.Module, path: Path) -> None:
    """Copy the weights and the normalization. A head for a different class count stays newly initialized."""
    metadata = get_model_metadata(model)
    weights = model.state_dict()
    initial_weights = initial_model.state_dict()
    if weights.keys() != initial_weights.keys():
        raise InputError(
            f"{path} is not a {metadata.architecture} for this task. Set --arch to its architecture."
        )
    matching = {key: tensor for key, tensor in initial_weights.items() if tensor.shape == weights[key].shape}
    model.load_state_dict(weights | matching)
    initial_metadata = get_model_metadata(initial_model)
    metadata.attach(model, mean=initial_metadata.mean, std=initial_metadata.std)


def _create_optimizer(backbone: Backbone, lr: float) -> torch.optim.Optimizer:
    head_parameters = list(getattr(backbone.network, "decode_head", nn.Identity()).parameters())
    excluded = set(head_parameters)
    groups: list[dict] = [
        {"params": [parameter for parameter in backbone.parameters() if parameter not in excluded]},
        {"params": head_parameters, "lr": DECODE_HEAD_LR_SCALE * lr},
    ]
    return torch.optim.AdamW(groups, lr, fused=True)


def _compute_lr_scale(step: int, total_steps: int) -> float:
    warmup_scale = min(1, (step + 1) / (WARMUP_FRACTION * total_steps))
    return warmup_scale * (1 + math.cos(math.pi * step / total_steps)) / 2


def _train_backbone(
    backbone: Backbone, data: CleanImages, settings: FitSettings, runtime: Runtime, workers: int
) -> None:
    steps_per_epoch = math.ceil(len(data) / settings.batch_size)
    total_steps = settings.epochs * steps_per_epoch
    optimizer = _create_optimizer(backbone, settings.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: _compute_lr_scale(step, total_steps)
    )
    generator = Generator(settings.seed).to(runtime.device)
    with create_progress_bar() as progress, runtime.use_full_precision():
        progress_task = progress.add_task("fitting", total=total_steps, status_text="")
        for epoch in range(1, settings.epochs + 1):
            loss_sum = torch.zeros((), device=runtime.device)
            # Batches have nearly equal sizes, because batch norm fails on a last batch of one image.
            batches = generator.uniform(len(data)).argsort(stable=True).cpu().tensor_split(steps_per_epoch)
            for images, labels in data.load_batches(batches, runtime.device, workers):
                images, labels = data.task.augment_batch(images, labels, generator, settings.shift)
                losses = nn.functional.cross_entropy(backbone.logits(images), labels, reduction="none")
                loss = masked_mean(losses, labels != IGNORE_LABEL)
                loss.backward()
                nn.utils.clip_grad_norm_(backbone.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                loss_sum += loss.detach()
                progress.advance(progress_task)
            if not loss_sum.isfinite():
                raise InputError(
                    f"Training diverged in epoch {epoch}. Try a learning rate below {settings.lr}."
                )
            logger.info(f"Epoch {epoch} of {settings.epochs}: loss {loss_sum / steps_per_epoch:.3f}")
