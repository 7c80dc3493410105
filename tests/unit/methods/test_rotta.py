import math

import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tests.helpers.single_batch_norm import SingleBatchNormNetwork
from tta_methods import create
from tta_methods.contract import make_random_batches


def test_rotta_matches_its_equations(monkeypatch):
    monkeypatch.setattr("tta_methods.methods.rotta.cotta_augment", lambda images, _: images**2)
    student = SingleBatchNormNetwork()
    teacher = SingleBatchNormNetwork()
    memory = []
    image_count = 0
    options = {"memory_size": 5, "update_every": 4, "ema": 0.5, "lr": 0.01, "mean": 0, "std": 1}
    method = create("rotta", student, **options, **FP32_CPU)
    optimizer = torch.optim.Adam(student[0].parameters(), 0.01)

    def forward_in_training(model, x):
        norm = model[0]
        mean = 0.95 * norm.running_mean + 0.05 * x.mean((0, 2, 3))
        variance = 0.95 * norm.running_var + 0.05 * x.var((0, 2, 3), correction=0)
        norm.running_mean = mean.detach()
        norm.running_var = variance.detach()
        return model.forward_with_statistics(x, mean, variance)

    def compute_score(item):
        return 1 / (1 + math.exp(-(image_count - item["arrival_time"]) / 5)) + item["entropy"] / math.log(3)

    for images in make_random_batches(6, 9, 8, 7):
        z = teacher.eval()(images).detach()
        assert_near(method(images), z)
        for image, logits in zip(images, z, strict=True):
            new = {
                "image": image,
                "label": int(logits.argmax()),
                "entropy": float(equations.entropy(logits)),
                "arrival_time": image_count,
            }
            groups = [[item for item in memory if item["label"] == label] for label in range(3)]
            candidates = groups[new["label"]]
            if len(candidates) < 5 / 3:
                largest = [item for group in groups if len(group) == max(map(len, groups)) for item in group]
                candidates = largest if len(memory) == 5 else []
            if not candidates or compute_score(evicted := max(candidates, key=compute_score)) > compute_score(
                new
            ):
                memory = [item for item in memory if not candidates or item is not evicted] + [new]
            image_count += 1
            if image_count % 4 == 0:
                x = torch.stack([item["image"] for item in memory])
                ages = torch.tensor([image_count - item["arrival_time"] for item in memory])
                loss = equations.cross_entropy(
                    forward_in_training(teacher, x).detach(), forward_in_training(student, x**2)
                )
                equations.step_optimizer(optimizer, ((-ages / 5).sigmoid() * loss).mean())
                equations.update_ema(teacher[0].parameters(), student[0].parameters(), 0.5)
    assert len(memory) == 5
    assert_near(method.teacher.network[0].state_dict(), teacher[0].state_dict())
