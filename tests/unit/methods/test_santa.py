import copy

import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches, make_random_source
from tta_methods.ops.augment import cotta_augment
from tta_methods.runtime.generator import Generator


def test_santa_matches_its_equations(model):
    method = create("santa", model, source=make_random_source(), **FP32_CPU)
    student = copy.deepcopy(model)
    generator = Generator(1)
    project = copy.deepcopy(method.projector)
    optimizer = equations.create_sgd([*equations.get_norm_parameters(student), *project.parameters()], 0.01)
    features = equations.compute_features(
        model, torch.stack([image for image, _ in make_random_source()])
    ).detach()
    prototypes = (features[:4] + features[4:]) / 2
    for images in make_random_batches(6, 6, 5):
        n = len(images)
        phi = equations.compute_features(student, images)
        augmented = equations.compute_features(student, cotta_augment(images, generator))
        z = student.head(phi)
        a = equations.compute_logits(model, images).softmax(1).detach()
        anchoring = -((z.softmax(1) + student.head(augmented).softmax(1)) * a.log()).sum(1).mean() / 2
        nearest = prototypes[F.cosine_similarity(phi[:, None], prototypes, dim=2).argmax(1)]
        v = F.normalize(project(torch.cat([nearest, phi, augmented])))
        e = (v @ v.T / 0.1).exp() * (1 - torch.eye(3 * n))
        contrast = -sum(
            (e[i, (i + k) % (3 * n)] / e[i].sum()).log() for i in range(3 * n) for k in (n, 2 * n)
        )
        assert_near(method(images), z)
        equations.step_optimizer(optimizer, anchoring + contrast / (6 * n))
    equations.assert_same_change(method.model.network, student, model)
