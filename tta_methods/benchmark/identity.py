"""Run identity: a hash of the resolved config, the method's version and the inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tta_methods.config.keys import (
    get_clean_data_id,
    get_method_keys,
    get_result_affecting_keys,
    get_setting_keys,
)
from tta_methods.config.loader import build_config
from tta_methods.config.schema import Config
from tta_methods.config.yaml_files import read_config
from tta_methods.engine.builders import get_model_file_signatures, hash_source_statistics
from tta_methods.errors import InputError
from tta_methods.fallback.wrapper import GUARD_VERSION
from tta_methods.io.files import hash_values
from tta_methods.io.migrations import get_hashed_config, list_legacy_run_ids, migrate_settings
from tta_methods.io.path_names import get_absolute_path

CONFIG_FILE = "config.yaml"


@dataclass(frozen=True)
class RunIdentity:
    """Identifies the run directory that a run resumes.

    Attributes:
        cfg: The run's config.
        inputs: Hashes of the plug-ins, source data, model, device and labels. The pixels are excluded: a
            resumed run verifies only those that it has already processed.
    """

    cfg: Config
    inputs: list[Any]

    @property
    def id(self) -> str:
        """The `run_id` of the result."""
        return hash_values(
            get_hashed_config(get_result_affecting_keys(self.cfg)), self.cfg.method.version, self.inputs
        )

    def matches_run(self, directory: Path, stored_id: str) -> bool:
        """Return whether `stored_id` in `directory` is this run's, even from a release with fewer keys."""
        if stored_id == self.id:
            return True
        try:
            stored = read_config(directory / CONFIG_FILE)
            keys = get_result_affecting_keys(
                build_config(self._get_legacy_values() | stored | {"PLUGINS": self.cfg.plugins})
            )
        except (InputError, OSError):
            return False
        stored_values = {key: value for key, value in keys.items() if key in stored}
        defaults = {key: spec.default for key, spec in get_method_keys(keys["MODEL.ADAPTATION"]).items()}
        legacy_ids = list_legacy_run_ids(stored_values, defaults, self.cfg.method.version, self.inputs)
        return keys == get_result_affecting_keys(self.cfg) and stored_id in legacy_ids

    def _get_legacy_values(self) -> dict[str, Any]:
        """Return the config values that stand for the settings that an earlier release did not have."""
        keys = get_setting_keys(self.cfg.method.name, type(self.cfg.settings))
        return {keys[name]: value for name, value in migrate_settings(self.cfg.method.name, {}).items()}


def compute_config_id(cfg: Config, input_signature: str) -> str:
    """Return the `config_id` of `cfg`, which identifies a sweep's run without loading a model.

    Args:
        cfg: The run's config.
        input_signature: The result of `BenchmarkInputs.compute_signature`.
    """
    versions = [cfg.method.version, GUARD_VERSION if cfg.guarded else 0]
    directories = [get_absolute_path(cfg.data_dir), get_clean_data_id(cfg.source.data_dir)]
    values = get_hashed_config(get_result_affecting_keys(cfg))
    if statistics_hash := hash_source_statistics(cfg):  # a checkpoint's signature covers its own
        values["SOURCE.STATISTICS"] = statistics_hash
    return hash_values(
        values, versions, get_model_file_signatures(cfg), directories, input_signature, cfg.precision
    )
