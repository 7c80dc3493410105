import os
from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from tta_methods import InputError, create, load_model
from tta_methods.contract import make_random_batches
from tta_methods.models.checkpoint import save_model
from tta_methods.models.loader_registry import create_model, get_model_metadata


@pytest.fixture
def network():
    return create_model("test_vit", [32, 32], num_classes=3)


@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet"])
def test_save_model_round_trips_metadata_and_weights(architecture, tmp_path):
    network = create_model(architecture, [48, 48], num_classes=2)
    network.pretrained_cfg.update(label_names=["chat", "été"], mean=(0.1, 0.2, 0.3), interpolation="bilinear")
    save_model(network, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert get_model_metadata(loaded) == get_model_metadata(network)
    assert (get_model_metadata(loaded).classes, get_model_metadata(loaded).image_size) == (
        ["chat", "été"],
        [48, 48],
    )
    assert_close(loaded.state_dict(), network.state_dict())


def test_load_model_unwraps_data_parallel_checkpoint(network, tmp_path):
    weights = {f"module.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"model": weights, "optimizer": {}}, tmp_path / "model.t7")
    assert_close(load_model(tmp_path / "model.t7", "test_vit", 32).state_dict(), network.state_dict())


def test_load_model_lists_mismatched_keys(network, tmp_path):
    weights = network.state_dict()
    weights["extra"] = weights.pop("norm.bias")
    torch.save(weights, tmp_path / "model.pt")
    with pytest.raises(
        InputError, match=r"missing: norm.bias; unexpected: extra; with a different shape: pos_embed"
    ):
        load_model(tmp_path / "model.pt", "test_vit")


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html><html>Quota exceeded</html>", b"hello"])
def test_load_model_rejects_invalid_file(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is not a valid weight file"):
        load_model(tmp_path / name, "test_vit")


def test_load_model_rejects_pickled_module(network, tmp_path):
    torch.save(network, tmp_path / "model.pt")
    with pytest.raises(InputError, match="Python objects"):
        load_model(tmp_path / "model.pt", "test_vit")


def test_create_model_resolves_tag_or_suggests_name():
    assert get_model_metadata(create_model("timm/Test_ViT", None)).architecture == "test_vit.r160_in1k"
    with pytest.raises(InputError, match="Did you mean 'test_vit'"):
        create_model("test_vitt", None)
    with pytest.raises(InputError, match=r"Did you mean 'test_vit.r160_in1k'"):
        create_model("test_vit.r160", None)


@pytest.mark.parametrize("wrapper", ["state_dict", "model_state_dict", "net"])
def test_load_model_strips_nested_prefixes(wrapper, network, tmp_path):
    weights = {f"module._orig_mod.model.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({wrapper: weights, "args": Namespace(lr=0.1), "epoch": 3}, tmp_path / "model.pth")
    assert_close(load_model(tmp_path / "model.pth", "test_vit", 32).state_dict(), network.state_dict())


@pytest.mark.parametrize("name", ["model.pt", "model.npz"])
def test_load_model_never_executes_pickled_code(name, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if name.endswith(".npz"):
        np.savez(tmp_path / name, weight=np.array([Payload()]))
    else:
        torch.save({"model": Payload()}, tmp_path / name)
    with pytest.raises(InputError, match="never loaded"):
        load_model(tmp_path / name, "test_vit")
    assert not (tmp_path / "ran").exists()


def convert_to_jax_arrays(network):
    """Return the weights of a timm ViT in the format of google-research/vision_transformer."""
    weights, heads = {k: v.numpy() for k, v in network.state_dict().items()}, network.blocks[0].attn.num_heads
    arrays = {
        "cls": weights["cls_token"],
        "Transformer/posembed_input/pos_embedding": weights["pos_embed"],
        "embedding/kernel": weights["patch_embed.proj.weight"].transpose(2, 3, 1, 0),
        "embedding/bias": weights["patch_embed.proj.bias"],
    }
    norms, linears, width = {"Transformer/encoder_norm": "norm"}, {"head": "head"}, network.embed_dim
    for index in range(len(network.blocks)):
        jax_name, timm_name = f"Transformer/encoderblock_{index}", f"blocks.{index}"
        norms |= {
            f"{jax_name}/LayerNorm_0": f"{timm_name}.norm1",
            f"{jax_name}/LayerNorm_2": f"{timm_name}.norm2",
        }
        linears |= {f"{jax_name}/MlpBlock_3/Dense_{n}": f"{timm_name}.mlp.fc{n + 1}" for n in (0, 1)}
        attention = f"{jax_name}/MultiHeadDotProductAttention_1"
        for part, name in enumerate(("query", "key", "value")):
            rows = slice(part * width, (part + 1) * width)
            arrays[f"{attention}/{name}/kernel"] = weights[f"{timm_name}.attn.qkv.weight"][rows].T.reshape(
                width, heads, -1
            )
            arrays[f"{attention}/{name}/bias"] = weights[f"{timm_name}.attn.qkv.bias"][rows].reshape(
                heads, -1
            )
        arrays[f"{attention}/out/kernel"] = weights[f"{timm_name}.attn.proj.weight"].T.reshape(
            heads, -1, width
        )
        arrays[f"{attention}/out/bias"] = weights[f"{timm_name}.attn.proj.bias"]
    for jax_name, timm_name in norms.items():
        arrays |= {
            f"{jax_name}/scale": weights[f"{timm_name}.weight"],
            f"{jax_name}/bias": weights[f"{timm_name}.bias"],
        }
    for jax_name, timm_name in linears.items():
        arrays |= {
            f"{jax_name}/kernel": weights[f"{timm_name}.weight"].T,
            f"{jax_name}/bias": weights[f"{timm_name}.bias"],
        }
    return arrays


def test_load_model_loads_npz_strictly(network, tmp_path):
    arrays, path = convert_to_jax_arrays(network), tmp_path / "model.npz"
    for content in ({k: v.numpy() for k, v in network.state_dict().items()}, arrays):
        np.savez(path, **content)
        assert_close(load_model(path, "test_vit", 32).state_dict(), network.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="at this image size"):
        load_model(path, "test_vit", 64)
    del arrays["Transformer/encoderblock_1/LayerNorm_0/scale"]
    np.savez(path, **arrays)
    with pytest.raises(InputError, match="encoderblock_1/LayerNorm_0/scale"):
        load_model(path, "test_vit", 32)


class PublishedAdapter(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear_vida, (outputs, inputs) = linear, linear.weight.shape
        self.vida_down, self.vida_up = nn.Linear(inputs, 1, bias=False), nn.Linear(1, outputs, bias=False)
        self.vida_down2, self.vida_up2 = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)

    def forward(self, x):
        return self.linear_vida(x) + self.vida_up(self.vida_down(x)) + self.vida_up2(self.vida_down2(x))


def test_load_model_merges_vida_adapters_and_vida_restores_them(network, tmp_path):
    for block in network.blocks:
        block.attn.qkv, block.attn.proj = PublishedAdapter(block.attn.qkv), PublishedAdapter(block.attn.proj)
    torch.save({"model": {f"module.{k}": v for k, v in network.state_dict().items()}}, tmp_path / "vida.t7")
    model, (images,) = load_model(tmp_path / "vida.t7", "test_vit", 32), make_random_batches(2)
    assert_close(model(images), network(images))

    vida = create("vida", model, high_rank=8, mean=0, std=1, device="cpu", precision="fp32")
    assert_close(vida.teacher.logits(images), network(images))
    actual = vida.model.network.blocks[1].attn.proj.parametrizations.weight
    published = network.blocks[1].attn.proj
    assert_close(actual.original, published.linear_vida.weight)
    assert_close(
        [*actual[0].down, *actual[0].up],
        [p for n, p in sorted(published.named_parameters()) if "_vida" not in n],
    )
    with pytest.raises(InputError, match=r"ranks \[1, 8\], but the settings ask for \[1, 128\]"):
        create("vida", model)


@pytest.mark.parametrize(
    ("name", "weights", "side"),
    [("ShuffleNet_v2_x0_5", "ShuffleNet_V2_X0_5_Weights.IMAGENET1K_V1", 224),
     ("mobilenet_v2.default", "MobileNet_V2_Weights.IMAGENET1K_V2", 224)],
)  # fmt: skip
def test_torchvision_loader_uses_cached_weights_and_preprocessing(name, weights, side, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights, architecture = torchvision.models.get_weight(weights), name.lower().partition(".")[0]
    cached = tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    cached.write_text("<html>")
    with pytest.raises(InputError, match=f"{cached.name} does not load: it is a web page"):
        create_model(name, None, pretrained=True)

    network = torchvision.models.get_model(architecture)
    torch.save(network.state_dict(), cached)
    for model in (create_model(name, None, pretrained=True), load_model(cached, name)):
        metadata = get_model_metadata(model)
        assert (metadata.architecture, metadata.image_size) == (
            f"{architecture}.{weights.name}",
            [side, side],
        )
        assert (metadata.mean, metadata.num_classes) == ([0.485, 0.456, 0.406], 1000)
        assert_close(model.state_dict(), network.state_dict())
    assert create("tent", model)(make_random_batches(2)[0]).isfinite().all()


def test_timm_loader_reads_hub_config(network, tmp_path, monkeypatch):
    network.pretrained_cfg.update(mean=(0.1, 0.2, 0.3), input_size=(3, 32, 32))
    timm.models._hub.save_for_hf(network, tmp_path, {"label_names": ["a", "b", "c"]}, safe_serialization=True)
    monkeypatch.setattr(
        timm.models._hub,
        "hf_hub_download",
        lambda *a, **k: str(tmp_path / k.get("filename", a[-1] if a else "")),
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **options: str(tmp_path / name))
    for name in ("me/mine", "hf-hub:me/mine"):
        model = create_model(name, None, pretrained=True)
        metadata = get_model_metadata(model)
        assert (metadata.architecture, metadata.classes, metadata.mean) == (
            "hf-hub:me/mine",
            ["a", "b", "c"],
            [0.1, 0.2, 0.3],
        )
        assert_close(model.state_dict(), network.state_dict())


def test_load_model_rejects_nan_and_create_model_rejects_invalid_size(network, tmp_path):
    network.norm.bias.data[0] = torch.nan
    save_model(network, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"NaN in norm\.bias"):
        load_model(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"images of \[7, 7\] pixels"):
        create_model("test_vit", [7, 7])
