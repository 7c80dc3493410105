"""A reference conversion of other libraries' ViTs to timm, independent of the package's."""

import re

import torch

# A pattern for timm's parameter names, and one for those of transformers or torchvision.
NAME_PATTERNS = {
    "cls_token": "cls_token|class_token",
    "pos_embed": "pos",
    "patch_embed": "projection|conv_proj",
    "norm1": "before|ln_1",
    "norm2": "after|ln_2",
    "qkv": "q_proj|in_proj",
    "attn.proj": "o_proj|out_proj",
    "mlp": "mlp",
    "^norm": r"(layernorm|ln)\.",
    "head": "classifier|head",
}


def copy_weights_to_timm(model, timm_model):
    """Once query, key and value are concatenated, both libraries list matching tensors in timm's order."""
    weights = dict(model.named_parameters())
    for name in [name for name in weights if "q_proj" in name]:
        key, value = (weights.pop(name.replace("q_", prefix)) for prefix in ("k_", "v_"))
        weights[name] = torch.cat([weights[name], key, value])
    for timm_pattern, source_pattern in NAME_PATTERNS.items():
        targets = [tensor for name, tensor in timm_model.named_parameters() if re.search(timm_pattern, name)]
        sources = [tensor for name, tensor in weights.items() if re.search(source_pattern, name)]
        for target, source in zip(targets, sources, strict=True):
            target.data = source.detach().clone()
    return timm_model.eval()
