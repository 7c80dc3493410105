"""Small segmenters, and small trees of images and label maps."""

import numpy as np
import torch
from PIL import Image

from tta_methods.data.cityscapes_classes import NAMES, RAW_IDS
from tta_methods.data.segmentation_layouts import ACDC_CONDITIONS

CUSTOM_CLASSES = ["sky", "road", "=car"]
COLORS = np.random.default_rng(0).integers(0, 256, (256, 3), dtype=np.uint8)


def create_tiny_segformer(classes=NAMES):
    """Random, with confident predictions and uneven norms."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[8, 12, 16, 20],
        num_attention_heads=[1, 1, 2, 2],
        sr_ratios=[2, 2, 1, 1],
        decoder_hidden_size=12,
        id2label=dict(enumerate(classes)),
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = SegformerForSemanticSegmentation(config)
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        model.decode_head.batch_norm.momentum = 1  # stored statistics that fit, so that predictions vary
        model(torch.randn(16, 3, 1, 1) + 0.3 * torch.randn(16, 3, 32, 32))
    return model.eval()


def write_segmentation_sample(image_path, map_path, seed, values, size=(96, 54)):
    """Blocks of `values`, each with a distinct color."""
    blocks = np.random.default_rng(seed).choice(values, (3, 4)).astype(np.uint8)
    labels = np.asarray(Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST))
    for path, pixels in ((image_path, COLORS[labels]), (map_path, labels)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def write_acdc(root):
    for number, condition in enumerate(ACDC_CONDITIONS):
        for split, count in (("train", 3), ("val", 1 + (condition == "night"))):
            for frame in range(count):
                stem = f"{condition}/{split}/GOPR047{number}/GOPR047{number}_frame_{frame:06d}"
                paths = root / f"rgb_anon/{stem}_rgb_anon.png", root / f"gt/{stem}_gt_labelTrainIds.png"
                write_segmentation_sample(*paths, [number, frame, count], [*range(19), 255, 255])
                Image.new("RGB", (96, 54), "red").save(root / f"gt/{stem}_gt_labelColor.png")


def write_cityscapes(root):
    for seed, split in enumerate(("train", "val")):
        for frame in range(2):
            stem = f"{split}/ulm/ulm_{frame:06d}_000019"
            paths = root / f"leftImg8bit/{stem}_leftImg8bit.png", root / f"gtFine/{stem}_gtFine_labelIds.png"
            write_segmentation_sample(*paths, [seed, frame], [0, 4, 29, *RAW_IDS])


def write_custom_dataset(root):
    """Domains of different lengths and sizes. The label 3 is to be ignored."""
    for seed, (domain, count, size) in enumerate(
        (("train", 8, (48, 32)), ("day", 3, (96, 64)), ("dusk", 5, (50, 40)))
    ):
        for frame in range(8, 8 + count):
            paths = root / domain / f"images/{frame}.png", root / domain / f"labels/{frame}.png"
            write_segmentation_sample(*paths, [seed, frame], [0, 1, 2, 3], size)
    (root / "classes.txt").write_text("\n".join([*CUSTOM_CLASSES, "void"]))
