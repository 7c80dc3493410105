"""An experiment is a model and a stream, on which several methods can run."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from tta_methods.base import Method
from tta_methods.benchmark.analysis import AnalysisCallback
from tta_methods.benchmark.evaluation import Evaluation, is_resumable
from tta_methods.benchmark.identity import CONFIG_FILE, RunIdentity, compute_config_id
from tta_methods.benchmark.inputs import BenchmarkInputs
from tta_methods.benchmark.ordering import Ordering
from tta_methods.benchmark.preprocessing import Preprocessing
from tta_methods.benchmark.samples import write_samples
from tta_methods.benchmark.stream import Stream
from tta_methods.config.departures import find_config_departures
from tta_methods.config.loader import write_config
from tta_methods.config.schema import Config
from tta_methods.console import LogFileHandler, attach_log_handler, create_progress_bar, logger
from tta_methods.data.images import IMAGENET_C_CROP
from tta_methods.data.labelled import LabelledData
from tta_methods.engine.builders import (
    apply_model_overrides,
    attach_metadata,
    build_method_from_config,
    hash_source_statistics,
    load_source_model,
    load_source_statistics,
    select_engine,
    uses_source_data,
)
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.errors import InputError, require_extra
from tta_methods.fallback.wrapper import GUARD_VERSION, unwrap_method
from tta_methods.io.files import hash_file, hash_values
from tta_methods.io.image_files import find_image_files, log_image_files
from tta_methods.io.results import RunResult, get_library_versions, write_result
from tta_methods.io.run_directory import claim_run_directory
from tta_methods.method_validation import validate_model, validate_source_data, validate_task
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.checkpoint import hash_weights
from tta_methods.models.loader_registry import get_model_metadata
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.models.wrapping import build_backbone
from tta_methods.protocols.base import PROTOCOLS, Segment
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.memory import reset_peak_memory
from tta_methods.tasks.scores import Scores
from tta_methods.training.clean import CleanImages

LOG_FILE = "log.txt"
MIN_BATCH_NORM_BATCH_SIZE = 16


class Experiment:
    """A model and a stream. The cheapest validation runs first, and all of it before images are corrupted.

    Args:
        cfg: Selects the model and the stream.
        comparison_cfgs: The other configs that will run on them.
        model: Replaces the model that `cfg` names. It is not modified.
    """

    def __init__(
        self, cfg: Config, comparison_cfgs: Sequence[Config] = (), model: nn.Module | None = None
    ) -> None:
        cfgs = [cfg, *comparison_cfgs]
        _validate_configs(cfgs)
        self.runtime = Runtime.resolve(cfg.device, cfg.precision)
        self.ordering = Ordering.from_config(cfg)
        inputs = BenchmarkInputs.from_config(next(filter(uses_source_data, cfgs), cfg))
        self.selection = inputs.selection
        self._has_custom_model = model is not None
        # By whether a method uses the source data.
        self._input_signatures = {
            uses_source: (inputs if uses_source else replace(inputs, source=None)).compute_signature()
            for uses_source in set(map(uses_source_data, cfgs))
        }
        if model is None:
            self.model = load_source_model(cfg, self.runtime, self.selection.classes)
        else:
            self.model = apply_model_overrides(attach_metadata(model, cfg), cfg, self.selection.classes)
        self.metadata = get_model_metadata(self.model)
        self._validate_model(cfgs)
        self.preprocessing = Preprocessing.from_config(cfg, self.metadata)
        self._validate_statistics(cfgs)
        self.source_images = self._prepare_clean_images(cfg, inputs.source)
        self.clean_images = self._prepare_clean_images(cfg, inputs.clean)
        self.selection.match_label_space(self.metadata.label_space)
        self.stream = self._build_stream(cfg, inputs.segments)
        self.protocol = self._describe_protocol(cfg)

    def run(self, cfg: Config) -> RunResult:
        """Run or resume the method of `cfg`, one of the constructor's configs, and return its result."""
        reset_peak_memory(self.runtime.device)
        method = self.build_method(cfg)
        identity = self.get_identity(cfg)
        # A sweep must not take a run on a custom model for a run of the model that the config names.
        signature = self._input_signatures[uses_source_data(cfg)]
        config_id = None if self._has_custom_model else compute_config_id(cfg, signature)
        prefix = f"{method.name}_{cfg.corruption.dataset}"
        with (
            claim_run_directory(
                Path(cfg.save_dir), prefix, identity, partial(is_resumable, stream=self.stream)
            ) as directory,
            attach_log_handler(LogFileHandler(directory / LOG_FILE)),
        ):
            write_config(cfg, directory / CONFIG_FILE)
            fields = self._describe_run(cfg, method)
            fields.update(run_id=identity.id, config_id=config_id)
            self._log_start(cfg, method, fields["departures"])
            fields["clean_error_before"] = self._compute_clean_error(cfg, method)
            runner = MethodRunner.from_config(method, cfg)
            scores = cfg.task.create_scores(self.stream.segment_samples, self.metadata, self.runtime.device)
            evaluation = Evaluation(cfg, runner, self.stream, scores, directory)
            evaluation.run(
                [self._build_analysis_callback(cfg, method, directory)] if cfg.test.analyse else []
            )
            if runner.skipped_batches:
                logger.warning(f"{runner.skipped_batches} updates were not finite, and were skipped.")
            try:
                fields["clean_error_after"] = self._compute_clean_error(cfg, method)
                arrays = self._collect_arrays(cfg, scores, directory)
            except (InputError, KeyboardInterrupt):
                evaluation.save_checkpoint()  # so that the stream does not run again
                raise
            fields |= evaluation.compute_metrics(weight_by_size="natural" not in self.protocol)
            result = write_result(directory, RunResult.from_dict(fields), arrays)
            _log_result(cfg, result)
        return result

    def build_method(self, cfg: Config) -> Method:
        """Return a new method for `cfg`, one of the constructor's configs."""
        engine = select_engine(cfg, self.runtime, self.model, len(self.stream), self.metadata.image_size)
        source = self.source_images if uses_source_data(cfg) else None
        return build_method_from_config(
            cfg, self.model, self.preprocessing.mean, self.preprocessing.std, source, engine
        )

    def get_identity(self, cfg: Config) -> RunIdentity:
        """Return the identity of the run of `cfg`, which decides whether a stopped run is resumed."""
        plugin_hashes = [hash_file(Path(name)) for name in cfg.plugins if name.endswith(".py")]
        source = (
            self.source_images.compute_identity() if self.source_images and uses_source_data(cfg) else None
        )
        model = [self.protocol["weights"], self.protocol["preprocessing"]]
        device = [self.runtime.device.type, self.runtime.precision]
        inputs: list[object] = [plugin_hashes, source, model, device, self.selection.targets]
        if statistics_hash := hash_source_statistics(cfg, self.model):
            inputs.append(statistics_hash)
        if not cfg.protocol.__module__.startswith(f"{PROTOCOLS.package}."):
            inputs.append(self.protocol["segments"])  # a notebook may redefine it under the same name
        return RunIdentity(cfg, inputs)

    def _validate_model(self, cfgs: Sequence[Config]) -> None:
        task = cfgs[0].task
        if self.metadata.task != task.name:
            raise InputError(
                f"This {self.metadata.architecture} is for {self.metadata.task}, "
                f"but {cfgs[0].dataset.name} has {task.label_description}."
            )
        for method_class in dict.fromkeys(cfg.method for cfg in cfgs):
            validate_model(method_class, method_class.prepare_model(self.model))

    def _validate_statistics(self, cfgs: Sequence[Config]) -> None:
        for cfg in cfgs:
            if isinstance(statistics := load_source_statistics(cfg), SourceStatistics):
                statistics.validate_model(self._build_source_backbone(cfg))

    def _build_source_backbone(self, cfg: Config) -> Backbone:
        model = cfg.method.prepare_model(self.model)
        return build_backbone(model, self.runtime, self.preprocessing.mean, self.preprocessing.std)

    def _prepare_clean_images(self, cfg: Config, data: LabelledData | None) -> CleanImages | None:
        """Clean images are cropped as the stream's were."""
        if not data:
            return None
        metadata = self.metadata
        if cfg.dataset.is_precropped and cfg.input.crop == "auto":
            metadata = replace(metadata, **IMAGENET_C_CROP)
        return CleanImages.from_data(cfg.task, data, metadata)

    def _build_stream(self, cfg: Config, segments: Sequence[Segment]) -> Stream:
        # Ordering can fail, so it precedes the expensive corruption, which replaces `selection.domains`.
        ordered = self.ordering.order_segments(segments, self.selection.domains, cfg.rng_seed)
        with create_progress_bar() as bar:
            task = bar.add_task("corrupting", total=None, status_text="")
            self.selection.generate_corruptions(
                self.metadata.image_size,
                lambda completed, total: bar.update(task, completed=completed, total=total),
            )
        segment_samples = [
            replace(samples, images=[self.selection.domains[domain] for domain in samples.domains])
            for samples in ordered
        ]
        return Stream(segments, segment_samples, cfg.test.batch_size, self.preprocessing)

    def _build_analysis_callback(self, cfg: Config, method: Method, directory: Path) -> AnalysisCallback:
        return AnalysisCallback(directory, self.stream, method, self._build_source_backbone(cfg))

    def _compute_clean_error(self, cfg: Config, method: Method) -> float | None:
        if self.clean_images is None:
            return None
        return self.clean_images.compute_error(
            method.predict, cfg.test.batch_size, self.runtime.device, cfg.test.num_workers
        )

    def _collect_arrays(self, cfg: Config, scores: Scores, directory: Path) -> dict[str, Any]:
        """Return the content of predictions.npz, and write samples.npz if a report needs it."""
        arrays = scores.get_arrays()
        if cfg.stores_images:
            arrays |= scores.get_image_arrays()
            if cfg.method.name == "source" and not cfg.task.is_dense:
                write_samples(directory, self.stream, arrays["predictions"], self.metadata.label_space)
        return arrays

    def _log_start(self, cfg: Config, method: Method, departures: Sequence[str]) -> None:
        label = f"{method.name} (a reconstruction)" if cfg.method.reconstruction else method.name
        logger.info(
            f"Running {label} on {self.metadata.architecture} with {self.preprocessing.kind} preprocessing, "
            f"in {self.runtime.precision} on {self.runtime.describe_hardware()}: "
            f"{len(self.stream)} images in {len(self.stream.segments)} segments."
        )
        if self._has_custom_model:
            logger.info(f"The model was passed to run_benchmark, so {CONFIG_FILE} does not name it.")
        if departures:
            logger.info(f"{method.name} is modified from the published method: {', '.join(departures)}.")
        if (
            method.get_inference_model().has_batch_dependence
            and cfg.model.batch_norm == "batch"
            and cfg.test.batch_size < MIN_BATCH_NORM_BATCH_SIZE
        ):
            logger.warning(
                f"A batch of {cfg.test.batch_size} is too small for {method.name} as published: "
                "its batch norms take their statistics from each batch alone. "
                "Raise TEST.BATCH_SIZE, or set MODEL.BATCH_NORM pooled."
            )

    def _describe_protocol(self, cfg: Config) -> dict[str, Any]:
        """Return the fields that must be equal for two results to be comparable."""
        fingerprints = [data.compute_fingerprint() for data in self.selection.domains.values()]
        protocol = {
            "dataset": cfg.corruption.dataset,
            "subset": self.selection.dataset.subset,
            "samples": max(map(len, self.stream.segment_samples)),
            "images": hash_values(fingerprints, self.selection.targets),
            "setting": cfg.setting,
            "segments": [_format_segment(segment) for segment in self.stream.segments],
            "ordering": self.ordering.to_dict(),
            "preprocessing": self.preprocessing.to_dict(),
            "model": self.metadata.architecture,
            "weights": hash_weights(self.model),
            **cfg.task.get_protocol_fields(self.metadata),
        }
        if self.metadata.class_indices:
            protocol["kept"] = self.metadata.class_indices
        if not (cfg.dataset.is_precropped or cfg.task.is_dense):
            protocol["natural"] = True
        return protocol

    def _describe_source_data(self, cfg: Config) -> dict[str, Any] | None:
        """The first image identifies the set, so that two prefixes of one set differ only in their size."""
        if not (self.source_images and uses_source_data(cfg)):
            return None
        first_image = replace(self.source_images, data=self.source_images.data.select_range(0, 1))
        directory_name = Path(cfg.source.data_dir).absolute().name
        return {
            "source_images": len(self.source_images),
            "source_set": f"{directory_name} {hash_values(first_image.compute_identity())[:6]}",
        }

    def _describe_run(self, cfg: Config, method: Method) -> dict[str, Any]:
        """Return the fields of a `RunResult` that are known before the stream."""
        return {
            "task": cfg.task.name,
            "method": method.name,
            "method_version": cfg.method.version,
            "description": cfg.desc,
            "departures": find_config_departures(cfg),
            "preset": cfg.preset or None,
            "reconstruction": cfg.method.reconstruction,
            "used_source_data": method.used_source_data,
            "source_data": self._describe_source_data(cfg) or _describe_statistics(method),
            "predicts_after_adapting": unwrap_method(method).predicts_after_adapting,
            "search": json.loads(cfg.search or "null"),
            "budget": cfg.test.budget,
            "settings": asdict(method.settings),
            "steps": cfg.steps,
            "episodic": cfg.model.episodic,
            "reset_after_updates": cfg.model.reset_after_num_updates,
            "guard": asdict(cfg.guard) | {"version": GUARD_VERSION} if cfg.guarded else None,
            "seed": cfg.rng_seed,
            "uses_seed": unwrap_method(method).uses_seed or self.ordering.uses_seed,
            "batch_size": cfg.test.batch_size,
            "batch_norm": cfg.model.batch_norm,
            "protocol": self.protocol,
            "precision": method.runtime.precision,
            "engine": method.runtime.engine,
            "hardware": method.runtime.describe_hardware(),
            "versions": get_library_versions(),
        }


def _validate_configs(cfgs: Sequence[Config]) -> None:
    """The first of `cfgs` selects the stream."""
    stream_cfg = cfgs[0]
    if stream_cfg.input.quick:
        raise InputError("INPUT.QUICK is for `adapt` and `check`: a benchmark requires exact decoding.")
    if stream_cfg.test.tensorboard:
        require_extra("tensorboard", "tensorboard", "TEST.TENSORBOARD")
    for cfg in cfgs:
        validate_task(cfg.method, stream_cfg.task.is_dense)
        validate_source_data(cfg.method, cfg.settings, has_source_data=bool(stream_cfg.source.data_dir))


def _describe_statistics(method: Method) -> dict[str, Any] | None:
    """Runs with different source statistics must not be averaged as the seeds of one variant."""
    statistics = unwrap_method(method).source_statistics
    return {"source_statistics": statistics.compute_hash()[:6]} if statistics else None


def _format_segment(segment: Segment) -> str:
    domains = " + ".join(f"{corruption} {severity}" for corruption, severity in segment.domains)
    return f"reset, {domains}" if segment.reset else domains


def _log_result(cfg: Config, result: RunResult) -> None:
    if fraction := result.share_from_source:
        logger.info(f"{result.method}: the source model predicted {100 * fraction:.1f} % of the images.")
    score = cfg.task.convert_to_score(result.mean_error)
    logger.info(f"{result.method}: mean {cfg.task.metric} {score:.2f} %. Saved in {result.directory}")
    log_image_files(find_image_files([result.directory]))
