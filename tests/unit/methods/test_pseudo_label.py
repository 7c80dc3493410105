import copy

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches


def test_pseudo_label_matches_its_equation(model):
    method = create("pseudo_label", model, lr=0.01, **FP32_CPU)
    student = copy.deepcopy(model)
    optimizer = equations.create_sgd(equations.get_norm_parameters(student), 0.01)
    for images in make_random_batches(4, 4, 4):
        z, _ = equations.forward_vit(student, images)
        equations.step_optimizer(optimizer, -z.softmax(1).max(1).values.log().mean())
        assert_near(method(images), z)
    equations.assert_same_change(method.model.network, student, model)
