"""A GPU gives the CPU's answers, through each interface that users call."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.helpers import segmentation
from tests.helpers.commands import load_runs, read_prediction_rows
from tests.helpers.images import make_image, write_image
from tests.helpers.methods import create_test_method
from tests.helpers.tiny_models import create_small_cnn
from tests.unit.runtime.test_threads import call_in_new_thread
from tta_methods import Predictor, guard
from tta_methods.cli import main
from tta_methods.contract import create_tiny_segmenter, create_tiny_vit, make_random_batches

pytestmark = pytest.mark.cuda
MODELS = {
    "vit": create_tiny_vit,
    "cnn": create_small_cnn,
    "segmenter": create_tiny_segmenter,
    "segformer": segmentation.create_tiny_segformer,
}
CASES = [
    *(("keel", model) for model in MODELS),
    *((name, "cnn") for name in ("norm", "tent", "roid")),
    *((name, model) for name in ("tent", "midea", "adma") for model in ("segmenter", "segformer")),
]


@pytest.mark.parametrize("batch_size", [1, 4, 64])
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_graph_replay_matches_cpu(name, kind, batch_size):
    model = MODELS[kind]()
    gentle = {} if name == "norm" else {"optimizer": "SGD", "lr": 1e-3}  # Adam would magnify rounding
    gentle |= {"scales": [1, 1.5]} if name == "adma" else {}
    cpu, gpu = (
        create_test_method(name, model, device=device, precision="fp32", **gentle)
        for device in ("cpu", "cuda")
    )
    for images in make_random_batches(*[batch_size] * (16 if batch_size == 1 else 6)):
        # Rounding may swap two patches in a ranking.
        assert (gpu(images) - cpu(images)).abs().mean() < 0.02
    assert len(gpu._executor.graph_runner) and gpu.skipped_batches == 0


@pytest.mark.parametrize("kind", MODELS)
def test_keel_with_fallback_moves_between_devices_and_exports(kind):
    model, batches = MODELS[kind](), make_random_batches(*[8] * 8)
    cpu, gpu = (
        guard(create_test_method("keel", model, device=d, precision="fp32"), model) for d in ("cpu", "cuda")
    )
    for images in batches:
        gpu(images)
    cpu.load_state(gpu.copy_state())
    assert_close(gpu.predict(batches[0]), cpu.predict(batches[0]), atol=1e-3, rtol=0)
    assert_close(gpu.export().state_dict(), cpu.export().state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("engine", ["graphs", "compiled"])
def test_keel_bf16_matches_fp32(engine):
    exact = create_test_method("keel", device="cuda", precision="fp32")
    fast = create_test_method("keel", device="cuda", precision="bf16", engine=engine)
    for images in make_random_batches(*[8] * 8):
        assert (fast(images) - exact(images)).abs().mean() < 0.2
    assert len(fast._executor.graph_runner) >= 2


def test_adapt_matches_cpu_rows(tmp_path, monkeypatch, balanced_checkpoint):
    monkeypatch.chdir(tmp_path)
    for index in range(100):
        write_image(tmp_path / f"in/{index}.png", index)
    for device in ("cpu", "cuda"):
        words = f"in --model {balanced_checkpoint} --out {device}.csv --class-shares balanced"
        words += f" --export {device}.safetensors"
        assert main(["adapt", *words.split(), "DEVICE", device, "PRECISION", "fp32"]) == 0
    assert (
        sum(
            a["class"] != b["class"]
            for a, b in zip(read_prediction_rows("cpu.csv"), read_prediction_rows("cuda.csv"), strict=True)
        )
        <= 1
    )


def test_adapt_supports_segmentation(predict, data_dir, checkpoints, tmp_path):
    frames = data_dir / "own/train/images"
    assert predict(frames, "MODEL.ADAPTATION", "keel", "DEVICE", "cuda", model=checkpoints["label_maps"]) == 0
    assert len(list(tmp_path.glob("predictions.maps/labels/*.png"))) == 8


@pytest.mark.parametrize("config", ["cifar10_c/keel", "cifar10_c/midea", "label_maps/keel"])
def test_run_resumes_after_interruption(config, bench, steps):
    keys = ("DEVICE", "cuda", "PRECISION", "fp32", "TEST.BATCH_SIZE", 1, "CORRUPTION.ROUNDS", 2)
    assert bench(config, *keys) == 0
    ((_, whole, _),), total = load_runs(), steps.count
    shutil.rmtree("output")
    steps.stop_at = (total + total // 2,)
    assert bench(config, *keys) != 0
    assert bench(config, *keys) == 0
    assert steps.count == 2 * total
    errors = ([row["error"] for row in result["segments"]] for result in (whole, load_runs()[0][1]))
    assert np.allclose(*errors, atol=0.5)


def make_predictor_factory(kind, precision="fp32"):
    model = MODELS[kind]()
    options = {"image_size": 32, "mean": 0.5, "std": 0.5, "optimizer": "SGD", "lr": 1e-3}
    return lambda: Predictor(model, "tent", guard=False, device="cuda", precision=precision, **options)


def predict_confidences(predictor):
    return [prediction.confidence for prediction in predictor([make_image(seed) for seed in range(8)])]


@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_predictor_captures_graphs_with_a_thread_per_call(kind, tmp_path):
    factory = make_predictor_factory(kind)
    threaded, sequential, thread_names = factory(), factory(), set()
    threaded.method.register_forward_pre_hook(lambda *_: thread_names.add(threading.current_thread().name))
    actual = [call_in_new_thread(predict_confidences, threaded) for _ in range(8)]
    assert_close(actual, [predict_confidences(sequential) for _ in range(8)], atol=1e-3, rtol=0)
    assert len(threaded.method._executor.graph_runner) and len(thread_names) == 1
    call_in_new_thread(threaded.save, tmp_path / "state.safetensors")


def test_predictors_capture_graphs_in_concurrent_threads():
    factories = [
        make_predictor_factory(kind, precision) for kind in ("vit", "cnn") for precision in ("fp32", "bf16")
    ]
    barrier, initial_tf32 = threading.Barrier(len(factories), timeout=120), torch.backends.cudnn.allow_tf32

    def run_stream(factory, synchronize=barrier.wait):
        predictor, confidences = factory(), []
        for _ in range(8):
            synchronize()
            confidences += predict_confidences(predictor)
        return confidences, len(predictor.method._executor.graph_runner)

    with ThreadPoolExecutor(len(factories)) as pool:
        results = list(pool.map(run_stream, factories))
    assert torch.backends.cudnn.allow_tf32 == initial_tf32
    for factory, (confidences, graph_count) in zip(factories, results, strict=True):
        assert_close(confidences, run_stream(factory, lambda: None)[0], atol=0.02, rtol=0)
        assert graph_count


def test_methods_capture_graphs_in_concurrent_threads():
    methods = [
        create_test_method("tent", device="cuda", precision="fp32", optimizer="SGD", lr=1e-3)
        for _ in range(3)
    ]
    batches = [images.cuda() for images in make_random_batches(*[4] * 8)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda method: [method(images) for images in batches], methods[:2]))
    expected = [methods[2](images) for images in batches]
    assert_close(results, [expected, expected], atol=1e-3, rtol=0)
    assert all(len(method._executor.graph_runner) for method in methods)
