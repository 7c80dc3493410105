"""Run Source and the candidates on one stream, decoding each image once, and record their outputs."""

import heapq
import io
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import Method
from tta_methods.console import logger
from tta_methods.data.overlays import build_palette, draw_overlay
from tta_methods.diagnostics.candidates import SOURCE, Candidate
from tta_methods.diagnostics.drift import compute_pixel_statistics
from tta_methods.diagnostics.forward_cache import ForwardCache
from tta_methods.diagnostics.prediction_cache import NO_OVERLAY, Features, PredictionCache
from tta_methods.engine.callbacks import ProgressCallback
from tta_methods.engine.loop import Callback, Runner, run_stream
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.inference.frames import Frame, FrameBatch, FrameSource, batch_frames
from tta_methods.inference.predictor import Predictor
from tta_methods.models.backbones.backbone import BackboneOutput
from tta_methods.models.transforms import quantize_pixels

GRID_SIZE = 24  # A segmentation is recorded at GRID_SIZE × GRID_SIZE points.
JPEG_QUALITY = 85


class ThumbnailLimits(NamedTuple):
    """The thumbnails' longest `side`, and their count among disagreements and among all images."""

    side: int
    disagreement_count: int
    random_count: int


CLASSIFICATION_THUMBNAILS = ThumbnailLimits(side=224, disagreement_count=100, random_count=64)
SEGMENTATION_THUMBNAILS = ThumbnailLimits(side=400, disagreement_count=4, random_count=2)


class SourceOutput(NamedTuple):
    """The source model's `logits` for a batch, and the batch's `features`."""

    logits: Tensor
    features: Features

    @classmethod
    def from_forward(cls, images: Tensor, output: BackboneOutput) -> "SourceOutput":
        """Return the logits and the drift features, given the source model's `output` for `images`."""
        embeddings = F.normalize(output.feature.nan_to_num()).half()
        pixel_statistics = compute_pixel_statistics(images)
        return cls(output.logits, Features(embeddings.cpu().numpy(), pixel_statistics.cpu().numpy()))


class SourceRunner:
    """Returns the logits and the embeddings of the Source `method` from one forward pass."""

    def __init__(self, method: Method) -> None:
        self._method = method

    @torch.no_grad()
    def __call__(self, images: Tensor) -> SourceOutput:
        with self._method.runtime.use_full_precision():
            output = self._method.get_inference_model()(images, tokens=False)
        return SourceOutput.from_forward(images, output)

    def reset(self) -> None:
        """Do nothing: Source has no state."""


class Reservoir:
    """A reservoir sample of the `capacity` items with the lowest sampling keys."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.heap: list[tuple[float, int, Any]] = []  # (negated key, image index, item)

    def accepts_key(self, key: float) -> bool:
        """Return whether an item with `key` belongs in the sample."""
        return len(self.heap) < self.capacity or -key > self.heap[0][0]

    def add_item(self, key: float, index: int, item: Any) -> None:
        """Add the `item` of the image `index`, whose `key` was accepted."""
        insert = heapq.heappush if len(self.heap) < self.capacity else heapq.heapreplace
        insert(self.heap, (-key, index, item))


class FeatureRecorder(Callback[FrameBatch]):
    """Record the features from the first runner, a `SourceRunner`, and the frames that are unreadable."""

    def __init__(self) -> None:
        self.batches: list[Features] = []
        self.unreadable_frames: list[Frame] = []

    def on_batch_end(self, batch: FrameBatch, outputs: Sequence[Any]) -> None:
        self.unreadable_frames += batch.unreadable_frames
        if outputs:
            self.batches.append(outputs[0].features)

    def get_features(self) -> Features:
        """Return the features of all batches."""
        return Features(*map(np.concatenate, zip(*self.batches, strict=True)))

    def state_dict(self) -> dict[str, Any]:
        return {"features": list(self.batches), "unreadable_frames": list(self.unreadable_frames)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.batches = list(state_dict["features"])
        self.unreadable_frames = list(state_dict["unreadable_frames"])


class PredictionRecorder(Callback[FrameBatch]):
    """Record every runner's predictions, and a random sample of the images. The first is a `SourceRunner`.

    Args:
        is_dense: Whether the outputs are segmentations.
        seed: Seed of the sampling keys.
    """

    def __init__(self, is_dense: bool, seed: int) -> None:
        self.names: list[str] = []
        self._is_dense = is_dense
        self._generator = np.random.default_rng(seed)
        self._batches: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._limits = SEGMENTATION_THUMBNAILS if is_dense else CLASSIFICATION_THUMBNAILS
        self._disagreement_sample = Reservoir(self._limits.disagreement_count)
        self._random_sample = Reservoir(self._limits.random_count)

    def on_batch_end(self, batch: FrameBatch, outputs: Sequence[Any]) -> None:
        if not outputs:
            return
        frames = batch.readable_frames
        logits = torch.stack([outputs[0].logits, *outputs[1:]])
        predictions, confidences = _compute_predictions(logits)
        keys = self._generator.random(len(frames))
        for index, (frame, key) in enumerate(zip(frames, keys, strict=True)):
            reservoirs = [self._random_sample]
            if (predictions[:, index] != predictions[0, index]).any():
                reservoirs.append(self._disagreement_sample)
            for reservoir in reservoirs:
                if reservoir.accepts_key(key):
                    maps = logits[:, index].max(1).indices.short().cpu().numpy() if self._is_dense else ()
                    reservoir.add_item(key, len(self.names) + index, (frame.pixels, maps))
        self.names += [frame.name for frame in frames]
        self._batches.append((keys, predictions, confidences))

    def get_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the sampling keys, predictions and confidences, shaped as in `PredictionCache`."""
        keys, predictions, confidences = zip(*self._batches, strict=True)
        return np.concatenate(keys), np.concatenate(predictions, 1), np.concatenate(confidences, 1)

    def encode_thumbnails(self, class_names: Sequence[str]) -> dict[tuple[int, int], bytes]:
        """Return the thumbnails of a `PredictionCache`, with overlays in the colors of `class_names`."""
        palette = build_palette(class_names)
        thumbnails = {}
        for _, index, (pixels, label_maps) in self._disagreement_sample.heap + self._random_sample.heap:
            thumbnails[index, NO_OVERLAY] = encode_thumbnail(pixels, self._limits.side)
            for candidate_index, label_map in enumerate(label_maps):
                overlay = draw_overlay(pixels, label_map, palette)
                thumbnails[index, candidate_index] = encode_thumbnail(overlay, self._limits.side)
        return thumbnails

    def state_dict(self) -> dict[str, Any]:
        return {
            "names": list(self.names),
            "predictions": list(self._batches),
            "generator": self._generator.bit_generator.state,
            "disagreement_sample": list(self._disagreement_sample.heap),
            "random_sample": list(self._random_sample.heap),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.names = list(state_dict["names"])
        self._batches = list(state_dict["predictions"])
        self._generator.bit_generator.state = state_dict["generator"]
        self._disagreement_sample.heap = list(state_dict["disagreement_sample"])
        self._random_sample.heap = list(state_dict["random_sample"])


class ArrayRecorder(Callback[FrameBatch]):
    """Record only the predictions and confidences of each runner, in `batches`."""

    def __init__(self) -> None:
        self.batches: list[tuple[np.ndarray, np.ndarray]] = []

    def on_batch_end(self, batch: FrameBatch, outputs: Sequence[Any]) -> None:
        if outputs:
            self.batches.append(_compute_predictions(torch.stack(list(outputs))))


def record_predictions(
    frames: FrameSource, source: Predictor, candidates: Mapping[Candidate, Predictor]
) -> PredictionCache:
    """Return the outputs of the `source` predictor and of the `candidates` on `frames`."""
    is_shuffled = frames.shuffle_class_directories(source.metadata.label_space)
    runners: list[Runner] = [SourceRunner(source.method), *(x.runner for x in candidates.values())]
    recorder = PredictionRecorder(source.cfg.task.is_dense, source.cfg.rng_seed)
    feature_recorder = FeatureRecorder()
    _run_pass(frames, source, candidates, runners, [feature_recorder, recorder])
    _report_unreadable_frames(frames, feature_recorder)
    sampling_keys, predictions, confidences = recorder.get_arrays()
    return PredictionCache(
        label_space=source.metadata.label_space,
        architecture=source.metadata.architecture,
        is_shuffled=is_shuffled,
        unreadable_count=len(feature_recorder.unreadable_frames),
        names=recorder.names,
        sampling_keys=sampling_keys,
        predictions=predictions,
        confidences=confidences,
        features=feature_recorder.get_features(),
        thumbnails=recorder.encode_thumbnails(list(source.classes.values())),
        **_collect_candidate_fields(candidates, len(recorder.names)),
    )


def record_later_pass(
    frames: FrameSource,
    source: Predictor,
    cache: PredictionCache,
    candidates: Mapping[Candidate, Predictor],
    runners: Sequence[Runner],
) -> PredictionCache:
    """Return a cache of further candidates. Source's outputs are copied from `cache`, not computed again.

    Args:
        frames: The stream of `cache`.
        source: The predictor that the candidates' guards fall back to.
        cache: The first pass.
        candidates: The candidates to run, with their predictors.
        runners: For each candidate, its predictor's runner or a wrapper around it.
    """
    recorder = ArrayRecorder()
    predictions, confidences = cache.predictions[:1], cache.confidences[:1]
    if candidates:
        frames.shuffle_class_directories(source.metadata.label_space)
        _run_pass(frames, source, candidates, runners, [recorder])
        new_predictions, new_confidences = (np.concatenate(x, 1) for x in zip(*recorder.batches, strict=True))
        predictions, confidences = np.r_[predictions, new_predictions], np.r_[confidences, new_confidences]
    return replace(
        cache,
        predictions=predictions,
        confidences=confidences,
        thumbnails={},
        **_collect_candidate_fields(candidates, len(cache.names)),
    )


def build_source_cache(source: Predictor, outputs: Mapping[str, SourceOutput]) -> PredictionCache:
    """Return a cache of the `source` predictor alone, from its `outputs` for single images, by name."""
    logits, features = zip(*outputs.values(), strict=True)
    predictions, confidences = _compute_predictions(torch.cat(logits)[None])
    return PredictionCache(
        label_space=source.metadata.label_space,
        architecture=source.metadata.architecture,
        is_shuffled=False,
        unreadable_count=0,
        names=list(outputs),
        sampling_keys=np.random.default_rng(source.cfg.rng_seed).random(len(outputs)),
        predictions=predictions,
        confidences=confidences,
        features=Features(*map(np.concatenate, zip(*features, strict=True))),
        thumbnails={},
        **_collect_candidate_fields({}, len(outputs)),
    )


def _collect_candidate_fields(candidates: Mapping[Candidate, Predictor], image_count: int) -> dict[str, Any]:
    """Return the per-candidate lists of a `PredictionCache`, after a pass on `image_count` images."""
    predictors = candidates.values()
    return {
        "candidates": [SOURCE, *candidates],
        "source_prediction_counts": [image_count, *(x.status().images_from_source for x in predictors)],
        "source_data_flags": [False, *(x.method.used_source_data for x in predictors)],
    }


def _run_pass(
    frames: FrameSource,
    source: Predictor,
    candidates: Mapping[Candidate, Predictor],
    runners: Sequence[Runner],
    callbacks: Sequence[Callback[Any]],
) -> None:
    if candidates:
        labels = ", ".join(candidate.label for candidate in candidates)
        logger.info(f"Evaluating {labels} on {frames.frame_count} images.")
    forward_cache = ForwardCache([predictor.method for predictor in (source, *candidates.values())])
    with closing(frames.read_frames((), source.reader)) as stream:
        run_stream(
            batch_frames(stream, source.cfg.batch_size, source.method.runtime.device),
            runners,
            [forward_cache, *callbacks, ProgressCallback(frames.path.name, frames.frame_count)],
        )


def _report_unreadable_frames(frames: FrameSource, recorder: FeatureRecorder) -> None:
    unreadable = recorder.unreadable_frames
    if not recorder.batches:
        raise InputError(
            f"No image in {frames.path} could be read. {unreadable[0].name}: {unreadable[0].error}"
        )
    if unreadable:
        names = format_truncated_list(frame.name for frame in unreadable)
        logger.warning(f"{len(unreadable)} images cannot be read: {names}.")


def _compute_predictions(logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Map `logits`, `(M, N, K)` or `(M, N, K, h, w)`, to predictions `(M, N, P)` and confidences `(M, N)`."""
    is_dense = logits.ndim == 5
    if is_dense:
        size = (logits.shape[2], GRID_SIZE, GRID_SIZE)
        point_logits = F.interpolate(logits, size, mode="nearest-exact").flatten(3)
    else:
        point_logits = logits[..., None]
    confidences, predictions = point_logits.softmax(2).max(2)
    predictions = predictions.where(confidences.isfinite(), -1).to(torch.int16 if is_dense else torch.int32)
    return predictions.cpu().numpy(), confidences.mean(2).nan_to_num().cpu().numpy()


def encode_thumbnail(pixels: np.ndarray, side: int) -> bytes:
    """Return `pixels` as a JPEG file whose longer side is at most `side`."""
    image = Image.fromarray(quantize_pixels(pixels))
    image.thumbnail((side, side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()
