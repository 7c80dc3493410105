from collections import Counter

import pytest
import timm
import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import create_tiny_vit, make_random_batches


class ViTReference:
    group_size, gamma = 32, 4

    def __init__(self):
        self.model = create_tiny_vit(depth=3)
        self.blocks = list(self.model.blocks)

    def embed(self, images):
        return equations.embed_patches(self.model, images)

    def classify(self, x):
        return self.model.head(self.model.norm(x)[:, 0])


class ResNetReference:
    """Its feature maps are kept channels-last between the blocks. Two of them have two channel groups."""

    group_size, gamma = 32, 2.5

    def __init__(self):
        torch.manual_seed(0)
        model = timm.models.ResNet(
            timm.models.resnet.BasicBlock, (1, 1, 1), 10, channels=(32, 64, 64), zero_init_last=False
        )
        self.model = model.eval()
        model.maxpool = torch.nn.Identity()
        model.fc.weight.data *= 20
        self.blocks = [
            lambda x, layer=layer: layer(x.movedim(-1, 1)).movedim(1, -1)
            for layer in (model.layer1, model.layer2, model.layer3)
        ]
        model.layer4 = torch.nn.Identity()

    def embed(self, images):
        return self.model.bn1(self.model.conv1(2 * images - 1)).relu().movedim(1, -1)

    def classify(self, x):
        return self.model.fc(x.mean((1, 2)))


def compute_block_outputs(network, images):
    x = network.embed(images)
    return [x := block(x) for block in network.blocks]


def compute_covariance(rows, group_size):
    blocks = [group.T.cov() for group in rows.split(group_size, 1)]
    return torch.block_diag(*blocks) + 1e-5 * torch.eye(rows.shape[1])


def compute_power(matrix, exponent):
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix.double())
    return (eigenvectors @ eigenvalues.clamp(min=1e-5).pow(exponent).diag() @ eigenvectors.T).float()


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize("network_class", [ViTReference, ResNetReference])
@torch.no_grad()
def test_pea_matches_its_equations(network_class, augment):
    network, is_vit = network_class(), network_class is ViTReference
    source_images, *batches = make_random_batches(12, 8, 8, 8, 8, 8, 8)
    batches[3] = 0.5 + 0.05 * (batches[3] - 0.5)
    threshold = 0.02 if is_vit else 0.2
    method = create(
        "pea",
        network.model,
        augment=augment,
        entropy_threshold=threshold,
        source=[(image, 0) for image in source_images],
        source_batch_size=5,
        mean=0.5,
        std=0.5,
        **FP32_CPU,
    )
    sources = [x.flatten(0, -2) for x in compute_block_outputs(network, source_images)]
    states, entropy_ema, events = {}, None, Counter()

    def align(index, x, w):
        rows, source = x.flatten(0, -2), sources[index]
        m, s, g = rows.mean(0), compute_covariance(rows, network.group_size), 0
        if index in states:
            old_m, old_s, g = states[index]
            e = (m - old_m).abs().mean()
            g = 0.2 * e + 0.8 * g
            is_jump = bool(e > network.gamma * g and g > 1e-6)
            events["jump" if is_jump else "average"] += 1
            if not is_jump:
                m, s = 0.98 * old_m + 0.02 * m, 0.98 * old_s + 0.02 * s
        states[index] = m, s, g
        root = compute_power(compute_covariance(source, network.group_size), 0.5)
        return x + w * ((x - m) @ compute_power(s, -0.5) @ root + source.mean(0) - x)

    for images in batches:
        crop = F.interpolate(images[..., 1:30, 1:30], 32, mode="bilinear")
        views = [images, crop, images.flip(3)] if augment else [images]
        d = torch.zeros(3)
        for index, x in enumerate(compute_block_outputs(network, torch.cat(views))):
            rows, source = x[:, 0] if is_vit else x.flatten(0, -2), sources[index]
            d[index] = (source.mean(0) - rows.mean(0)).norm() + (source.var(0) - rows.var(0)).norm()
        weights = (d - d.min()) / (d.max() - d.min())
        outputs = []
        for view in views if is_vit else [torch.cat(views)]:
            x = network.embed(view)
            for index, (block, w) in enumerate(zip(network.blocks, weights, strict=True)):
                x = block(x) if w < 1e-3 else align(index, block(x), w)
            outputs += network.classify(x).split(len(images))
        logits = sum(outputs) / len(views)
        assert_near(method(images), logits, atol=5e-3)
        h = equations.entropy(logits).mean()
        if entropy_ema is not None and h > entropy_ema + threshold:
            states.clear()
            entropy_ema = None
            events["spike"] += 1
        entropy_ema = h if entropy_ema is None else 0.2 * h + 0.8 * entropy_ema
    assert events["jump"] and events["average"] and (events["spike"] or not is_vit)
