import pytest
from yacs.config import CfgNode

from tta_methods import InputError, get_cfg
from tta_methods.config.loader import build_config, load_config


def test_get_cfg_returns_independent_nodes_with_schema_defaults():
    cfg = get_cfg()
    assert isinstance(cfg, CfgNode)
    assert (cfg.RNG_SEED, cfg.MODEL.ADAPTATION, cfg.MIDEA.MASK_RATIO, cfg.OPTIM.LR) == (
        1,
        "source",
        0.5,
        "default",
    )
    assert load_config(cfg) == build_config({})
    cfg.RNG_SEED = 2
    assert get_cfg().RNG_SEED == 1


def test_merge_from_list_converts_values_to_schema_types(tmp_path):
    cfg = get_cfg("imagenet_c/midea")
    cfg.merge_from_list(
        ["TEST.BATCH_SIZE", 1, "optim.lr", "1e-5", "MIDEA.MASK_RATIO", 1 / 4, "TEST.SAVE_EVERY", 3]
    )
    cfg.merge_from_list(["CORRUPTION.TYPE", "fog,snow", "DATA_DIR", "2024", "SAVE_DIR", tmp_path])
    assert (cfg.TEST.BATCH_SIZE, cfg.OPTIM.LR, cfg.MIDEA.MASK_RATIO, cfg.TEST.SAVE_EVERY) == (
        1,
        1e-5,
        0.25,
        3,
    )
    assert (("fog", "snow"), "2024", str(tmp_path)) == (cfg.CORRUPTION.TYPE, cfg.DATA_DIR, cfg.SAVE_DIR)


def test_merge_from_list_merges_nothing_if_a_value_is_invalid():
    cfg = get_cfg()
    with pytest.raises(InputError, match="BATCH_SIZE cannot be 0"):
        cfg.merge_from_list(["RNG_SEED", 2, "TEST.BATCH_SIZE", 0])
    assert cfg == get_cfg()


def test_attribute_assignment_equals_override():
    cfg = get_cfg("imagenet_c/midea")
    cfg.MODEL.ADAPTATION = "adma"
    cfg.CORRUPTION.SEVERITY = [3]
    assert load_config(cfg) == load_config(
        "imagenet_c/midea", ["MODEL.ADAPTATION", "adma", "CORRUPTION.SEVERITY", "3"]
    )
    cfg.TEST.BATCHSIZE = 1
    with pytest.raises(InputError, match=r"Did you mean 'TEST\.BATCH_SIZE'"):
        load_config(cfg)


def test_clone_and_freeze_behave_as_in_yacs():
    cfg = get_cfg("folder/midea")
    clone = cfg.clone()
    cfg.freeze()
    clone.merge_from_list(["test.batch_size", "2"])
    with pytest.raises(AttributeError, match="immutable"):
        cfg.TEST.BATCH_SIZE = 1
    assert (load_config(cfg).test.batch_size, load_config(clone).test.batch_size) == (8, 2)


@pytest.mark.parametrize("name", ["folder/midea", "label_maps/midea", "cifar10_c/tent", "imagenet_r/keel"])
def test_dump_round_trips_through_every_reader(name, tmp_path):
    cfg = get_cfg(name)
    cfg.DESC = "2024"
    path = tmp_path / "dump.yaml"
    path.write_text(cfg.dump())
    from_file = get_cfg()
    from_file.merge_from_file(path)
    from_node = get_cfg()
    from_node.merge_from_other_cfg(CfgNode.load_cfg(cfg.dump()))
    assert from_file == from_node == cfg
    assert load_config(path) == load_config(name, ["DESC", "2024"])


def test_explicit_none_overrides_preset():
    cfg = get_cfg("label_maps/midea")
    assert load_config(cfg).settings.lr == 1e-4
    cfg.OPTIM.LR = None
    assert load_config(cfg).settings.lr is None
