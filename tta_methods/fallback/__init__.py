"""Falling back to the source model while adaptation degrades the predictions."""
