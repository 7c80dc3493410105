"""Compare Source with candidate methods on a stream, reusing the cached predictions of earlier checks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from torch import nn

from tta_methods.config.loader import validate_keys_are_used
from tta_methods.console import logger
from tta_methods.diagnostics.cache_keys import hash_behavior, hash_checkpoint, hash_frames, hash_modules
from tta_methods.diagnostics.candidates import (
    SOURCE,
    Candidate,
    build_candidates,
    build_label_prior_candidate,
    defer_candidates,
    get_compatible_methods,
    list_statistics_methods,
)
from tta_methods.diagnostics.check_result import CheckResult, Metric
from tta_methods.diagnostics.deferral import get_skip_reason
from tta_methods.diagnostics.drift import detect_drift
from tta_methods.diagnostics.labels import Labels, read_labels
from tta_methods.diagnostics.leave_one_out import LeaveOneOutRunner
from tta_methods.diagnostics.output_files import (
    DEFERRED_CACHE_FILE,
    LABEL_PRIOR_CACHE_FILE,
    PREDICTION_CACHE_FILE,
    REFERENCE_CACHE_FILE,
    STATISTICS_FILE_NAME,
    VALIDATION_CACHE_FILE,
)
from tta_methods.diagnostics.prediction_cache import PredictionCache
from tta_methods.diagnostics.recording import record_later_pass, record_predictions
from tta_methods.diagnostics.reference import Reference, is_imbalanced, select_labeled_predictions
from tta_methods.engine.builders import hash_source_statistics
from tta_methods.errors import InputError
from tta_methods.inference.deployment_config import (
    DeploymentConfig,
    build_deployment_config,
    find_deployment_departures,
    get_task_name,
    parse_config_keys,
)
from tta_methods.inference.frames import FrameSource
from tta_methods.inference.predictor import Predictor, load_deployment_model
from tta_methods.io.files import hash_values
from tta_methods.label_space import LabelSpace
from tta_methods.models.checkpoint import hash_weights
from tta_methods.models.source_statistics import (
    SourceStatistics,
    find_source_statistics,
    resolve_statistics_choice,
)
from tta_methods.models.user_models import get_builder_file
from tta_methods.registry import METHODS
from tta_methods.version import VERSION

STATISTICS_KEY = "SOURCE.STATISTICS"


@dataclass(kw_only=True)
class AdaptationCheck:
    """One invocation of `check`. A checkpoint is loaded only if a cache is missing or outdated.

    Attributes:
        frames: The stream.
        output_directory: Holds the caches and the source statistics.
        model: A module, a model name or a checkpoint path.
        config_values: The user's values, by config key.
        method_names: The methods to compare. If empty, those that suit the model and its statistics, of
            which the costly ones are deferred.
        class_prior: The user's class prior.
        ignore_index: The label that label maps leave out.
        labels_path: The labels of the stream.
        reference: Images from the conditions of training.
        validation: Labeled images from those conditions, on which the model was not trained.
        metric: The deciding metric. By default, balanced accuracy if the reference is imbalanced.
        transform: The preprocessing of `model`, as for `Predictor`.
    """

    frames: FrameSource
    output_directory: Path
    model: str | nn.Module
    config_values: Mapping[str, Any]
    method_names: Sequence[str]
    class_prior: str | None
    ignore_index: int
    labels_path: Path | None = None
    reference: Reference | None = None
    validation: Reference | None = None
    metric: Metric | None = None
    transform: Callable | None = None

    def compute_result(self) -> CheckResult:
        """Run or reuse the passes, and estimate the scores, the gains and the drift."""
        if self.validation and self.source_config.task.is_dense:
            raise InputError("--val is for classifiers only. Leave it out.")
        cache = self._load_predictions() if self._has_current_statistics() else None
        label_space = cache.label_space if cache else self._source_predictor.metadata.label_space
        labels = self._read_labels(label_space)  # before the passes, so that an error is quick
        validation_labels = self.validation.read_labels(label_space) if self.validation else {}
        reference_labels: Labels = {}
        if self.reference and not self.source_config.task.is_dense:
            with suppress(InputError):  # A reference need not be in class directories.
                reference_labels = self.reference.read_labels(label_space)
        if cache:
            logger.info(
                f"The inputs are unchanged, so the predictions in {self.output_directory} are reused."
            )
        else:
            cache = self._record_predictions(reference_labels)

        windows, scored = [], None
        if self.reference:
            reference_cache = self._get_reference_predictions(self.reference, REFERENCE_CACHE_FILE)
            windows = detect_drift(cache.features, reference_cache.features)
            scored = select_labeled_predictions(reference_cache, reference_labels, is_held_out=False)
        if self.validation:
            validation_cache = self._get_reference_predictions(self.validation, VALIDATION_CACHE_FILE)
            scored = select_labeled_predictions(validation_cache, validation_labels, is_held_out=True)
        is_balanced = not is_imbalanced(reference_labels or validation_labels)
        metric = self.metric or ("accuracy" if is_balanced else "balanced_accuracy")
        result = self._add_later_passes(CheckResult(cache, labels, windows, {}, metric, scored))
        departures = {
            candidate: find_deployment_departures(self.build_config(candidate))
            for candidate in result.cache.candidates[1:]
        }
        return replace(result, departures=departures)

    def build_config(self, candidate: Candidate) -> DeploymentConfig:
        """Return the config with which `adapt` would run `candidate`."""
        values = dict(self.config_values)
        if candidate.class_shares is not None:
            values["KEEL.CLASS_SHARES"] = candidate.class_shares
        if self.writes_statistics and METHODS[candidate.method].accepts_source_statistics:
            values[STATISTICS_KEY] = str(self._statistics_path)
        overrides = parse_config_keys(values, candidate.method)
        return build_deployment_config(self.model, self._task_name, candidate.method, overrides)

    @property
    def writes_statistics(self) -> bool:
        """Whether the source statistics are computed from the reference, since the user names none."""
        return self.reference is not None and STATISTICS_KEY not in self.config_values

    @cached_property
    def source_config(self) -> DeploymentConfig:
        """The config of the unadapted model."""
        return replace(self.build_config(SOURCE), guarded=False)

    @cached_property
    def stream_hash(self) -> str:
        """The hash of the names and the content of the stream's images."""
        return hash_frames(self.frames)

    @property
    def _statistics_path(self) -> Path:
        return self.output_directory / STATISTICS_FILE_NAME

    @cached_property
    def _task_name(self) -> str:
        return get_task_name(self.model)

    @cached_property
    def _module(self) -> nn.Module:
        module = self.model if isinstance(self.model, nn.Module) else None
        return load_deployment_model(self.source_config, module, self.transform)

    @cached_property
    def _source_predictor(self) -> Predictor:
        return Predictor.from_config(self.source_config, self._module)

    def _has_current_statistics(self) -> bool:
        """Whether the statistics that the cached predictions would have used can be read."""
        return not self.writes_statistics or self._statistics_path.exists()

    def _load_predictions(self) -> PredictionCache | None:
        return PredictionCache.load(self.output_directory / PREDICTION_CACHE_FILE, self._compute_stream_key())

    def _record_predictions(self, reference_labels: Labels) -> PredictionCache:
        if self.reference and self.writes_statistics:
            statistics, outputs = self.reference.compute_statistics(self._source_predictor, reference_labels)
            statistics.save(self._statistics_path)
            if outputs:
                key = self._compute_cache_key(self.reference.content_hash)
                outputs.save(self.output_directory / REFERENCE_CACHE_FILE, key)
        candidates, training_prior = self._list_candidates()
        deferred = [candidate for candidate in candidates if candidate.is_deferred]
        predictors = self._build_predictors([x for x in candidates if not x.is_deferred])
        keys = [*self.config_values, *(["KEEL.CLASS_SHARES"] if self.class_prior else [])]
        validate_keys_are_used(keys, [self.build_config(candidate) for candidate in (*predictors, *deferred)])
        cache = replace(
            record_predictions(self.frames, self._source_predictor, predictors),
            skipped_candidates=deferred,
            training_prior=training_prior,
        )
        cache.save(self.output_directory / PREDICTION_CACHE_FILE, self._compute_stream_key())
        return cache

    def _add_later_passes(self, first_result: CheckResult) -> CheckResult:
        """Add the labels' prior to `first_result`, and the deferred candidates that are justified."""
        cache, key = first_result.cache, self._compute_stream_key()
        path = self.output_directory / DEFERRED_CACHE_FILE
        deferred_cache = PredictionCache.load(path, key)
        prior_cache = self._get_label_prior_predictions(first_result)

        def merge_passes() -> CheckResult:
            caches = filter(None, [deferred_cache, prior_cache])
            return replace(first_result, cache=reduce(PredictionCache.add_candidates, caches, cache))

        for is_keel in (True, False):  # Keel's deferred prior may make the other methods unnecessary.
            result = merge_passes()
            skipped = result.cache.skipped_candidates
            due = [x for x in skipped if (x.method == "keel") == is_keel and not get_skip_reason(result, x)]
            if due:
                predictors = self._build_predictors(due)
                runners = [predictor.runner for predictor in predictors.values()]
                new_cache = replace(
                    record_later_pass(self.frames, self._source_predictor, cache, predictors, runners),
                    skipped_candidates=[candidate for candidate in skipped if candidate not in due],
                )
                deferred_cache = deferred_cache.add_candidates(new_cache) if deferred_cache else new_cache
                deferred_cache.save(path, key)
        return merge_passes()

    def _get_label_prior_predictions(self, result: CheckResult) -> PredictionCache | None:
        """Return the pass of Keel with the prior from the labels of `result`, unless it may be uniform."""
        cache = result.cache
        if cache.is_dense or Candidate("keel") not in cache.candidates or not result.weighted_labels:
            return None
        candidate = build_label_prior_candidate(result.weighted_labels, len(cache.class_names))
        if not candidate:
            return None
        weights = result.sample_weights
        labels = {index: label for index in weights if (label := int(result.labels_by_index[index])) >= 0}
        path = self.output_directory / LABEL_PRIOR_CACHE_FILE
        key = hash_values(self._compute_stream_key(), candidate.class_shares, labels, weights)
        prior_cache = PredictionCache.load(path, key)
        if not prior_cache:
            predictors = self._build_predictors([candidate])
            runners = [LeaveOneOutRunner(predictors[candidate].runner, labels, weights)]
            prior_cache = record_later_pass(self.frames, self._source_predictor, cache, predictors, runners)
            prior_cache.save(path, key)
        return prior_cache

    def _list_candidates(self) -> tuple[list[Candidate], list[float]]:
        """Return the candidates, and the class frequencies of the training images if they are known."""
        source: Any = self._source_predictor.method
        statistics = resolve_statistics_choice(self.build_config(Candidate("keel")).source.statistics)
        found = find_source_statistics(source.model) if statistics == "auto" else statistics
        names = list(self.method_names or get_compatible_methods(source.model, self._module))
        training_prior = None
        if isinstance(found, SourceStatistics):
            training_prior = found.select_classes(source.model.class_indices).class_prior
            names += [] if self.method_names else list_statistics_methods(self._module, found)
        is_dense = self.source_config.task.is_dense
        candidates = build_candidates(names, self.class_prior, is_dense, training_prior)
        if not self.method_names:
            candidates = defer_candidates(candidates, self.class_prior)
        return candidates, [] if training_prior is None else training_prior.tolist()

    def _build_predictors(self, candidates: Sequence[Candidate]) -> dict[Candidate, Predictor]:
        """Leave out each of the default `candidates`, except Keel, that does not support the model."""
        predictors = {}
        for candidate in candidates:
            try:
                predictors[candidate] = self._build_predictor(candidate)
            except InputError as error:
                if self.method_names or candidate.method == "keel":
                    raise
                logger.debug(f"{candidate.label} is not a candidate: {error}")
        return predictors

    def _build_predictor(self, candidate: Candidate) -> Predictor:
        source: Any = self._source_predictor.method
        return Predictor.from_config(self.build_config(candidate), self._module, fallback=source)

    def _compute_cache_key(self, *inputs: object) -> str:
        """Cover all that determines Source's outputs. The checkpoint counts by content, not by path."""
        cfg = self.source_config
        model_config = replace(cfg.model, ckpt_path="")
        values = (model_config, cfg.input, cfg.dataset_name, cfg.batch_size, cfg.precision, cfg.engine)
        return hash_values(VERSION, values, self._model_hash, *inputs)

    def _compute_stream_key(self) -> str:
        """Also cover the stream, the candidates and their source statistics, by content."""
        return self._compute_cache_key(
            self.stream_hash,
            {key: value for key, value in self.config_values.items() if key != STATISTICS_KEY},
            self.method_names,
            self.class_prior,
            hash_modules(METHODS[name].__module__ for name in self.method_names),
            hash_source_statistics(self.build_config(Candidate("keel"))),
            self.reference.content_hash if self.reference and self.writes_statistics else None,
        )

    @cached_property
    def _model_hash(self) -> str:
        """Only a checkpoint determines a model by itself. Any other model is loaded and probed."""
        path = self.source_config.model.ckpt_path
        has_user_code = self.transform or get_builder_file(self.source_config.model.arch)
        if path and not (has_user_code or path.endswith(".onnx")):
            content_hash = hash_checkpoint(Path(path))
        else:
            content_hash = hash_values(hash_weights(self._module), hash_behavior(self._source_predictor))
        return hash_values(content_hash, hash_modules(self.source_config.plugins))

    def _read_labels(self, label_space: LabelSpace) -> Labels:
        ignore_index = self.ignore_index if self.source_config.task.is_dense else None
        return (
            read_labels(self.labels_path, self.frames, label_space, ignore_index) if self.labels_path else {}
        )

    def _get_reference_predictions(self, reference: Reference, file_name: str) -> PredictionCache:
        path, key = self.output_directory / file_name, self._compute_cache_key(reference.content_hash)
        cache = PredictionCache.load(path, key)
        if not cache:
            cache = replace(
                record_predictions(reference.get_frames(), self._source_predictor, {}), thumbnails={}
            )
            cache.save(path, key)
        return cache
