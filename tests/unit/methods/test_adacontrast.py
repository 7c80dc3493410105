import copy

import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.augment import moco_augment, random_flip
from tta_methods.runtime.generator import Generator


def test_adacontrast_matches_its_equations(model):
    options = {"queue_length": 8, "warm_up_images": 6, "neighbours": 3, "lr": 1e-3, "ema": 0.5}
    method = create("adacontrast", model, **options, **FP32_CPU)
    generator = Generator(1)
    student = copy.deepcopy(model)
    teacher = copy.deepcopy(model)
    bank = []
    queue = list(zip(method.queue["features"].clone(), method.queue["labels"].clone(), strict=True))
    optimizer = torch.optim.SGD(
        equations.get_weights_and_biases(student), 1e-3, 0.9, weight_decay=1e-4, nesterov=True
    )
    for images in make_random_batches(6, 6, 5):
        weak = random_flip(images, generator)
        first = moco_augment(images, generator)
        second = moco_augment(images, generator)
        labels = equations.compute_logits(student, weak).argmax(1)
        for n, phi in enumerate(equations.compute_features(student, weak)) if bank else ():
            nearest = sorted(bank, key=lambda item, phi=phi: -F.cosine_similarity(phi, item[0], dim=0))[:3]
            labels[n] = sum(p for _, p in nearest).argmax()
        equations.update_ema(
            equations.get_weights_and_biases(teacher), equations.get_weights_and_biases(student), 0.5
        )
        phi = equations.compute_features(student, first)
        keys = F.normalize(equations.compute_features(teacher, second)).detach()
        z = student.head(phi)
        instance = 0
        for q, k, label in zip(F.normalize(phi), keys, labels, strict=True):
            scores = torch.stack([q @ k, *(q @ key for key, other in queue if other != label)]) / 0.07
            instance -= scores.log_softmax(0)[0] / len(images)
        mean = z.softmax(1).mean(0)
        equations.step_optimizer(
            optimizer, F.cross_entropy(z, labels) + instance + (mean * (mean + 1e-8).log()).sum()
        )
        queue = [*queue, *zip(keys, labels, strict=True)][-8:]
        bank = [
            *bank,
            *zip(
                equations.compute_features(teacher, weak),
                equations.compute_logits(teacher, weak).softmax(1),
                strict=True,
            ),
        ][-8:]
        assert_near(method(images), equations.compute_logits(student, images), atol=1e-3)
    equations.assert_same_change(method.model.network, student, model)
