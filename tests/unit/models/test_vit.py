import pytest
import timm
import torch
from torch.testing import assert_close

from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.models.backbones.blocks import compute_attention

SMALL_OPTIONS = {"embed_dim": 48, "depth": 2, "num_heads": 2, "num_classes": 7}
# Name, options, image size and the grid that it gives.
FAMILIES = [
    ("vit_tiny_patch16_224", {"img_size": (32, 64)}, (32, 64), (2, 4)),
    ("vit_tiny_patch16_224", {"dynamic_img_size": True}, (48, 32), (3, 2)),
    ("vit_tiny_patch16_224", {"dynamic_img_size": True, "dynamic_img_pad": True}, (40, 32), (3, 2)),
    ("vit_small_patch32_224", {"img_size": 64}, (64, 64), (2, 2)),
    ("vit_small_patch14_reg4_dinov2", {"img_size": 42}, (42, 42), (3, 3)),
    ("vit_medium_patch16_reg4_gap_256", {"img_size": 32}, (32, 32), (2, 2)),
    ("vit_giant_patch14_dinov2", {"img_size": 28}, (28, 28), (2, 2)),
    ("vit_so400m_patch14_siglip_384", {"img_size": 32}, (32, 32), (2, 2)),
    ("vit_base_patch16_clip_224", {"img_size": 32}, (32, 32), (2, 2)),
    ("vit_base_patch16_xp_224", {"img_size": 32}, (32, 32), (2, 2)),
    ("vit_small_patch16_18x2_224", {"img_size": 32}, (32, 32), (2, 2)),
    ("vit_small_patch16_dinov3", {}, (32, 48), (2, 3)),
    ("vit_relpos_small_patch16_224", {"img_size": 32}, (32, 32), (2, 2)),
    ("vit_tiny_r_s16_p8_224", {"img_size": 64}, (64, 64), (2, 2)),
    ("deit_tiny_distilled_patch16_224", {"img_size": 32}, (32, 32), (2, 2)),
    ("beit_base_patch16_224", {"img_size": 32}, (32, 32), (2, 2)),
    ("eva02_tiny_patch14_224", {"img_size": 28}, (28, 28), (2, 2)),
]


@pytest.mark.parametrize(
    ("name", "options", "size", "grid"), FAMILIES, ids=[family[0] for family in FAMILIES]
)
def test_vit_matches_timm_and_adapts(name, options, size, grid):
    torch.manual_seed(0)
    network = timm.create_model(name, **SMALL_OPTIONS, **options).eval()
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    images = make_random_batches(2, side=64)[0][..., : size[0], : size[1]]
    for method_name, settings in (("tent", {}), ("midea", {"lr": 0.01}), ("adma", {"adapters": True})):
        method = create(method_name, network, mean=0, std=1, precision="fp32", device="cpu", **settings)
        output = method.model(images)
        assert output.grid == grid and output.feature.shape == (2, 48)
        assert_close(output.tokens, network.forward_features(images)[:, network.num_prefix_tokens :])
        first = method(images)
        assert_close(first, network(images))
        assert not torch.equal(method(images), first) and method.skipped_batches == 0
    assert method.mask_token.any()
    assert len(method.model.get_attention_layers()) >= 2


@pytest.mark.parametrize(
    ("name", "options", "size", "grid"), FAMILIES[:10], ids=[f[0] for f in FAMILIES[:10]]
)
def test_get_position_embeddings_cancels_positions_of_masked_patches(name, options, size, grid):
    network = timm.create_model(name, **SMALL_OPTIONS, **options).eval()
    backbone = create("midea", network, mean=0, std=1, precision="fp32", device="cpu").model
    images = make_random_batches(2, side=64)[0][..., : size[0], : size[1]]
    mask = (torch.arange(grid[0] * grid[1]) < 2).expand(2, -1)
    with_positions, without_positions = (
        backbone(images, mask, torch.randn(48) - offset).tokens
        for offset in (0, backbone.get_position_embeddings(images))
    )
    assert_close(without_positions[:, 0], without_positions[:, 1])
    assert not torch.allclose(with_positions[:, 0], with_positions[:, 1], atol=1e-3)


def test_compute_attention_matches_definition_in_bf16():
    query, key, value = torch.randn(3, 2, 3, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = (query[:, :, :4].double() @ key.double().mT / 4).softmax(3) @ value.double()
    assert_close(compute_attention(query[:, :, :4], key, value).double(), expected, atol=0.03, rtol=0)


def test_vit_output_is_independent_of_masked_pixels(model):
    backbone, (images, other) = create("midea", model, device="cpu").model, make_random_batches(2, 2)
    mask, token = torch.zeros(2, 16, dtype=torch.bool), torch.ones(32)
    mask[:, 6] = True
    changed = images.clone()
    changed[..., 8:16, 16:24] = other[..., 8:16, 16:24]
    assert torch.equal(backbone(changed, mask, token).logits, backbone(images, mask, token).logits)
    assert not torch.equal(backbone(changed).logits, backbone(images).logits)
