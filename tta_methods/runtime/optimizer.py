"""Torch's SGD, Adam and AdamW, with their state in buffers that exist before the first step."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from tta_methods.runtime.bf16_copies import get_bf16_copy, has_bf16_copy, mark_changed
from tta_methods.runtime.engine import can_read_without_sync, is_compiled_engine, is_reference_engine
from tta_methods.runtime.fused_update import EmaTarget, apply_fused_update
from tta_methods.settings import OptimSettings

LARGE_PARAMETER_SIZE = 2**16  # elements


class Optimizer(nn.Module):
    """One parameter group. As a module, it is saved, loaded and reset along with its method.

    Args:
        parameters: The parameters to train.
        settings: The optimizer and its hyperparameters.
        lr: The learning rate, or None for that of `settings`.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], settings: OptimSettings, lr: float | None) -> None:
        super().__init__()
        self.trained = list(parameters)
        self.settings = settings
        self.lr = lr
        for index, parameter in enumerate(self.trained):
            parameter.requires_grad_(True)
            self.register_buffer(f"momentum{index}", torch.zeros_like(parameter))
            if settings.optimizer != "SGD":
                self.register_buffer(f"square{index}", torch.zeros_like(parameter))
                self.register_buffer(f"steps{index}", torch.zeros(()))

    def get_gradients(self) -> list[Tensor]:
        """Return the gradients of the parameters and of their bf16 copies."""
        return [leaf.grad for leaf in self._get_leaves() if leaf.grad is not None]

    def clear_gradients(self) -> None:
        """Set all gradients to None."""
        for leaf in self._get_leaves():
            leaf.grad = None

    @torch.no_grad()
    def step(
        self,
        batch_size: int,
        skip: Tensor,
        lr_scale: float | Tensor = 1.0,
        ema_targets: Mapping[Tensor, EmaTarget] | None = None,
    ) -> set[Tensor]:
        """Apply and clear the gradients.

        Args:
            batch_size: The batch size, on which the learning rate and Adam's betas may depend.
            skip: A scalar; nothing changes if it is 1.
            lr_scale: A factor on the learning rate.
            ema_targets: By parameter, a moving average that may be updated in the same pass.

        Returns:
            The parameters whose entry in `ema_targets` was updated.
        """
        settings = self.settings
        # Only the fused kernels accept a learning rate on the device.
        scale = float(lr_scale) if is_reference_engine() else lr_scale
        lr = scale * (settings.get_learning_rate(batch_size) if self.lr is None else self.lr)
        options: dict[str, Any] = {"lr": lr, "weight_decay": settings.weight_decay, "maximize": False}
        fused: set[Tensor] = set()
        if settings.optimizer == "SGD":
            options |= {
                "momentum": settings.momentum,
                "nesterov": settings.nesterov and settings.momentum > 0,
                "dampening": 0,
            }
            if ema_targets and is_compiled_engine():
                for parameter, momentum in zip(self.trained, self.buffers(), strict=True):
                    if parameter in ema_targets and apply_fused_update(
                        parameter, momentum, ema_targets[parameter], skip, options
                    ):
                        fused.add(parameter)
        else:
            options["beta1"], options["beta2"] = settings.get_adam_betas(batch_size)
            options["decoupled_weight_decay"] = settings.optimizer == "AdamW"
        if not (can_read_without_sync(skip) and skip):
            for group in self._group_indices():
                self._apply_gradients(
                    group, options | ({} if is_reference_engine() else {"fused": True, "found_inf": skip})
                )
        self.clear_gradients()
        return fused

    def _group_indices(self) -> list[list[int]]:
        """A CPU upcasts, applies and frees one large gradient at a time, while it is in the cache."""
        is_large = [
            parameter.is_cpu and has_bf16_copy(parameter) and parameter.numel() >= LARGE_PARAMETER_SIZE
            for parameter in self.trained
        ]
        small_indices = [index for index, large in enumerate(is_large) if not large]
        return [small_indices, *([index] for index, large in enumerate(is_large) if large)]

    def _apply_gradients(self, group: list[int], options: dict[str, Any]) -> None:
        self._upcast_gradients([self.trained[index] for index in group])
        gradients = {index: gradient for index in group if (gradient := self.trained[index].grad) is not None}
        parameters: list[Tensor] = [self.trained[index] for index in gradients]

        def get_buffers(name: str) -> list:
            return [getattr(self, f"{name}{index}") for index in gradients]

        if self.settings.optimizer == "SGD":
            momenta = get_buffers("momentum") if self.settings.momentum else [None] * len(parameters)
            sgd(parameters, list(gradients.values()), momenta, **options)
        elif parameters:
            steps = get_buffers("steps")
            if is_reference_engine():  # unfused Adam counts on the host
                steps = list(torch.stack(steps).cpu())
                torch._foreach_add_(get_buffers("steps"), 1)
            adam(
                parameters, list(gradients.values()), get_buffers("momentum"), get_buffers("square"), [],
                steps, eps=1e-8, amsgrad=False, **options,
            )  # fmt: skip
        mark_changed(parameters)
        for parameter in parameters:
            parameter.grad = None

    def _upcast_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Move the gradients of bf16 copies to their weights."""
        if weights := [
            parameter
            for parameter in parameters
            if has_bf16_copy(parameter) and get_bf16_copy(parameter).grad is not None
        ]:
            fp32_gradients = [torch.empty_like(weight) for weight in weights]
            torch._foreach_copy_(list(fp32_gradients), [get_bf16_copy(weight).grad for weight in weights])
            for weight, gradient in zip(weights, fp32_gradients, strict=True):
                weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)

    def _get_leaves(self) -> list[Tensor]:
        return [
            *self.trained,
            *(get_bf16_copy(parameter) for parameter in self.trained if has_bf16_copy(parameter)),
        ]
