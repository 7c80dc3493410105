"""Build the source model, the method and the data that a config describes."""

import copy
import math
import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import nn

from tta_methods.base import Method, TTAMethod
from tta_methods.config.external_formats import log_ambiguous_model_name
from tta_methods.config.schema import DATA_CLASSES, BaseConfig, Config
from tta_methods.console import logger
from tta_methods.data.dataset import Dataset, DatasetRequest, Domain
from tta_methods.data.images import FULL_FRAME_CROP
from tta_methods.data.labelled import LabelledData, LabelledImages
from tta_methods.errors import InputError
from tta_methods.factory import build_method, build_source_method
from tta_methods.fallback.wrapper import SourceFallbackWrapper
from tta_methods.io.files import get_file_signature, hash_values
from tta_methods.models.backbones.blocks import is_standard_block
from tta_methods.models.checkpoint import ARCHITECTURE_ADVICE, load_model, load_with_transform, save_model
from tta_methods.models.hub import strip_hub_prefix
from tta_methods.models.loader_registry import (
    ModelSpec,
    get_loader,
    get_model_metadata,
    override_metadata,
)
from tta_methods.models.prompts import PromptSettings
from tta_methods.models.source_statistics import (
    STATISTICS_ATTRIBUTE,
    SourceStatistics,
    StatisticsChoice,
    resolve_statistics_choice,
)
from tta_methods.models.transforms import Transform
from tta_methods.models.user_models import attach_user_metadata, build_user_model, get_builder_file
from tta_methods.models.validation import validate_classifier
from tta_methods.models.weight_files import ArchitectureMismatchError
from tta_methods.models.wrapping import build_backbone
from tta_methods.models.zero_shot import build_zero_shot_head, needs_class_names
from tta_methods.runtime.device import Runtime, use_single_thread
from tta_methods.runtime.memory import keep_freed_memory
from tta_methods.settings import OptimSettings, parse_image_size
from tta_methods.tasks.task import load_labelled_data
from tta_methods.training.clean import CleanImages
from tta_methods.training.fit import compute_training_statistics, fit_model

# Images × pixels × parameters. On an H100, compiling a ViT-B breaks even on a stream of about this size.
MIN_WORK_FOR_COMPILATION = 150_000 * 224**2 * 85e6

_model_cache: dict[str, nn.Module] | None = None  # at most one model; None while the cache is disabled


def load_source_model(cfg: Config, runtime: Runtime, dataset_classes: Sequence[str] = ()) -> nn.Module:
    """Return the source model of `cfg`, with its metadata overridden as in `apply_model_overrides`.

    Args:
        cfg: The config.
        runtime: The device on which the quick start fits its model.
        dataset_classes: The class names of the data set.
    """
    if _model_cache is None:
        return apply_model_overrides(_load_or_fit_model(cfg, runtime), cfg, dataset_classes)
    model_config = replace(cfg.model, adaptation="", episodic=False, reset_after_num_updates=0)
    key = hash_values(model_config, get_model_file_signatures(cfg), cfg.dataset_name, cfg.ckpt_dir, cfg.fit)
    if key not in _model_cache:
        _model_cache.clear()
        _model_cache[key] = _load_or_fit_model(cfg, runtime)
    return apply_model_overrides(copy.copy(_model_cache[key]), cfg, dataset_classes)


def enable_model_cache() -> None:
    """Cache the last source model, for a process that runs many configs. Methods modify only copies."""
    global _model_cache
    _model_cache = {}


def attach_metadata(module: nn.Module, cfg: BaseConfig, transform: Transform | None = None) -> nn.Module:
    """Return a shallow copy of `module` with metadata from `transform`, from `cfg`, or from its library."""
    return attach_user_metadata(module, transform, parse_image_size(cfg.model.image_size), cfg.model.mean)


def apply_model_overrides(
    model: nn.Module, cfg: BaseConfig, dataset_classes: Sequence[str] = ()
) -> nn.Module:
    """Return `model` with the classes, normalization and crop of `cfg` in its metadata.

    `dataset_classes` are used if `MODEL.CLASSES` is "data", or is unset on a data set with a class subset
    or for a zero-shot model, whose head is computed here.
    """
    classes = cfg.model.classes
    is_zero_shot = needs_class_names(model)
    defaults_to_dataset = cfg.dataset.restricts_classes or (is_zero_shot and dataset_classes)
    if classes == (DATA_CLASSES,) or (defaults_to_dataset and not classes):
        if not dataset_classes:
            raise InputError(
                f"MODEL.CLASSES {DATA_CLASSES} needs class directories. List the classes instead."
            )
        classes = tuple(dataset_classes)
    if is_zero_shot:
        model, classes = build_zero_shot_head(model, classes, cfg.clip, Path(cfg.cache_dir), cfg.device), ()
    elif cfg.clip != PromptSettings():
        raise InputError("The CLIP keys have no effect here: the model already has a head. Leave them out.")
    validate_classifier(model)
    metadata = override_metadata(get_model_metadata(model), classes, cfg.model.mean, cfg.model.std)
    if not metadata.mean:
        raise InputError(
            f"{metadata.architecture} has no normalization metadata. Set MODEL.MEAN and MODEL.STD."
        )
    uses_full_frame = cfg.input.crop == "whole" and not cfg.task.is_dense
    if uses_full_frame and metadata.transform:
        raise InputError("INPUT.CROP whole would replace the model's own transform. Leave it out.")
    if metadata.needs_transform and not metadata.transform:
        raise InputError(
            f"This {metadata.architecture} was exported with a transform that no built-in resize and crop "
            "reproduces. Pass it as transform=, or set MODEL.ARCH to the builder that returns it."
        )
    return metadata.attach(model, **FULL_FRAME_CROP if uses_full_frame else {})


def get_model_file_signatures(cfg: BaseConfig) -> list[tuple[str, tuple[int, int]]]:
    """Return the path and the signature of each checkpoint, builder, prompt and plug-in file of `cfg`."""
    files = [Path(name) for name in (cfg.model.ckpt_path, *cfg.plugins, cfg.clip.prompt_path)]
    if cfg.model.ckpt_path:
        files += sorted(files[0].glob("*"))  # it may be a save_pretrained directory
    files += filter(None, [get_builder_file(cfg.model.arch)])
    return [(str(file.absolute()), get_file_signature(file)) for file in files if file.is_file()]


def load_pretrained_model(cfg: BaseConfig, transform: Transform | None = None) -> nn.Module:
    """Load `MODEL.CKPT_PATH` of `cfg`, or else `MODEL.ARCH`. `transform` replaces its preprocessing."""
    name = cfg.model.arch
    dataset = cfg.dataset
    if cfg.model.weights:
        name = f"{name.partition('.')[0]}.{cfg.model.weights}"
    if cfg.model.ckpt_path:
        return _load_config_checkpoint(cfg, name, transform)
    if get_builder_file(name):
        module, built_transform = build_user_model(name)
        return attach_metadata(module, cfg, transform or built_transform)
    loader = get_loader(name)
    if cfg.task.is_dense and loader.task != cfg.task.name:
        raise InputError(
            f"{dataset.name} needs a segmentation model. Set MODEL.ARCH to a SegFormer on the Hugging Face "
            "hub, or MODEL.CKPT_PATH to a SegFormer's directory or to a file from `tta-bench fit`."
        )
    if dataset.missing_checkpoint_message and loader.is_imagenet_only and "/" not in strip_hub_prefix(name):
        raise InputError(dataset.missing_checkpoint_message)
    log_ambiguous_model_name(name)
    spec = ModelSpec(name, None, True, dataset=dataset.name, checkpoint_directory=Path(cfg.ckpt_dir))
    return load_with_transform(
        lambda size: loader.create(replace(spec, image_size=size)),
        transform,
        parse_image_size(cfg.model.image_size),
    )


def _load_config_checkpoint(cfg: BaseConfig, name: str, transform: Transform | None) -> nn.Module:
    """A state dict is tried as the data set's default model if `name` is empty."""
    model_config = cfg.model
    path = Path(model_config.ckpt_path)
    default_name = cfg.dataset.default_model
    normalization: dict[str, Any] = {}
    if get_builder_file(name):
        normalization = {"mean": model_config.mean, "std": model_config.std}
    architecture = name if path.is_dir() else name or default_name
    try:
        return load_model(path, architecture, model_config.image_size, transform=transform, **normalization)
    except ArchitectureMismatchError as error:
        if architecture != default_name:
            raise
        raise InputError(
            f"{path} has no architecture metadata, and is not the default model. {ARCHITECTURE_ADVICE}"
        ) from error


def _load_or_fit_model(cfg: Config, runtime: Runtime) -> nn.Module:
    has_weights = cfg.model.ckpt_path or get_builder_file(cfg.model.arch)
    if not has_weights and (data := build_dataset(cfg).load_training_images()):
        model = load_model(_ensure_fitted_checkpoint(cfg, data, runtime))
        if not hasattr(model, STATISTICS_ATTRIBUTE):  # The cached checkpoint is from before release 0.5.0.
            backbone = build_backbone(model, replace(runtime, precision="fp32"), None, None)
            images = CleanImages.from_data(cfg.task, data, get_model_metadata(model))
            with use_single_thread():
                statistics = compute_training_statistics(backbone, images, cfg.fit.batch_size, workers=0)
            setattr(model, STATISTICS_ATTRIBUTE, statistics)
        return model
    return load_pretrained_model(cfg)


def _ensure_fitted_checkpoint(cfg: Config, data: LabelledData, runtime: Runtime) -> Path:
    name = cfg.model.arch
    size = cfg.model.image_size
    path = Path(cfg.ckpt_dir) / f"{cfg.dataset.name}_{hash_values(name, size, asdict(cfg.fit))}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")) if not path.exists() else nullcontext():
        if not path.exists():  # a parallel run may have written it while this one waited for the lock
            logger.info(
                f"Training {name} on clean {cfg.dataset.name}. This happens once: it is saved to {path}."
            )
            # Training amplifies rounding errors, which depend on the precision and the thread count.
            with use_single_thread():
                model = fit_model(
                    name, size, cfg.task, data, cfg.fit, replace(runtime, precision="fp32"), workers=0
                )
            save_model(model, path)
    return path


def build_method_from_config(
    cfg: BaseConfig,
    model: nn.Module,
    mean: Sequence[float],
    std: Sequence[float],
    source: Any,
    engine: str,
    fallback: TTAMethod | None = None,
    source_statistics: StatisticsChoice | None = None,
) -> Method:
    """Build the method of `cfg` on a copy of `model`, wrapped in the fallback if `GUARD.ENABLED` is true.

    Args:
        cfg: The config.
        model: The source model.
        mean: The normalization mean of each channel.
        std: The normalization standard deviation of each channel.
        source: Labeled source images, or None.
        engine: The execution engine, from `select_engine`.
        fallback: A Source method for several wrappers to share. By default one is built.
        source_statistics: Replaces `SOURCE.STATISTICS`.
    """
    runtime = replace(Runtime.resolve(cfg.device, cfg.precision, engine), batch_norm=cfg.model.batch_norm)
    method = build_method(
        cfg.method,
        model,
        cfg.settings,
        runtime,
        cfg.rng_seed,
        mean,
        std,
        source,
        cfg.batch_size,
        source_statistics=source_statistics or load_source_statistics(cfg),
    )
    if not cfg.guarded:
        return method
    return SourceFallbackWrapper(method, fallback or build_source_method(method, model), cfg.guard)


def configure_process(cfg: BaseConfig) -> None:
    """Set the allocator and the compile cache for `cfg`. Only the CLI calls this: they are process-wide."""
    keep_freed_memory()
    # torch defaults to a temporary directory, which a reboot or a new job empties.
    torch_default = str(Path(tempfile.gettempdir(), "torchinductor_"))
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", torch_default).startswith(torch_default):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(cfg.cache_dir).absolute() / "compiled")


def select_engine(
    cfg: Config, runtime: Runtime, model: nn.Module, image_count: int, image_size: Sequence[int]
) -> str:
    """Return the engine of `cfg` for running `model` on `image_count` images of `image_size` on `runtime`."""
    if cfg.test.budget:  # the cost of a step must not depend on the device
        return "plain"
    can_compile = runtime.device.type == "cuda" and runtime.precision == "bf16" and find_spec("triton")
    # A method without a backward pass saves too little time to repay compilation.
    benefits = isinstance(cfg.settings, OptimSettings) and any(map(is_standard_block, model.modules()))
    work = image_count * math.prod(image_size) * sum(parameter.numel() for parameter in model.parameters())
    if cfg.engine == "auto" and can_compile and benefits and work >= MIN_WORK_FOR_COMPILATION:
        return "compiled"
    return cfg.engine


def build_dataset(cfg: Config, domains: Sequence[Domain] = ()) -> Dataset:
    """Return the data set of `cfg`, for reading `domains`."""
    stream = cfg.corruption
    root = Path(cfg.data_dir)
    request = DatasetRequest(
        root if root.name else root.absolute(),  # layouts are recognized by name, and "." has none
        Path(cfg.cache_dir),
        domains,
        stream.skip_ex,
        stream.num_ex,
        stream.subset,
        cfg.test.num_workers,
        stream.split,
        stream.ignore_index,
        cfg.input.white_level,
        use_full_frame=cfg.task.is_dense or cfg.input.crop == "whole",
    )
    return cfg.dataset(request)


def uses_source_data(cfg: BaseConfig) -> bool:
    """Return whether `cfg` names source data and its method uses it."""
    return bool(cfg.source.data_dir) and cfg.settings.source_use() != "none"


def load_source_statistics(cfg: BaseConfig) -> StatisticsChoice:
    """Return the statistics that `SOURCE.STATISTICS` selects for the method of `cfg`."""
    return resolve_statistics_choice(cfg.source.statistics if cfg.method.accepts_source_statistics else None)


def hash_source_statistics(cfg: BaseConfig, model: nn.Module | None = None) -> str:
    """Return the content hash of the statistics that the method of `cfg` gets from a file or from `model`.

    It is "none" if `cfg` disables them, and empty if neither has any.
    """
    choice = load_source_statistics(cfg)
    if choice == "auto" and cfg.method.accepts_source_statistics:
        choice = getattr(model, STATISTICS_ATTRIBUTE, None) or choice
    if isinstance(choice, SourceStatistics):
        return choice.compute_hash()
    return "" if choice == "auto" else choice


def load_source_images(cfg: BaseConfig, excluded_classes: Collection[str] = ()) -> LabelledData | None:
    """Return the source images that `cfg` selects outside `excluded_classes`, or None if it uses none."""
    if not uses_source_data(cfg):
        return None
    data = load_clean_images(cfg, cfg.source.data_dir, True)
    if isinstance(data, LabelledImages) and set(data.classes) & set(excluded_classes):
        data = data.drop_classes(excluded_classes)
    return data.select_range(cfg.source.skip_ex, cfg.source.num_samples)


def load_clean_images(cfg: BaseConfig, name: str, train: bool) -> LabelledData:
    """Load the directory or data set `name` for the task of `cfg`. `train` selects a data set's split."""
    task, data = load_labelled_data(name, train, Path(cfg.cache_dir), cfg.ignore_index, cfg.input.white_level)
    if task is not cfg.task:
        raise InputError(
            f"The clean images must have {cfg.task.label_description}, "
            f"but {name} has {task.label_description}."
        )
    return data
