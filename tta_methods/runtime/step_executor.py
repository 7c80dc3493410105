"""Execution of a method's step: engine selection, CUDA graphs, bf16 weight copies and rollback."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from inspect import isroutine
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tta_methods.runtime.bf16_copies import create_bf16_copies, refresh_bf16_copies
from tta_methods.runtime.cuda_graphs import CudaGraphRunner, Step
from tta_methods.runtime.engine import use_engine

if TYPE_CHECKING:
    from tta_methods.base import TTAMethod
    from tta_methods.models.backbones.backbone import Backbone

BatchContext = Callable[[int, Tensor], AbstractContextManager[Any]]


class StepExecutor:
    """Runs the hooks of one method on its runtime.

    It holds no reference to the method, so deleting a method frees its device memory at once.

    Args:
        method_class: The class of the method.
        batch_context: Called with the batch size and the skip flag; the context encloses each step.
        has_branches: Whether the method implements `choose_branch`.
        has_custom_answer: Whether the method implements `answer`.
    """

    def __init__(
        self, method_class: type, batch_context: BatchContext, has_branches: bool, has_custom_answer: bool
    ) -> None:
        self.batch_size = 0  # of the current or latest batch
        self.graph_runner = CudaGraphRunner()
        self._max_batch_size = 0
        self._batch_context = batch_context
        self._has_branches = has_branches
        self._has_custom_answer = has_custom_answer
        self._can_use_answer, self._can_cache_weights = resolve_fast_paths(method_class)
        self._cached_weights: list[nn.Parameter] = []
        self._step_values: dict[str, Tensor] = {}
        self._value_names: dict[Hashable, list[str]] = {}  # by step variant: a replay returns only values

    def cache_weights(self, method: "TTAMethod", backbones: Iterable["Backbone"]) -> None:
        """Keep bf16 copies of the weights of `backbones`, if `method` and its runtime allow it."""
        runtime = method.runtime
        is_supported = runtime.precision == "bf16" and runtime.engine != "plain"
        if is_supported and self._can_cache_weights and method.writes_only_through_ops:
            self._cached_weights = [weight for model in backbones for weight in model.get_cacheable_weights()]
            create_bf16_copies(self._cached_weights)

    def log_value(self, name: str, value: Tensor) -> None:
        """Record the mean of `value` under `name` for the current step."""
        self._step_values[name] = torch.as_tensor(value).detach().float().mean()

    def run_step(self, method: "TTAMethod", images: Tensor, adapt: bool) -> Tensor:
        """Run one step, and set the method's `last_loss` and `logged`.

        Args:
            method: The method that owns this executor.
            images: Validated images, shape `(B, C, H, W)`, on any device.
            adapt: If false, the step is a dry run that changes no state.

        Returns:
            fp32 logits on the device of `images`.
        """
        runtime = method.runtime
        method.source_logits = None
        self.batch_size = len(images)
        self._max_batch_size = max(self.batch_size, self._max_batch_size)
        # Compiling for a short final batch costs more than it saves.
        engine = (
            runtime.engine
            if self.batch_size == self._max_batch_size
            else get_uncompiled_engine(runtime.engine)
        )
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            runtime.use_full_precision(),
            runtime.select_device(),
            use_engine(engine),
        ):
            batch = images.detach().to(runtime.device, torch.float32).contiguous()
            refresh_bf16_copies(self._cached_weights)  # `load_state` may have changed the weights
            if self._has_branches and (adapt or not self._predicts_in_one_pass(method)):
                (branch,) = self._dispatch(method, partial(_choose_branch, method), engine, batch)
                method.branch_taken = int(branch or 0)
            variant = (engine, adapt, method.branch_taken, batch.shape)
            step = partial(self._step_with_rollback, method, adapt=adapt, variant=variant)
            logits, method.last_loss, *values = self._dispatch(method, step, variant, batch)
        method.logged = {} if method.last_loss is None else {"loss": method.last_loss}
        method.logged.update(zip(self._value_names.get(variant, ()), values, strict=True))
        if method.source_logits is not None:
            method.source_logits = method.source_logits.to(images.device)
        return logits.to(images.device)

    def _predicts_in_one_pass(self, method: "TTAMethod") -> bool:
        return self._can_use_answer and not self._has_custom_answer and method.predicts_with is not None

    def _dispatch(self, method: "TTAMethod", step: Step, variant: Hashable, batch: Tensor) -> Any:
        method.last_loss = None
        if method.runtime.uses_cuda_graphs and not method.branches_on_host:
            return self.graph_runner.run(step, variant, batch, method)
        return step(batch)

    def _step_with_rollback(
        self, method: "TTAMethod", batch: Tensor, adapt: bool, variant: Hashable
    ) -> tuple[Tensor | None, ...]:
        """Return the logits, the loss and the logged values. This is what a CUDA graph captures."""
        self._step_values = {}
        pixels = batch.flatten(1)
        is_finite = pixels.amin(1).isfinite() & pixels.amax(1).isfinite()  # faster than testing each pixel
        compute_logits = method.answer if self._can_use_answer and not adapt else method.step
        with (
            method.finite.step(*method.get_rollback_modules(), dry_run=not adapt),
            self._batch_context(len(batch), method.finite.tripped),
        ):
            method.finite.require(is_finite)
            logits = compute_logits(batch.nan_to_num(0, 0, 0)).detach()
        refresh_bf16_copies(self._cached_weights)  # any graph that runs next assumes current copies
        logits = logits.masked_fill(~is_finite.view(-1, *[1] * (logits.ndim - 1)), torch.nan)
        loss, values = method.last_loss, self._step_values
        # A step that leaves new tensors in attributes is not captured, so they are returned instead.
        method.last_loss = None
        self._step_values = {}
        if values or variant in self._value_names:
            self._value_names[variant] = list(values)
        return logits, loss, *values.values()


def get_uncompiled_engine(engine: str) -> str:
    """Return "eager" if `engine` is "compiled", otherwise `engine`."""
    return "eager" if engine == "compiled" else engine


def resolve_fast_paths(method_class: type) -> tuple[bool, bool]:
    """Return which inherited declarations still hold for `method_class`.

    `answer`, `predicts_with` and `writes_only_through_ops` are claims about the code of the class that makes
    them. A subclass that changes that code without repeating the claim gets the slower, always correct path.

    Returns:
        Whether `predict` may call `answer` instead of a dry run of `step`, and whether
        `writes_only_through_ops` covers all the code of the class.
    """
    classes = method_class.mro()
    step_class = next(cls for cls in classes if "step" in vars(cls))
    can_use_answer = "answer" in vars(step_class) or "predicts_with" in vars(step_class)
    declaring_class = next(cls for cls in classes if "writes_only_through_ops" in vars(cls))
    added_members = [
        member for cls in classes if not issubclass(declaring_class, cls) for member in vars(cls).values()
    ]
    return can_use_answer, not any(map(isroutine, added_members))


def _choose_branch(method: "TTAMethod", batch: Tensor) -> tuple[Tensor | None]:
    return (method.choose_branch(batch.nan_to_num(0, 0, 0)),)
