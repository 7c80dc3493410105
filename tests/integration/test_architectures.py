"""With random weights, Source gives the logits of each architecture, or rejects it with the true reason."""

import pytest
import timm
import torch
from torch.testing import assert_close

from tta_methods import InputError, create

pytestmark = pytest.mark.architectures

SMALL_VIT = {"img_size": 64, "depth": 2}
SMALL_STAGES = {"depths": (1, 1, 1, 1)}
# The options of each architecture. The image side is `img_size`, or else its own if that is fixed, or 64.
TIMM_MODELS = {
    "beit_base_patch16_224": SMALL_VIT | {"embed_dim": 48},
    "cait_xxs24_224": SMALL_VIT,
    "coatnet_nano_rw_224": {"img_size": 64},
    "convit_tiny": SMALL_VIT,
    "convnext_atto": {},
    "convnextv2_atto": {},
    "crossvit_tiny_240": {},
    "deit_tiny_distilled_patch16_224": SMALL_VIT,
    "deit3_small_patch16_224": SMALL_VIT,
    "densenet121": {"block_config": (1, 1, 1, 1)},
    "dla46_c": {},
    "edgenext_xx_small": {},
    "efficientformerv2_s0": {},
    "efficientnet_b0": {},
    "efficientvit_b0": {},
    "eva02_tiny_patch14_224": {"img_size": 56, "depth": 2},
    "fastvit_t8": {},
    "ghostnet_050": {},
    "hgnetv2_b0": {},
    "levit_128s": {},
    "mixer_s32_224": {"img_size": 64},
    "mobilenetv3_small_050": {},
    "mobilenetv4_conv_small": {},
    "mobileone_s0": {},
    "mobilevit_xxs": {},
    "naflexvit_base_patch16_gap": {"depth": 2, "embed_dim": 48},
    "pit_ti_distilled_224": {},
    "poolformer_s12": {},
    "pvt_v2_b0": {},
    "regnety_002": {},
    "repvit_m0_9": {},
    "resnet10t": {},
    "starnet_s050": {},
    "swin_tiny_patch4_window7_224": SMALL_STAGES | {"embed_dim": 24},
    "test_nfnet": {},
    "tiny_vit_5m_224": {},
    "vit_relpos_small_patch16_224": SMALL_VIT,
    "vit_tiny_patch16_224": SMALL_VIT,
    "vit_tiny_r_s16_p8_224": SMALL_VIT,
    "xcit_nano_12_p16_224": {"depth": 2},
}
HEADLESS_TIMM_MODELS = {
    "vit_small_patch14_dinov2": {"img_size": 56, "depth": 2},
    "test_resnet": {"num_classes": 0},
}

TRANSFORMER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = TRANSFORMER | {"image_size": 64, "patch_size": 16}
STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
SWIN = {"image_size": 64, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
TRANSFORMERS_MODELS = {
    "beit": VIT,
    "clip": {"vision_config": VIT},
    "convnext": STAGES,
    "convnextv2": STAGES,
    "deit": VIT | {"architectures": ["DeiTForImageClassificationWithTeacher"]},
    "dinov2": VIT,
    "levit": {
        "image_size": 64,
        "depths": [1] * 3,
        "architectures": ["LevitForImageClassificationWithTeacher"],
    },
    "mobilenet_v2": {"image_size": 64, "depth_multiplier": 0.25},
    "mobilevit": {"image_size": 64},
    "regnet": STAGES | {"groups_width": 8},
    "resnet": STAGES,
    "segformer": STAGES | {"num_attention_heads": [1] * 4},
    "siglip": {"vision_config": VIT},
    "swin": SWIN,
    "vit": VIT,
}


def assert_source_equals_model(model, side):
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.02 * torch.randn_like(parameter)  # some heads and layer scales start at zero
    images = torch.rand(2, 3, side, side)
    output = model((images - 0.5) / 0.25)
    expected = getattr(output, "logits", output)
    method = create("source", model, mean=0.5, std=0.25, precision="fp32", device="cpu")
    assert expected.std() > 0
    assert_close(method(images), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    assert method.model.num_classes == 7 and method.model.has_head


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_source_equals_timm_model(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=7, **TIMM_MODELS[name])
    cfg = model.pretrained_cfg
    default_side = cfg["input_size"][-1] if cfg["fixed_input_size"] else 64
    assert_source_equals_model(model, TIMM_MODELS[name].get("img_size", default_side))


@pytest.mark.parametrize("name", HEADLESS_TIMM_MODELS)
def test_source_rejects_headless_timm_model(name):
    with pytest.raises(InputError, match="no classification head"):
        create("source", timm.create_model(name, **HEADLESS_TIMM_MODELS[name]))


@pytest.mark.parametrize("family", TRANSFORMERS_MODELS)
def test_source_equals_transformers_model(family):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, num_labels=7, **TRANSFORMERS_MODELS[family])
    assert_source_equals_model(transformers.AutoModelForImageClassification.from_config(config), 64)
