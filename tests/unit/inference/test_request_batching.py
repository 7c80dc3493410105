import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.helpers.images import make_image, make_noise
from tta_methods import InputError, Predictor
from tta_methods.inference import request_batching
from tta_methods.inference.request_batching import RequestBatcher
from tta_methods.runtime.threads import SerialExecutor

TIMEOUT_SECONDS = 60
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def enqueue_calls(batcher, calls):
    """Queue `calls` in order while the executor is locked, and return their completed futures."""
    futures = []
    with ThreadPoolExecutor(len(calls)) as pool, batcher._executor._lock:
        for call in calls:
            futures.append(pool.submit(call))
            wait_until(lambda: len(batcher._queue) + sum(future.done() for future in futures) == len(futures))
    return futures


def make_call(batcher, process_batch, payload, size=1, key=True):
    def submit_request():
        with batcher.track_call() as is_concurrent:
            return batcher.submit_request(process_batch, payload, size, key, is_concurrent)

    return submit_request


def record_batch_sizes(predictor):
    batch_sizes = []
    predictor.method.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return batch_sizes


def test_batcher_merges_equal_keys_up_to_the_batch_size():
    batcher, batches = RequestBatcher(SerialExecutor(False), 4), []

    def process_batch(payloads):
        batches.append("".join(payloads))
        return [payload.upper() for payload in payloads]

    requests = [("a", 1, True), ("b", 1, None), ("c", 2, True), ("d", 1, False), ("e", 2, True)]
    requests += [("f", 1, None), ("g", 1, True), ("h", 9, False), ("i", 1, False)]
    futures = enqueue_calls(batcher, [make_call(batcher, process_batch, *request) for request in requests])
    assert "".join(future.result() for future in futures) == "ABCDEFGHI"
    assert batches == ["acg", "b", "di", "e", "f", "h"]


@pytest.mark.parametrize("invalid_index", [0, 1])
def test_batcher_raises_an_error_only_in_its_own_caller(invalid_index):
    batcher, divisors = RequestBatcher(SerialExecutor(False), 4), [1, 2]
    divisors.insert(invalid_index, 0)
    calls = [make_call(batcher, lambda values: [4 / value for value in values], value) for value in divisors]
    futures = enqueue_calls(batcher, calls)
    assert isinstance(futures.pop(invalid_index).exception(), ZeroDivisionError)
    assert [future.result() for future in futures] == [4, 2]


def test_batcher_serves_the_followers_of_an_interrupted_leader():
    batcher, batches = RequestBatcher(SerialExecutor(False), 4), []

    def process_batch(payloads):
        batches.append(payloads)
        if len(batches) == 1:
            raise KeyboardInterrupt
        return payloads

    leader, *followers = enqueue_calls(batcher, [make_call(batcher, process_batch, name) for name in "abc"])
    assert isinstance(leader.exception(), KeyboardInterrupt)
    assert [future.result() for future in followers] == batches[1] == ["b", "c"]
    assert not batcher._queue and not batcher._active_calls


def test_batcher_delays_only_a_concurrent_call(monkeypatch):
    monkeypatch.setattr(request_batching, "FILL_TIMEOUT_FRACTION", 1000 * TIMEOUT_SECONDS)
    batcher, batches = RequestBatcher(SerialExecutor(False), 4), []

    def process_batch(payloads):
        batches.append("".join(payloads))
        time.sleep(0.001)
        return payloads

    calls = {name: make_call(batcher, process_batch, name) for name in "abcde"}
    enqueue_calls(batcher, [calls["a"], calls["b"]])
    with ThreadPoolExecutor(1) as pool, batcher.track_call():
        delayed = pool.submit(calls["c"])
        wait_until(lambda: batcher._queue)
        time.sleep(0.02)
        calls["d"]()
    start_time = time.monotonic()
    calls["e"]()
    assert time.monotonic() - start_time < TIMEOUT_SECONDS / 2
    assert delayed.result() == "c" and batches == ["ab", "cd", "e"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["keel", "tent"])
def test_predictor_batches_waiting_calls_like_a_list(balanced_checkpoint, method, device):
    batched, reference = (
        Predictor(balanced_checkpoint, method, batch_size=4, device=device, precision="fp32")
        for _ in range(2)
    )
    images = [make_image(0), make_noise(1, 90, 40, 3), make_image(2), make_image(3)]
    golden_image, batch_sizes = make_image(4), record_batch_sizes(batched)
    calls = [
        lambda: batched(images[0]),
        lambda: batched(b"not an image"),
        lambda: batched(golden_image, adapt=False),
        lambda: batched(images[1:3], adapt=True),
        lambda: batched(images[3]),
    ]
    first, invalid, golden, pair, last = enqueue_calls(batched._batcher, calls)
    actual = [first.result(), *pair.result(), last.result(), golden.result()]
    expected = [*reference(images), reference(golden_image, adapt=False)]
    assert isinstance(invalid.exception(), InputError) and batch_sizes == [4]
    np.testing.assert_allclose(
        [item.probabilities for item in actual], [item.probabilities for item in expected], atol=1e-5
    )
    assert batched.get_metrics().window_image_count == 4 and batched.status().images == 5


def test_predictor_isolates_an_image_that_the_model_rejects():
    class Classifier(torch.nn.Linear):
        def forward(self, images):
            if (images.flatten(1).amin(1) == 1).any() and is_armed:
                raise RuntimeError("saturated image")
            return super().forward(images.mean((2, 3)))

    is_armed = False
    predictor = Predictor(Classifier(3, 4), image_size=8, mean=0, std=1, device="cpu")
    is_armed, images = True, [make_image(0), np.full((8, 8, 3), 255, np.uint8), make_image(1)]
    futures = enqueue_calls(predictor._batcher, [lambda image=image: predictor(image) for image in images])
    assert [future.exception() is None for future in futures] == [True, False, True]
    assert predictor.status().images == predictor.status().update_count == 2


@pytest.mark.parametrize("device", DEVICES)
def test_predictor_returns_each_thread_its_own_predictions(balanced_checkpoint, device):
    predictor = Predictor(balanced_checkpoint, "source", device=device, precision="fp32")
    images, barrier = [make_image(seed) for seed in range(8)], threading.Barrier(8, timeout=TIMEOUT_SECONDS)
    expected = [predictor(image).probabilities for image in images]
    batch_sizes, call_count = record_batch_sizes(predictor), 12

    def call_repeatedly(image):
        barrier.wait()
        return [predictor(image).probabilities for _ in range(call_count)]

    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(call_repeatedly, images))
    np.testing.assert_allclose(actual, [[row] * call_count for row in expected], atol=1e-4)
    assert sum(batch_sizes) == 8 * call_count and max(batch_sizes) > 1
