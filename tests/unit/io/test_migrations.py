"""The rename tables, filled with example rows. tests/compatibility covers the released files."""

import copy
import json

import pytest
import torch

from tests.helpers.paths import COMPATIBILITY_DIRECTORY
from tta_methods import InputError
from tta_methods.io import migrations

OLD_CONFIG = {
    "CORRUPTION.DATASET": "folder",
    "GUARD.OLD_LIMIT": 3,
    "MIDEA.LEAN_LIMIT": 0.5,
    "TEST.OLD_KEY": True,
}
NEW_CONFIG = {
    "CORRUPTION.DATASET": "folder",
    "GUARD.NEW_LIMIT": 3,
    "MIDEA.NEW_GATE": 0.5,
    "TEST.NEW_KEY": True,
}


@pytest.fixture(autouse=True)
def example_renames(monkeypatch):
    for table, key, value in (
        (migrations.RENAMED_SETTINGS, "midea", {"lean_limit": "new_gate"}),
        (migrations.RENAMED_SETTINGS, "guard", {"old_limit": "new_limit"}),
        (migrations.RENAMED_CONFIG_KEYS, "TEST.OLD_KEY", "TEST.NEW_KEY"),
        (migrations.RENAMED_TENSORS, "old", "new"),
        (migrations.RENAMED_TENSORS, "old.mean", "new.average"),
        (migrations.RENAMED_FIELDS, "counts", {"old_count": "new_count"}),
        (migrations.RENAMED_FIELDS, "fallback_state", {"_owed": "pending"}),
    ):
        monkeypatch.setitem(table, key, value)


def test_migrate_config_renames_keys_once():
    assert migrations.migrate_config(OLD_CONFIG) == NEW_CONFIG == migrations.migrate_config(NEW_CONFIG)


@pytest.mark.parametrize(
    ("dataset", "key", "value", "expected"),
    [
        ("folder", "KEEL.TONES", "0.0", None),
        ("folder", "KEEL.TONES", 0.35, 0.35),
        ("label_maps", "KEEL.TONES", 0.0, 0.0),
        ("folder", "KEEL.INPUT_ALIGNMENT_STRENGTH", 0.0, 0.0),
    ],
)
def test_migrate_config_drops_only_the_unused_tones_of_a_classifier(dataset, key, value, expected):
    migrated = migrations.migrate_config({"CORRUPTION.DATASET": dataset, key: value})
    assert migrated.get("KEEL.INPUT_ALIGNMENT_STRENGTH") == expected and "KEEL.TONES" not in migrated


def test_hashed_names_survive_renames():
    assert migrations.get_hashed_config(NEW_CONFIG) == OLD_CONFIG


def test_migrate_method_state_renames_only_to_tensors_that_method_has():
    stored = {name: torch.tensor(index) for index, name in enumerate(["old.mean", "old.a", "old.b", "older"])}
    initial = dict.fromkeys(["new.average", "new.a", "old.b", "older", "newer"], torch.tensor(-1))
    migrated = migrations.migrate_method_state({"tensors": stored}, initial)
    assert migrated == {
        "method_version": 1,
        "tensors": {"new.average": 0, "new.a": 1, "old.b": 2, "older": 3},
    }


def test_migrate_fallback_state_renames_stored_values_and_defaults():
    assert migrations.migrate_fallback_state({"_owed": 2.5}, 64) == {"pending": 2.5}
    assert migrations.migrate_fallback_state({"pending": 2.5}, 64) == {"pending": 2.5}
    assert migrations.migrate_fallback_state({}, 64) == {"pending": 64}


def test_migrate_result_renames_nested_fields_and_keeps_its_argument():
    stored = json.loads((COMPATIBILITY_DIRECTORY / "0.1.0-result.json").read_text())
    search = {"protocol": stored["protocol"], "trials": [{"MIDEA.LEAN_LIMIT": 0.1, "error": 5}]}
    stored |= {"method": "midea", "settings": {}, "guard": {"old_limit": 3}, "old_count": 7, "search": search}
    original = copy.deepcopy(stored)

    result = migrations.migrate_result(stored, "midea_folder_260102_030405")

    assert stored == original and migrations.migrate_result(result, "") == result
    assert result["settings"] == {"mim_over": "channels", "new_gate": 1.0}
    assert (result["guard"], result["new_count"]) == ({"new_limit": 3}, 7)
    assert result["finished_at"] == "2026-01-02T03:04:05"
    assert result["search"] == {
        "protocol": result["protocol"],
        "trials": [{"MIDEA.NEW_GATE": 0.1, "error": 5}],
    }


def test_migrate_config_renames_the_settings_of_a_plugin_subclass():
    inherited = {"MINE.CENTRING": True, "MINE.SHRINKAGE": 0.04, "MINE.TRAIN_SHARE": 0.5}
    stored, current = inherited | {"MINE.REACH": 0.3}, inherited | {"MINE.BN_TARGET_WEIGHT": 0.3}
    assert migrations.migrate_config(stored) == current
    assert migrations.get_hashed_config(current) == stored


def test_migrate_settings_renames_only_those_of_a_subclass():
    inherited = {"prompt_pixels": 49, "dropout_runs": 10}
    migrated = migrations.migrate_settings("mine", inherited | {"haste": 0.2})
    assert migrated == inherited | {"prompt_ema_uncertainty_weight": 0.2}
    assert migrations.migrate_settings("unrelated", {"haste": 0.2}) == {"haste": 0.2}


@pytest.mark.parametrize(
    ("name", "new_name"),
    [
        ("reach", "bn_target_weight"),
        ("mine.reach", "MINE.BN_TARGET_WEIGHT"),
        ("TEST.OLD_KEY", "TEST.NEW_KEY"),
    ],
)
def test_validate_not_renamed_gives_the_new_name(name, new_name):
    with pytest.raises(InputError, match=f"{name} was renamed to {new_name}"):
        migrations.validate_not_renamed(name, [new_name])
    migrations.validate_not_renamed(name, [name.upper(), new_name])
    migrations.validate_not_renamed(name, ["lr"])
