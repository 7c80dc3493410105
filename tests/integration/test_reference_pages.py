"""The examples outside the guides, as printed, and the arguments of every documented command."""

import shutil
from pathlib import Path

import pytest
import torch
from prometheus_client import CollectorRegistry
from torchvision.transforms.functional import to_tensor

import tta_methods
from tests.helpers.commands import parse_commands, read_code_blocks, read_prediction_rows
from tests.helpers.images import make_image, write_image
from tests.helpers.paths import REPOSITORY_ROOT
from tta_methods.cli import build_parser, main
from tta_methods.config.loader import load_config

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in REPOSITORY_ROOT.glob("docs/*.md"))]


@pytest.fixture
def namespace(tmp_path, monkeypatch, balanced_checkpoint):
    """Create the files that the examples name, and return the variables that they assume."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(balanced_checkpoint, "mine.safetensors")
    for seed in range(16):
        for directory in ("train", "camera"):
            write_image(Path(directory, ("cat", "dog")[seed % 2], f"{seed}.png"), seed)
    return {
        "tta_methods": tta_methods,
        "model": tta_methods.load_model("mine.safetensors"),
        "image": make_image(0),
        "images": torch.stack([to_tensor(make_image(seed)) for seed in range(4)]),
    }


def run_python_blocks(page, namespace):
    for language, code in read_code_blocks(page):
        if language == "python":
            exec(code, namespace)


def test_documented_commands_have_valid_arguments_and_configs():
    parser, config_count = build_parser(), 0
    for page in PAGES:
        for _, text in read_code_blocks(page):
            for command in parse_commands(text.replace("METHOD", "keel").replace(" && ", "\n")):
                arguments, unparsed = parser.parse_known_args(command)
                assert not any(argument.startswith("--") for argument in unparsed), (page, command)
                needs_user_files = "--dialect" in command or "PLUGINS" in command
                if arguments.command in ("run", "fetch") and not needs_user_files:
                    load_config(arguments.cfg, [*arguments.overrides, *unparsed])
                    config_count += 1
    assert config_count >= 10


def test_library_example_runs(namespace):
    run_python_blocks("docs/library.md", namespace)
    assert namespace["logits"].shape == (4, 10)


def test_config_examples_set_the_same_mask_ratio(namespace):
    (text,) = [text for language, text in read_code_blocks("docs/configs.md") if language == "yaml"]
    Path("mine.yaml").write_text(text)
    run_python_blocks("docs/configs.md", namespace)
    assert tta_methods.get_cfg("mine.yaml").MIDEA.MASK_RATIO == namespace["cfg"].MIDEA.MASK_RATIO == 0.3


def test_deployment_and_serving_examples_run(namespace, monkeypatch):
    monkeypatch.setattr("prometheus_client.REGISTRY", registry := CollectorRegistry())
    run_python_blocks("docs/deployment.md", namespace)
    with namespace["predictor"] as predictor:
        run_python_blocks("docs/serving.md", namespace)
        assert Path(predictor.status().loaded_state) == namespace["good"]
        assert registry.get_sample_value("tta_images_total", {"camera": "gate"}) == 1


def test_source_statistics_examples_run(namespace):
    for _, text in read_code_blocks("docs/source-statistics.md"):
        for command in parse_commands(text):
            assert main([*command, "TEST.NUM_WORKERS", "0"]) == 0
    run_python_blocks("docs/source-statistics.md", namespace)
    assert len(read_prediction_rows()) == namespace["statistics"].image_count == 16


def test_segmentation_example_runs(namespace, checkpoints):
    shutil.copy(checkpoints["label_maps"], "roads.safetensors")
    run_python_blocks("docs/segmentation.md", namespace)
    assert namespace["labels"].shape == (4, 32, 32)
