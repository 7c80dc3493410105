"""The state file of a `Predictor`: its lock, the states that a save may replace, and its stored settings."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tta_methods.config.keys import get_harness_keys
from tta_methods.console import logger
from tta_methods.errors import InputError
from tta_methods.inference.deployment_config import (
    DEFAULT_METHOD,
    DeploymentConfig,
    flatten_deployment_config,
)
from tta_methods.inference.state_statistics import has_embedded_statistics
from tta_methods.io.files import get_file_signature, normalize_json
from tta_methods.io.migrations import migrate_state_settings
from tta_methods.io.ownership import OutputLock, OwnershipError, lock_output
from tta_methods.io.states import STATE, StateMetadata, read_state, read_state_metadata
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.transforms import is_same_signature

# A state also stores the method's keys. It omits those that locate the model or describe the machine.
STORED_KEY_PREFIXES = (
    "CLIP.", "GUARD.", "INPUT.", "OPTIM.", "SOURCE.", "RNG_SEED", "TEST.BATCH_SIZE",
    "MODEL.CLASSES", "MODEL.IMAGE_SIZE", "MODEL.MEAN", "MODEL.STD", "MODEL.BATCH_NORM", "MODEL.EPISODIC",
    "MODEL.RESET_AFTER_NUM_UPDATES", "CORRUPTION.IGNORE_INDEX",
)  # fmt: skip


class StateFile:
    """Locks `path`, unless it is `None`, from construction until `close`."""

    def __init__(self, path: Path | None) -> None:
        self._lock: OutputLock | None = lock_output(path, STATE) if path else None
        self.path = self._lock.path if self._lock else None
        self._signatures: dict[Path, tuple[int, ...]] = {}  # of each file, when it was last loaded or saved
        if self.path:
            self._signatures[self.path] = _get_signature(self.path)

    @property
    def is_locked(self) -> bool:
        """Whether there is a `path`, and its lock is still held."""
        return self._lock is not None

    def close(self) -> None:
        """Release the lock."""
        if self._lock:
            self._lock.release()
            self._lock = None

    @contextmanager
    def lock_for_save(self, path: Path, metadata: StateMetadata) -> Iterator[None]:
        """Hold the lock on `path` while the caller writes a state with `metadata` to it."""
        target = Path(os.path.realpath(path))
        if self._lock and target == self.path:
            yield
        else:
            with lock_output(path, STATE):
                if target.exists():
                    self._validate_replacement(target, metadata)
                yield
        self._signatures[target] = _get_signature(target)

    def _validate_replacement(self, path: Path, metadata: StateMetadata) -> None:
        if path in self._signatures:
            if self._signatures[path] == _get_signature(path):
                return
            reason = "was changed by another writer after this Predictor last used it"
        elif (stored := read_state_metadata(path)).get("weights") != metadata["weights"]:
            reason = "is the state of another model, or of a benchmark run"
        elif not _get_csv_ids(stored) <= _get_csv_ids(metadata):
            reason = "tracks the rows of a CSV file from `adapt`, and this Predictor did not load it"
        else:
            return
        raise OwnershipError(f"{path} {reason}, so it is not replaced. Save to another path.")


def get_stored_settings(cfg: DeploymentConfig) -> dict[str, Any]:
    """Return the config keys of `cfg` that a state stores, with JSON values."""
    settings = {
        key: normalize_json(value)
        for key, value in flatten_deployment_config(cfg).items()
        if key.startswith(STORED_KEY_PREFIXES) or not (key in get_harness_keys() or key.endswith(".PRESET"))
    }
    if cfg.source.statistics != "none":  # The state embeds the statistics instead of their path.
        del settings["SOURCE.STATISTICS"]
    return settings


def read_state_settings(
    path: Path | None, task_name: str, explicit_settings: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Read the defaults that a state supplies to the next `adapt` or `Predictor`.

    Args:
        path: The state file. It need not exist.
        task_name: The model's task.
        explicit_settings: The caller's method settings, by field name or by config key.

    Returns:
        The method's name and the values by config key. Without a state, the default method and no values.
    """
    if not (path and path.exists()):
        return DEFAULT_METHOD, {}
    metadata = read_state_metadata(path)
    settings = migrate_state_settings(
        path, metadata, task_name, explicit_settings, lambda: read_state(path)[0]
    )
    if any(key.endswith(".PRESET") for key in explicit_settings):  # replaces the stored method settings
        settings = {key: value for key, value in settings.items() if key in get_harness_keys()}
    if has_embedded_statistics(path):
        settings = settings | {"SOURCE.STATISTICS": str(path.absolute())}
    return metadata["state"]["method"], settings


def describe_state_model(model_metadata: ModelMetadata) -> StateMetadata:
    """Return the entries by which a state records the model and the transform in `model_metadata`."""
    transform = model_metadata.transform
    return {"model": model_metadata.architecture, "transform": transform and transform.signature}


def validate_state_model(
    path: Path, metadata: StateMetadata, weights_hash: str, model_metadata: ModelMetadata
) -> None:
    """Raise `InputError` unless a state belongs to the model and its transform.

    Args:
        path: The state file.
        metadata: The state's metadata. Before release 0.5.0 it recorded only the weights.
        weights_hash: The model's `hash_weights`.
        model_metadata: The model's metadata.
    """
    if metadata.get("weights") != weights_hash:
        origin = f" It belongs to another {metadata['model']}." if "model" in metadata else ""
        raise InputError(
            f"{path} is not from `adapt` or a Predictor with these weights.{origin} Choose another state."
        )
    signature = describe_state_model(model_metadata)["transform"]
    if not is_same_signature(stored_signature := metadata.get("transform", signature), signature):
        origin = "with another transform" if stored_signature else "without a transform"
        raise InputError(f"{path} was saved {origin}. Use the same preprocessing, or choose another state.")


def log_setting_changes(path: Path, metadata: StateMetadata, settings: Mapping[str, Any]) -> None:
    """Log each key whose value in `settings` differs from that in the `metadata` of the state at `path`."""
    for key, stored_value in (metadata["settings"] | {"bgr": bool(metadata["bgr"])}).items():
        if settings.get(key, stored_value) != stored_value:
            logger.warning(f"{key} changes from {stored_value!r}, as saved in {path}, to {settings[key]!r}.")


def _get_signature(path: Path) -> tuple[int, ...]:
    return (path.stat().st_ino, *get_file_signature(path)) if path.exists() else ()


def _get_csv_ids(metadata: StateMetadata) -> set[str]:
    return {record["out"] for record in metadata["records"]}
