import copy
import math

import pytest
import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import InputError, create
from tta_methods.contract import create_tiny_vit, make_random_batches


def test_rem_matches_its_equations(model):
    method = create("rem", model, margin=0.05, **FP32_CPU)
    student = copy.deepcopy(model)
    optimizer = torch.optim.Adam(equations.get_norm_parameters(student.blocks[0]), 1e-3)
    last = student.blocks[1]
    for images in make_random_batches(4, 4, 4):
        tokens = equations.embed_patches(student, images)
        q, k, _ = last.attn.qkv(last.norm1(student.blocks[0](tokens))).view(4, 17, 3, 2, 16).unbind(2)
        scores = (torch.einsum("bhd,bnhd->bhn", q[:, 0], k) / 4).softmax(2).mean(1)[:, 1:]
        z = []
        for count in (16, 14, 12):
            rows = [[0, *(1 + scores[b].argsort()[:count]).sort().values.tolist()] for b in range(4)]
            visible_tokens = torch.stack([tokens[b, row] for b, row in enumerate(rows)])
            z.append(student.head(student.norm(student.blocks(visible_tokens))[:, 0]))
        loss = 0
        for i, j in ((0, 1), (0, 2), (1, 2)):
            loss += equations.cross_entropy(z[i].detach(), z[j]).mean()
            loss += (
                (equations.entropy(z[i]) - equations.entropy(z[j]).detach() + 0.05 * math.log(10))
                .clamp(min=0)
                .mean()
            )
        equations.step_optimizer(optimizer, loss)
        assert_near(method(images), z[0])
        assert_near(method.last_loss, loss)
    equations.assert_same_change(method.model.network, student, model)


def test_rem_rejects_a_model_without_a_class_token():
    with pytest.raises(InputError, match="class token"):
        create("rem", create_tiny_vit(class_token=False, global_pool="avg"))
