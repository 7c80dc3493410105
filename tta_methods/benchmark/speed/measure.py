"""Times one speed case, on random weights and generated JPEG files."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.benchmark.callbacks import ScoresCallback, SegmentLogCallback, TimerCallback
from tta_methods.benchmark.preprocessing import Preprocessing
from tta_methods.benchmark.speed.cases import SpeedCase
from tta_methods.benchmark.stream import Stream
from tta_methods.config.loader import build_config
from tta_methods.config.schema import Config
from tta_methods.data.corruptions.cache import JPEG_QUALITY
from tta_methods.data.dataset import Domain
from tta_methods.data.images import ImageFiles
from tta_methods.data.labelled import LabelledData, LabelledImages
from tta_methods.data.segment_samples import SampleIndices, SegmentSamples
from tta_methods.data.segmentation_dataset import SegmentationDataset
from tta_methods.engine.builders import load_source_model
from tta_methods.engine.loop import run_stream
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.factory import build_method
from tta_methods.models.checkpoint import get_model_task
from tta_methods.models.loader_registry import create_model, get_model_metadata
from tta_methods.models.user_models import get_builder_file
from tta_methods.protocols.base import Segment
from tta_methods.runtime.cuda_graphs import EAGER_CALLS
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.flops import FlopCounter, measure_matmul_throughput
from tta_methods.runtime.memory import get_peak_memory, release_memory, reset_peak_memory
from tta_methods.settings import parse_image_size
from tta_methods.tasks.task import TASKS

IMAGE_FILE_COUNT = 64
INTERLEAVED_ROUNDS = 3
# The size of a stream that is longer than any measurement.
BATCHES_PER_SEGMENT = 1024
SEGMENT_COUNT = 100_000
LABEL_MAP_FILE = "map.png"


def build_case_config(case: SpeedCase) -> Config:
    """Return the validated config that `case` describes."""
    values = {
        "MODEL.ADAPTATION": case.method,
        "MODEL.ARCH": case.model,
        "MODEL.IMAGE_SIZE": case.image_size,
        "TEST.BATCH_SIZE": case.batch_size,
        "ENGINE": case.engine,
        "CORRUPTION.DATASET": TASKS[get_model_task(case.model)].custom_dataset_name,
    }
    return build_config(values | case.overrides)


class SpeedBenchmark:
    """Measures the throughput, latency and memory of one config.

    Args:
        cfg: Selects the method, model, batch size and engine.
        seconds: The approximate duration of each measurement, which takes at least one step.
        directory: Receives the generated images.
    """

    def __init__(self, cfg: Config, seconds: float, directory: Path) -> None:
        self.cfg = cfg
        self.seconds = seconds
        self.directory = directory
        self.batch_size = cfg.test.batch_size
        self.runtime = Runtime.resolve(cfg.device, cfg.precision, cfg.engine)
        if get_builder_file(cfg.model.arch):
            self.model = load_source_model(cfg, self.runtime)
        else:
            self.model = _create_random_model(cfg.model.arch, cfg.model.image_size)
        self.metadata = get_model_metadata(self.model)
        self.preprocessing = Preprocessing.from_config(cfg, self.metadata)

    def measure(self) -> dict[str, Any]:
        """Return the measured fields of a row of the speed file."""
        runtime = self.runtime
        method, images, row = self._measure_configured_engine()
        methods = {"step": method, "plain": self._build_method("fp32", "plain", images)}
        if runtime.precision == "bf16":
            methods["plain_autocast"] = self._build_method("bf16", "plain", images)
            methods["plain_autocast"](images)  # warm-up
        with FlopCounter() as counter:
            methods["plain"](images)
        row |= {"plain_autocast": None} | self._measure_throughputs(methods, images)
        row["matrix_rate"] = measure_matmul_throughput(runtime.device, runtime.precision)
        flops_per_image = counter.total / self.batch_size
        row["share_of_matrix_rate"] = flops_per_image * row["step"] / row["matrix_rate"]
        return row

    def _measure_configured_engine(self) -> tuple[TTAMethod, Tensor, dict[str, Any]]:
        """Return the warmed-up method, the batch that it was timed on, and the measurements."""
        runtime = self.runtime
        release_memory(runtime.device)
        reset_peak_memory(runtime.device)
        stream = self._build_stream(BATCHES_PER_SEGMENT, SEGMENT_COUNT)
        # As in a run, the workers start first: after a fork, each page that the parent writes is copied.
        with closing(stream.load_images(runtime.device, self.cfg.test.num_workers)) as image_batches:
            images = next(image_batches)
            start_time = time.perf_counter()
            method = self._build_method(runtime.precision, runtime.engine, images)
            for _ in range(1 + EAGER_CALLS if runtime.uses_cuda_graphs else 1):
                method(images)
            runtime.synchronize()
            warm_up_seconds = time.perf_counter() - start_time

            latencies = self._measure_latencies(method, images)
            measurements = {
                "end_to_end": self._measure_end_to_end(method, image_batches, len(latencies)),
                "median_seconds": float(np.median(latencies)),
                "p99_seconds": float(np.percentile(latencies, 99)),
                "timed_steps": len(latencies),
                "peak_bytes": get_peak_memory(runtime.device),
                "warm_up_seconds": warm_up_seconds,
            }
        return method, images, measurements

    def _measure_throughputs(self, methods: dict[str, TTAMethod], images: Tensor) -> dict[str, float]:
        """Return images per second. The methods are interleaved, so other load affects them equally."""
        step_counts = dict.fromkeys(methods, 0)
        seconds = dict.fromkeys(methods, 0.0)
        for _ in range(INTERLEAVED_ROUNDS):
            for name, method in methods.items():
                start_time = time.perf_counter()
                while True:  # without synchronizing, so that a GPU's queue stays full
                    method(images)
                    step_counts[name] += 1
                    if time.perf_counter() - start_time >= self.seconds / INTERLEAVED_ROUNDS:
                        break
                self.runtime.synchronize()
                seconds[name] += time.perf_counter() - start_time
        return {name: self.batch_size * step_counts[name] / seconds[name] for name in methods}

    def _measure_end_to_end(
        self, method: TTAMethod, image_batches: Iterator[Tensor], batch_count: int
    ) -> float:
        """Return the throughput of the loop of `tta-bench run`, after draining the prefetched images."""
        stream = self._build_stream(batch_count)
        for _ in range(stream.get_prefetch_size(self.cfg.test.num_workers) // self.batch_size):
            next(image_batches)
        scores = self.cfg.task.create_scores(stream.segment_samples, self.metadata, self.runtime.device)
        # Scoring the segment synchronizes with the device, so the timer includes all queued work.
        segment_log = SegmentLogCallback(method.name, scores, logging.Logger("disabled", logging.CRITICAL))
        timer = TimerCallback()
        callbacks = [ScoresCallback(scores, num_workers=0), segment_log, timer]
        run_stream(stream.annotate_batches(image_batches), [MethodRunner(method)], callbacks)
        return len(stream) / timer.seconds

    def _measure_latencies(self, method: TTAMethod, images: Tensor) -> list[float]:
        latencies: list[float] = []
        deadline = time.perf_counter() + self.seconds
        while not latencies or time.perf_counter() < deadline:
            self.runtime.synchronize()
            start_time = time.perf_counter()
            method(images)
            self.runtime.synchronize()
            latencies.append(time.perf_counter() - start_time)
        return latencies

    def _build_method(self, precision: str, engine: str, images: Tensor) -> TTAMethod:
        settings = self.cfg.settings.get_timing_settings()
        source = [(image, 0) for image in images[:2].cpu()] if settings.source_use() == "required" else None
        runtime = Runtime.resolve(self.runtime.device, precision, engine)
        return build_method(self.cfg.method, self.model, settings, runtime, self.cfg.rng_seed, source=source)

    def _build_stream(self, batches_per_segment: int, segment_count: int = 1) -> Stream:
        """Every image and pixel has label 0."""
        files = _write_image_files(self.directory, *self.preprocessing.size)
        data: LabelledData = LabelledImages(files, [""], [0] * IMAGE_FILE_COUNT, outputs=[0])
        if self.cfg.task.is_dense:
            height, width = self.metadata.image_size
            Image.new("L", (width, height)).save(self.directory / LABEL_MAP_FILE)
            label_maps = ImageFiles(self.directory, [LABEL_MAP_FILE] * IMAGE_FILE_COUNT)
            data = SegmentationDataset(files, label_maps, None, outputs=[0])
        order = np.arange(batches_per_segment * self.batch_size) % IMAGE_FILE_COUNT
        segment = Segment([Domain("generated", 0)])
        samples = SegmentSamples(segment.domains, [data], SampleIndices(np.zeros_like(order), order))
        return Stream(
            [segment] * segment_count, [samples] * segment_count, self.batch_size, self.preprocessing
        )


@lru_cache(1)
def _create_random_model(architecture: str, image_size: int | str) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return create_model(architecture, parse_image_size(image_size))


@lru_cache(1)
def _write_image_files(directory: Path, height: int, width: int) -> ImageFiles:
    """Smooth color fields with mild noise, whose JPEG files are as large as corrupted photographs."""
    generator = np.random.default_rng(0)
    names = [f"{index}.jpg" for index in range(IMAGE_FILE_COUNT)]
    for name in names:
        field = Image.fromarray(generator.integers(32, 224, (8, 8, 3), np.uint8)).resize((width, height))
        noisy = np.asarray(field) + generator.integers(-32, 32, (height, width, 3))
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(directory / name, quality=JPEG_QUALITY)
    return ImageFiles(directory, names)
