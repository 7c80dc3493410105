"""`Predictor`: class predictions for images, from a model that adapts to them online."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

import numpy as np
import torch
from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.console import logger
from tta_methods.data.classes import get_display_names
from tta_methods.engine.builders import (
    apply_model_overrides,
    attach_metadata,
    build_method_from_config,
    load_pretrained_model,
    load_source_images,
)
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.errors import InputError
from tta_methods.factory import build_source_method, override_settings
from tta_methods.fallback.wrapper import unwrap_method
from tta_methods.inference.deployment_config import (
    DeploymentConfig,
    build_deployment_config,
    get_task_name,
    parse_config_keys,
)
from tta_methods.inference.export import export_model, validate_export
from tta_methods.inference.frames import Frame, FrameReader, collate_frames
from tta_methods.inference.monitoring import PredictorMetrics, StreamMonitor, find_input_statistics
from tta_methods.inference.predictor_inputs import (
    ImageInput,
    PredictionRequest,
    convert_to_image,
    is_image_batch,
)
from tta_methods.inference.request_batching import RequestBatcher
from tta_methods.inference.serving_options import (
    DEFAULT_SNAPSHOT_COUNT,
    DEFAULT_SNAPSHOT_INTERVAL,
    MetricsCallback,
    ServingOptions,
)
from tta_methods.inference.snapshots import SnapshotHistory
from tta_methods.inference.state_file import (
    StateFile,
    describe_state_model,
    get_stored_settings,
    log_setting_changes,
    read_state_settings,
    validate_state_model,
)
from tta_methods.inference.state_statistics import pack_statistics, validate_state_statistics
from tta_methods.io.states import StateMetadata, read_state, write_state
from tta_methods.method_validation import validate_source_data
from tta_methods.models.checkpoint import hash_weights
from tta_methods.models.loader_registry import get_model_metadata
from tta_methods.models.source_statistics import SourceStatistics, resolve_statistics_choice
from tta_methods.models.transforms import Transform
from tta_methods.models.wrapping import PerChannel
from tta_methods.ops.label_maps import compute_label_map
from tta_methods.runtime.budget import Budget
from tta_methods.runtime.threads import DEVICE_LOCK, SerialExecutor
from tta_methods.runtime.weight_sharing import SharedWeights
from tta_methods.settings import Positive, validate_value
from tta_methods.training.clean import CleanImages

PathLike = str | os.PathLike
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
CallbackEvent = tuple[MetricsCallback, PredictorMetrics]
NO_CLASS_INDEX = -1


def _run_on_executor(
    method: Callable[Concatenate["Predictor", Arguments], Result],
) -> Callable[Concatenate["Predictor", Arguments], Result]:
    """Run `method` as a job of the predictor's `SerialExecutor`. One such method must not call another."""

    @wraps(method)
    def submit_job(self: "Predictor", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._executor.run_job(lambda: method(self, *args, **kwargs))

    return submit_job


@dataclass(frozen=True)
class Prediction:
    """The prediction for one image.

    Attributes:
        label: Name of the predicted class. For segmentation, that of the class with the most pixels.
        index: Index of that class among the model's outputs, or -1 if the logits are not finite.
        confidence: Maximum softmax probability. For segmentation, its mean over the pixels.
        answered_by: The method's name, or "source" if the source model made the prediction.
        label_map: For segmentation, class indices of shape `(H, W)` at the input image's size.
        probabilities: The softmax output, shape `(num_classes,)`, in the order of `Predictor.classes`. For
            segmentation, its mean over the pixels.
        shadow: In shadow mode, the adapted model's prediction.
    """

    label: str
    index: int
    confidence: float
    answered_by: str
    label_map: np.ndarray | None = field(default=None, repr=False, compare=False)
    probabilities: np.ndarray = field(kw_only=True, repr=False, compare=False)
    shadow: "Prediction | None" = field(default=None, kw_only=True, repr=False)


@dataclass(frozen=True)
class Status:
    """The counters of a `Predictor` since its construction, and its adaptation mode.

    Attributes:
        method: The method's name.
        images: Images predicted.
        images_from_source: Images that the source model predicted.
        images_not_learnt: Images predicted without an update, to sustain `frame_rate`.
        fallbacks: Times that the guard fell back to the source model.
        is_falling_back: Whether a fallback is active.
        filling_class: While class imbalance pauses adaptation, the dominant class; otherwise `None`.
        filling_share: That class's fraction of the recent predictions.
        held_batches: Updates blocked by the class imbalance gate.
        skipped_batches: Updates skipped as non-finite.
        update_count: Updates attempted, including blocked and skipped ones.
        loaded_state: The path of the state that was loaded last, or `None` if none was.
        is_frozen: Whether the predictor was constructed with `adapt=False`.
        is_shadow: Whether the predictor is in shadow mode.
    """

    method: str
    images: int
    images_from_source: int
    images_not_learnt: int
    fallbacks: int
    is_falling_back: bool
    filling_class: str | None
    filling_share: float | None
    held_batches: int
    skipped_batches: int
    update_count: int = 0
    loaded_state: str | None = None
    is_frozen: bool = False
    is_shadow: bool = False

    def __str__(self) -> str:
        if self.is_falling_back:
            mode = f"The guard fell back to the source model: {self.method} degraded the predictions."
        elif self.is_frozen:
            mode = f"{self.method} is frozen."
        elif self.filling_class:
            mode = (
                f"{self.method} paused adaptation because of class imbalance "
                f"(dominant class {self.filling_class!r}, {self.filling_share:.0%} of predictions)."
            )
        else:
            mode = f"{self.method} runs in shadow mode." if self.is_shadow else f"{self.method} is active."
        origin = (
            f"the state was loaded from {self.loaded_state}" if self.loaded_state else "no state was loaded"
        )
        return (
            f"{mode} The source model predicted {self.images_from_source} of {self.images} images; {origin}."
        )


class Predictor:
    """Predicts images while a method adapts a copy of the model. Concurrent calls are batched.

    A keyword that is `None` takes its value from `state`, or else its default.

    Args:
        model: A module, a model name, the path of a checkpoint, or a builder: "my_model.py:build_model".
        method: A registered method. Defaults to "keel".
        guard: Whether to fall back to the source model when predictions collapse. Defaults to true.
        state: A state file. It is loaded if it exists, written by `save` and at the end of a `with` block,
            and locked until `close`.
        source_statistics: Statistics from `compute_source_statistics`, their file, or "none". Defaults to the
            checkpoint's, or to natural photos' for an ImageNet or CLIP model.
        classes: Class names, or a text file with one per line: one for each output, or a subset to predict.
            For CLIP or SigLIP, the classes to tell apart.
        prompt_template: For CLIP or SigLIP, a template such as "a photo of a {}.", or a list of them.
        architecture: The model name or the builder for a checkpoint that holds only weights.
        transform: The model's evaluation transform, which replaces the resize, crop and normalization.
        image_size: The input size, as one side or as "WIDTHxHEIGHT".
        mean: Per-channel normalization mean.
        std: Per-channel normalization standard deviation.
        white_level: The pixel value that maps to white in images with more than 8 bits.
        bgr: Whether arrays have OpenCV's channel order.
        quick: Whether large images are decoded at a reduced resolution. Defaults to true.
        batch_size: Images per update. Defaults to 8, or 1 for segmentation.
        frame_rate: Images per second to sustain by skipping updates.
        seed: Seed of the method's random generator.
        device: A torch device, or "auto".
        precision: The numeric precision, such as "fp32", or "auto".
        engine: The execution engine, or "auto".
        adapt: Whether calls adapt the model by default.
        shadow: Whether to return the source model's predictions, with the adapted ones as their `shadow`.
        snapshot_interval: Seconds between snapshots of `state`. `None` disables timed snapshots.
        snapshot_count: The number of snapshots to keep.
        on_drift: Called with `get_metrics()` when a shift is detected. It requires source statistics.
        on_fallback: Called with `get_metrics()` when the guard falls back to the source model.
        **settings: Fields of the method's settings.
    """

    def __init__(
        self,
        model: PathLike | nn.Module,
        method: str | None = None,
        *,
        guard: bool | None = None,
        state: PathLike | None = None,
        source_statistics: SourceStatistics | PathLike | None = None,
        classes: Sequence[str] | PathLike | None = None,
        prompt_template: str | Sequence[str] | None = None,
        architecture: str | None = None,
        transform: Transform | None = None,
        image_size: int | str | None = None,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        white_level: float | None = None,
        bgr: bool | None = None,
        quick: bool | None = None,
        batch_size: int | None = None,
        frame_rate: float | None = None,
        seed: int | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        engine: str = "auto",
        adapt: bool = True,
        shadow: bool = False,
        snapshot_interval: float | None = DEFAULT_SNAPSHOT_INTERVAL,
        snapshot_count: int = DEFAULT_SNAPSHOT_COUNT,
        on_drift: MetricsCallback | None = None,
        on_fallback: MetricsCallback | None = None,
        **settings: Any,
    ) -> None:
        options = ServingOptions(adapt, shadow, snapshot_interval, snapshot_count, on_drift, on_fallback)
        state_path = Path(state) if state else None
        model = model if isinstance(model, nn.Module) else str(model)
        task_name = get_task_name(model)
        stored_method, stored_values = read_state_settings(state_path, task_name, settings)
        method_name = stored_method if method is None else method
        is_keyword = source_statistics in ("auto", "none")
        overrides = _omit_none(
            guarded=guard,
            batch_size=batch_size,
            rng_seed=seed,
            device=str(device),
            precision=precision,
            engine=engine,
            source=_omit_none(statistics=source_statistics if is_keyword else None),
            clip=_omit_none(prompt_template=prompt_template),
            input=_omit_none(white_level=white_level, quick=quick),
            model=_omit_none(
                arch=architecture,
                classes=[str(classes)] if isinstance(classes, PathLike) else classes and list(classes),
                image_size=image_size,
                mean=None if mean is None else np.ravel(mean).tolist(),
                std=None if std is None else np.ravel(std).tolist(),
            ),
        )
        stored_overrides = parse_config_keys(stored_values, method_name)
        cfg = build_deployment_config(model, task_name, method_name, stored_overrides, overrides)
        cfg = replace(cfg, settings=override_settings(cfg.settings, settings, cfg.method.name))
        module = None if isinstance(model, str) else model
        if module is not None or transform is not None:
            module = load_deployment_model(cfg, module, transform)
        self._initialize(
            cfg,
            module,
            state_path,
            frame_rate,
            bgr=bgr,
            statistics=source_statistics,
            options=options,
            owns_model=isinstance(model, str),
        )

    @classmethod
    def from_config(
        cls,
        cfg: DeploymentConfig,
        model: nn.Module | None = None,
        state: Path | None = None,
        frame_rate: float | None = None,
        fallback: TTAMethod | None = None,
    ) -> Self:
        """Return a predictor for `cfg`.

        Args:
            cfg: The validated config.
            model: The model of `cfg`, if it is already loaded.
            state: As in the constructor.
            frame_rate: As in the constructor.
            fallback: A Source method that several guards share.
        """
        predictor = cls.__new__(cls)
        predictor._initialize(cfg, model, state, frame_rate, fallback)
        return predictor

    def _initialize(
        self,
        cfg: DeploymentConfig,
        model: nn.Module | None,
        state_path: Path | None,
        frame_rate: float | None,
        fallback: TTAMethod | None = None,
        bgr: bool | None = None,
        statistics: SourceStatistics | PathLike | None = None,
        options: ServingOptions | None = None,
        owns_model: bool = False,
    ) -> None:
        self.cfg = cfg
        self._options = options = options or ServingOptions()
        self._statistics_choice = None if statistics is None else resolve_statistics_choice(statistics)
        self.writer_state: Mapping[str, Any] = {"records": []}  # `PredictionWriter.state_dict()`
        self._bgr = bgr
        self._pending_images: list[Tensor] = []
        self._loaded_update_count = 0
        self._loaded_state: str | None = None
        self._state_file = StateFile(state_path)
        self._snapshots = self._state_file.path and SnapshotHistory(
            self._state_file.path, options.snapshot_interval, options.snapshot_count
        )
        try:
            self._build_runner(model, frame_rate, fallback)
            loaded_model = self._source_model if owns_model or model is None else None  # never the caller's
            self._shared_weights = SharedWeights(self.method, self._source, loaded_model)
            if state_path and state_path.exists():
                self._resume_state(state_path)
        except BaseException:
            self.close()  # The traceback keeps this object, and so its lock, alive.
            raise

    def _build_runner(
        self, model: nn.Module | None, frame_rate: float | None, fallback: TTAMethod | None
    ) -> None:
        cfg = self.cfg
        validate_source_data(cfg.method, cfg.settings, has_source_data=bool(cfg.source.data_dir))
        frame_rate = validate_value("frame_rate", Positive | None, frame_rate)
        if model is None:
            model = load_deployment_model(cfg)
        self.metadata = metadata = get_model_metadata(model)
        source_data = load_source_images(cfg)
        source = CleanImages.from_data(cfg.task, source_data, metadata) if source_data else None
        with DEVICE_LOCK:  # Building seeds torch's global generator, and may run passes on the GPU.
            self.method = build_method_from_config(
                cfg, model, metadata.mean, metadata.std, source, cfg.engine, fallback, self._statistics_choice
            )
            self._source: TTAMethod | None = getattr(self.method, "source", None) if cfg.guarded else None
            if self._options.shadow and self._source is None:
                self._source = build_source_method(unwrap_method(self.method), model)
        statistics = find_input_statistics(self.method, self._statistics_choice or cfg.source.statistics)
        self._options.validate_callbacks(has_statistics=statistics is not None, is_guarded=cfg.guarded)
        self._monitor = StreamMonitor(self._source, statistics)
        self.runner = MethodRunner(
            self.method,
            cfg.steps,
            cfg.model.episodic,
            cfg.model.reset_after_num_updates,
            time_budget=Budget(1 / frame_rate) if frame_rate else None,
        )
        self.reader = FrameReader(cfg.task, metadata, cfg.num_workers, cfg.input.white_level, cfg.input.quick)
        self._output_indices = list(metadata.label_space.output_indices)
        self.classes = dict(zip(self._output_indices, get_display_names(metadata.label_space), strict=True))
        self._source_model = model  # `export` reopens a state dict in a copy of it
        self._weights_hash = hash_weights(model)
        self._executor = SerialExecutor(self.method.runtime.is_cuda)
        # The compiled engine would compile again for each larger batch.
        max_batch_size = 1 if self.method.runtime.engine == "compiled" else cfg.batch_size
        self._batcher = RequestBatcher(self._executor, max_batch_size)

    @overload
    def __call__(self, images: list | tuple, *, adapt: bool | None = None) -> list[Prediction]: ...
    @overload
    def __call__(self, images: ImageInput, *, adapt: bool | None = None) -> Prediction: ...
    def __call__(self, images: Any, *, adapt: bool | None = None) -> Any:
        """Predict `images` and adapt to them. An invalid image raises `InputError` before any update.

        Args:
            images: A PIL image, a path, a file's bytes or a uint8 array of shape `(H, W)` or `(H, W, C)`;
                or a list or a 4-dimensional array of them.
            adapt: Overrides the constructor's. `False` also keeps `images` out of the metrics' window.

        Returns:
            A `Prediction` for one image, or else a list with one per image.
        """
        if not is_image_batch(images):
            return self([images], adapt=adapt)[0]
        with self._batcher.track_call() as is_concurrent:
            request = self._create_request(images, adapt)
            predictions, events = self._batcher.submit_request(
                self._predict_requests, request, len(request.frames), request.batch_key, is_concurrent
            )
        for callback, metrics in events:  # outside the executor, so that a callback may use this predictor
            try:
                callback(metrics)
            except Exception:
                logger.exception(f"The callback {callback!r} failed.")
        return predictions

    def _create_request(self, images: Sequence[Any], adapt: bool | None) -> PredictionRequest:
        start_time = time.perf_counter()
        frames = [
            self.reader.create_frame(convert_to_image(image, self.reader, bool(self._bgr)))
            for image in images
        ]
        adapt, is_monitored = (self._options.adapt, True) if adapt is None else (adapt, adapt)
        return PredictionRequest(frames, adapt, is_monitored, start_time, time.perf_counter() - start_time)

    def _predict_requests(
        self, requests: Sequence[PredictionRequest]
    ) -> list[tuple[list[Prediction], list[CallbackEvent]]]:
        """Return the predictions of each of the merged `requests`. The first one also gets the events."""
        frames = [frame for request in requests for frame in request.frames]
        decode_seconds_per_image = sum(request.decode_seconds for request in requests) / max(1, len(frames))
        adapt, is_monitored = requests[0].adapt, requests[0].is_monitored
        predictions, events = self._predict_frames(frames, adapt, is_monitored, decode_seconds_per_image)
        results: list[tuple[list[Prediction], list[CallbackEvent]]] = []
        remaining = iter(predictions)
        for request in requests:
            results.append((list(islice(remaining, len(request.frames))), [] if results else events))
            if request.frames and is_monitored:
                self._monitor.record_latency(time.perf_counter() - request.start_time)
        return results

    def _predict_frames(
        self, frames: Sequence[Frame], adapt: bool, is_monitored: bool, decode_seconds_per_image: float
    ) -> tuple[list[Prediction], list[CallbackEvent]]:
        """Return the predictions, and each callback that is due with its argument."""
        options = self._options
        predictions, events = [], []
        for start in range(0, len(frames), self.cfg.batch_size):
            batch = frames[start : start + self.cfg.batch_size]
            start_time = time.perf_counter() - decode_seconds_per_image * len(batch)
            drift_count, fallback_count = self._monitor.drift_count, self.runner.counts["fallbacks"]
            predictions += self._predict_batch(batch, adapt, is_monitored)
            if self._monitor.drift_count > drift_count and options.on_drift:
                events.append((options.on_drift, self._compute_metrics()))
            if self.runner.counts["fallbacks"] > fallback_count:
                self._shared_weights.refresh()  # The guard has reset the method.
                if options.on_fallback:
                    events.append((options.on_fallback, self._compute_metrics()))
            if self.runner.time_budget and adapt:
                self.runner.time_budget.spend(len(batch), time.perf_counter() - start_time)
        if frames and adapt and self._snapshots and self._state_file.is_locked:
            self._snapshots.save_snapshot_if_due(self._write_state)
        return predictions, events

    def _predict_batch(self, frames: Sequence[Frame], adapt: bool, is_monitored: bool) -> list[Prediction]:
        images = collate_frames(frames, self.method.runtime.device)
        logits = self._compute_logits(images) if adapt else self.runner.predict(images)
        predictions = self.decode_logits(logits, frames)
        source_logits = None
        if adapt:
            source_logits = (
                logits if self.runner.used_source_model else unwrap_method(self.method).source_logits
            )
        if self._options.shadow and self._source is not None:
            source_logits = self._source(images) if source_logits is None else source_logits
            predictions = [
                replace(prediction, answered_by="source", shadow=adapted)
                for prediction, adapted in zip(
                    self.decode_logits(source_logits, frames), predictions, strict=True
                )
            ]
        if is_monitored:
            images = unwrap_method(self.method).model.convert_channels(images)
            self._monitor.record_batch(images, predictions, logits, source_logits)
        return predictions

    def _compute_logits(self, images: Tensor) -> Tensor:
        """A method that needs full batches predicts a partial one now, and updates once it is filled."""
        batch_size = self.cfg.batch_size
        if len(images) == batch_size or self.cfg.method.takes_single_images or self.runner.is_over_budget:
            return self.runner(images)
        logits = self.runner.predict(images)
        self._pending_images += images.unbind()
        if len(self._pending_images) >= batch_size:
            batch = torch.stack(self._pending_images[:batch_size])
            del self._pending_images[:batch_size]
            self.runner.adapt(batch)
        return logits

    def decode_logits(self, logits: Tensor, frames: Sequence[Frame]) -> list[Prediction]:
        """Return predictions for `frames` from the runner's latest `logits`, `(N, K)` or `(N, K, h, w)`."""
        if self.cfg.task.is_dense:
            return [self._decode_label_map(*pair) for pair in zip(logits, frames, strict=True)]
        probabilities = logits.softmax(1).cpu().numpy()
        return [
            self._create_prediction(int(row.argmax()), float(row.max()), row.copy()) for row in probabilities
        ]

    def _decode_label_map(self, logits: Tensor, frame: Any) -> Prediction:
        confidences, indices = compute_label_map(logits, (frame.original.height, frame.original.width))
        label_map = indices.cpu().numpy()
        dominant_index = int(np.bincount(label_map.ravel()).argmax())
        probabilities = logits.softmax(0).mean((1, 2)).cpu().numpy()
        return self._create_prediction(dominant_index, float(confidences.mean()), probabilities, label_map)

    def _create_prediction(
        self,
        logit_index: int,
        confidence: float,
        probabilities: np.ndarray,
        label_map: np.ndarray | None = None,
    ) -> Prediction:
        predicted_by = "source" if self.runner.used_source_model else self.method.name
        if math.isnan(confidence):
            return Prediction("", NO_CLASS_INDEX, confidence, predicted_by, probabilities=probabilities)
        index = self._output_indices[logit_index]
        return Prediction(
            self.classes[index], index, confidence, predicted_by, label_map, probabilities=probabilities
        )

    @_run_on_executor
    def status(self) -> Status:
        """Return the counters and the adaptation mode. `str` of the result is a two-sentence summary."""
        runner = self.runner
        dominant_index, dominant_fraction = self.method.filling_class or (None, None)
        return Status(
            method=self.method.name,
            images=runner.image_count,
            images_from_source=runner.image_count
            if self._options.shadow
            else runner.counts["images_from_source"],
            images_not_learnt=runner.counts["images_not_learnt"],
            fallbacks=runner.counts["fallbacks"],
            is_falling_back=getattr(self.method, "is_falling_back", False),
            filling_class=None
            if dominant_index is None
            else self.classes[self._output_indices[dominant_index]],
            filling_share=dominant_fraction,
            held_batches=runner.counts["held_batches"],
            skipped_batches=runner.skipped_batches,
            update_count=runner.update_count - self._loaded_update_count,
            loaded_state=self._loaded_state,
            is_frozen=not self._options.adapt,
            is_shadow=self._options.shadow,
        )

    @_run_on_executor
    def get_metrics(self) -> PredictorMetrics:
        """Return the drift alarm, and statistics of the recent predictions and calls."""
        return self._compute_metrics()

    def _compute_metrics(self) -> PredictorMetrics:
        failure_count = self._snapshots.failure_count if self._snapshots else 0
        return self._monitor.compute_metrics(
            self.method, self.runner.image_count, self.runner.counts["fallbacks"], failure_count
        )

    @_run_on_executor
    def reset(self) -> None:
        """Restore the method's state before adaptation."""
        self.runner.reset()
        self._pending_images.clear()
        self._shared_weights.refresh()

    def validate_export(self, path: PathLike) -> None:
        """Raise `InputError` if the model cannot be exported to `path`."""
        validate_export(self.method, self.metadata, Path(path))

    @_run_on_executor
    def export(self, path: PathLike) -> None:
        """Write the adapted model to the new file or directory `path`, whose suffix selects the format."""
        export_model(self.method, self._source_model, Path(path))
        self._shared_weights.refresh()  # Serializing a tensor unshares it.

    @_run_on_executor
    def save(self, path: PathLike | None = None) -> None:
        """Write the state atomically to `path`, or by default to the constructor's `state`."""
        self._write_state(path)

    @_run_on_executor
    def save_snapshot(self) -> Path:
        """Write the constructor's `state`, add a copy of it to the snapshots, and return that copy's path."""
        if not (self._snapshots and self._state_file.is_locked):
            raise InputError("save_snapshot requires a Predictor that has state= and is not closed.")
        return self._snapshots.save_snapshot(self._write_state)

    @_run_on_executor
    def list_snapshots(self) -> list[Path]:
        """Return the paths of the snapshots of the constructor's `state`, oldest first."""
        return self._snapshots.list_snapshots() if self._snapshots else []

    @_run_on_executor
    def load_state(self, path: PathLike) -> None:
        """Continue from the state or snapshot at `path`. If it does not fit, nothing changes.

        A snapshot that was loaded stays in the history until another one is loaded. With timed snapshots,
        the constructor's `state` is updated at once, so that a restart does not undo the rollback.
        """
        path = Path(path).expanduser()
        if not path.is_file():
            raise InputError(f"There is no state file at {path}.")
        self._read_state(path)
        if self._snapshots and self._state_file.is_locked:
            self._snapshots.pin_snapshot(path)
            if self._snapshots.interval_seconds:
                # Pruning now could delete the snapshot that the caller tries next.
                self._snapshots.save_snapshot(self._write_state, prune=False)

    def _write_state(self, path: PathLike | None = None) -> None:
        target = path or self._state_file.path
        if not target:
            raise InputError("save requires a path, because this Predictor was constructed without state=.")
        tensors = dict(self.writer_state)
        metadata = {
            "weights": self._weights_hash,
            **describe_state_model(self.metadata),
            "records": tensors.pop("records"),
            "updates": self.runner.update_count,
            "quick_decoding": self.cfg.input.quick,
            "precision": self.method.runtime.precision,
            "settings": get_stored_settings(self.cfg),
            "bgr": self._bgr,
            "pinned_snapshot": self._snapshots.pinned_name if self._snapshots else None,
        }
        statistics_tensors, header = pack_statistics(self.method)
        with self._state_file.lock_for_save(Path(target), metadata):
            write_state(
                Path(target), self.method.copy_state(), metadata, header, **tensors | statistics_tensors
            )

    def close(self) -> None:
        """Release the lock on `state` without saving."""
        self._state_file.close()

    @_run_on_executor
    def _resume_state(self, path: Path) -> None:
        metadata, tensors = self._read_state(path)
        self.writer_state = {"records": metadata["records"], **tensors}
        if self._snapshots:
            self._snapshots.pinned_name = metadata.get("pinned_snapshot")

    def _read_state(self, path: Path) -> tuple[StateMetadata, dict[str, Tensor]]:
        """Load the method's state from `path`, and return the file's metadata and its other tensors."""
        method_state, metadata, tensors = read_state(path)
        validate_state_model(path, metadata, self._weights_hash, self.metadata)
        validate_state_statistics(path, self.method)
        try:
            self.method.load_state(method_state)
        except InputError as error:
            raise InputError(f"{path} is incompatible with this method. {error}") from error
        self._pending_images.clear()
        self._shared_weights.refresh()
        self._loaded_state = str(path)
        self._loaded_update_count += metadata["updates"] - self.runner.update_count
        self.runner.update_count = metadata["updates"]
        if self._bgr is None:
            self._bgr = metadata["bgr"]
        log_setting_changes(path, metadata, get_stored_settings(self.cfg) | {"bgr": bool(self._bgr)})
        return metadata, tensors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self):
            if self._state_file.path:
                self.save()


def load_deployment_model(
    cfg: DeploymentConfig, module: nn.Module | None = None, transform: Transform | None = None
) -> nn.Module:
    """Return `module`, or else the model of `cfg`, with `transform` and `cfg` applied to its metadata."""
    model = (
        load_pretrained_model(cfg, transform) if module is None else attach_metadata(module, cfg, transform)
    )
    return apply_model_overrides(model, cfg)


def _omit_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
