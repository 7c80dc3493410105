"""Convert what earlier releases stored to the current format.

Each `migrate_*` function is pure, is called once where its format is loaded, and returns current data
unchanged. To rename a stored identifier, add a row to one of the `RENAMED_*` tables. An old name must never
be reused, because the tables apply to files of every version. Hashes are computed from the original names
(`get_hashed_config`), so a rename does not change a run's id.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tta_methods.errors import InputError
from tta_methods.io.files import TEMPORARY_PREFIX, hash_values
from tta_methods.io.path_names import get_path_id

Metadata = dict[str, Any]

# Every table maps an old name to its current name.
# By method name, or "guard". These also rename the config keys, such as KEEL.<SETTING>.
RENAMED_SETTINGS: dict[str, dict[str, str]] = {
    "guard": {
        "variety": "min_diversity_ratio",
        "erosion": "max_majority_class_drop",
        "probation": "cooldown_images",
    },
    "adma": {"lean_limit": "max_class_imbalance"},
    "keel": {
        "doubt_power": "uncertainty_exponent",
        "lean_limit": "max_class_imbalance",
        "reach": "bn_target_weight",
        "tones": "input_alignment_strength",
    },
    "midea": {"lean_limit": "max_class_imbalance"},
    "svdp": {"haste": "prompt_ema_uncertainty_weight"},
    "versatile": {"pull": "source_regularization_weight"},
}
# A plug-in's subclass is stored under another name, and the plug-in may not be loaded. It inherits the
# renames of the method whose identifying settings it has.
IDENTIFYING_SETTINGS = {
    "adma": {"hog_weight", "few_classes_rate"},
    "keel": {"centring", "shrinkage", "train_share"},
    "midea": {"mim_weight", "masked_positions"},
    "svdp": {"prompt_pixels", "dropout_runs"},
    "versatile": {"decay", "temperature"},
}
# Config keys that are not a setting of a method or of the guard.
RENAMED_CONFIG_KEYS: dict[str, str] = {"TEST.BESIDE": "TEST.COMPARE_WITH"}
RENAMED_CROP_MODES = {"spare": "imagenet_c"}
# Dotted prefixes of the tensor names in a method's state, such as "brake" or "brake.shares". The longest
# prefix applies. They hold for any method that has the new name, so subclasses in plug-ins are covered.
# A tuple lists the new names where methods that shared an old name now differ.
RENAMED_TENSORS: dict[str, str | tuple[str, ...]] = {
    "adapting": "imbalance_gate.is_open",
    "average": "prediction_marginal_ema",
    "bank.pushed": "bank.push_count",
    "brake.shares": "update_gate.prediction_marginal_ema",
    "centre": ("logit_centering.logit_mean_ema", "logit_mean_ema"),
    "doubt": "imbalance_gate.uncertainty_ema",
    "hidden": "hidden_weights",
    "initial": "initial_prompts",
    "is_source": "used_source_model",
    "items": "memory_metadata",
    "keys": "domain_moments",
    "known": "domain_prompts",
    "past_targets": "target_marginal_ema",
    "pixels": "memory_images",
    "popularity": "prediction_marginal_ema",
    "queue.pushed": "queue.push_count",
    "runs": "temporal_filter",
    "runs.kinship": "temporal_filter.temporal_correlation",
    "runs.recent": "temporal_filter.recent_logits",
    "runs.usual": "temporal_filter.mean_probabilities",
    "search.factor": "search.cholesky_factor",
    "search.path": "search.covariance_path",
    "search.whitened_path": "search.step_size_path",
    "seen": "image_count",
    "shares": "imbalance_gate.prediction_marginal_ema",
    "source_statistics": "source_bn_statistics",
    "spread": "logit_centering.logit_variance_ema",
    "start": "source_weights",
    "statistics": "source_moments",
    "stream_mean": "feature_mean_ema",
    "winner": "best_prompts",
}
RENAMED_FIELDS: dict[str, dict[str, str]] = {
    "adapt_record": {},
    "adapt_state": {},
    "checkpoint": {"kept": "class_indices", "tones": "source_quantile_range"},
    "label_space": {  # in the prediction cache of `check`
        "count": "num_classes",
        "names": "class_names",
        "kept": "class_indices",
        "reduced": "reduce_labels",
    },
    "counts": {},  # in a run's state and in its result
    "fallback_state": {
        "_owed": "pending_audit_count",
        "_probation": "cooldown_images",
        "_trusted_from": "cooldown_end_index",
        "recent": "records",
    },
    "run_state": {},
}

# The tables below use the original names, and need no change when an identifier is renamed.
# How a method behaved before a setting existed, if not as that setting's default.
LEGACY_SETTINGS: dict[str, Metadata] = {
    "adma": {"lean_limit": 1.0},
    "midea": {"mim_over": "channels", "lean_limit": 1.0},
}
# The defaults of release 0.3.0 that have changed since.
LEGACY_CONFIG_DEFAULTS = {"COTTA.THRESHOLD": 0.1, "EATA.DIVERSITY_MARGIN": 0.05}
# Keys that release 0.5.0 added. At these values they are not hashed, so that earlier runs keep their ids.
ADDED_CONFIG_DEFAULTS = {
    "CLIP.PROMPT_MODE": "custom",
    "CLIP.PROMPT_TEMPLATE": ("a photo of a {}.",),
    "CLIP.PROMPT_PATH": "",
    "CLIP.IMAGENET_NAMES": "wordnet",
}
# By method and task: the defaults that have changed since states without settings were saved.
LEGACY_STATE_SETTINGS = {("tent", "segmentation"): {"TENT.HARD_LABELS": True}}
# The data sets of release 0.4.0 on which Keel's `tones` had an effect.
LEGACY_SEGMENTATION_DATASETS = ("acdc", "cityscapes", "label_maps")
# The fields that were added to result.json after release 0.1.0.
LEGACY_RESULT_DEFAULTS = {
    "batch_norm": "batch",
    "budget": None,
    "config_id": None,
    "engine": None,
    "fallbacks": 0,
    "guard": None,
    "method_version": 1,
    "peak_bytes": None,
    "predicts_after_adapting": False,
    "run_id": None,
    "share_from_source": None,
    "source_data": None,
    "uses_seed": True,
}
# The checkpoint format version that added each key. Other keys are from version 1.
CHECKPOINT_KEY_VERSIONS = {
    "segments": 2,
    "segformer": 2,
    "config": 3,
    "crop_mode": 3,
    "crop_pct": 3,
    "kept": 3,
    "reduce_labels": 3,
    "tones": 3,
    "is_user_module": 5,
    "needs_transform": 5,
    "processor": 5,
}
KEEL_VERSION_2_ADDITIONS = (
    "is_source", "runs.belief", "runs.kinship", "runs.recent", "runs.usual", "spread"
)  # fmt: skip
KEEL_EMA_WEIGHT = "logit_centering.ema_weight"
KEEL_VERSION_3_ADDITIONS = ("logit_centering.margin_ema", "update_credit")
KEEL_VERSION_2_PAUSE_THRESHOLD = 0.045 * 1.5  # the class imbalance at which its defaults stop adapting
# Releases before 0.5.0 kept no manifest of their tables and reports, so those are recognized by content.
LEGACY_OUTPUT_PATTERNS = {
    "leaderboard": rb"protocol,rank,method,|\r\n\Z",
    "csv": rb"protocol,rank,method,",
    "md": rb"## [^\n]*\n\n\| Rank +\| Method ",
    "tex": rb"% Needs \\usepackage\{booktabs",
    "bib": rb"(@misc\{\S+,\n(  \w+ = \{[^\n]*\},\n)+\}\n\n?)*\Z",
    "report": rb"<!doctype html>.*<title>Test-time adaptation report<",
    "figure": rb"(%PDF|\x89PNG).*Matplotlib",
}


def migrate_config(values: Mapping[str, Any]) -> Metadata:
    """Migrate config `values`, by dotted upper-case key, from a YAML file or a state."""
    renamed = _get_renamed_config_keys(values)
    return _rename_keys(_drop_unused_tones(values, renamed), renamed)


def _drop_unused_tones(values: Mapping[str, Any], renamed: Mapping[str, str]) -> Mapping[str, Any]:
    """Release 0.4.0 stored `TONES: 0` for a classifier, which ignored it. Now 0 disables input alignment."""
    if "CORRUPTION.DATASET" not in values or values["CORRUPTION.DATASET"] in LEGACY_SEGMENTATION_DATASETS:
        return values
    unused_keys = {key for key in renamed if key.endswith(".TONES") and str(values.get(key)) == "0.0"}
    return {key: value for key, value in values.items() if key not in unused_keys}


def get_hashed_config(values: Mapping[str, Any]) -> Metadata:
    """Return config `values` under their original names, for hashing. It inverts `migrate_config`."""
    if values.get("SEARCH"):  # before release 0.5.0, every search was full and recorded no strategy
        values = {**values, "SEARCH": values["SEARCH"].replace(', "strategy": "full"', "")}
    values = {
        key: value for key, value in values.items() if (key, value) not in ADDED_CONFIG_DEFAULTS.items()
    }
    return _rename_keys(values, _invert(_get_renamed_config_keys(values)))


def migrate_settings(method_name: str, settings: Mapping[str, Any]) -> Metadata:
    """Migrate the stored `settings` of a method, adding those that its release did not have."""
    renamed = _get_renamed_settings(method_name, settings)
    return _rename_keys(LEGACY_SETTINGS.get(method_name, {}), renamed) | _rename_keys(settings, renamed)


def validate_not_renamed(name: str, current_names: Collection[str]) -> None:
    """Raise `InputError` with the new name if a user typed the old `name` of one of `current_names`.

    Args:
        name: A setting or a dotted config key, in any letter case.
        current_names: The settings or config keys that are valid where `name` was given.
    """
    if name in current_names:
        return
    by_lower_case = {current.lower(): current for current in current_names}
    group, dot, field = name.lower().rpartition(".")
    candidates = [group + dot + renamed[field] for renamed in RENAMED_SETTINGS.values() if field in renamed]
    for candidate in [*candidates, RENAMED_CONFIG_KEYS.get(name.upper(), "").lower()]:
        if candidate in by_lower_case and name.lower() not in by_lower_case:
            raise InputError(f"{name} was renamed to {by_lower_case[candidate]} in release 0.5.0.")


def list_legacy_run_ids(
    stored_values: Mapping[str, Any], defaults: Mapping[str, Any], method_version: int, inputs: list[Any]
) -> list[str]:
    """Return the ids that earlier releases gave to a run.

    Args:
        stored_values: The result-affecting config values whose keys the run's config.yaml has.
        defaults: The current default of each config key.
        method_version: The current `version` of the method.
        inputs: The hashes of the run's model, data and device.
    """
    values = get_hashed_config(stored_values)
    run_ids = [hash_values(values, method_version, inputs)]
    if method_version == 1:  # 0.3.0 had no method versions, and hashed only the non-default values
        defaults = get_hashed_config(defaults) | LEGACY_CONFIG_DEFAULTS
        run_ids.append(
            hash_values({k: value for k, value in values.items() if value != defaults.get(k)}, *inputs)
        )
    return run_ids


def migrate_method_state(state: Mapping[str, Any], initial_tensors: Mapping[str, Tensor]) -> Metadata:
    """Migrate a `copy_state()` snapshot for the method whose state starts as `initial_tensors`."""
    method_version = state.get("method_version", 1)
    tensors = {_rename_tensor(name, initial_tensors): tensor for name, tensor in state["tensors"].items()}
    # Recognized by its tensors, not by the method's name, which a subclass changes.
    centre, spread = (_rename_tensor(name, initial_tensors) for name in ("centre", "spread"))
    if method_version == 1 and centre in tensors and spread in initial_tensors.keys() - tensors.keys():
        tensors = _migrate_keel_version_1(tensors, initial_tensors)
    if centre in tensors and KEEL_EMA_WEIGHT in initial_tensors.keys() - tensors.keys():
        tensors = _migrate_keel_version_2(tensors, initial_tensors)
    return {**state, "method_version": method_version, "tensors": tensors}


def _migrate_keel_version_1(
    tensors: Mapping[str, Tensor], initial_tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Version 1 kept its adapted weights while paused, so it counts as adapting until the next batch."""
    added = [_rename_tensor(name, initial_tensors) for name in KEEL_VERSION_2_ADDITIONS]
    defaults = {name: tensor for name, tensor in initial_tensors.items() if name in added}
    return {**defaults, **tensors, _rename_tensor("adapting", initial_tensors): torch.tensor(True)}


def _migrate_keel_version_2(
    tensors: Mapping[str, Tensor], initial_tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Version 3 replaced the batch counter by a credit. Its alignment starts as for any state without one."""
    migrated = {name: tensor for name, tensor in tensors.items() if name != "batches"}
    migrated |= {name: initial_tensors[name] for name in KEEL_VERSION_3_ADDITIONS}
    return migrated | {KEEL_EMA_WEIGHT: tensors[_rename_tensor("shares", initial_tensors)].sum()}


def migrate_fallback_state(state: Mapping[str, Any], window_size: int) -> Metadata:
    """Migrate the "guard" entry of a snapshot. Release 0.3.0 stored no count of pending audit images.

    That count starts at `window_size`, the guard's `window` setting.
    """
    return _migrate_fields("fallback_state", state, {"_owed": float(window_size)})


def migrate_state_file(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], modified_ns: int
) -> tuple[Metadata, dict[str, Tensor]]:
    """Migrate the `metadata` and `tensors` of a state file whose modification time is `modified_ns`.

    The method's snapshot inside it is left to `migrate_method_state`, which `load_state` calls.
    """
    if "done" in metadata:
        return _migrate_run_state(metadata), dict(tensors)
    if metadata["format_version"] == 1:  # it had one checksum for the CSV file, and no hashes of rows
        record = {"input": metadata["input"], "out": "", "mark": [*metadata["ledger"], modified_ns]}
        metadata = {**metadata, "records": [record]}
        tensors = {**tensors, "rows.0": torch.zeros(0, 4, dtype=torch.int64)}
    return _migrate_adapt_state(metadata), dict(tensors)


def _migrate_adapt_state(metadata: Mapping[str, Any]) -> Metadata:
    """Before 0.5.0, a state of `adapt` or `Predictor` held no settings, apart from the two derived here."""
    settings = {"GUARD.ENABLED": "guard" in metadata["state"]}
    settings |= {"INPUT.QUICK": metadata["quick_decoding"]} if "quick_decoding" in metadata else {}
    migrated = {
        "has_all_settings": "settings" in metadata,
        "settings": migrate_config(metadata.get("settings", settings)),
        "records": [_migrate_adapt_record(record) for record in metadata["records"]],
    }
    return _migrate_fields("adapt_state", {**metadata, **migrated}, {"bgr": None})


def _migrate_adapt_record(record: Mapping[str, Any]) -> Metadata:
    """Release 0.4.0 stored absolute paths in place of their ids. A record from format 1 needs its path."""
    if record.get("mark"):  # Its CSV file has no known path, so the checksum identifies it.
        return _migrate_fields("adapt_record", {**record, "out": f"checksum#{record['mark'][1]}"})
    paths = {key: Path(record[key]) for key in ("input", "out")}
    path_ids = {key: get_path_id(path) for key, path in paths.items() if path.is_absolute()}
    return _migrate_fields("adapt_record", {**record, **path_ids})


def migrate_checksum_record(record: Mapping[str, Any], table: Any, frames: Any) -> Metadata:
    """Convert a record from state format 1, which has one checksum in place of a hash per row.

    This needs the CSV file and the input, so `PredictionWriter.load_state_dict` calls it.

    Args:
        record: A stored `WriterRecord`. One without a checksum is returned unchanged.
        table: The `PredictionTable` of the CSV file.
        frames: The `FrameSource` of the input.

    Returns:
        The record in the current format. It has no rows unless `table` starts with the checksummed bytes.
    """
    if not record.get("mark"):
        return dict(record)
    byte_count, checksum, saved_ns = record["mark"]
    input_path = Path(record["input"])
    is_moved = not input_path.exists()
    is_same_input = input_path == frames.path.resolve()
    rows = []
    for row in table.rows[: _count_checksummed_rows(table.encode_lines(), byte_count, checksum)]:
        name = row.frame_name
        # Format 1 has no hashes of images, so only a modification time can reveal a replacement.
        is_valid = name in frames and (
            is_moved or (is_same_input and frames.get_modification_time(name) <= saved_ns)
        )
        rows.append((row.name_hash, row.row_hash, *(frames.get_version(name) if is_valid else (0, 0))))
    return {
        "input": get_path_id(input_path),
        "out": record["out"],
        "finished": False,
        "foreign": [],
        "rows": torch.tensor(rows, dtype=torch.int64).reshape(-1, 4),
    }


def _count_checksummed_rows(lines: Iterable[bytes], byte_count: int, checksum: str) -> int:
    hasher = hashlib.sha256()
    for row_count, line in enumerate(lines):  # the first line is the header
        hasher.update(line)
        byte_count -= len(line)
        if byte_count <= 0:
            return row_count if hasher.hexdigest() == checksum else 0
    return 0


def migrate_state_settings(
    path: Path,
    metadata: Mapping[str, Any],
    task: str,
    explicit_settings: Mapping[str, Any],
    read_method_state: Callable[[], Mapping[str, Any]],
) -> Metadata:
    """Return the config values of a state, including those that releases before 0.5.0 did not store.

    Args:
        path: The state file, for the error message.
        metadata: Its migrated metadata. That of a benchmark run has no settings.
        task: The model's task.
        explicit_settings: The caller's method settings, by field name or by config key.
        read_method_state: Reads the method's snapshot. It is called only for a state without settings.

    Raises:
        InputError: If Keel's defaults cannot have produced the state, and would reset its weights.
    """
    settings = dict(metadata.get("settings", {}))
    if metadata.get("has_all_settings"):
        return settings
    names = {
        key.lower().removeprefix("keel.") for key, value in explicit_settings.items() if value is not None
    }
    has_explicit_prior = not names.isdisjoint({"class_shares", "max_class_imbalance"})
    if task == "classification" and not has_explicit_prior and _exceeds_imbalance_limit(read_method_state()):
        raise InputError(
            f"{path} was saved by release 0.4.0 with a non-default class_shares or max_class_imbalance, "
            "which that release did not store. The defaults would reset its weights. State the setting once, "
            "as in --class-shares balanced or class_shares='balanced'."
        )
    return settings | migrate_config(LEGACY_STATE_SETTINGS.get((metadata["state"]["method"], task), {}))


def _exceeds_imbalance_limit(state: Mapping[str, Any]) -> bool:
    """Return whether `state` is from a Keel of release 0.4.0 that adapted where its defaults would pause."""
    if (state["method"], state.get("method_version")) != ("keel", 2) or not state["tensors"].get("adapting"):
        return False
    marginal = state["tensors"]["shares"]
    imbalance = (marginal / marginal.sum() - 1 / len(marginal)).square().sum()
    return bool(imbalance >= KEEL_VERSION_2_PAUSE_THRESHOLD)


def _migrate_run_state(metadata: Mapping[str, Any]) -> Metadata:
    """Format 1 had two counts at the top level, and no hash of image contents, which becomes None."""
    counts = metadata.get("counts") or {name: metadata[name] for name in ("fallbacks", "images_from_source")}
    migrated = {**metadata, "counts": _migrate_fields("counts", counts)}
    return _migrate_fields("run_state", migrated, {"contents_so_far": None})


def migrate_checkpoint_metadata(metadata: Mapping[str, Any]) -> Metadata:
    """Return the fields of the model's metadata, given a checkpoint's `metadata` in formats 1 to 3."""
    fields = {key: value for key, value in metadata.items() if key not in ("format_version", "segments")}
    if segformer_config := fields.pop("segformer", None):
        fields["config"] = {"model_type": "segformer"} | segformer_config
    if "crop_mode" in fields:
        fields["crop_mode"] = RENAMED_CROP_MODES.get(fields["crop_mode"], fields["crop_mode"])
    fields["task"] = "segmentation" if metadata.get("segments") else "classification"
    return _migrate_fields("checkpoint", fields)


def serialize_checkpoint_metadata(fields: Mapping[str, Any]) -> Metadata:
    """Return the non-default `fields` of a model's metadata as a checkpoint stores them.

    It inverts `migrate_checkpoint_metadata`. The format version is the lowest that has all the keys, so that
    earlier releases can open the file.
    """
    stored = _rename_keys(fields, _invert(RENAMED_FIELDS["checkpoint"]))
    if stored.pop("task", "classification") == "segmentation":
        stored |= {"segments": True, "segformer": stored.pop("config", None)}
    return stored | {"format_version": max(CHECKPOINT_KEY_VERSIONS.get(key, 1) for key in stored)}


def get_stored_crop_mode(crop_mode: str) -> str:
    """Return `crop_mode` as ONNX metadata and result protocols spell it."""
    return _invert(RENAMED_CROP_MODES).get(crop_mode, crop_mode)


def migrate_label_space(fields: Mapping[str, Any]) -> Metadata:
    """Migrate the stored `fields` of a `LabelSpace`."""
    return _migrate_fields("label_space", fields)


def migrate_result(result: Mapping[str, Any], directory_name: str) -> Metadata:
    """Migrate the content of a result.json, from the run directory named `directory_name`."""
    defaults = LEGACY_RESULT_DEFAULTS | {
        "task": "segmentation" if "mean_iou" in result else "classification",
        "finished_at": _parse_start_time(directory_name),
    }
    migrated = {
        **result,
        "settings": migrate_settings(result["method"], result["settings"]),
        "guard": result.get("guard") and migrate_settings("guard", result["guard"]),
        "search": _migrate_search(result.get("search")),
    }
    return _migrate_fields("counts", migrated, defaults)


def get_legacy_departures(method_name: str, method_version: int, model_name: str) -> list[str]:
    """Return how `method_version` of `method_name` departed from the published method on `model_name`."""
    has_only_layer_norms = re.match("vit_|deit|beit|swin", model_name)
    if (method_name, method_version) == ("m2a", 1) and not has_only_layer_norms:
        return ["source statistics in any batch norm"]
    return []


def _parse_start_time(directory_name: str) -> str:
    """Before release 0.4.0, only the name of a run's directory had a time."""
    match = re.search(r"_(\d\d)(\d\d)(\d\d)_(\d\d)(\d\d)(\d\d)", directory_name)
    return match.expand(r"20\1-\2-\3T\4:\5:\6") if match else ""


def _migrate_search(search: Any) -> Any:
    """Migrate a `tune` record, whose trials hold config keys. Other JSON is returned as is."""
    if not (isinstance(search, dict) and search.get("protocol") and "trials" in search):
        return search
    trials = [migrate_config(trial) for trial in search["trials"]]
    return {**search, "trials": trials}


def migrate_speed_row(row: Mapping[str, Any]) -> Metadata:
    """Migrate one `row` of a speed file."""
    return {**row, "overrides": migrate_config(row["overrides"])}


def is_legacy_temporary_file(path: Path) -> bool:
    """Return whether `path` is a temporary file of release 0.3.0, whose name did not identify its target."""
    return "-" not in path.name.removeprefix(TEMPORARY_PREFIX)


def _migrate_fields(
    format_name: str, fields: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Metadata:
    renamed = RENAMED_FIELDS[format_name]
    return _rename_keys(defaults or {}, renamed) | _rename_keys(fields, renamed)


def _rename_keys(values: Mapping[str, Any], renamed: Mapping[str, str]) -> Metadata:
    return {renamed.get(key, key): value for key, value in values.items()}


def _rename_tensor(name: str, current_names: Collection[str]) -> str:
    if name not in current_names:
        for prefix in sorted(RENAMED_TENSORS, key=len, reverse=True):
            if not f"{name}.".startswith(f"{prefix}."):
                continue
            new_prefixes = RENAMED_TENSORS[prefix]
            for new_prefix in [new_prefixes] if isinstance(new_prefixes, str) else new_prefixes:
                if (new_name := new_prefix + name.removeprefix(prefix)) in current_names:
                    return new_name
    return name


def _get_renamed_settings(method_name: str, setting_names: Collection[str]) -> dict[str, str]:
    """Return the renames of `method_name`, or of the method that its `setting_names` identify as its base."""
    if method_name in RENAMED_SETTINGS:
        return RENAMED_SETTINGS[method_name]
    for base_name, identifying_names in IDENTIFYING_SETTINGS.items():
        if identifying_names.issubset(setting_names):
            return RENAMED_SETTINGS[base_name]
    return {}


def _get_renamed_config_keys(keys: Collection[str]) -> dict[str, str]:
    """Return the renames for the groups that occur in the config `keys`."""
    fields_by_group: dict[str, set[str]] = {}
    for key in keys:
        group, _, field = key.lower().rpartition(".")
        fields_by_group.setdefault(group, set()).add(field)
    return RENAMED_CONFIG_KEYS | {
        f"{group}.{old}".upper(): f"{group}.{new}".upper()
        for group, fields in fields_by_group.items()
        for old, new in _get_renamed_settings(group, fields).items()
    }


def _invert(renamed: Mapping[str, str]) -> dict[str, str]:
    return {new: old for old, new in renamed.items()}
