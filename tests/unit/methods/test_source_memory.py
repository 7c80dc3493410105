"""The memory that a method needs for its source data does not grow with the number of images."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers.equations import FP32_CPU
from tta_methods import create
from tta_methods.contract import make_random_source
from tta_methods.runtime.source_data import SourceData

BATCH_SIZE = 4


class StorageTracker(TorchDispatchMode):
    """Track the storage of every tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            self.storages[StorageWeakRef(storage)] = storage.nbytes()
        return result

    def count_live_bytes(self):
        return sum(size for reference, size in self.storages.items() if not reference.expired())


@pytest.mark.parametrize("name", ["foa", "dpcore", "pea", "actmad", "actmad_vit", "eata", "santa", "vida"])
def test_learn_from_source_uses_constant_memory(name, model, monkeypatch):
    method = create(name, model, source=make_random_source(), **FP32_CPU)
    tracker = StorageTracker()
    live_bytes = []
    get_batches = SourceData.batches

    def get_tracked_batches(source, limit):
        for batch in get_batches(source, limit):
            live_bytes.append(tracker.count_live_bytes())
            yield batch

    monkeypatch.setattr(SourceData, "batches", get_tracked_batches)
    pairs = [make_random_source()[0]] * 6 * BATCH_SIZE
    with tracker:
        method.learn_from_source(SourceData(pairs, model.num_classes, BATCH_SIZE, 0, torch.device("cpu")))
    assert len(live_bytes) == 6 and live_bytes[-1] <= live_bytes[2]
