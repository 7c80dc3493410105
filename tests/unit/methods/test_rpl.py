import copy

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches


def test_rpl_matches_its_equations(model):
    method = create("rpl", model, lr=0.01, **FP32_CPU)
    student = copy.deepcopy(model)
    optimizer = equations.create_sgd(equations.get_norm_parameters(student), 0.01)
    for images in make_random_batches(6, 6, 5):
        z = equations.compute_logits(student, images)
        equations.step_optimizer(
            optimizer, ((1 - z.softmax(1)[range(len(z)), z.argmax(1)] ** 0.8) / 0.8).mean()
        )
        assert_near(method(images), z)
    equations.assert_same_change(method.model.network, student, model)
