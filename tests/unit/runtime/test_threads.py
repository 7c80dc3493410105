"""Thread safety, on a CPU with mocked CUDA calls. test_cuda.py has the same cases on a GPU."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch

from tests.helpers.images import make_image
from tta_methods import InputError, Predictor, create
from tta_methods.contract import create_tiny_vit, make_random_batches
from tta_methods.runtime.device import Runtime

OPTIONS = {"device": "cpu", "precision": "fp32"}
TIMEOUT_SECONDS = 30


def call_in_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.fixture
def mock_cuda(monkeypatch):
    monkeypatch.setattr(Runtime, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())


@pytest.fixture
def capture_events(mock_cuda, monkeypatch):
    """Enable graph capture, and return a list of its `("begin" | "end", thread)` events."""
    events = []

    @contextmanager
    def capture_graph(*_, **__):
        events.append(("begin", threading.current_thread()))
        time.sleep(0.1)  # long enough for a concurrent capture to begin
        yield
        events.append(("end", threading.current_thread()))

    monkeypatch.setattr(Runtime, "uses_cuda_graphs", True)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    for name in ("Stream", "graph_pool_handle", "CUDAGraph", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    return events


def test_predictor_runs_device_work_on_one_thread(mock_cuda, balanced_checkpoint, tmp_path, monkeypatch):
    predictor, threads = Predictor(balanced_checkpoint, "tent", guard=False, **OPTIONS), []
    for name in ("forward_and_adapt", "predict", "copy_state", "load_state", "export"):

        def record_thread(*args, original=getattr(predictor.method, name), **kwargs):  # noqa: B008
            threads.append(threading.current_thread())
            return original(*args, **kwargs)

        monkeypatch.setattr(predictor.method, name, record_thread)
    for _ in range(3):
        call_in_new_thread(predictor, make_image(0))
    call_in_new_thread(predictor.save, tmp_path / "state.safetensors")
    call_in_new_thread(predictor.export, tmp_path / "model.safetensors")
    call_in_new_thread(predictor.reset)
    assert len(threads) >= 6 and len(set(threads)) == 1


def test_device_thread_propagates_errors_and_releases_the_predictor(mock_cuda, balanced_checkpoint, tmp_path):
    predictor = Predictor(balanced_checkpoint, "tent", **OPTIONS)
    with pytest.raises(InputError):
        predictor.export(balanced_checkpoint)
    assert predictor(make_image(0)) == Predictor(balanced_checkpoint, "tent", **OPTIONS)(make_image(0))
    reference = weakref.ref(predictor)
    del predictor
    gc.collect()
    assert reference() is None


def test_graph_runner_captures_only_after_eager_step_on_same_thread(capture_events):
    method, (images,) = create("source", create_tiny_vit(), **OPTIONS), make_random_batches(2)
    for _ in range(4):
        call_in_new_thread(method, images)
    assert capture_events == []
    method(images), method(images)
    assert capture_events == [(event, threading.current_thread()) for event in ("begin", "end")]


def test_graph_runners_capture_one_graph_at_a_time(capture_events):
    methods, (images,) = (
        [create("source", create_tiny_vit(), **OPTIONS) for _ in range(2)],
        make_random_batches(2),
    )
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    for method in methods:
        method(images), method(images)

    def run_steps(method):
        barrier.wait()
        method(images), method(images)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_steps, methods))
    assert [event for event, _ in capture_events] == ["begin", "end", "begin", "end"]


def test_full_precision_restores_tf32_after_overlapping_steps(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    first, second = (Runtime.resolve("cpu", "fp32").use_full_precision() for _ in range(2))
    with ThreadPoolExecutor(1) as other_thread:
        with first:
            other_thread.submit(second.__enter__).result()
        tf32_during_second_step = torch.backends.cudnn.allow_tf32
        other_thread.submit(second.__exit__, None, None, None).result()
    assert (tf32_during_second_step, torch.backends.cudnn.allow_tf32) == (False, True)
