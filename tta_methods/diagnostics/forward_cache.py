"""Share the source model's forward passes among the candidates that still have its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from tta_methods.base import Method, TTAMethod
from tta_methods.engine.loop import Batch, Callback
from tta_methods.fallback.wrapper import unwrap_method
from tta_methods.methods.input_alignment import InputAlignmentMethod
from tta_methods.methods.keel import AdaptationMode, Keel
from tta_methods.methods.neo import NEO
from tta_methods.methods.source import Source
from tta_methods.models.backbones.backbone import BackboneOutput

# Matched by exact type, because a subclass may train the network.
FROZEN_METHOD_TYPES = (Source, NEO, InputAlignmentMethod)


class ForwardCache(Callback[Batch]):
    """While active, computes the source model's output once for each distinct input within a batch.

    Args:
        methods: Unadapted methods on copies of one model. Those that may change it at any step are ignored,
            as are those with CUDA graphs, which would capture a cached output as a constant.
    """

    def __init__(self, methods: Sequence[Method]) -> None:
        self._methods = [
            method
            for method in map(unwrap_method, methods)
            if type(method) in (*FROZEN_METHOD_TYPES, Keel) and not method.runtime.uses_cuda_graphs
        ]
        self._entries: list[tuple[Tensor, BackboneOutput]] = []

    @contextmanager
    def activate(self) -> Iterator[None]:
        with ExitStack() as stack:
            for method in self._methods:
                vars(method.model)["forward"] = self._build_cached_forward(method)
                stack.callback(vars(method.model).pop, "forward")
            yield

    def on_batch_start(self, batch: Batch) -> None:
        self._entries.clear()

    def _build_cached_forward(self, method: TTAMethod) -> Callable[..., BackboneOutput]:
        model, forward = method.model, method.model.forward
        modules = list(model.modules())
        source_hook_count = _count_forward_hooks(modules)
        allows_prefix = not model.has_batch_dependence
        has_source_weights = True

        def compute_output(images: Tensor, *args: Any, **kwargs: Any) -> BackboneOutput:
            nonlocal has_source_weights
            if isinstance(method, Keel):
                has_source_weights = _keeps_source_weights(method, has_source_weights)
            is_plain_call = not args and kwargs.keys() == {"tokens"} and kwargs["tokens"] is False
            # Feature alignment modifies a pass through hooks.
            if not (
                has_source_weights and is_plain_call and _count_forward_hooks(modules) == source_hook_count
            ):
                return forward(images, *args, **kwargs)
            key, image_count = model.convert_channels(images), len(images)
            for cached_key, output in self._entries:
                if key.equal(cached_key[:image_count] if allows_prefix else cached_key):
                    return BackboneOutput(output.logits[:image_count], output.feature[:image_count])
            output = forward(images, tokens=False)
            self._entries.append((key, output))
            return output

        return compute_output


def _keeps_source_weights(keel: Keel, had_source_weights: bool) -> bool:
    """Return whether the network of `keel` equals the source's throughout the current step.

    Pausing restores the source weights. Otherwise, they last until a step trains or tracks batch statistics.
    """
    if keel.mode == AdaptationMode.PAUSED:
        return True
    return had_source_weights and keel.mode != AdaptationMode.TRAINING and not keel.batch_norms


def _count_forward_hooks(modules: Sequence[nn.Module]) -> int:
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules)
