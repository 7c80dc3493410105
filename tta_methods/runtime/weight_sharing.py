"""Copy-on-write sharing of equal CPU tensors among all the methods of a process.

A method holds several copies of its weights: the network, the reset snapshot, a teacher or source copy, and
the guard's source model. Its optimizer holds zeros of the same shapes. Equal tensors become lazy clones of
one pooled tensor, and torch gives a lazy clone its own memory before any write, so sharing changes no result.

Tensors on a GPU are not shared, because a CUDA graph keeps reading the addresses that it captured.
"""

import threading
from collections.abc import Hashable, Iterator
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from tta_methods.runtime.bf16_copies import get_bf16_copy
from tta_methods.runtime.memory import trim_heap

MIN_SHARED_BYTES = 512
KEY_SAMPLE_COUNT = 256  # elements of a tensor in its pool key

_pool: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
_pool_lock = threading.Lock()


class SharedWeights:
    """Shares the tensors of the unadapted `nn.Module`s in `modules`, and keeps their pool entries alive."""

    def __init__(self, *modules: object) -> None:
        self._modules = [module for module in modules if isinstance(module, nn.Module)]
        self._pooled_tensors: dict[int, Tensor] = {}  # by id
        self._share_tensors(extend_pool=True)

    def refresh(self) -> None:
        """Share again the tensors that a reset or a loaded state has overwritten with pooled values."""
        self._share_tensors(extend_pool=False)

    def _share_tensors(self, extend_pool: bool) -> None:
        with _pool_lock, torch.inference_mode(False):
            for tensor in filter(_is_shareable, self._iterate_tensors()):
                key = _compute_key(tensor)
                pooled = _pool.get(key)
                if pooled is None and extend_pool:
                    pooled = _pool[key] = tensor.detach().clone()
                if pooled is not None and _view_bits(pooled).equal(_view_bits(tensor)):
                    self._pooled_tensors[id(pooled)] = pooled
                    tensor.data = torch._lazy_clone(pooled)
        trim_heap()

    def _iterate_tensors(self) -> Iterator[Tensor]:
        for root in self._modules:
            yield from root.parameters()
            yield from map(get_bf16_copy, root.parameters())
            yield from root.buffers()
            for module in root.modules():
                yield from getattr(module, "_initial_state", {}).get("tensors", {}).values()  # of a TTAMethod


def _is_shareable(tensor: Tensor) -> bool:
    """Only the sole user of a storage qualifies: giving it another would disconnect it from its views."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and tensor.is_contiguous()
        and MIN_SHARED_BYTES <= tensor.nbytes == (storage := tensor.untyped_storage()).nbytes()
        and torch._C._storage_Use_Count(storage._cdata) <= 2  # `tensor` and `storage`
    )


def _view_bits(tensor: Tensor) -> Tensor:
    """Return `tensor` as a vector of integers, which tell -0.0 from 0.0 and compare NaN as equal."""
    integer_types = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(-1).view(integer_types[tensor.element_size()])


def _compute_key(tensor: Tensor) -> Hashable:
    stride = tensor.numel() // KEY_SAMPLE_COUNT | 1
    return tensor.shape, tensor.dtype, _view_bits(tensor)[::stride].clone().numpy().tobytes()
