import gc
import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import tta_methods
from tests.helpers.methods import HIGH_LR_SETTINGS, create_test_method
from tta_methods.contract import create_tiny_vit, make_random_batches
from tta_methods.registry import METHODS, available
from tta_methods.runtime.cuda_graphs import snapshot_host_state

HABITS = {
    "counts": lambda self: setattr(self, "count", self.count + 1),
    "remembers": lambda self: self.memory.append(self.total.clone()),
    "rebinds": lambda self: setattr(self, "total", self.total + 1),
    "counts inside an object": lambda self: vars(self.notes).update(count=self.notes.count + 1),
    "has an optimiser of its own": lambda self: vars(self).setdefault("adam", torch.optim.Adam([self.total])),
    "draws": lambda self: random.random(),
    "draws from torch": lambda self: torch.rand(1),
}


def plug_in(habit, device):
    class Habitual(tta_methods.TTAMethod):
        name = "habitual"

        def setup(self):
            self.count, self.memory = 0, deque(maxlen=2)
            self.notes = SimpleNamespace(count=0)
            self.register_buffer("total", torch.zeros(()))

        def step(self, images):
            habit(self)
            return self.model.logits(images)

    return Habitual(create_test_method("source", device=device).model, tta_methods.Settings(), 1)


@pytest.mark.parametrize("habit", HABITS)
def test_snapshot_host_state_detects_changes(habit):
    method, (images,) = plug_in(HABITS[habit], "cpu"), make_random_batches(2)
    method(images)
    before = snapshot_host_state(method, images.device)
    method(images)
    assert snapshot_host_state(method, images.device) != before


@pytest.mark.parametrize("name", [name for name in available() if not METHODS[name].branches_on_host])
def test_builtin_methods_leave_host_state_unchanged(name):
    method, (images,) = create_test_method(name, precision="bf16"), make_random_batches(2)
    method(images)
    method.last_loss, method.branch_taken, method.logged = None, 0, {}
    before = snapshot_host_state(method, images.device)
    method(images)
    method.last_loss, method.branch_taken, method.logged = None, 0, {}
    assert snapshot_host_state(method, images.device) == before


@pytest.mark.cuda
@pytest.mark.parametrize("habit", [*HABITS, "reads", None])
def test_graph_runner_replays_only_steps_without_side_effects(habit):
    habits = HABITS | {"reads": lambda self: self.total.item(), None: lambda self: self.total.add_(1)}
    method = plug_in(habits[habit], "cuda")
    for images in make_random_batches(*[2] * 5):
        method(images)
    assert len(method._executor.graph_runner) == (habit is None)
    assert method.total == (5 if habit in (None, "rebinds") else 0)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", available())
def test_graph_replay_matches_eager_over_stream(name, precision):
    eager, replayed = (
        create_test_method(name, device="cuda", precision=precision, engine=e) for e in ("eager", "graphs")
    )
    batches = make_random_batches(4, 4, 4, 4, 3, 4, 3, 3, 4)
    batches[3][1, 0, 0, 0] = torch.nan

    def stream(method):
        outputs = [method(images) for images in batches]
        state = method.copy_state()
        outputs += [method.predict(batches[0]) for _ in range(4)]
        skipped = method.skipped_batches
        method.reset()
        outputs += [method(images) for images in batches[:2]]
        method.load_state(state)
        outputs += [method(images) for images in batches[-2:]]
        return outputs, skipped, method.logged, method.state_dict()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_close(stream(replayed), stream(eager), atol=1e-5, rtol=1e-5, equal_nan=True)
    assert len(replayed._executor.graph_runner) >= 3 or replayed.branches_on_host


@pytest.mark.cuda
def test_graph_runner_captures_each_cotta_branch():
    batches = make_random_batches(*[4] * 12)
    source = create_test_method("source", device="cuda", precision="fp32")
    threshold = torch.stack([source(x).softmax(1).amax(1).mean() for x in batches]).quantile(0.5).item()
    eager, replayed = (
        create_test_method("cotta", device="cuda", precision="fp32", engine=e, threshold=threshold)
        for e in ("eager", "graphs")
    )
    for images in batches:
        assert_close(replayed(images), eager(images), atol=1e-3, rtol=0)
    assert len(replayed._executor.graph_runner) == 3


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "precision"), [("midea", "fp32"), ("midea", "bf16"), ("cotta", "bf16"), ("sar", "bf16")]
)
def test_compiled_engine_matches_eager(name, precision):
    settings = {"lr": 1e-3} if name in HIGH_LR_SETTINGS else {}
    eager, compiled = (
        create_test_method(name, create_tiny_vit(), device="cuda", precision=precision, engine=e, **settings)
        for e in ("eager", "compiled")
    )
    batches = make_random_batches(4, 4, 4, 3, 4)
    for _ in range(2):
        for images in batches:
            assert_close(compiled(images), eager(images), atol=1e-3 if precision == "fp32" else 0.3, rtol=0)
        compiled.reset(), eager.reset()
    assert len(compiled._executor.graph_runner) >= 1


@pytest.mark.cuda
def test_graph_replay_uses_constant_memory():
    method, used = create_test_method("midea", device="cuda"), []
    for _ in range(10):
        for images in make_random_batches(*[4] * 20, 3):
            method(images)
        gc.collect()
        used.append(torch.cuda.memory_reserved())
    assert len(set(used[3:])) == 1
