"""Compute the source statistics of a model from its training images."""

import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tta_methods.console import create_progress_bar, logger
from tta_methods.data.class_directories import find_images, log_skipped_files, normalize_unicode
from tta_methods.data.classes import match_classes
from tta_methods.data.decoding import UnreadableImageError
from tta_methods.data.images import ImageFiles
from tta_methods.data.labelled import DOWNLOADABLE_DATASETS, LabelledImages
from tta_methods.data.segmentation_layouts import load_clean_split
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.inference.frames import UNKNOWN_VERSION, Frame, FrameReader, collate_frames
from tta_methods.inference.predictor import Predictor
from tta_methods.inference.predictor_inputs import convert_to_image, is_image_batch
from tta_methods.label_space import LabelSpace
from tta_methods.models.backbones.backbone import BackboneOutput
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.models.wrapping import build_backbone, convert_to_patch_model
from tta_methods.ops.statistics_accumulator import SourceStatisticsAccumulator
from tta_methods.runtime.prefetch import read_ahead

NO_LABEL = -1
Sample = tuple[Frame, int]  # a preprocessed image, and its index among the predicted classes or `NO_LABEL`


def compute_source_statistics(
    model: str | os.PathLike | nn.Module, data: Any, **model_options: Any
) -> SourceStatistics:
    """Compute the statistics of a model's training images, in one pass and in constant memory.

    Args:
        model: A checkpoint, a model's name or a module, as for `Predictor`.
        data: A directory of images, with or without class directories; "cifar10" or "cifar100"; or a data set
            or iterable of images or `(image, label)` pairs, singly or in batches. An image has any type that
            `Predictor` takes, or is a float tensor in [0, 1]. A label is a class name, an index into
            `data.classes` if that exists, or else an output index. A segmenter's labels are not read.
        **model_options: The keywords of `Predictor` that describe the model, its input and the device, such
            as `transform`, `classes`, `image_size`, `bgr` and `batch_size`.

    Returns:
        The statistics, for `source_statistics=`. Their `save` writes a file.
    """
    predictor = Predictor(model, "source", guard=False, **model_options)
    return calibrate_predictor(predictor, data, bgr=bool(model_options.get("bgr")))


def calibrate_predictor(
    predictor: Predictor,
    data: Any,
    bgr: bool = False,
    reference_names: Collection[str] | None = None,
    on_forward: Callable[[Sequence[str], Tensor, BackboneOutput], None] | None = None,
) -> SourceStatistics:
    """Return the source statistics of the model of `predictor`, whose method is `source`.

    Args:
        predictor: Supplies the model, the preprocessing and the batch size.
        data: As for `compute_source_statistics`.
        bgr: Whether the arrays in `data` have OpenCV's channel order.
        reference_names: For `check`, the sample of relative paths to read from the directory `data`. A class
            directory that the model does not know is then no error, and makes all images unlabeled.
        on_forward: Called after each forward pass with the batch's relative paths, images and output.
    """
    if isinstance(data, str) and data in DOWNLOADABLE_DATASETS and not Path(data).exists():
        data = LabelledImages.from_name(data, True, Path(predictor.cfg.cache_dir))
    image_count: int | None
    if isinstance(data, str | os.PathLike):
        files, labels = _list_directory(Path(data).expanduser(), predictor, reference_names)
        samples, image_count = _read_files(files, labels, predictor.reader), len(labels)
    else:
        samples = _read_dataset(data, predictor, bgr)
        image_count = len(data) if isinstance(data, LabelledImages | Sequence) else None
    backbone = predictor.method.get_inference_model()
    if (converted := convert_to_patch_model(backbone.network)) is not backbone.network:
        backbone = build_backbone(converted, backbone.runtime, backbone.mean, backbone.std)
    accumulator = SourceStatisticsAccumulator(backbone)
    with create_progress_bar() as progress:
        task = progress.add_task("calibrating", total=image_count, status_text="")
        while batch := list(islice(samples, predictor.cfg.batch_size)):
            frames, batch_labels = zip(*batch, strict=True)
            images = collate_frames(frames, backbone.runtime.device)
            output = accumulator.update(images, torch.tensor(batch_labels))
            if on_forward and output:
                on_forward([frame.name for frame in frames], images, output)
            progress.advance(task, len(batch))
    return accumulator.compute()


def _list_directory(
    root: Path, predictor: Predictor, reference_names: Collection[str] | None
) -> tuple[ImageFiles, list[int]]:
    """Return the images under `root` and their labels. A segmenter's label maps are excluded."""
    if not root.is_dir():
        raise InputError(f"{root} is not a directory of training images.")
    if not (names := sorted(reference_names or find_images(root))):
        raise InputError(f"No images in {root}.")
    is_dense = predictor.cfg.task.is_dense
    if is_dense and (split := load_clean_split(root, "train", predictor.cfg.ignore_index)):
        image_paths = split.images.list_files()
        names = [name for name in names if root / name in image_paths]
    directories = [normalize_unicode(name.partition("/")[0]) if "/" in name else "" for name in names]
    classes = [] if is_dense else sorted(set(directories) - {""})
    labels = _match_directories(classes, predictor.metadata.label_space, bool(reference_names))
    return ImageFiles(root, names), [labels.get(directory, NO_LABEL) for directory in directories]


def _match_directories(
    directories: list[str], label_space: LabelSpace, allow_unknown_classes: bool
) -> dict[str, int]:
    """Return the label of each of `directories`, or no labels if they are not classes, such as dates."""
    if not directories:
        return {}
    try:
        return dict(zip(directories, match_classes(directories, label_space), strict=True))
    except InputError:
        if not allow_unknown_classes and any(_is_class(name, label_space) for name in directories):
            raise
    logger.warning(
        f"The directories {format_truncated_list(directories)} do not match the model's classes, "
        "so their images count as unlabeled."
    )
    return {}


def _is_class(name: str, label_space: LabelSpace) -> bool:
    try:
        return bool(match_classes([name], label_space))
    except InputError:
        return False


def _read_files(files: ImageFiles, labels: Sequence[int], reader: FrameReader) -> Iterator[Sample]:
    """Yield the readable `files` with their `labels`, and log the others."""
    size = reader.images_per_read
    starts = range(0, len(labels), size)
    groups = (files.names[start : start + size] for start in starts)
    read_group = partial(_read_group, files.root, reader)
    unreadable_names = []
    with closing(read_ahead(read_group, groups, min(reader.num_workers, len(starts)))) as results:
        for frame, label in zip((frame for group in results for frame in group), labels, strict=True):
            if frame.pixels is None:
                unreadable_names.append(frame.name)
            else:
                yield frame, label
    log_skipped_files(files.root, unreadable_names)


def _read_group(root: Path, reader: FrameReader, names: Sequence[str]) -> list[Frame]:
    frames = []
    for name in names:
        try:
            frames.append(reader.create_frame(reader.read_image(root / name), name)._replace(original=None))
        except UnreadableImageError:
            frames.append(Frame(name, UNKNOWN_VERSION, None))
    return frames


def _read_dataset(data: Any, predictor: Predictor, bgr: bool) -> Iterator[Sample]:
    """Yield the preprocessed images of a user's data set, with their labels."""
    reader, label_space = predictor.reader, predictor.metadata.label_space
    is_dense = predictor.cfg.task.is_dense
    classes = None if is_dense else getattr(getattr(data, "dataset", data), "classes", None)
    if classes:
        labels = dict(enumerate(match_classes(classes, label_space, getattr(data, "ordered", False))))
    else:
        labels = {output: index for index, output in enumerate(label_space.output_indices)}
    match_name = cache(lambda name: match_classes([name], label_space)[0])

    def resolve_label(label: Any) -> int:
        if label is None or is_dense:
            return NO_LABEL
        if isinstance(label, str):
            return match_name(label)
        try:
            return labels[operator.index(label)]
        except (KeyError, TypeError):
            raise InputError(
                f"A label must be a class name or one of {format_truncated_list(labels)}, got {label!r}."
            ) from None

    for image, label in _iterate_pairs(data):
        yield (
            reader.create_frame(convert_to_image(_quantize_floats(image), reader, bgr)),
            resolve_label(label),
        )


def _quantize_floats(image: Any) -> Any:
    """Return a float tensor in [0, 1], as from `ToTensor`, as uint8. Any other `image` is unchanged."""
    if not (isinstance(image, torch.Tensor) and image.is_floating_point()):
        return image
    pixels = (255 * image).round()
    if not ((pixels >= 0) & (pixels <= 255)).all():
        raise InputError(
            f"A float image must be in [0, 1], got values from {image.min():.3g} to {image.max():.3g}. "
            "Remove Normalize from the data set's transform."
        )
    return pixels.byte()


def _iterate_pairs(data: Any) -> Iterator[tuple[Any, Any]]:
    """Yield `(image, label)` for each image of `data`. The label is None if there is none."""
    if isinstance(data, LabelledImages):
        items: Iterable[Any] = ((data.read(index), label) for index, label in enumerate(data.labels))
    elif isinstance(data, Iterable):
        items = data
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        items = (data[index] for index in range(len(data)))
    else:
        raise InputError(f"data must be a directory, a data set or an iterable, got {type(data).__name__}.")
    for item in items:
        image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
        if is_image_batch(image):
            batch: Any = image
            yield from zip(batch, [None] * len(batch) if label is None else label, strict=True)
        else:
            yield image, label
