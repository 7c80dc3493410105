"""Registers with timm the architectures that the archived checkpoints name."""

import timm

PRETRAINED_CFG = {"input_size": (3, 32, 32), "mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "bicubic"}


@timm.models.register_model
def smallest_vit(
    pretrained=False, pretrained_cfg=None, pretrained_cfg_overlay=None, cache_dir=None, **options
):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2}
    model = timm.models.VisionTransformer(**shape | options)
    model.pretrained_cfg = {"architecture": "smallest_vit", **PRETRAINED_CFG}
    return model


@timm.models.register_model
def smallest_cnn(
    pretrained=False, pretrained_cfg=None, pretrained_cfg_overlay=None, cache_dir=None, **options
):
    shape = {"layers": (1, 1, 1, 1), "channels": (4, 4, 4, 8), "stem_width": 4, "stem_type": "deep"}
    model = timm.models.ResNet(timm.models.resnet.BasicBlock, zero_init_last=False, **shape | options)
    model.pretrained_cfg = {"architecture": "smallest_cnn", **PRETRAINED_CFG}
    return model
