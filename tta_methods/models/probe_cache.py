"""A key for everything that determines a module's computation, apart from the values of its tensors."""

import weakref
from collections.abc import Hashable
from types import MethodType
from typing import Any

from torch import Tensor, nn

METADATA_ATTRIBUTE_PREFIX = "tta_"
_SCALAR_TYPES = (type(None), int, float, str)
_MODULE_STATE_NAMES = frozenset(vars(nn.Module()))


def compute_structure_key(model: nn.Module) -> Hashable:
    """Return a key that copies of `model` share, and that a new layer, hook, `forward` or option changes."""
    descriptions: dict[int, Hashable] = {}  # `transformers` shares one large config among its modules

    def describe_value(value: Any) -> Hashable:
        if isinstance(value, _SCALAR_TYPES):
            return value
        if isinstance(value, Tensor):
            return value.shape
        if id(value) not in descriptions:
            descriptions[id(value)] = _describe_object(value)
        return descriptions[id(value)]

    key = []
    for name, module in model.named_modules():
        attributes = [
            (attribute, value)
            for attribute, value in vars(module).items()
            if attribute not in _MODULE_STATE_NAMES and not attribute.startswith(METADATA_ATTRIBUTE_PREFIX)
        ]
        attributes += [("pre_hook", hook) for hook in module._forward_pre_hooks.values()]
        attributes += [("hook", hook) for hook in module._forward_hooks.values()]
        attributes += [*module._parameters.items(), *module._buffers.items()]
        values = tuple([(attribute, describe_value(value)) for attribute, value in attributes])
        key.append((name, weakref.ref(type(module)), values))
    return tuple(key)


def _describe_object(value: Any) -> Hashable:
    """Return a description of `value` that does not keep it alive."""
    if isinstance(value, MethodType):
        return _describe_object(value.__func__), weakref.ref(value.__self__.__class__)
    if not callable(value) and " at 0x" not in (text := repr(value)):
        return text
    try:
        reference = weakref.ref(value)
        hash(reference)
    except TypeError:  # such as a list of functions, whose text has their addresses
        return repr(value)
    return reference
