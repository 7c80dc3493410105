"""The `adapt` command: predict a stream of unlabeled frames, adapt to it, and save a resumable state."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from tta_methods.console import logger
from tta_methods.engine.callbacks import CheckpointCallback, ProgressCallback
from tta_methods.engine.loop import Callback, run_stream
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.inference.deployment_config import DeploymentConfig, find_deployment_departures
from tta_methods.inference.export import lock_export, validate_export_path
from tta_methods.inference.frames import FrameBatch, FrameSource, batch_frames
from tta_methods.inference.label_map_writer import LabelMapWriter
from tta_methods.inference.prediction_table import PREDICTIONS
from tta_methods.inference.prediction_writer import PredictionWriter
from tta_methods.inference.predictor import Predictor, Status
from tta_methods.inference.video import open_frames
from tta_methods.io.ownership import lock_output, validate_disjoint
from tta_methods.runtime.budget import Budget


@dataclass(frozen=True)
class AdaptationPaths:
    """The `input` that `adapt` reads, and its outputs: `predictions`, `state` and an optional `export`."""

    input: Path
    predictions: Path
    state: Path
    export: Path | None

    @classmethod
    def from_arguments(
        cls, input: Path, out: Path, state: Path | None, export: Path | None, model: Path
    ) -> "AdaptationPaths":
        """Validate the arguments `input`, `out`, `state`, `export` and `model`, and resolve them."""
        if not input.exists():
            raise InputError(f"There is no directory or video at {input}.")
        for option, path in {"--out": out, "--state": state}.items():
            if path and path.exists() and not path.is_file():
                raise InputError(f"{option} must name a file, but {path} is not one.")
        state = state or out.with_suffix(".state.safetensors")
        options = {"the input": input, "--model": model, "--out": out, "--state": state, "--export": export}
        for (first_option, first), (second_option, second) in combinations(options.items(), 2):
            if first and second and first.resolve() == second.resolve() and second_option != "--model":
                raise InputError(f"{first_option} and {second_option} are both {first}, but must differ.")
        if export:
            validate_export_path(export)
        paths = cls(input, out.resolve(), state.resolve(), export)
        outputs = [path for path in (out, state, export, paths.label_maps) if path]
        for index, output in enumerate(outputs):
            validate_disjoint(output, [input, model, *outputs[:index], *outputs[index + 1 :]])
        return paths

    @property
    def label_maps(self) -> Path:
        """The directory of a segmentation model's label maps and overlays."""
        return self.predictions.with_suffix(".maps")


class TimeBudgetCallback(Callback[FrameBatch]):
    """Charge `budget` for the wall time between batches, which includes decoding and writing."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._start_time: float | None = None

    def on_batch_start(self, batch: FrameBatch) -> None:
        if self._start_time is None:
            self._start_time = time.perf_counter()

    def on_batch_end(self, batch: FrameBatch, outputs: Sequence[Any]) -> None:
        if batch.images is not None and self._start_time is not None:
            end_time = time.perf_counter()
            self._budget.spend(len(batch.images), end_time - self._start_time)
            self._start_time = end_time


class DominantClassCallback(Callback[FrameBatch]):
    """Record the dominant class of `predictor` while class imbalance pauses adaptation."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.image_counts: Counter[str] = Counter()
        self._fraction_sums: dict[str, float] = defaultdict(float)

    def on_batch_end(self, batch: FrameBatch, outputs: Sequence[Any]) -> None:
        if batch.images is None:
            return
        status = self._predictor.status()
        if status.filling_class is not None:
            self.image_counts[status.filling_class] += len(batch.images)
            self._fraction_sums[status.filling_class] += (status.filling_share or 0) * len(batch.images)

    def get_dominant_class(self) -> tuple[str, float]:
        """Return the class that was dominant for the most images, and its mean fraction of predictions."""
        ((name, image_count),) = self.image_counts.most_common(1)
        return name, self._fraction_sums[name] / image_count


def run_adaptation(
    cfg: DeploymentConfig, paths: AdaptationPaths, shuffle: bool = False, frame_rate: float | None = None
) -> None:
    """Predict the frames that have no valid row yet, resuming from the state if it exists.

    Args:
        cfg: The model and the method.
        paths: The input and the outputs.
        shuffle: Whether to interleave class directories. A stated class prior implies it.
        frame_rate: Images per second to sustain by skipping updates.
    """
    with lock_output(paths.predictions, PREDICTIONS):
        if paths.export:
            with lock_export(paths.export):  # fails before any work if the path is not writable
                pass
        frames = open_frames(paths.input)
        with closing(Predictor.from_config(cfg, state=paths.state, frame_rate=frame_rate)) as predictor:
            if paths.export:
                predictor.validate_export(paths.export)
            if paths.state.exists():
                logger.info(f"Resuming from {paths.state}.")
            if shuffle or getattr(cfg.settings, "class_shares", "unknown") != "unknown":
                frames.shuffle_class_directories(predictor.metadata.label_space)
            dominant_classes = DominantClassCallback(predictor)
            _write_predictions(predictor, frames, paths, dominant_classes)
            status = predictor.status()
            _log_summary(cfg, status)
            if paths.export:
                predictor.export(paths.export)
                variant = "source" if predictor.method.answered_by_source else "adapted"
                logger.info(f"Exported the {variant} {predictor.metadata.architecture} to {paths.export}.")
            _log_paused_adaptation(status, dominant_classes)


def _write_predictions(
    predictor: Predictor, frames: FrameSource, paths: AdaptationPaths, observer: Callback[FrameBatch]
) -> None:
    cfg = predictor.cfg

    def save_state() -> None:
        writer.flush()
        predictor.writer_state = writer.state_dict()
        predictor.save()

    class_names = list(predictor.classes.values())
    map_writer = LabelMapWriter(paths.label_maps, class_names) if cfg.task.is_dense else None
    writer = PredictionWriter(paths.predictions, frames, predictor, save_state, map_writer)
    writer.load_state_dict(predictor.writer_state)
    if map_writer and not (writer.is_known_output or len(writer)) and any(paths.label_maps.glob("*")):
        raise InputError(f"{paths.label_maps} is not from this input and state. Choose another --out.")
    writer.remove_stale_rows()
    if map_writer:
        map_writer.remove_temporary_files()
    if map_writer or paths.state.exists():  # Otherwise the writer saves before its first rows.
        save_state()

    callbacks: list[Callback[Any]] = [writer, observer]
    if predictor.runner.time_budget:
        callbacks.append(TimeBudgetCallback(predictor.runner.time_budget))
    callbacks.append(ProgressCallback(predictor.method.name, frames.frame_count, len(writer)))
    callbacks.append(CheckpointCallback(save_state, cfg.save_every))
    with closing(frames.read_frames(writer, predictor.reader)) as stream:
        batches = batch_frames(stream, cfg.batch_size, predictor.method.runtime.device)
        run_stream(batches, [predictor.runner], callbacks)
    writer.mark_finished()
    save_state()

    skipped = writer.skipped_frames
    if skipped and len(skipped) == len(writer):
        raise InputError(f"No image could be read. {skipped[0].name}: {skipped[0].error}")
    image_count = predictor.runner.image_count
    logger.info(f"{image_count} predictions added to {paths.predictions}. The state is in {paths.state}.")
    if skipped:
        names = format_truncated_list(frame.name for frame in skipped)
        logger.warning(f"{len(skipped)} images were skipped, and their rows give the reason: {names}.")
    if map_writer:
        logger.info(f"Label maps and overlays are in {paths.label_maps}.")


def _log_summary(cfg: DeploymentConfig, status: Status) -> None:
    if departures := find_deployment_departures(cfg):
        logger.info(f"{status.method} is modified from the published method: {', '.join(departures)}.")
    if cfg.guarded:
        logger.info(f"Fallbacks to the source model: {status.fallbacks}.")
    if count := status.images_from_source:
        logger.info(f"The source model predicted {count} images ({100 * count / status.images:.0f} %).")
    if count := status.images_not_learnt:
        logger.info(f"To sustain --frame-rate, {count} images were predicted without an update.")
    if count := status.held_batches:
        logger.warning(
            f"{status.method} skipped {count} of {status.update_count} updates, because class imbalance "
            "exceeded max_class_imbalance. If the true classes are balanced, try --method keel "
            "--class-shares balanced."
        )
    if count := status.skipped_batches:
        logger.warning(f"{count} of {status.update_count} updates were skipped as non-finite.")


def _log_paused_adaptation(status: Status, dominant_classes: DominantClassCallback) -> None:
    if paused_count := dominant_classes.image_counts.total():
        name, fraction = dominant_classes.get_dominant_class()
        logger.warning(
            f"{status.method} paused adaptation for {paused_count / status.images:.0%} of the images: class "
            f"imbalance exceeded max_class_imbalance (dominant class {name!r}, {fraction:.0%} of "
            "predictions). If the stream has few classes, this is correct: adaptation would reduce accuracy. "
            "Otherwise the model has collapsed. Then rerun with another --out and the class prior: "
            "--class-shares balanced, or one weight per class, as in --class-shares 3,1,1."
        )
    elif status.images_from_source and not status.fallbacks:
        logger.info(f"{status.method} starts to adapt once its predictions cover enough classes.")
