"""A user's project: a wrapped ViT, its transform, a Lightning checkpoint and the builder that loads it."""

import importlib.util

import numpy as np
import torch
from PIL import Image

CLASSES = ["ant", "bee", "fly"]
MODEL_FILE = """
from pathlib import Path

import torch
from timm.models import VisionTransformer
from torch import nn
from torchvision import transforms


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = VisionTransformer(32, 8, num_classes=0, embed_dim=24, depth=2, num_heads=2)
        self.head = nn.Sequential(nn.Linear(24, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 3))

    def forward(self, images):
        return self.head(self.encoder(images))


TRANSFORM = transforms.Compose([
    transforms.Lambda(lambda image: image.convert("RGB")),
    transforms.Resize(40, transforms.InterpolationMode.BICUBIC),
    transforms.CenterCrop(32),
    transforms.ToTensor(),
    transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.25, 0.3]),
])


def build_model():
    weights = torch.load(Path(__file__).with_name("last.ckpt"))["state_dict"]
    model = Net()
    model.load_state_dict({key[4:]: weights[key] for key in weights if key.startswith("net.")})
    return model, TRANSFORM


def build_untrained_model():
    return Net(), TRANSFORM
"""


def make_photo(seed, width=150, height=110):
    """Return an image with smooth colors and fine noise."""
    generator = np.random.default_rng(seed)
    colors = Image.fromarray(generator.integers(20, 236, (3, 3, 3), np.uint8)).resize((width, height))
    noise = generator.integers(-20, 20, (height, width, 3))
    return Image.fromarray((np.asarray(colors) + noise).clip(0, 255).astype(np.uint8))


def write_project(directory, images_per_class=8):
    """Write my_model.py, last.ckpt and images/CLASS/*.png. Return the model, the transform and the paths."""
    (directory / "my_model.py").write_text(MODEL_FILE)
    spec = importlib.util.spec_from_file_location("my_model", directory / "my_model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    paths = [
        directory / "images" / name / f"{index}.png" for name in CLASSES for index in range(images_per_class)
    ]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        make_photo(seed, *[(190, 150), (140, 171), (32, 32)][seed % 3]).save(path, compress_level=0)
    torch.manual_seed(0)
    model = module.Net().eval()
    with torch.no_grad():  # Standardize the logits, so that the predictions vary with the image.
        logits = model(torch.stack([module.TRANSFORM(Image.open(path)) for path in paths]))
        model.head[-1].bias.sub_(logits.mean(0)).div_(logits.std(0))
        model.head[-1].weight.div_(logits.std(0)[:, None])
    weights = {f"net.{key}": tensor for key, tensor in model.state_dict().items()}
    checkpoint = {
        "state_dict": weights | {"criterion.weight": torch.ones(3)},
        "pytorch-lightning_version": "2.5.0",
    }
    torch.save(checkpoint, directory / "last.ckpt")
    return model, module.TRANSFORM, paths
