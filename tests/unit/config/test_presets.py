from dataclasses import dataclass, replace

import pytest

from tta_methods import InputError, load_results, register
from tta_methods.config.departures import find_config_departures
from tta_methods.config.loader import build_config, load_config
from tta_methods.config.yaml_files import list_shipped_configs, read_named_config
from tta_methods.methods.midea import MiDEA, MiDEASettings
from tta_methods.registry import METHODS
from tta_methods.settings import get_field_descriptions, resolve_method_config


@pytest.fixture(autouse=True)
def restore_registry(monkeypatch):
    METHODS.list_names()
    monkeypatch.setattr(METHODS, "classes", dict(METHODS.classes))


def register_subclass(parent, name, **attributes):
    return register(name)(type(name, (parent,), {"__module__": __name__, **attributes}))


def rename_method(cfg, name):
    return replace(cfg, model=replace(cfg.model, adaptation=name))


def test_empty_subclass_equals_parent_under_every_shipped_config():
    for name in list_shipped_configs():
        values = read_named_config(name)
        expected = build_config(values)
        METHODS.classes.pop("same", None)
        register_subclass(expected.method, "same")
        assert build_config(values | {"MODEL.ADAPTATION": "same"}) == rename_method(expected, "same"), name


def test_empty_subclass_equals_parent_under_generated_names():
    for parent in METHODS.list_classes():
        METHODS.classes.pop("same", None)
        register_subclass(parent, "same")
        for benchmark in ("domains", "cifar10_c", "acdc"):
            expected = build_config(read_named_config(f"{benchmark}/{parent.name}"))
            cfg = build_config(read_named_config(f"{benchmark}/same"))
            assert cfg == rename_method(expected, "same"), (benchmark, parent.name)


def test_subclass_reads_parent_keys_unless_its_own_are_set():
    register_subclass(register_subclass(MiDEA, "child"), "same")
    cfg = load_config("domains/same", ["MIDEA.MASK_RATIO", 0.3, "MIDEA.SHIFT", 0.1, "SAME.SHIFT", 0.2])
    assert (cfg.settings.mask_ratio, cfg.settings.shift, cfg.settings.lr_per_image) == (0.3, 0.2, 2.5e-5)
    assert cfg.preset == "custom_model"
    assert find_config_departures(load_config("cifar10_c/same")) == []


def test_changed_default_takes_priority_over_inherited_values_and_keeps_description():
    @dataclass(frozen=True, kw_only=True)
    class FastSettings(MiDEASettings):
        lr_per_image: float = 1e-3

    register_subclass(MiDEA, "fast", settings_class=FastSettings)
    for benchmark in ("domains", "cifar10_c"):
        expected = vars(load_config(f"{benchmark}/midea").settings) | {"lr_per_image": 1e-3}
        assert vars(load_config(f"{benchmark}/fast").settings) == expected
    with pytest.raises(InputError, match=r"MIDEA\.LR_PER_IMAGE has no effect"):
        load_config("domains/fast", ["MIDEA.LR_PER_IMAGE", 1])
    assert get_field_descriptions(FastSettings) == get_field_descriptions(MiDEASettings)


def test_builtin_subclass_ignores_parent_keys():
    cfg = build_config({"MODEL.ADAPTATION": "cmf", "ROID.TEMPERATURE": 2})
    assert cfg.settings == METHODS["cmf"].settings_class()


def test_resolve_method_config_applies_presets_then_overrides():
    assert resolve_method_config(MiDEASettings) == (MiDEASettings(), "")
    settings, preset = resolve_method_config(
        MiDEASettings, {"restore": 0.5}, is_segmentation=True, preset="custom_model"
    )
    assert (settings.mim_weight, settings.lr_per_image, settings.restore) == (0.1, 2.5e-5, 0.5)
    assert preset == "segmentation+custom_model"


def test_result_records_preset(bench):
    assert bench("folder/midea", "CORRUPTION.TYPE", "none") == 0
    assert [result.preset for result in load_results(".")] == ["custom_model"]
