import pytest
import yaml

from tests.helpers.commands import load_runs
from tta_methods import InputError
from tta_methods.benchmark.segments import plan_segments
from tta_methods.cli import main
from tta_methods.config.departures import find_config_departures
from tta_methods.config.external_formats import translate_external_config
from tta_methods.config.loader import build_config, load_config
from tta_methods.config.node import parse_overrides
from tta_methods.engine.builders import load_source_model
from tta_methods.runtime.device import Runtime


@pytest.fixture
def load_external(tmp_path):
    def load(dialect, method, architecture, dataset, *overrides, **groups):
        content = {"MODEL": {"ADAPTATION": method, "ARCH": architecture}, "CORRUPTION": {"DATASET": dataset}}
        (tmp_path / "external.yaml").write_text(yaml.dump(content | groups))
        return load_config(str(tmp_path / "external.yaml"), overrides, dialect)

    return load


def test_dialects_give_same_keys_different_streams(load_external):
    options = ("SETTING", "gradual", "CORRUPTION.SEVERITY", "[5]", "CORRUPTION.NUM_EX", "5000")
    doebler = load_external("doebler", "tent", "resnet50", "imagenet_c", *options)
    cotta = load_external("cotta", "tent", "Standard_R50", "imagenet", *options)
    for cfg, expected in ((doebler, (135, True, 5000, -1, "all")), (cotta, (131, False, -1, 5000, "auto"))):
        keys = cfg.corruption
        assert (len(plan_segments(cfg)), keys.shuffle, keys.sample, keys.num_ex, keys.subset) == expected
        assert (cfg.model.arch, keys.dataset) == ("resnet50.tv_in1k", "imagenet_c")
    assert (doebler.model.preprocessing, cotta.model.preprocessing) == ("checkpoint", "cotta")


def test_translation_applies_external_defaults(load_external):
    cfg = load_external(
        "doebler", "cotta", "resnet50", "imagenet_c", COTTA={"AP": 0.1}, M_TEACHER={"MOMENTUM": 0.9}
    )
    settings = cfg.settings
    assert (
        settings.optimizer,
        settings.lr,
        settings.restore,
        settings.threshold,
        settings.ema,
        settings.symmetric,
    ) == (
        "Adam",
        1e-3,
        0.01,
        0.1,
        0.9,
        True,
    )
    assert (cfg.test.batch_size, cfg.corruption.severity) == (128, (5, 4, 3, 2, 1))
    settings = load_external("cotta", "cotta", "Standard_VITB", "cifar100", OPTIM={"AP": 0.72}).settings
    assert (settings.restore, settings.threshold, settings.symmetric) == (0.01, 0.72, False)


@pytest.mark.parametrize("method", ["midea", "adma"])
def test_translation_keeps_defaults_of_native_only_methods(load_external, method):
    translated = load_external("cotta", method, "Standard_VITB", "cifar10")
    assert translated.settings == build_config({"MODEL.ADAPTATION": method}).settings


def test_doebler_dialect_handles_method_special_cases(load_external):
    assert load_external("doebler", "bntest", "resnet50", "imagenet_c").model.adaptation == "norm"
    settings = load_external(
        "doebler", "sar", "vit_base_patch16_224", "imagenet_c", OPTIM={"LR": 0.5}
    ).settings
    assert (settings.optimizer, settings.lr, settings.nesterov) == ("SGD", 1e-3, False)
    assert load_external("doebler", "eata", "resnet50", "imagenet_c").settings.fisher_weight == 0
    assert (
        load_external(
            "doebler", "eata", "resnet50", "imagenet_c", SOURCE={"NUM_SAMPLES": 9}
        ).settings.fisher_weight
        == 2000
    )
    with pytest.raises(InputError, match="WINDOW_LENGTH can only be 1"):
        load_external("doebler", "tent", "resnet50", "imagenet_c", TEST={"WINDOW_LENGTH": 32})


def test_continual_mae_dialect_gives_released_recipe(load_external, caplog):
    file = ("continual_mae", "Continual_MAE", "Standard_VITB_MAE", "cifar10")
    groups = {
        "OPTIM": {"LR": "1e-5", "MT": 0.999, "RST": 0.01, "AP": 0.92},
        "block_size": 16,
        "mask_ratio": 0.5,
    }
    published, released = (
        load_external(*file, "use_hog", "True", "hog_ratio", "0.5", **groups),
        load_config("cifar10_c/adma_released"),
    )
    assert (published.settings, published.model.arch) == (
        released.settings,
        "vit_base_patch16_384",
    )
    assert load_external(*file, **groups).settings.hog_weight == 0 and "leaves HOG off" in caplog.text


def test_translated_run_saves_native_config(load_external, tmp_path, monkeypatch, data_dir, checkpoints):
    monkeypatch.chdir(tmp_path)
    load_external("doebler", "roid", "Standard", "cifar10_c", ROID={"USE_CONSISTENCY": False})
    local = ["DATA_DIR", data_dir, "MODEL.CKPT_PATH", checkpoints["cifar10_c"], "CORRUPTION.TYPE", "fog"]
    assert main(["run", "--cfg", "external.yaml", "--dialect", "doebler", *map(str, local)]) == 0
    assert main(["run", "--cfg", str(load_runs()[0][0] / "config.yaml")]) == 0
    (_, first, _), (_, second, _) = load_runs()
    assert first["segments"] == second["segments"] and first["protocol"] == second["protocol"]
    assert not second["settings"]["consistency"]


def test_doebler_dialect_keeps_torchvision_weights():
    keys = ["MODEL.ARCH", "vit_b_16", "MODEL.WEIGHTS", "IMAGENET1K_SWAG_E2E_V1"]
    model = build_config(translate_external_config("doebler", parse_overrides(keys))).model
    assert keys[1::2] == [model.arch, model.weights]


def write_external_config(directory, method="tent", architecture="resnet50", dataset="imagenet_c", **groups):
    content = {
        "MODEL": {"ADAPTATION": method, "ARCH": architecture},
        "CORRUPTION": {"DATASET": dataset, "SEVERITY": [5], "TYPE": ["fog"]},
        "TEST": {"BATCH_SIZE": 64},
    }
    (path := directory / "external.yaml").write_text(yaml.dump(content | groups))
    return str(path)


@pytest.mark.parametrize(
    ("changes", "dialect"),
    [
        ({}, "doebler"),
        ({"method": "source", "architecture": "Standard", "dataset": "cifar10_c"}, "doebler"),
        ({"CORRUPTION": {"DATASET": "imagenet_r"}, "TEST": {}}, "doebler"),
        ({"method": "cotta", "architecture": "resnet50.tv_in1k", "M_TEACHER": {"MOMENTUM": 0.9}}, "doebler"),
        ({"architecture": "Standard_R50", "dataset": "imagenet"}, "cotta"),
    ],
)
def test_load_config_rejects_an_external_file_without_a_dialect(tmp_path, changes, dialect):
    path = write_external_config(tmp_path, **changes)
    (derived := tmp_path / "derived.yaml").write_text("_BASE_: external.yaml\nDESC: derived")
    for name in (path, str(derived)):
        with pytest.raises(InputError, match=f"--dialect {dialect}"):
            load_config(name)
        assert load_config(name, dialect=dialect).model.adaptation == changes.get("method", "tent")


def test_sweep_rejects_an_external_file(tmp_path, capsys):
    write_external_config(tmp_path)
    (tmp_path / "sweep.yaml").write_text("CFG: external.yaml")
    assert main(["sweep", str(tmp_path / "sweep.yaml"), "--dry-run"]) == 1
    assert "--dialect doebler" in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes",
    [
        {"_BASE_": "imagenet_c/base"},
        {"method": "keel"},
        {"architecture": "resnet50.a1_in1k"},
        {"DEVICE": "cpu"},
    ],
)
def test_load_config_accepts_a_native_file_of_the_same_shape(tmp_path, changes):
    assert load_config(write_external_config(tmp_path, **changes)).model.arch.startswith("resnet50")


@pytest.mark.parametrize(
    ("architecture", "is_ambiguous"), [("resnet50", True), ("resnet50.tv_in1k", False), ("vgg11", False)]
)
def test_source_model_logs_the_tag_of_an_ambiguous_name(
    architecture, is_ambiguous, model, monkeypatch, caplog
):
    monkeypatch.setattr("timm.create_model", lambda *_, **__: model)
    monkeypatch.setattr("tta_methods.engine.builders.apply_model_overrides", lambda network, *_: network)
    load_source_model(
        load_config("imagenet_c/source", ["MODEL.ARCH", architecture]), Runtime.resolve("cpu", "fp32")
    )
    assert ("resnet50.a1_in1k" in caplog.text and "torchvision" in caplog.text) == is_ambiguous
    assert bool(caplog.text) == is_ambiguous


@pytest.mark.parametrize(("dataset", "use_style_transfer"), [("cifar10_c", False), ("imagenet_d109", True)])
def test_translation_marks_gtta_where_it_replaces_style_transfer(
    dataset, use_style_transfer, load_external, caplog
):
    keys = {"USE_STYLE_TRANSFER": use_style_transfer, "LAMBDA_MIXUP": 1 / 3, "STEPS_ADAIN": 1}
    cfg = load_external("doebler", "gtta", "resnet50", dataset, GTTA=keys, OPTIM={"LR": 1e-5})
    assert ("Running its mixup variant" in caplog.text) == use_style_transfer
    assert find_config_departures(cfg) == (["mixup instead of style transfer"] if use_style_transfer else [])
