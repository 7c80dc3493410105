"""The keywords of a `Predictor` that describe its operation. A state does not store them."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import iscoroutinefunction

from tta_methods.errors import InputError
from tta_methods.inference.monitoring import PredictorMetrics
from tta_methods.settings import Count, Positive, validate_value

DEFAULT_SNAPSHOT_INTERVAL = 600.0  # seconds
DEFAULT_SNAPSHOT_COUNT = 6
MetricsCallback = Callable[[PredictorMetrics], object]


@dataclass
class ServingOptions:
    """Validated values of the keywords with these names, which `Predictor` documents."""

    adapt: bool = True
    shadow: bool = False
    snapshot_interval: float | None = DEFAULT_SNAPSHOT_INTERVAL
    snapshot_count: int = DEFAULT_SNAPSHOT_COUNT
    on_drift: MetricsCallback | None = None
    on_fallback: MetricsCallback | None = None

    def __post_init__(self) -> None:
        self.adapt = validate_value("adapt", bool, self.adapt)
        self.shadow = validate_value("shadow", bool, self.shadow)
        self.snapshot_interval = validate_value("snapshot_interval", Positive | None, self.snapshot_interval)
        self.snapshot_count = validate_value("snapshot_count", Count, self.snapshot_count)
        for name, callback in (("on_drift", self.on_drift), ("on_fallback", self.on_fallback)):
            if callback is not None and (not callable(callback) or iscoroutinefunction(callback)):
                raise InputError(f"{name} must be a synchronous function of the metrics, got {callback!r}.")

    def validate_callbacks(self, has_statistics: bool, is_guarded: bool) -> None:
        """Raise `InputError` for a callback that cannot fire, given `has_statistics` and `is_guarded`."""
        if self.on_drift and not has_statistics:
            raise InputError(
                "on_drift requires source statistics, and this model has none. "
                "Pass source_statistics=compute_source_statistics(model, training_images)."
            )
        if self.on_fallback and not is_guarded:
            raise InputError("on_fallback requires the guard, got guard=False.")
