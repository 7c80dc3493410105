"""Architectures that are smaller than timm's own for tests. A process of its own gets them as a plug-in."""

import timm

default_cfgs = timm.models.generate_default_cfgs({"two_block_vit": {"classifier": "head"}})


@timm.models.register_model
def two_block_vit(
    pretrained=False, pretrained_cfg=None, pretrained_cfg_overlay=None, cache_dir=None, **options
):
    shape = {"img_size": 32, "patch_size": 16, "embed_dim": 32, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
    model = timm.models.VisionTransformer(**shape | options)
    model.pretrained_cfg = {
        "architecture": "two_block_vit",
        "input_size": (3, 32, 32),
        "interpolation": "bicubic",
    }
    model.pretrained_cfg |= {"mean": [0.5] * 3, "std": [0.5] * 3}
    return model


def create_small_cnn(classes=10):
    shape = {"channels": (8, 8, 8, 16), "stem_width": 4, "block": timm.models.resnet.BasicBlock}
    return timm.create_model("test_resnet", num_classes=classes, **shape).eval()


# Settings under which a step is quick, and a few small batches reach every part of it.
FAST_SETTINGS = {
    "adacontrast": {"queue_length": 8, "warm_up_images": 4, "neighbours": 2},
    "cotta": {"views": 2},
    "deyo": {"entropy_margin": 1.0, "drop_margin": 0},
    "dpcore": {"first_steps": 2, "threshold": 1.0},
    "foa": {"population": 2, "prompts": 1},
    "lame": {"iterations": 3},
    "memo": {"views": 1},
    "rotta": {"memory_size": 4, "update_every": 3},
    "svdp": {"scales": []},
    "tpt": {"views": 2, "selection_p": 1},
    "vte": {"views": 2},
    "zero": {"views": 2},
    "vida": {"views": 2, "high_rank": 4},
}
