import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

from tta_methods import available, create, register
from tta_methods.contract import make_random_batches
from tta_methods.methods.source import Source
from tta_methods.methods.tent import Tent
from tta_methods.registry import METHODS
from tta_methods.runtime.bf16_copies import has_bf16_copy
from tta_methods.runtime.step_executor import resolve_fast_paths


def create_subclass(parent, model, members, **settings):
    register("subclass")(type("Subclass", (parent,), members))
    return create("subclass", model, device="cpu", **settings)


def has_cached_weights(method):
    return any(map(has_bf16_copy, method.parameters()))


@pytest.mark.parametrize("name", available())
def test_empty_subclass_keeps_fast_paths(name):
    parent = METHODS[name]
    assert resolve_fast_paths(type("Subclass", (parent,), {"name": "subclass"})) == resolve_fast_paths(parent)


@pytest.mark.parametrize("name", ["midea", "keel"])
def test_empty_subclass_matches_parent_in_bf16(name, model, isolated_registry):
    parent = create(name, model, device="cpu", precision="bf16")
    subclass = create_subclass(METHODS[name], model, {}, precision="bf16")
    assert has_cached_weights(parent) and has_cached_weights(subclass)
    for images in make_random_batches(4, 4):
        assert_close(subclass(images), parent(images), rtol=0, atol=0)
        assert_close(subclass.predict(images), parent.predict(images), rtol=0, atol=0)


def test_empty_source_subclass_supports_torchscript(isolated_registry):
    (images,) = make_random_batches(2)
    model = torch.jit.script(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(images[0].numel(), 5)))
    assert_close(create_subclass(Source, model, {}, mean=0, std=1, precision="fp32")(images), model(images))


def test_predict_uses_overridden_step(model, isolated_registry):
    members = {"step": lambda self, images: -Tent.step(self, images)}
    method = create_subclass(Tent, model, members, precision="fp32")
    (images,) = make_random_batches(4)
    assert_close(method.predict(images), method(images))


@pytest.mark.parametrize("is_declared", [False, True])
def test_subclass_with_code_caches_weights_only_if_declared(is_declared, model, isolated_registry):
    members = {"setup": lambda self: Tent.setup(self)}
    if is_declared:
        members["writes_only_through_ops"] = True
    assert has_cached_weights(create_subclass(Tent, model, members, precision="bf16")) == is_declared


def test_executor_holds_no_reference_to_method(model):
    method = create("tent", model)
    method(make_random_batches(4)[0])
    executor, reference = method._executor, weakref.ref(method)
    del method
    gc.collect()
    assert reference() is None and executor.batch_size == 4
