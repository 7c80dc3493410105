import pytest

from tests.helpers.methods import CLIP_METHODS
from tta_methods import InputError
from tta_methods.config.loader import load_config, write_config
from tta_methods.config.yaml_files import SHIPPED_CONFIG_DIRECTORY


def load_from_text(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
    return load_config(str(tmp_path / "my.yaml"), overrides)


@pytest.mark.parametrize(
    ("name", "batch_size", "rate", "decays", "shift"),
    [
        ("imagenet_c/midea", 8, 1e-5, (0.9, 0.99), 32 / 224),
        ("imagenet_c/midea_u", 8, 3e-5, (0.9, 0.99), 32 / 224),
        ("imagenet_c/midea_bs1", 1, 1e-6, (0.9, 0.99), 32 / 224),
        ("cifar10_c/midea", 4, 5e-5, (0.9, 0.99), 32 / 384),
        ("cifar10_c/midea_u", 4, 3e-5, (0.9, 0.99), 32 / 384),
        ("cifar100_c/midea", 4, 5e-5, (0.999, 0.9999), 32 / 384),
        ("cifar100_c/midea_u", 4, 3e-5, (0.9, 0.99), 32 / 384),
    ],
)
def test_load_config_gives_published_midea_settings(name, batch_size, rate, decays, shift):
    cfg = load_config(name)
    settings = cfg.settings
    assert (cfg.test.batch_size, settings.ema_attention, settings.ema_other) == (batch_size, *decays)
    assert (settings.get_learning_rate(batch_size), settings.shift) == pytest.approx((rate, shift), rel=1e-4)
    assert (settings.optimizer, settings.mim_weight, settings.mask_ratio, cfg.corruption.severity) == (
        "SGD",
        6,
        0.5,
        (5,),
    )


def test_load_config_does_not_scale_explicit_learning_rate():
    assert load_config("imagenet_c/midea", ["OPTIM.LR", "3e-6"]).settings.get_learning_rate(2) == 3e-6


def test_load_config_takes_optim_defaults_from_method():
    cfg = load_config("imagenet_c/midea", ["MODEL.ADAPTATION", "ADMA"])
    assert (cfg.model.adaptation, cfg.settings.optimizer, cfg.settings.lr) == ("adma", "Adam", 1e-5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_config_accepts_encodings_letter_case_and_repeated_groups(tmp_path, encoding):
    text = "model:\n  adaptation: MiDEA\nOPTIM:\n  LR: 1e-5\nMIDEA.MIM_WEIGHT: 3\nTEST:\nDESC: 007\n"
    text += "CORRUPTION:\n  SEVERITY: 3\nCORRUPTION:\n  TYPE:\n    - Fog\n    - snow\n"
    cfg = load_from_text(tmp_path, text.replace("\n", "\r\n"), encoding=encoding)
    assert (cfg.settings.lr, cfg.settings.mim_weight, cfg.desc) == (1e-5, 3.0, "007")
    assert (cfg.corruption.severity, cfg.corruption.type) == ((3,), ("fog", "snow"))


@pytest.mark.parametrize("text", ["['fog', 'snow']", '["fog","snow"]', "[fog,snow]", "fog,snow", "fog, snow"])
def test_load_config_parses_list_overrides(text):
    assert load_config("folder/tent", ["CORRUPTION.TYPE", text]).corruption.type == ("fog", "snow")


@pytest.mark.parametrize("text", ["1e-5", "None", "null", "a: b # c", "[1, 2]", "l'été", "True", "~", ""])
def test_write_config_round_trips(tmp_path, text):
    cfg = load_config("cifar10_c/midea", ["DESC", text])
    assert text == cfg.desc
    write_config(cfg, tmp_path / "saved.yaml")
    assert load_config(str(tmp_path / "saved.yaml")) == cfg


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["TEST.BATCHSIZE", "4"], "Did you mean 'TEST.BATCH_SIZE'"),
        (["MODEL.ADAPTATION", "tnet"], "Did you mean 'tent'"),
        (["CORRUPTION.TYPE", "gausian_noise"], "Did you mean 'gaussian_noise'"),
        (["CORRUPTION.TYPE", "[]"], "cannot be empty"),
        (["CORRUPTION.SEVERITY", "6"], "SEVERITY cannot be '6'"),
        (["CORRUPTION.NUM_EX", "0"], "NUM_EX cannot be '0': it should be at least 1"),
        (["MIDEA.MASK_RATIO", "50"], "MIDEA.MASK_RATIO cannot be '50'"),
        (["TEST.BATCH_SIZE", "1.5"], "BATCH_SIZE cannot be '1.5'"),
        (["TEST.BESIDE", "folder/keel"], "renamed to TEST.COMPARE_WITH"),
        (["MIDEA.LEAN_LIMIT", "1"], "renamed to MIDEA.MAX_CLASS_IMBALANCE"),
        (["MIDEA.PRESET", "custom_modl"], "Did you mean 'custom_model'"),
        (["TEST.BATCH_SIZE"], "pairs"),
    ],
)
def test_load_config_rejects_invalid_overrides(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("imagenet_c/midea", overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "KEY: value"),
        ("TEST:\n\tBATCH_SIZE: 4", "not valid YAML"),
        ("RNG_SEED: 1\nRNG_SEED: 2", "second time, on line 2"),
        ("CORRUPTION:\n  TYPE: [[fog]]", "CORRUPTION.TYPE in .*my.yaml should be"),
        ("TEST:\n  BATCH_SIZE:\n    REPORT: 1", "TEST.BATCH_SIZE takes a value"),
        ("_BASE_: my.yaml", "its own _BASE_"),
        ("_BASE_: imagenet_c/mdea", "Did you mean 'midea'"),
    ],
)
def test_load_config_rejects_invalid_files(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_from_text(tmp_path, text)


@pytest.mark.parametrize(
    "method", sorted(file.stem for file in SHIPPED_CONFIG_DIRECTORY.glob("folder/*.yaml"))
)
def test_load_config_derives_names_without_file_from_folder_config(method):
    """`eta` and `rdumb` get their settings from another method's file."""
    expected = load_config(f"folder/{method}")
    cfg = load_config(f"domains/{method}")
    assert (cfg.method, cfg.settings, cfg.test) == (expected.method, expected.settings, expected.test)
    assert cfg.corruption.dataset == "domains"
    assert (
        "CLIP" in cfg.model.arch
        if cfg.method.name in CLIP_METHODS
        else cfg.model.arch == cfg.dataset.default_model
    )


def test_load_config_decodes_overrides_as_yacs_does():
    overrides = [
        "MODEL.CKPT_PATH",
        "None",
        "DESC",
        "'2024'",
        "MODEL.CLASSES",
        "['tench, Tinca tinca', 'dog']",
    ]
    cfg = load_config("folder/tent", [*overrides, "DATA_DIR", "2024", "SAVE_DIR", "1e-5"])
    assert (cfg.model.ckpt_path, cfg.desc, cfg.data_dir, cfg.save_dir) == ("", "2024", "2024", "1e-5")
    assert cfg.model.classes == ("tench, Tinca tinca", "dog")


def test_load_config_decodes_files_as_yacs_does(tmp_path):
    text = """
        DESC: "'2024'"
        MODEL:
          CKPT_PATH: None
          CLASSES: ("tench, Tinca tinca", "dog")
        FIT: &shared
          LR: 1e-2
        OPTIM:
          <<: *shared
        CORRUPTION: &range
          SKIP_EX: 3
        SOURCE:
          <<: *range
          SKIP_EX: 4
    """
    cfg = load_from_text(tmp_path, text, "MODEL.ADAPTATION", "tent")
    assert (cfg.desc, cfg.model.ckpt_path, cfg.model.classes) == ("2024", "", ("tench, Tinca tinca", "dog"))
    assert (cfg.settings.lr, cfg.corruption.skip_ex, cfg.source.skip_ex) == (1e-2, 3, 4)


def test_load_config_migrates_beside_in_files(tmp_path):
    assert load_from_text(tmp_path, "TEST:\n  BESIDE: [folder/keel]").test.compare_with == ("folder/keel",)
