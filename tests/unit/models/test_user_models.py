"""User-provided models either predict correctly or are rejected with the cause."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from tests.helpers.commands import load_runs, read_prediction_rows
from tests.helpers.equations import FP32_CPU, assert_near
from tests.helpers.images import write_image
from tests.helpers.methods import create_test_method
from tta_methods import InputError, create, guard, load_model
from tta_methods.contract import create_tiny_segmenter, create_tiny_vit, make_random_batches

STATE_DICT_OPTIONS = ("MODEL.CKPT_PATH", "bare.pt", "MODEL.ARCH", "test_vit", "MODEL.IMAGE_SIZE", 32)


def save_state_dict(classes=3, **options):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", img_size=32, num_classes=classes, **options).eval()
    torch.save(network.state_dict(), "bare.pt")
    return network


@pytest.fixture
def predict_from_hub(tmp_path, monkeypatch, predict):
    """Return a function that publishes a model to a mock hub directory, and predicts with it."""

    def download(*arguments, filename=None, **_):
        if not (path := tmp_path / "hub" / (filename or arguments[-1])).exists():
            raise FileNotFoundError(path)
        return str(path)

    def publish(name="me/mine", card="", **config):
        timm.models._hub.save_for_hf(save_state_dict(), tmp_path / "hub", safe_serialization=True)
        stored = json.loads(Path("hub/config.json").read_text())
        Path("hub/config.json").write_text(json.dumps(stored | config | {"model_args": {"img_size": 32}}))
        Path("hub/README.md").write_text(card)
        write_image(Path("in/0.png"), 0)
        return predict("in", "MODEL.IMAGE_SIZE", 32, model=name)

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return publish


@pytest.mark.parametrize("name", ["source", "keel", "neo", "roid", "midea", "scalar"])
def test_single_logit_equals_two_classes(name):
    one, two = create_tiny_vit(num_classes=1), create_tiny_vit(num_classes=2)
    two.load_state_dict(
        {k: torch.cat([0 * v, v]) if k.startswith("head") else v for k, v in one.state_dict().items()}
    )
    (images,) = make_random_batches(4)
    assert_near(*(create_test_method(name, network, precision="fp32")(images) for network in (one, two)))


def test_single_logit_gives_sigmoid_confidence_and_exports(predict):
    network = save_state_dict(1)
    write_image(Path("in/0.png"), 0)
    assert predict("in", "--export", "a.safetensors", *STATE_DICT_OPTIONS[2:], model="bare.pt") == 0
    from torchvision.io import decode_image

    probability = float(network(decode_image("in/0.png")[None] / 127.5 - 1).sigmoid())
    assert (read_prediction_rows()[0]["class"], float(read_prediction_rows()[0]["confidence"])) == (
        str(round(probability)), pytest.approx(max(probability, 1 - probability), abs=1e-4)
    )  # fmt: skip
    assert load_model("a.safetensors").head.out_features == 1


@pytest.mark.parametrize(
    "marker", [{"problem_type": "multi_label_classification"}, {"card": "---\ntags:\n- multi-label\n---\n"}]
)
def test_validation_rejects_multi_label_model(marker, predict_from_hub, capsys):
    assert predict_from_hub(**marker) == 1 and "multi-label" in capsys.readouterr().err
    with pytest.raises(InputError, match="multi-label"):
        create("tent", nn.Sequential(create_tiny_vit(), nn.Sigmoid()), mean=0, std=1)


@pytest.mark.parametrize(
    "name", ["vit_small_patch14_dinov2", "vit_base_patch16_siglip_224", "vit_base_patch32_clip_224.openai"]
)
def test_validation_rejects_model_without_head(name):
    with pytest.raises(InputError, match="tta-bench fit"):
        create("source", timm.create_model(name, depth=1, embed_dim=24, num_heads=2))


@pytest.mark.parametrize("directories", [["1", "2", "10"], ["ant", "bee", "Cat"]])
def test_state_dict_requires_classes_if_directory_order_is_ambiguous(directories, bench, capsys):
    save_state_dict()
    for seed, directory in enumerate(directories):
        write_image(Path("mine", directory, f"{seed}.png"), seed)
    keys = ("folder/source", "DATA_DIR", "mine", "CORRUPTION.TYPE", "none", *STATE_DICT_OPTIONS)
    assert bench(*keys) == 1 and "MODEL.CLASSES" in capsys.readouterr().err
    Path("names.txt").write_text("\r\n".join(directories), "utf-8-sig")
    assert (
        bench(*keys, "MODEL.CLASSES", "names.txt")
        == bench(*keys, "MODEL.CLASSES", ",".join(directories[::-1]))
        == 0
    )
    first, second = (arrays["labels"] for *_, arrays in load_runs())
    assert sorted(first) == [0, 1, 2] and (first + second == 2).all()


def test_state_dict_class_matching_is_logged(bench, capsys):
    save_state_dict()
    assert bench("folder/source", "CORRUPTION.TYPE", "none", *STATE_DICT_OPTIONS) == 0
    assert "0 is airplane, 1 is automobile, 2 is bird" in capsys.readouterr().err


def test_load_model_prefers_ema_weights(predict, capsys):
    averaged = save_state_dict().state_dict()
    content = {
        "state_dict": {name: 0 * tensor for name, tensor in averaged.items()},
        "state_dict_ema": averaged,
    }
    torch.save(content, "bare.pt")
    write_image(Path("in/0.png"), 0)
    assert (
        predict("in", *STATE_DICT_OPTIONS[2:], model="bare.pt") == 0
        and "Using state_dict_ema" in capsys.readouterr().err
    )
    assert_close(load_model("bare.pt", "test_vit", 32).state_dict(), averaged)


def test_load_model_ignores_numpy_values_and_paths(predict):
    weights = save_state_dict().state_dict()
    torch.save(
        {"model": weights, "best": np.float64(0.9), "curve": np.arange(3.0), "at": Path("a")}, "bare.pt"
    )
    assert_close(load_model("bare.pt", "test_vit", 32).state_dict(), weights)


@pytest.mark.parametrize("name", ["me/mine", "alice2024/my-vit"])
def test_timm_loader_orders_label_names_by_index(name, predict_from_hub):
    assert predict_from_hub(name, label_names={"2": "c ", "0": "a", "1": "b"}) == 0
    assert read_prediction_rows()[0]["class"] == "abc"[int(read_prediction_rows()[0]["class_index"])]


@pytest.mark.parametrize(
    "wrapper", [torch.compile, nn.DataParallel, lambda m: torch.compile(nn.DataParallel(m))]
)
def test_unwrap_model_removes_compile_and_data_parallel(wrapper, model):
    wrapped, unwrapped = (
        guard(create("midea", wrapper(model), **FP32_CPU), wrapper(model)),
        create("midea", model, **FP32_CPU),
    )
    for images in make_random_batches(4, 4):
        assert_close(wrapped(images), unwrapped(images))


@pytest.mark.parametrize("name", ["source", "midea", "adma", "cotta", "roid", "vdp"])
def test_grayscale_model_accepts_one_or_three_channels(name):
    network, (images,) = create_tiny_vit(in_chans=1), make_random_batches(4)
    grayscale = (images * torch.tensor([0.2989, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    for batch in (images, grayscale):
        method = create(name, network, **FP32_CPU, **{"cotta": {"views": 2}}.get(name, {}))
        logits = method(batch)
        assert logits.isfinite().all() and method.skipped_batches == 0
        assert name in ("cotta", "roid") or torch.allclose(logits, network(2 * grayscale - 1), atol=1e-4)


def test_grayscale_weights_load_and_export(predict):
    save_state_dict(in_chans=1), write_image(Path("in/0.png"), 0)
    assert predict("in", "--export", "a.safetensors", *STATE_DICT_OPTIONS[2:], model="bare.pt") == 0
    assert predict(
        "in", "--out", "again.csv", model="a.safetensors"
    ) == 0 and read_prediction_rows() == read_prediction_rows("again.csv")


def test_adma_supports_vitamin():
    network = timm.create_model("vitamin_small_224", img_size=32, depth=1, num_classes=3).eval()
    method, (images,) = create("adma", network, mean=0, std=1, **FP32_CPU), make_random_batches(2)
    assert_near(method(images), network(images))
    assert method.last_loss > 0


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_pickling_errors_name_cause(model, predict):
    script = torch.jit.trace(
        nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3072, 3)).eval(), make_random_batches(2)
    )
    with pytest.raises(InputError, match="TorchScript"):
        create("norm", script, mean=0, std=1)
    script.save("script.pt")
    with pytest.raises(InputError, match="TorchScript"):
        load_model("script.pt", "test_vit")
    with pytest.raises(InputError, match="copy_state"):
        pickle.dumps(create("vida", model))


def test_keel_exports_head_without_bias(model):
    model.head.bias = None
    method, (images,) = create_test_method("keel", model, precision="fp32"), make_random_batches(8)
    method(images)
    assert method.logit_centering.logit_mean_ema.any()
    assert_near(
        method.export()(2 * images - 1), method.model.logits(images) - method.compute_logit_correction()
    )


def test_segmenter_uses_segmentation_defaults():
    settings = create("cotta", create_tiny_segmenter()).settings
    assert (settings.optimizer, settings.lr, settings.threshold) == ("Adam", 1e-5, 0.69)
    assert create("midea", create_tiny_segmenter(), lr=0.5).settings.mim_weight == 0.1
    with pytest.raises(InputError, match="lr_per_image has no effect"):
        create("midea", create_tiny_segmenter(), lr_per_image=1e-3)
