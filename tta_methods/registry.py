"""The registry of methods."""

from tta_methods.base import TTAMethod
from tta_methods.plugins import Registry

METHODS: Registry[TTAMethod] = Registry("method", "tta_methods.methods", "tta_methods.methods")
register = METHODS.register
available = METHODS.list_names


def list_classifier_methods() -> list[str]:
    """Return the names of the methods that adapt an image classifier without a text encoder."""
    return [name for name in available() if METHODS[name].classifies and not METHODS[name].needs_text_encoder]
