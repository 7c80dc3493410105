import pytest
import timm
import torch

from tta_methods.config.loader import load_config
from tta_methods.engine import builders
from tta_methods.runtime.device import Runtime


@pytest.mark.parametrize(
    ("name", "overrides", "image_count", "expected"),
    [
        ("midea", [], 75_000, "auto"),
        ("midea", [], 655_000, "compiled"),
        ("midea", ["ENGINE", "eager"], 655_000, "eager"),
        ("source", [], 655_000, "auto"),
    ],
)
def test_select_engine_compiles_only_long_training_streams(
    name, overrides, image_count, expected, monkeypatch
):
    monkeypatch.setattr(builders, "find_spec", lambda _: True)
    with torch.device("meta"):
        model = timm.create_model("vit_base_patch16_224").eval()
    cfg = load_config(f"imagenet_c/{name}", overrides)
    assert (
        builders.select_engine(cfg, Runtime(torch.device("cuda"), "bf16"), model, image_count, [224, 224])
        == expected
    )
    assert (
        builders.select_engine(cfg, Runtime(torch.device("cpu"), "bf16"), model, image_count, [224, 224])
        != "compiled"
    )
