"""Snapshots of a method's state, and their validation and loading."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tta_methods.errors import InputError, format_truncated_list
from tta_methods.io.migrations import migrate_method_state
from tta_methods.ops.class_prior import ClassImbalanceGate
from tta_methods.ops.restore import StochasticRestore
from tta_methods.ops.selective_alignment import SelectiveAlignment

if TYPE_CHECKING:
    from tta_methods.base import TTAMethod

STATE_VERSION = 1
Tensors = Mapping[str, Tensor]


def copy_method_state(method: "TTAMethod") -> dict[str, Any]:
    """Return a CPU snapshot of the tensors of `method`, with its name and versions."""
    return {
        "format_version": STATE_VERSION,
        "method": method.name,
        "method_version": method.version,
        "tensors": {name: tensor.to("cpu", copy=True) for name, tensor in method.state_dict().items()},
    }


def load_method_state(method: "TTAMethod", state: Mapping[str, Any], initial_tensors: Tensors) -> None:
    """Load a snapshot into `method`.

    Args:
        method: The method to modify.
        state: A result of `copy_method_state`, from this or an earlier release.
        initial_tensors: The tensors of `method` when it was created.

    Raises:
        InputError: If `state` does not match `method`, which is then unchanged.
    """
    if state.get("format_version") != STATE_VERSION:
        raise InputError("This is not a state from copy_state(), or a newer tta_methods wrote it.")
    if state["method"] != method.name:
        raise InputError(f"This is a state of {state['method']}, not of {method.name}.")
    state = migrate_method_state(state, initial_tensors)
    version, tensors = state["method_version"], state["tensors"]
    if version > method.version:
        raise InputError(
            f"This state is from a newer {method.name} (version {version}; installed: {method.version}). "
            "Upgrade tta_methods."
        )
    if version < method.version:
        tensors = method.upgraded(tensors, version)
    tensors = _match_optional_modules(method, tensors, initial_tensors)
    _validate_shapes(method, tensors)
    for name in method.growing_buffers:
        setattr(method, name, method.get_buffer(name).new_empty(tensors[name].shape))
    method.load_state_dict(tensors)


def _match_optional_modules(method: "TTAMethod", tensors: Tensors, initial_tensors: Tensors) -> Tensors:
    """These modules hold no learned values, so a state loads whether they were enabled or not."""
    for module_name, module in method.named_children():
        if isinstance(module, SelectiveAlignment):  # Its buffers depend on the available source statistics.
            prefix = f"{module_name}."
            defaults, stored = (
                {name: tensor for name, tensor in entries.items() if name.startswith(prefix)}
                for entries in (initial_tensors, tensors)
            )
            if defaults.keys() != stored.keys():
                tensors = {name: tensor for name, tensor in tensors.items() if name not in stored} | defaults
        if isinstance(module, StochasticRestore | ClassImbalanceGate):
            prefix = f"{module_name}."
            defaults = {name: tensor for name, tensor in initial_tensors.items() if name.startswith(prefix)}
            if defaults:
                tensors = {**defaults, **tensors}
            else:
                tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    return tensors


def _validate_shapes(method: "TTAMethod", tensors: Tensors) -> None:
    expected, actual = (
        {(name, None if name in method.growing_buffers else tensor.shape) for name, tensor in entries.items()}
        for entries in (method.state_dict(), tensors)
    )
    if expected != actual:
        names = format_truncated_list(sorted({name for name, _ in expected ^ actual}), 3)
        raise InputError(f"This state is from another model or other settings: see {names}.")
