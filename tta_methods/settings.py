"""Frozen settings dataclasses, their validation against annotations, and their presets."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import Flag, auto
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from tta_methods.errors import InputError, resolve_choice

Count = Annotated[int, Field(ge=1)]
AtLeastTwo = Annotated[int, Field(ge=2)]
Natural = Annotated[int, Field(ge=0)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Scales = tuple[Annotated[float, Field(ge=0.1, le=4)], ...]
SourceUse = Literal["none", "optional", "required"]
OptimizerName = Literal["SGD", "Adam", "AdamW"]
MAX_IMAGE_SIDE = 4096
ADAM_BETA2 = 0.999
SEGMENTATION_PRESET = "segmentation"  # applied to every segmentation model
CUSTOM_MODEL_PRESET = "custom_model"  # tuned for users' classifiers, and applied in deployment

_type_adapters: dict[int, tuple[Any, TypeAdapter]] = {}


class Scope(Flag):
    """What a config key applies to. A key may have several scopes."""

    GENERAL = 0
    BENCHMARK = auto()  # only a benchmark reads it, so `adapt` and `check` reject it
    STREAM = auto()  # it selects data, so `tune` may change it for the held-out stream
    METHOD = auto()  # each of the methods that are compared on one stream has its own value
    INCIDENTAL = auto()  # not in a run's id: it cannot change a result, or what it refers to is hashed
    PATH = auto()  # stored with the home directory abbreviated


def setting(default: Any, description: str, scope: Scope = Scope.GENERAL, key: str = "") -> Any:
    """Declare a field of a settings or config dataclass.

    Args:
        default: The default value.
        description: The meaning, as `tta-bench list` and the reference tables print it.
        scope: What the field's config key applies to.
        key: The config key, if it is not derived from the field's name.
    """
    return field(default=default, metadata={"description": description, "scope": scope, "key": key})


def get_field_descriptions(dataclass_type: type) -> dict[str, str]:
    """Return the description of each field of `dataclass_type`. A redeclared field inherits its base's."""
    descriptions: dict[str, str] = {}
    for base in reversed(dataclass_type.__mro__):
        for name, declared in vars(base).get("__dataclass_fields__", {}).items():
            descriptions[name] = declared.metadata.get("description") or descriptions.get(name, "")
    return {declared.name: descriptions[declared.name] for declared in fields(dataclass_type)}


def parse_image_size(size: int | str) -> list[int] | None:
    """Return `[height, width]` for `size`, one side or a string such as "960x540", or None for 0."""
    match = re.fullmatch(r"([1-9]\d*)(?: *[x×] *([1-9]\d*))?|0", str(size).strip().lower())
    if not match:
        raise InputError("it should be one side, or a width and a height such as 960x540")
    if not match[1]:
        return None
    sides = [int(match[2] or match[1]), int(match[1])]
    if max(sides) > MAX_IMAGE_SIDE:
        raise InputError(f"each side should be less than or equal to {MAX_IMAGE_SIDE}")
    return sides


def _normalize_image_size(size: int | str) -> int | str:
    height, width = parse_image_size(size) or (0, 0)
    return width if height == width else f"{width}x{height}"


ImageSize = Annotated[int | str, BeforeValidator(_normalize_image_size)]


def validate_value(name: str, annotation: Any, value: object) -> Any:
    """Return `value`, which may be a string, as type `annotation`, or raise an `InputError` about `name`."""
    if get_origin(annotation) is Literal and all(isinstance(option, str) for option in get_args(annotation)):
        return resolve_choice(str(value), get_args(annotation), name)
    if get_origin(annotation) is tuple and get_args(annotation)[-1] is ...:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(validate_value(name, get_args(annotation)[0], item) for item in items)
    try:
        return _get_type_adapter(annotation).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"{name} cannot be {value!r}: {reason[0].lower()}{reason[1:]}.") from None


def _get_type_adapter(annotation: Any) -> TypeAdapter:
    """Cached, because construction is far slower than use and a sweep validates each key of each run."""
    if id(annotation) not in _type_adapters:  # by identity: a plug-in's annotation need not be hashable
        _type_adapters[id(annotation)] = annotation, TypeAdapter(annotation)
    return _type_adapters[id(annotation)][1]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Base class for a method's hyperparameters. Each field needs a default, which is the paper's value.

    Attributes:
        presets: Named departures from the defaults, each a mapping from field name to value.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    @classmethod
    @cache
    def get_annotations(cls) -> dict[str, Any]:
        """Return the resolved type annotation of each field."""
        hints = get_type_hints(cls, include_extras=True)
        return {declared.name: hints[declared.name] for declared in fields(cls)}

    def __post_init__(self) -> None:
        for name, annotation in self.get_annotations().items():
            object.__setattr__(self, name, validate_value(name, annotation, getattr(self, name)))

    def get_unused_fields(self) -> dict[str, str]:
        """Return the fields that have no effect given the other fields' values, each with the reason."""
        return {}

    def get_timing_settings(self) -> Self:
        """Return settings under which the method does a typical step's work on random weights."""
        return self

    def scaled(self, factor: float) -> dict[str, Any]:
        """Return the fields that `tta-bench tune` searches, with their strength multiplied by `factor`."""
        return {}

    def source_use(self) -> SourceUse:
        """Return whether the method learns from labeled source images before the stream."""
        return "none"


@dataclass(frozen=True, kw_only=True)
class OptimSettings(Settings):
    """Settings of a method that takes gradient steps. In a config, these fields form the group OPTIM."""

    optimizer: OptimizerName = setting("SGD", "The optimizer: SGD, Adam or AdamW.")
    lr: NonNegative | None = setting(1e-3, "The learning rate.")
    momentum: BelowOne = setting(0.9, "SGD's momentum.")
    nesterov: bool = setting(True, "Whether SGD uses Nesterov momentum.")
    beta: BelowOne = setting(0.9, "The decay of Adam's first moment.")
    weight_decay: NonNegative = setting(0.0, "The optimizer's weight decay.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.get_learning_rate(1)

    def get_unused_fields(self) -> dict[str, str]:
        """Return the fields of the optimizer that is not selected, each with the reason."""
        unused = ("momentum", "nesterov") if self.optimizer != "SGD" else ("beta",)
        return dict.fromkeys(unused, f"the optimizer is {self.optimizer}")

    def scaled(self, factor: float) -> dict[str, Any]:
        """Return every learning rate that is in use, multiplied by `factor`."""
        rates = {name: value for name, value in vars(self).items() if re.search("(^|_)lr(_|$)", name)}
        return {
            name: rate * factor
            for name, rate in rates.items()
            if rate and name not in self.get_unused_fields()
        }

    def get_learning_rate(self, batch_size: int) -> float:
        """Return the learning rate for a batch of `batch_size` images."""
        if self.lr is None:
            raise InputError("This method needs a learning rate: lr (OPTIM.LR in a config) is None.")
        return self.lr

    def get_adam_betas(self, batch_size: int) -> tuple[float, float]:
        """Return the decays of Adam's two moments for a batch of `batch_size` images."""
        return self.beta, ADAM_BETA2


class MethodConfig(NamedTuple):
    """A method's resolved `settings`, and the `preset` applied: "" if none, and joined by "+" if two."""

    settings: Any
    preset: str


def resolve_method_config(
    settings_class: type[Settings],
    overrides: Mapping[str, Any] | None = None,
    *,
    is_segmentation: bool = False,
    preset: str = "",
) -> MethodConfig:
    """Resolve a method's settings. Every entry point calls this function.

    In increasing priority, the sources are the dataclass defaults, the segmentation preset, `preset` and
    `overrides`. A default that a subclass changes takes priority over a `preset` that it inherits.

    Args:
        settings_class: The method's settings dataclass.
        overrides: Values by field name.
        is_segmentation: Whether the model is a segmentation model.
        preset: The name of an entry of `settings_class.presets`, or "" for none.

    Returns:
        The validated settings and the name of the applied preset.
    """
    presets = settings_class.presets
    applied = {}
    if is_segmentation and SEGMENTATION_PRESET in presets:
        applied[SEGMENTATION_PRESET] = presets[SEGMENTATION_PRESET]
    if preset:
        if not presets:
            raise InputError(f"{settings_class.__name__} has no presets; got preset={preset!r}.")
        preset = resolve_choice(preset, presets, "preset")
        declaring_class = next(base for base in settings_class.__mro__ if "presets" in vars(base))
        changed = get_changed_defaults(settings_class, declaring_class)
        applied.setdefault(preset, {k: value for k, value in presets[preset].items() if k not in changed})
    values = {name: value for layer in (*applied.values(), overrides or {}) for name, value in layer.items()}
    return MethodConfig(settings_class(**values), "+".join(applied))


def get_deployment_preset(settings_class: type[Settings], is_segmentation: bool) -> str:
    """Return the `preset` of `settings_class` for `adapt`, `check` and `Predictor`, or "" if it has none.

    The custom-model preset is tuned for classifiers, so it is not used if `is_segmentation` is true.
    """
    has_preset = CUSTOM_MODEL_PRESET in settings_class.presets and not is_segmentation
    return CUSTOM_MODEL_PRESET if has_preset else ""


def get_changed_defaults(subclass: type[Settings], base: type) -> set[str]:
    """Return the fields that `subclass` adds to `base`, or gives another default."""
    return {
        name
        for name in subclass.get_annotations()
        if getattr(subclass, name, MISSING) != getattr(base, name, MISSING)
    }
