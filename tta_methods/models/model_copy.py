"""Deep copies of users' modules, including those that `copy.deepcopy` rejects or copies in part."""

import copy
import inspect
from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

ModuleType = TypeVar("ModuleType", bound=nn.Module)
BATCH_NORM_TENSOR_NAMES = {"weight", "bias", "running_mean", "running_var"}


def unwrap_model(model: Any) -> Any:
    """Return `model` without its `torch.compile`, `DataParallel` and `DistributedDataParallel` wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    return unwrap_model(model._orig_mod) if hasattr(model, "_orig_mod") else model


def copy_model(model: ModuleType) -> ModuleType:
    """Return a deep copy of `model`, without `torch.compile` on any submodule or method."""
    memo: dict[int, Any] = {}
    compiled_functions = []
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # the weight under `weight_norm` or pruning
                memo[id(value)] = value.detach().clone()
            elif type(value) in (OrderedDict, set) and not value:
                memo[id(value)] = type(value)()  # `deepcopy` is slow on a module's dozen empty hook tables
        if "_orig_mod" not in module._modules:
            compiled_functions += [
                (module, name, inspect.unwrap(value, stop=lambda function: not _is_compile_wrapper(function)))
                for name, value in vars(module).items()
                if _is_compile_wrapper(value)
            ]
    result = copy.deepcopy(model, memo)
    for module, name, function in compiled_functions:
        vars(memo[id(module)])[name] = copy.deepcopy(function, memo)  # binds a method to the copy
    for module in list(result.modules()):
        for name, child in module.named_children():
            if "_orig_mod" in child._modules:
                setattr(module, name, unwrap_model(child))
    return result


def _is_compile_wrapper(value: Any) -> bool:
    return inspect.isfunction(value) and value.__globals__.get("__name__", "").startswith("torch._dynamo.")


def unfreeze_batch_norms(network: nn.Module) -> None:
    """Replace each frozen batch norm of `network`, which has only buffers, by an equal one that can adapt."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            is_frozen = all(tensor_name in layer._buffers for tensor_name in BATCH_NORM_TENSOR_NAMES)
            if is_frozen and (batch_norm := _create_equal_batch_norm(layer)):
                setattr(parent, name, batch_norm)


def _create_equal_batch_norm(frozen: Any) -> nn.Module | None:
    """Return a batch norm with the tensors of `frozen`, or None if its output differs."""
    channel_count, eps = len(frozen.running_mean), getattr(frozen, "eps", 1e-5)
    batch_norm = nn.BatchNorm2d(channel_count, eps)
    if hasattr(frozen, "act"):  # timm's FrozenBatchNormAct2d
        from timm.layers import BatchNormAct2d

        batch_norm = BatchNormAct2d(channel_count, eps)
        batch_norm.act = frozen.act
    batch_norm.weight, batch_norm.bias = nn.Parameter(frozen.weight), nn.Parameter(frozen.bias)
    batch_norm.running_mean, batch_norm.running_var = frozen.running_mean, frozen.running_var
    batch_norm.to(frozen.weight.device)
    inputs = torch.linspace(-2, 2, 4 * channel_count).view(1, -1, 2, 2).to(frozen.weight)
    is_equal = torch.allclose(batch_norm.eval()(inputs), frozen.eval()(inputs), rtol=1e-3, atol=1e-3)
    return batch_norm if is_equal else None
