"""A wrapper around any method that falls back to the source model when a collapse is detected."""

import logging
from collections.abc import Mapping
from typing import Any, Self, cast

from torch import Tensor, nn

from tta_methods.base import Method, TTAMethod
from tta_methods.fallback.collapse import GuardSettings, build_audit_records
from tta_methods.fallback.policy import FallbackPolicy, FallbackState
from tta_methods.io.migrations import migrate_fallback_state
from tta_methods.method_export import build_input_transform, validate_export
from tta_methods.models.backbones.backbone import Backbone

GUARD_VERSION = 2  # increment it whenever the same settings would give different results

logger = logging.getLogger(__name__)


class SourceFallbackWrapper(nn.Module):
    """Audits a method against the frozen source model. It has the members of a method; see `TTAMethod`.

    After an alarm the method is reset and keeps adapting, while the source predicts until the cooldown ends.

    Args:
        method: The method to monitor.
        source: The method `source`, on the model that `method` was created from.
        settings: The audit rate, thresholds and cooldown.

    Attributes:
        images_from_source: The number of images since the last reset that the source model predicted.
    """

    def __init__(self, method: TTAMethod, source: TTAMethod, settings: GuardSettings) -> None:
        super().__init__()
        self.method = method
        self.source = source
        self.name = method.name
        self.settings = method.settings
        self.runtime = method.runtime
        self.reconstruction = method.reconstruction
        self.used_source_data = method.used_source_data
        self._fallback_settings = settings
        self._reset_monitoring()

    def _reset_monitoring(self) -> None:
        self.policy = FallbackPolicy(self._fallback_settings, self.method.model.segments)
        self.images_from_source = 0
        self.answered_by_source = False
        self._has_new_fallback = False  # in the latest batch
        self._skipped_before_alarm = 0

    def forward_and_adapt(self, images: Tensor) -> Tensor:
        """Adapt to `images`, and return the method's logits, or the source's during a cooldown."""
        logits = self.method(images)
        self._has_new_fallback = False
        source_logits = logits if self.method.answered_by_source else self.method.source_logits
        if not self.method.answered_by_source and self.method.requires_audit:
            source_logits = self._audit_batch(images, logits, source_logits)
        uses_fallback = self.is_falling_back
        if uses_fallback:
            logits = self.source(images) if source_logits is None else source_logits
        self.answered_by_source = uses_fallback or self.method.answered_by_source
        if self.answered_by_source:
            self.images_from_source += len(images)
        self.policy.images_seen += len(images)
        if uses_fallback and not self.is_falling_back:
            logger.warning(f"{self.name} resumes predicting at image {self.policy.images_seen}.")
        return logits

    def _audit_batch(self, images: Tensor, logits: Tensor, source_logits: Tensor | None) -> Tensor | None:
        """Audit the leading images that are due, and return the source's logits of all `images`, if known.

        Unless `source_logits` are given, the source runs. Outside a cooldown it gets the method's input
        correction: it is no reference on images that it cannot classify.
        """
        is_finite = bool(logits.sum().isfinite())
        count = self.policy.schedule_audit(len(images), audit_all=not is_finite)
        if count == 0:
            return source_logits
        if source_logits is not None:
            reference = source_logits[:count]
        else:
            audited = images[:count]
            transform = None if self.is_falling_back else build_input_transform(self.method, images.shape[2:])
            reference = self.source(audited if transform is None else transform.to(images.device)(audited))
            if transform is None and count == len(images):
                source_logits = reference
        if not is_finite and (reference.isfinite() & ~logits.isfinite()).any():
            self._handle_alarm("its logits are not finite", len(images))
        elif cause := self.policy.evaluate_audit(
            build_audit_records(logits[:count], reference), self.method.class_shares
        ):
            self._handle_alarm(cause, len(images))
        return source_logits

    def _handle_alarm(self, cause: str, batch_size: int) -> None:
        self._has_new_fallback = not self.is_falling_back
        self.policy.start_cooldown(batch_size)
        if self._has_new_fallback:
            logger.warning(
                f"{self.name} collapsed at image {self.policy.images_seen}: {cause}. It is reset, and the "
                f"source predicts until at least {self.policy.cooldown_images} images pass without an alarm."
            )
        self._skipped_before_alarm = self.skipped_batches
        self.method.reset()

    def forward(self, images: Tensor) -> Tensor:
        """Return `forward_and_adapt(images)`."""
        return self.forward_and_adapt(images)

    def predict(self, images: Tensor) -> Tensor:
        """Return the logits of `active_method` for `images`, without adapting or auditing."""
        self.answered_by_source = self.is_falling_back or self.method.answered_by_source
        return self.active_method.predict(images)

    @property
    def is_falling_back(self) -> bool:
        """Whether the source model predicts the next batch."""
        return self.policy.state is FallbackState.COOLDOWN

    @property
    def active_method(self) -> TTAMethod:
        """The source during a cooldown, otherwise the wrapped method."""
        return self.source if self.is_falling_back else self.method

    @property
    def fallbacks(self) -> int:
        """The number of fallbacks since the last reset. An alarm during a cooldown only extends it."""
        return self.policy.fallbacks

    @property
    def skipped_batches(self) -> int:
        """The method's `skipped_batches`, accumulated over the resets that alarms caused."""
        return self._skipped_before_alarm + self.method.skipped_batches

    @property
    def counts(self) -> dict[str, int]:
        """The method's `counts`, and "fallbacks": 1 if the latest batch started one."""
        return self.method.counts | {"fallbacks": int(self._has_new_fallback)}

    @property
    def filling_class(self) -> tuple[int, float] | None:
        """The method's `filling_class`."""
        return self.method.filling_class

    @property
    def last_loss(self) -> Tensor | None:
        """The method's `last_loss`."""
        return self.method.last_loss

    @property
    def logged(self) -> dict[str, Tensor]:
        """The method's `logged`."""
        return self.method.logged

    def export(self) -> nn.Module:
        """Return the export of `active_method`. It fails in either state if the method has no export."""
        validate_export(self.method)
        return self.active_method.export()

    def get_inference_model(self) -> Backbone:
        """Return the inference model of `active_method`."""
        return self.active_method.get_inference_model()

    def copy_state(self) -> dict[str, Any]:
        """Return the method's snapshot, with the fallback's state under "guard"."""
        counters = {
            "images_from_source": self.images_from_source,
            "answered_by_source": self.answered_by_source,
        }
        return self.method.copy_state() | {"guard": self.policy.state_dict() | counters}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, a snapshot of a wrapped or an unwrapped method."""
        self.method.load_state(state)
        self._reset_monitoring()
        if state.get("guard"):
            fallback_state = migrate_fallback_state(state["guard"], self._fallback_settings.window)
            self.policy.load_state_dict(fallback_state)
            self.images_from_source = fallback_state["images_from_source"]
            self.answered_by_source = fallback_state["answered_by_source"]

    def reset(self) -> None:
        """Reset the method and the fallback."""
        self.method.reset()
        self._reset_monitoring()

    def train(self, mode: bool = True) -> Self:
        """Ignore `mode` and return the wrapper, as `TTAMethod.train` does."""
        return self


def unwrap_method(method: Method) -> TTAMethod:
    """Return `method` without its fallback wrapper, if it has one."""
    return method.method if isinstance(method, SourceFallbackWrapper) else cast(TTAMethod, method)


def get_active_method(method: Method) -> TTAMethod:
    """Return the unwrapped method that predicts the next batch for `method`: the source during a cooldown."""
    return method.active_method if isinstance(method, SourceFallbackWrapper) else cast(TTAMethod, method)
