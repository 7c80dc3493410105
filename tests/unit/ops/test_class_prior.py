import pytest
import torch

from tests.helpers.equations import FP32_CPU
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.class_prior import ClassImbalanceGate


@pytest.mark.parametrize("seed", range(5))
def test_gate_closes_while_predictions_are_imbalanced(model, seed):
    backbone = create("source", model).model
    generator = torch.Generator().manual_seed(seed)
    classes = backbone.num_classes
    outcomes = []
    gate = ClassImbalanceGate(backbone, 0.045)
    marginal = [1 / classes] * classes
    for bias in [0] * 10 + [9] * 10 + [0] * 30:
        logits = torch.randn(int(torch.randint(4, 9, (), generator=generator)), classes, generator=generator)
        logits[:, 1] += bias
        predictions = logits.argmax(1).tolist()
        decay = (39 / 40) ** len(logits)
        marginal = [
            decay * old + (1 - decay) * predictions.count(c) / len(predictions)
            for c, old in enumerate(marginal)
        ]
        outcomes.append(bool(gate(logits)))
        assert outcomes[-1] == (sum((probability - 1 / classes) ** 2 for probability in marginal) < 0.045)
        assert gate.counts == {"held_batches": int(not outcomes[-1])}
    assert outcomes[0] and not outcomes[19] and any(outcomes[20:])


@pytest.mark.parametrize("name", ["midea", "adma"])
def test_gate_skips_updates_on_collapse_and_ignores_predict(name, model):
    model.head.bias.data[2] = 50
    gated, ungated = (
        create(name, model, lr=0.01, max_class_imbalance=limit, **FP32_CPU) for limit in (0.045, 1)
    )
    (images,) = make_random_batches(32)
    gated.predict(images)
    assert gated.counts == {"held_batches": 0}
    gated(images), ungated(images)
    assert ungated.mask_token.any() and not gated.mask_token.any()
    assert (gated.counts, ungated.counts) == ({"held_batches": 1}, {})
    ungated.load_state(gated.copy_state()), gated.load_state(ungated.copy_state())
    assert gated.counts == {"held_batches": 0} and not ungated.mask_token.any()
