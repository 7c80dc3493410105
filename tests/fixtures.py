"""Fixtures that several test modules share. conftest.py loads this module as a plug-in."""

import multiprocessing
import os
import signal
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from tests.helpers import segmentation, tiny_models  # noqa: F401 (it registers two_block_vit with timm)
from tests.helpers.clip import save_tiny_clip
from tests.helpers.images import make_image, make_noise, write_image
from tta_methods.cli import main
from tta_methods.contract import create_tiny_vit
from tta_methods.data.classes import CIFAR10, CIFAR100
from tta_methods.data.corruptions.imagenet_c import STANDARD_CORRUPTIONS
from tta_methods.data.datasets.imagenet_c import load_robustbench_image_names
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.models.checkpoint import save_model
from tta_methods.models.loader_registry import create_model
from tta_methods.registry import METHODS, available

torch.set_num_threads(1)  # another plug-in may have imported torch before OMP_NUM_THREADS was set
# If an ONNX export preceded the first backward pass, autograd would start threads and then refuse any fork.
torch.zeros((), requires_grad=True).backward()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def isolated_registry(monkeypatch):
    """Discard the methods that a test registers."""
    available()
    monkeypatch.setattr(METHODS, "classes", dict(METHODS.classes))


@pytest.fixture(autouse=True)
def forked_workers(monkeypatch):
    """The idle threads of pytest's own workers would make each sweep import torch again."""
    monkeypatch.setattr(
        "tta_methods.benchmark.sweeps.worker._can_fork", lambda: not torch.cuda.is_available()
    )


@pytest.fixture
def small_digit_dataset(monkeypatch):
    """Reduce the quick start's data to 60 training images and 440 test images."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    digits.images, digits.target = digits.images[:500], digits.target[:500]
    monkeypatch.setattr("sklearn.datasets.load_digits", lambda: digits)
    monkeypatch.setattr("tta_methods.data.datasets.digits.NUM_TRAINING_IMAGES", 60)


@pytest.fixture
def skip_rendering(monkeypatch):
    """Build each figure, but save a blank image in its place. For tests that do not read figure files."""

    def save_blank_image(figure, file, **options):
        Image.new("L", (1, 1)).save(file, options.get("format"))

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_blank_image)
    monkeypatch.setattr("matplotlib.layout_engine.ConstrainedLayoutEngine.execute", lambda *_: None)


@pytest.fixture
def model():
    return create_tiny_vit()


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """Small trees in the published layouts, and clean class directories under `clean` and `source`."""
    root = tmp_path_factory.mktemp("data")
    for number, corruption in enumerate(STANDARD_CORRUPTIONS):
        for severity in range(1, 6):
            for index, name in enumerate(load_robustbench_image_names()[:3]):
                seed = [number, severity, index]
                write_image(root / "ImageNet-C" / corruption / str(severity) / name, seed)
    for directory in (root / "CIFAR-10-C", root / "CIFAR-100-C"):
        directory.mkdir()
        np.save(directory / "labels.npy", np.tile(np.array([3, 8, 8, 0], np.uint8), 5))
        for number, corruption in enumerate(STANDARD_CORRUPTIONS):
            np.save(directory / f"{corruption}.npy", make_noise(number, 20, 32, 32, 3))
    for index, name in enumerate(CIFAR10[:2] + CIFAR100[:2] + ["n01440764", "n01443537"]):
        dataset = ("cifar10_c", "cifar100_c", "imagenet_c")[index // 2]
        write_image(root / "source" / dataset / name / "0.png", index)
    for index in range(9):
        write_image(root / "clean" / CIFAR10[index % 3] / f"{index}.png", index, side=40)
    segmentation.write_acdc(root / "ACDC")
    segmentation.write_cityscapes(root / "cityscapes")
    segmentation.write_custom_dataset(root / "own")
    return root


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Tiny random ViTs, by the data set whose classes they have."""
    root, paths = tmp_path_factory.mktemp("checkpoints"), {}
    classes = {"imagenet_c": None, "cifar10_c": CIFAR10, "cifar100_c": CIFAR100, "folder": CIFAR10[:3]}
    for dataset, names in classes.items():
        torch.manual_seed(0)
        network = create_model("two_block_vit", [32, 32], num_classes=len(names) if names else 1000)
        network.pretrained_cfg["label_names"] = names
        if names is None:  # bias toward the tree's three classes, so that some predictions are correct
            network.head.bias.data[[979, 441, 980]] = 5
            network.cls_token.data.zero_(), network.pos_embed.data.zero_()  # they would dominate
        paths[dataset] = root / f"{dataset}.safetensors"
        save_model(network, paths[dataset])
    segmenter, paths["label_maps"] = (
        create_model("two_block_vit", [32, 48], num_classes=3, task="segmentation"),
        root / "own.safetensors",
    )
    segmenter.pretrained_cfg["label_names"] = segmentation.CUSTOM_CLASSES
    save_model(segmenter, paths["label_maps"])
    paths["acdc"] = root / "segformer"
    segmentation.create_tiny_segformer().save_pretrained(paths["acdc"])
    return paths


@pytest.fixture(scope="session")
def balanced_checkpoint(tmp_path_factory):
    """A checkpoint whose predictions for `make_image` cover CIFAR-10's classes with moderate confidence."""
    torch.manual_seed(0)
    network, path = (
        create_model("two_block_vit", [32, 32], num_classes=10),
        tmp_path_factory.mktemp("balanced_checkpoint"),
    )
    images = torch.stack([to_tensor(make_image(seed)) for seed in range(200)])
    with torch.no_grad():
        network.head.weight /= network(2 * images - 1).std(0)[:, None] / 2
        network.head.bias -= network(2 * images - 1).mean(0)
    network.pretrained_cfg["label_names"] = CIFAR10
    save_model(network, path / "balanced_checkpoint.safetensors")
    return path / "balanced_checkpoint.safetensors"


@pytest.fixture
def command(tmp_path, monkeypatch, data_dir, checkpoints):
    """The arguments that run a shipped config on the small data, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def arguments(name, *overrides):
        dataset = name.partition("/")[0]
        small = {
            "DATA_DIR": data_dir / "clean" if dataset == "folder" else data_dir,
            "CACHE_DIR": data_dir / "cache",
            "MODEL.CKPT_PATH": checkpoints.get(dataset, ""),
            "SOURCE.DATA_DIR": data_dir / "source" / dataset.replace("folder", "cifar10_c"),
            "TEST.NUM_WORKERS": 0,
        }
        if dataset == "acdc":
            small |= {"SOURCE.DATA_DIR": data_dir / "cityscapes", "MODEL.IMAGE_SIZE": "48x27"}
        if dataset == "label_maps":
            small |= {"DATA_DIR": data_dir / "own", "SOURCE.DATA_DIR": data_dir / "own/train"}
            small |= {"CORRUPTION.IGNORE_INDEX": 3, "CORRUPTION.TYPE": "dusk,day/fog"}
        options = [word for pair in small.items() for word in pair]
        return ["run", "--cfg", name, *map(str, [*options, *overrides])]

    return arguments


@pytest.fixture
def bench(command):
    return lambda name, *overrides: main(command(name, *overrides))


@pytest.fixture
def launch(command):
    """Like `bench`, in a process and a process group of its own. A fork avoids repeated imports."""
    multiprocessing.set_forkserver_preload([__name__, "tta_methods.benchmark.experiment", "scipy.signal"])
    context = multiprocessing.get_context("forkserver" if torch.cuda.is_available() else "fork")
    processes = []

    def start(name, *overrides):
        processes.append(context.Process(target=_run_as_job, args=(command(name, *overrides),)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def _run_as_job(arguments):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    sys.exit(main(arguments))


@pytest.fixture
def steps(monkeypatch):
    """Counts batches, and sends this process a Ctrl-C during those in `stop_at`."""

    def count_batch(runner, images):
        count_batch.count += 1
        if count_batch.count in count_batch.stop_at:
            signal.raise_signal(signal.SIGINT)
        return original(runner, images)

    original, count_batch.count, count_batch.stop_at = MethodRunner.__call__, 0, ()
    monkeypatch.setattr(MethodRunner, "__call__", count_batch)
    return count_batch


@pytest.fixture
def seen(monkeypatch):
    """Collects the images that reach a method, as uint8 arrays of shape (height, width, 3)."""
    images, original = [], MethodRunner.__call__

    def record_images(runner, batch):
        images.extend((255 * batch).round().byte().permute(0, 2, 3, 1).numpy())
        return original(runner, batch)

    monkeypatch.setattr(MethodRunner, "__call__", record_images)
    return images


@pytest.fixture
def predict(tmp_path, monkeypatch, checkpoints):
    """`tta-bench adapt` without adapting, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def run(source, *options, model=checkpoints["cifar10_c"]):
        fixed = [source, "--model", model, "--method", "source", "--batch-size", 2, "--no-guard"]
        return main(["adapt", *map(str, [*fixed, *options, "PRECISION", "fp32", "TEST.NUM_WORKERS", 0])])

    return run


@pytest.fixture(scope="session")
def clip_directory(tmp_path_factory):
    """A tiny CLIP with its processor, as `save_pretrained` writes it."""
    return save_tiny_clip(tmp_path_factory.mktemp("clip"))
