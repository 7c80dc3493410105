import json

from tests.helpers.methods import create_test_method
from tta_methods.contract import make_random_batches
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.runtime.budget import Budget


def test_method_runner_counts_predictions_and_updates_separately():
    runner = MethodRunner(create_test_method("tent"), steps=2)
    first, second, third = make_random_batches(2, 3, 4)
    runner(first)
    runner.predict(second)
    runner.adapt(third)
    assert (runner.image_count, runner.update_count) == (5, 4)


def test_method_runner_only_predicts_while_over_the_time_budget():
    runner = MethodRunner(create_test_method("tent"), time_budget=Budget(allowance=1, credit=-1))
    runner(*make_random_batches(3))
    assert (runner.image_count, runner.update_count, runner.counts["images_not_learnt"]) == (3, 0, 3)


def test_method_runner_state_dict_round_trips_through_json():
    runner, restored = (MethodRunner(create_test_method("tent"), compute_budget=Budget(1)) for _ in range(2))
    for images in make_random_batches(2, 2):
        runner(images)
    restored.load_state_dict(json.loads(json.dumps(runner.state_dict())))
    assert restored.counts == runner.counts and restored.counts["images_not_learnt"] == 2
    assert restored.update_count == 1
    assert restored.compute_budget.credit == runner.compute_budget.credit != 0
