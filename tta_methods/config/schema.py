"""The config schema. A field's key is `<GROUP>.<FIELD>` in upper case."""

import json
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field

from tta_methods.base import TTAMethod
from tta_methods.data.corruptions.imagenet_c import STANDARD_CORRUPTIONS
from tta_methods.data.dataset import DATASETS, Dataset
from tta_methods.data.label_shift import LabelShift
from tta_methods.data.segmentation_dataset import DEFAULT_IGNORE_INDEX
from tta_methods.fallback.collapse import GuardSettings
from tta_methods.io.path_names import expand_home
from tta_methods.models.batch_norm import BatchNormMode
from tta_methods.models.prompts import PromptSettings
from tta_methods.protocols.base import PROTOCOLS, StreamProtocol
from tta_methods.registry import METHODS
from tta_methods.runtime.device import Precision
from tta_methods.runtime.engine import Engine
from tta_methods.settings import Count, ImageSize, Natural, NonNegative, Positive, Scope, Seed, setting
from tta_methods.tasks.task import TASKS, Task
from tta_methods.training.fit import FitSettings

DATA_CLASSES = "data"  # as the value of MODEL.CLASSES, it selects the data set's classes
DEFAULT_CACHE = platformdirs.user_cache_path("tta_methods")
DEFAULT_WORKERS = min(8, os.cpu_count() or 1)
MAX_BATCH_SIZE = 1_000_000
MAX_ROUNDS = 10_000
MAX_WORKERS = 512

_INCIDENTAL_PATH = Scope.INCIDENTAL | Scope.PATH
_BENCHMARK_STREAM = Scope.BENCHMARK | Scope.STREAM
_BENCHMARK_OUTPUT = Scope.BENCHMARK | Scope.INCIDENTAL


def _normalize_json(text: str) -> str:
    return text and json.dumps(json.loads(text))


def _normalize_statistics_keyword(value: Any) -> Any:
    return str(value).lower() if str(value).lower() in ("auto", "none") else value


def _validate_count_or_all(count: int) -> int:
    if count < 1 and count != -1:
        raise ValueError("it should be at least 1, or -1 for all")
    return count


# Paths stay as typed, relative to the working directory, because configs and logs are stored and shared.
Location = Annotated[str, AfterValidator(expand_home)]
Directory = Annotated[str, Field(min_length=1), AfterValidator(expand_home)]
StatisticsLocation = Annotated[Directory, BeforeValidator(_normalize_statistics_keyword)]
CountOrAll = Annotated[int, AfterValidator(_validate_count_or_all)]
BatchSize = Annotated[Count, Field(le=MAX_BATCH_SIZE)]
WorkerCount = Annotated[Natural, Field(le=MAX_WORKERS)]
Crop = Literal["auto", "whole"]
IgnoreIndex = Annotated[int, Field(ge=0, lt=2**16)]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The group MODEL: the source model and the method that adapts it."""

    adaptation: str = setting("source", "The method.", Scope.METHOD)
    arch: str = setting(Dataset.default_model, "The model's name. The default depends on the data set.")
    weights: str = setting("", "The tag of the pretrained weights of `MODEL.ARCH`.")
    ckpt_path: Location = setting("", "A checkpoint to load the model from.", _INCIDENTAL_PATH)
    image_size: ImageSize = setting(
        0, "The input side, or a width and a height such as `960x540`, at most 4,096. 0 is the model's size."
    )
    classes: tuple[str, ...] = setting(
        (), "Names for the model's outputs, a subset of them, or the classes of a zero-shot model."
    )
    mean: tuple[Annotated[float, Field(allow_inf_nan=False)], ...] = setting(
        (), "The normalization mean, one number or three, in place of the checkpoint's."
    )
    std: tuple[Positive, ...] = setting(
        (), "The normalization standard deviation, one number or three, in place of the checkpoint's."
    )
    preprocessing: Literal["auto", "checkpoint", "paper", "cotta"] = setting(
        "auto", "The resizing and normalization: `checkpoint`, `paper` or `cotta`.", Scope.BENCHMARK
    )
    batch_norm: BatchNormMode = setting("batch", "How batch norms estimate the stream's statistics.")
    episodic: bool = setting(False, "Reset the method before each batch.")
    reset_after_num_updates: Natural = setting(0, "Reset the method after this many steps. 0 never resets.")


@dataclass(frozen=True, kw_only=True)
class InputConfig:
    """The group INPUT: image decoding and cropping."""

    crop: Crop = setting("auto", "`whole` resizes the full image to the model's size without cropping.")
    white_level: Positive | None = setting(None, "The pixel value of white in files of more than 8 bits.")
    quick: bool = setting(
        False,
        "Decode large images at reduced resolution. It is on in `adapt` and `check`; a benchmark rejects it.",
        Scope.INCIDENTAL,
    )


@dataclass(frozen=True, kw_only=True)
class StreamConfig:
    """The group CORRUPTION: the data set, and the selection and order of its images."""

    dataset: str = setting("folder", "The data set. `tta-bench list` prints the names.")
    type: tuple[str, ...] = setting(
        STANDARD_CORRUPTIONS,
        "The corruptions, or the domains of a natural shift. The default depends on the data set.",
    )
    severity: tuple[Annotated[int, Field(ge=1, le=5)], ...] = setting((5,), "The severities, from 1 to 5.")
    subset: Literal["auto", "robustbench", "all"] = setting(
        "auto", "The ImageNet-C images: `robustbench` or `all`."
    )
    split: Literal["auto", "train", "val"] = setting(
        "auto", "The split of ACDC or Cityscapes: `train` or `val`."
    )
    ignore_index: IgnoreIndex = setting(DEFAULT_IGNORE_INDEX, "The label of unscored pixels in label maps.")
    num_ex: CountOrAll = setting(
        -1, "The number of images per domain, or -1 for all. Requesting more than exist is an error."
    )
    skip_ex: Natural = setting(0, "The number of images to skip at the start of each domain.")
    order: Annotated[int, Field(ge=0, le=9)] | None = setting(
        None, "One of CoTTA's ten corruption orders, from 0 to 9."
    )
    rounds: Annotated[Count, Field(le=MAX_ROUNDS)] = setting(
        1, "The number of passes over the corruptions, without a reset; at most 10,000."
    )
    full_ramp: bool = setting(
        False, "`gradual` also ramps the first corruption up, which gives Döbler et al.'s 135 segments."
    )
    severity_loop: Literal["outer", "inner"] = setting(
        "outer", "With several severities: reset for each (`outer`), or run all per corruption (`inner`)."
    )
    situation: LabelShift = setting("as_given", "The label shift: each segment's class mix and order.")
    shuffle: bool = setting(False, "Shuffle each segment, seeded by `RNG_SEED`.")
    sample: CountOrAll = setting(
        -1, "Draw at most this many images of each segment, seeded by `RNG_SEED`, or -1 for all."
    )


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """The group SOURCE: labeled source data and source statistics, for the methods that use them."""

    data_dir: Location = setting(
        "",
        "Source data: class directories, `cifar10` or `cifar100`. A file also in the stream is an error.",
        _INCIDENTAL_PATH,
    )
    skip_ex: Natural = setting(0, "The number of source images to skip, in the order of `folder`.")
    num_samples: CountOrAll = setting(-1, "The number of source images, or -1 for all.")
    statistics: StatisticsLocation = setting(
        "auto",
        "A source statistics file, or `none`. `auto` takes the checkpoint's, or natural photos' for an "
        "ImageNet or CLIP model.",
        _INCIDENTAL_PATH,
    )


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """The group TEST: the evaluation loop and its outputs."""

    batch_size: BatchSize = setting(
        64, "Images per batch, at most 1,000,000. The default for segmentation is 1."
    )
    num_workers: WorkerCount = setting(
        DEFAULT_WORKERS,
        "Processes that corrupt and decode images, at most 512. The default is the core count, up to 8.",
        Scope.INCIDENTAL,
    )
    delta_dirichlet: NonNegative = setting(
        0.0,
        "The Dirichlet concentration that spreads each class over chunks in a `correlated` setting. "
        "It needs 10 images per class. 0 sorts by label.",
        _BENCHMARK_STREAM,
    )
    forgetting: bool = setting(
        False, "Score clean images without adapting, before and after the stream.", Scope.BENCHMARK
    )
    clean_dir: Location = setting(
        "",
        "The images for `TEST.FORGETTING`: class directories, `cifar10` or `cifar100`; at most as many as a "
        "corruption has are used. `folder` and `digits` default to the stream's uncorrupted images.",
        Scope.BENCHMARK | Scope.PATH,
    )
    with_source: bool = setting(False, "Run Source first, and show both results.", _BENCHMARK_OUTPUT)
    compare_with: tuple[str, ...] = setting(
        (),
        "Other configs, such as `folder/keel`, whose methods then run on the same model and stream.",
        _BENCHMARK_OUTPUT,
    )
    report: bool = setting(
        False, "Write an HTML report into the run directory, and store example images.", _BENCHMARK_OUTPUT
    )
    analyse: bool = setting(False, "Record features and images for the report.", Scope.BENCHMARK)
    tensorboard: bool = setting(
        False, "Also log values for TensorBoard, which needs the extra `tensorboard`.", _BENCHMARK_OUTPUT
    )
    budget: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = setting(
        None, "The maximum mean cost per image, in forward passes; at least 1.", Scope.BENCHMARK
    )
    save_every: NonNegative = setting(300.0, "Seconds between saved states.", Scope.INCIDENTAL)


@dataclass(frozen=True, kw_only=True)
class BaseConfig:
    """The fields that benchmarks and deployment share. The scope of a group applies to each of its keys.

    Attributes:
        settings: The method's settings. Their keys are in OPTIM and in the group named after the method.
        requested_preset: The value of `<METHOD>.PRESET`.
        preset: The presets that `settings` were resolved with, as the result records them.
    """

    plugins: tuple[Location, ...] = setting((), "Files or modules to import, which register plug-ins.")
    rng_seed: Seed = setting(1, "The seed of the method and of any shuffling.")
    device: str = setting("auto", "The torch device, as in `create`.", Scope.INCIDENTAL)
    precision: Precision = setting("auto", "The numeric precision, as in `create`.", Scope.INCIDENTAL)
    engine: Engine = setting("auto", "The execution engine, which selects the optimizations.")
    ckpt_dir: Directory = setting("ckpt", "The directory of fitted and RobustBench models.", _INCIDENTAL_PATH)
    cache_dir: Directory = setting(
        str(DEFAULT_CACHE),
        "The cache of corrupted images, compiled code and downloads, which is safe to delete. "
        "The default is the user's cache directory.",
        _INCIDENTAL_PATH,
    )
    steps: Count = setting(
        1, "Steps per batch. The last step's prediction is scored.", Scope.METHOD, key="OPTIM.STEPS"
    )
    guarded: bool = setting(
        False, "Fall back on the source model when predictions collapse.", Scope.METHOD, key="GUARD.ENABLED"
    )
    model: ModelConfig
    clip: PromptSettings
    input: InputConfig
    source: SourceConfig = field(metadata={"scope": Scope.STREAM})
    guard: GuardSettings = field(metadata={"scope": Scope.METHOD})
    settings: Any
    requested_preset: str = ""
    preset: str = ""

    if TYPE_CHECKING:  # a subclass provides these, as fields or as properties

        @property
        def dataset_name(self) -> str: ...
        @property
        def batch_size(self) -> int: ...
        @property
        def ignore_index(self) -> int: ...

    @property
    def method(self) -> type[TTAMethod]:
        """The class of the method `MODEL.ADAPTATION`."""
        return METHODS[self.model.adaptation]

    @property
    def dataset(self) -> type[Dataset]:
        """The class of the data set `dataset_name`."""
        return DATASETS[self.dataset_name]

    @property
    def task(self) -> type[Task]:
        """The class of the data set's task."""
        return TASKS[self.dataset.task]


@dataclass(frozen=True, kw_only=True)
class Config(BaseConfig):
    """The validated config of a benchmark run."""

    desc: str = setting("", "A label for the leaderboard.", Scope.BENCHMARK | Scope.METHOD)
    search: Annotated[str, AfterValidator(_normalize_json)] = setting(
        "", "The JSON record of a search, which `tune` writes.", Scope.BENCHMARK | Scope.METHOD
    )
    data_dir: Directory = setting("data", "The directory of data sets.", _BENCHMARK_STREAM | _INCIDENTAL_PATH)
    save_dir: Directory = setting("output", "The directory of results.", Scope.BENCHMARK | _INCIDENTAL_PATH)
    # Declared after every other call of `setting`, which this name shadows in the class body.
    setting: str = setting("continual", "The protocol, which orders the segments.", _BENCHMARK_STREAM)
    corruption: StreamConfig = field(metadata={"scope": _BENCHMARK_STREAM})
    test: LoopConfig
    fit: FitSettings = field(metadata={"scope": Scope.BENCHMARK})

    @property
    def dataset_name(self) -> str:
        """The value of `CORRUPTION.DATASET`."""
        return self.corruption.dataset

    @property
    def batch_size(self) -> int:
        """The value of `TEST.BATCH_SIZE`."""
        return self.test.batch_size

    @property
    def ignore_index(self) -> int:
        """The value of `CORRUPTION.IGNORE_INDEX`."""
        return self.corruption.ignore_index

    @property
    def stores_images(self) -> bool:
        """Whether a report or an analysis is requested, which need copies of input images."""
        return self.test.report or self.test.analyse

    @property
    def protocol(self) -> type[StreamProtocol]:
        """The class of the protocol `SETTING`."""
        return PROTOCOLS[self.setting]
