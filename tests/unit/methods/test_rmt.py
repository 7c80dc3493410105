import copy

import pytest
import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import InputError, create
from tta_methods.contract import make_random_batches, make_random_source
from tta_methods.ops.augment import cotta_augment
from tta_methods.runtime.generator import Generator


def compute_features_and_logits(network, images):
    feature = network.forward_features((images - 0.5) / 0.5)[:, 0]
    return feature, network.head(feature)


def compute_contrastive_loss(projector, *views):
    vectors = [(i, F.normalize(projector(view[i]), dim=0)) for view in views for i in range(len(view))]
    terms = []
    for a, (sample, anchor) in enumerate(vectors):
        others = [(i, (anchor @ v / 0.1).exp()) for k, (i, v) in enumerate(vectors) if k != a]
        total = sum(score for _, score in others)
        terms.append(-0.5 * sum((score / total).log() for i, score in others if i == sample))
    return sum(terms) / len(terms)


def test_rmt_matches_its_equations(model):
    source = [((image * 255).round() / 255, label) for image, label in make_random_source()]
    method = create("rmt", model, lr=0.01, ema=0.9, source=source, source_batch_size=4, **FP32_CPU)
    order = Generator(1).uniform(8).argsort()
    generator = Generator(1)
    source_images = torch.stack([source[i][0] for i in order])
    labels = order % 4
    student = copy.deepcopy(model)
    teacher = copy.deepcopy(model).requires_grad_(False)
    projector = copy.deepcopy(method.projector)
    optimizer = equations.create_sgd(
        [*equations.get_weights_and_biases(student), *projector.parameters()], 0.01
    )

    prototypes = torch.stack(
        [compute_features_and_logits(teacher, source_images[labels == c])[0].mean(0) for c in range(4)]
    )
    for rate, images in zip((0.005, 0.01), source_images.split(4), strict=True):
        optimizer.param_groups[0]["lr"] = rate
        equations.step_optimizer(
            optimizer,
            equations.symmetric_cross_entropy(
                equations.forward_vit(teacher, images)[0], equations.forward_vit(student, images)[0]
            ).mean(),
        )
        equations.update_ema(teacher.parameters(), student.parameters(), 0.9)

    for images in make_random_batches(3, 3):
        (phi, z) = compute_features_and_logits(student, images)
        t = equations.forward_vit(teacher, images)[0]
        phi_augmented, z_augmented = compute_features_and_logits(student, cotta_augment(images, generator))
        nearest = prototypes[F.cosine_similarity(phi[:, None], prototypes[None], dim=2).argmax(1)]
        indices = (8 * generator.uniform(3)).long()
        loss = (
            0.5 * equations.symmetric_cross_entropy(t, z)
            + 0.5 * equations.symmetric_cross_entropy(t, z_augmented)
        ).mean()
        loss += compute_contrastive_loss(projector, nearest, phi, phi_augmented)
        loss += F.cross_entropy(equations.forward_vit(student, source_images[indices])[0], labels[indices])
        equations.step_optimizer(optimizer, loss)
        equations.update_ema(teacher.parameters(), student.parameters(), 0.9)
        assert_near(method(images), z + t)
        assert_near(method.last_loss, loss)
    equations.assert_same_change(method.model.network, student, model)
    equations.assert_same_change(method.teacher.network, teacher, model)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "needs labelled source images"),
        (iter(make_random_source()), "list or a data set"),
        ([(255 * image, label) for image, label in make_random_source()], r"in \[0, 1\]"),
        ([(image, 10) for image, _ in make_random_source()], "labels must be"),
    ],
)
def test_rmt_rejects_missing_or_invalid_source_data(model, source, message):
    with pytest.raises(InputError, match=message):
        create("rmt", model, source=source)
