"""Unoptimized reference implementations of the papers' equations. They do not import the package."""

import copy
import math
import re
from functools import partial

import torch

FP32_CPU = {"precision": "fp32", "device": "cpu"}
assert_near = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


def cross_entropy(target, logits):
    return -(target.softmax(-1) * logits.softmax(-1).log()).sum(-1)


def symmetric_cross_entropy(first, second):
    return 0.5 * cross_entropy(first, second) + 0.5 * cross_entropy(second, first)


def entropy(logits):
    return cross_entropy(logits, logits)


def embed_patches(model, images, mask=None, mask_token=None, masked_positions=True):
    """The sequence that enters the first block of the tiny ViT."""
    patches = model.patch_embed((images - 0.5) / 0.5)
    if mask is not None:
        patches = patches * ~mask[..., None] + mask_token * mask[..., None]
    sequence = torch.cat([model.cls_token.expand(len(images), -1, -1), patches], dim=1) + model.pos_embed
    if not masked_positions:
        sequence[:, 1:][mask] = mask_token
    return sequence


def forward_vit(model, images, *masking):
    """Logits, and the patch tokens after the final norm."""
    tokens = model.norm(model.blocks(embed_patches(model, images, *masking)))
    return model.head(tokens[:, 0]), tokens[:, 1:]


def compute_logits(model, images):
    return forward_vit(model, images)[0]


def compute_features(model, images):
    return model.norm(model.blocks(embed_patches(model, images)))[:, 0]


def compute_class_tokens(model, images, prompt=None):
    """Return the class token after each of the two blocks, through the next norm, concatenated."""
    x = embed_patches(model, images)
    if prompt is not None:
        x = torch.cat([x[:, :1], prompt.expand(len(x), -1, -1), x[:, 1:]], dim=1)
    x = model.blocks[0](x)
    return torch.cat([model.blocks[1].norm1(x[:, 0]), model.norm(model.blocks[1](x)[:, 0])], dim=1)


def mask_top_half(scores):
    return scores > scores.median(dim=1, keepdim=True).values


def step_optimizer(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class AdapterBranches(torch.nn.Module):
    """y = W u + b + s₁U₁D₁u + s₂U₂D₂u, starting from the matrices of the adapter `actual`."""

    def __init__(self, layer, actual):
        super().__init__()
        self.layer, self.downs, self.ups = layer, copy.deepcopy(actual.down), copy.deepcopy(actual.up)
        self.scales = (1, 1)

    def forward(self, u):
        return self.layer(u) + sum(self.scales[i] * u @ self.downs[i].T @ self.ups[i].T for i in range(2))


def add_adapter_branches(model, adapted):
    """A copy of `model` with the adapters of `adapted` as explicit branches."""
    model = copy.deepcopy(model)
    for block, adapted_block in zip(model.blocks, adapted.blocks, strict=True):
        for name in ("qkv", "proj"):
            actual = getattr(adapted_block.attn, name).parametrizations.weight[0]
            setattr(block.attn, name, AdapterBranches(getattr(block.attn, name), actual))
    return model


def get_adapter_matrices(model):
    return [p for name, p in model.named_parameters() if re.search(r"\.(up|down)s?\.", name)]


def get_norm_parameters(*modules):
    return [p for module in modules for name, p in module.named_parameters() if "norm" in name]


def get_weights_and_biases(model):
    return [p for name, p in model.named_parameters() if name not in ("cls_token", "pos_embed")]


def create_sgd(parameters, lr, nesterov=True):
    return torch.optim.SGD(parameters, lr=lr, momentum=0.9, nesterov=nesterov)


def update_ema(averages, currents, alpha):
    for average, current in zip(averages, currents, strict=True):
        average.data = alpha * average.data + (1 - alpha) * current.data


def compute_hog(images, patch, cell=8):
    """Pixel by pixel."""
    count, channels, height, width = images.shape
    padded = torch.nn.functional.pad(images, (1, 1, 1, 1), mode="reflect").tolist()
    cells = torch.zeros(count, channels, height // cell, width // cell, 9).numpy()
    for n, c, i, j in torch.ones_like(images).nonzero().tolist():
        neighborhood = [row[j : j + 3] for row in padded[n][c][i : i + 3]]
        gx = sum(w * (neighborhood[d][0] - neighborhood[d][2]) for d, w in enumerate((1, 2, 1)))
        gy = sum(w * (neighborhood[0][d] - neighborhood[2][d]) for d, w in enumerate((1, 2, 1)))
        cells[n, c, i // cell, j // cell, math.floor(9 * math.atan2(gx, gy) / math.pi) % 9] += math.hypot(
            gx, gy
        )
    cells = torch.from_numpy(cells)
    cells = cells / cells.norm(dim=-1, keepdim=True).clamp(min=1e-12)
    side = patch // cell
    patches = [
        cells[:, :, row : row + side, column : column + side].permute(0, 1, 4, 2, 3).flatten(1)
        for row in range(0, height // cell, side)
        for column in range(0, width // cell, side)
    ]
    return torch.stack(patches, dim=1)


def assert_same_change(actual, expected, source, tolerance=2e-3):
    """Compare how two networks moved from `source`, since the weights themselves are nearly equal."""
    for name, start in source.named_parameters():
        expected_change = expected.get_parameter(name) - start
        error = (actual.get_parameter(name) - start - expected_change).norm()
        assert error <= tolerance * expected_change.norm() + 3e-7 * start.norm(), name
