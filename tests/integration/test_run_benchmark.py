import copy
import os
import signal
from pathlib import Path

import matplotlib
import pytest
import torch
from torch import nn

import tta_methods
from tests.helpers.commands import TINY_FIT, read_code_blocks, read_leaderboard
from tta_methods import InputError, run_benchmark
from tta_methods.cli import main
from tta_methods.config.loader import load_config, write_config

STREAM = ("CORRUPTION.TYPE", "fog,snow", "TEST.BATCH_SIZE", 2, "DEVICE", "cpu", "PRECISION", "fp32")
PREPROCESSING = ("MODEL.IMAGE_SIZE", 32, "MODEL.MEAN", "0.5,0.5,0.5", "MODEL.STD", "0.5,0.5,0.5")


@pytest.fixture
def write_config_file(command):
    def write(name, *overrides):
        write_config(load_config(name, command(name, *STREAM, *overrides)[3:]), Path("config.yaml"))
        return "config.yaml"

    return write


def create_plain_module():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10)
    )


def test_run_benchmark_equals_the_run_command(write_config_file):
    path = write_config_file("cifar10_c/tent", "TEST.WITH_SOURCE", True)
    result = run_benchmark(path)
    assert [row["run"] for row in read_leaderboard() if row["method"] == "tent"] == [result.directory.name]
    assert main(["run", "--cfg", path, "SAVE_DIR", "command"]) == 0
    _, expected = tta_methods.load_results("command")
    assert (result.run_id, result.segments) == (expected.run_id, expected.segments)


def test_run_benchmark_resumes_after_keyboard_interrupt(write_config_file, steps):
    path = write_config_file("cifar10_c/tent")
    steps.stop_at = (1,)
    with pytest.raises(KeyboardInterrupt):
        run_benchmark(path)
    assert len(run_benchmark(path).segments) == 2 and steps.count == 4


def test_run_benchmark_leaves_the_module_and_the_process_unchanged(write_config_file, capsys):
    path = write_config_file("cifar10_c/tent", *PREPROCESSING, "OPTIM.LR", 1)
    model = create_plain_module()
    expected_weights = copy.deepcopy(model.state_dict())

    def get_state():
        return (
            dict(os.environ),
            signal.getsignal(signal.SIGINT),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            [(type(module), module.training, sorted(vars(module))) for module in model.modules()],
            [(parameter.requires_grad, parameter.grad) for parameter in model.parameters()],
        )

    expected_state = get_state()
    result = run_benchmark(path, model=model)
    assert get_state() == expected_state and capsys.readouterr().out == ""
    torch.testing.assert_close(model.state_dict(), expected_weights, rtol=0, atol=0)
    assert result.protocol["model"] == "Sequential"
    assert result.config_id is None  # so a sweep over this config does not skip its run


def test_run_benchmark_gives_a_module_the_result_of_its_checkpoint(write_config_file, checkpoints):
    expected = run_benchmark(write_config_file("cifar10_c/tent"))
    path = write_config_file("cifar10_c/tent", "MODEL.CKPT_PATH", "")
    result = run_benchmark(path, model=tta_methods.load_model(checkpoints["cifar10_c"]))
    assert (result.protocol, result.segments) == (expected.protocol, expected.segments)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [(create_plain_module, "MODEL.MEAN"), (lambda: "resnet50", "must be a torch.nn.Module")],
)
def test_run_benchmark_rejects_an_unusable_model(create_model, message, write_config_file):
    with pytest.raises(InputError, match=message):
        run_benchmark(write_config_file("cifar10_c/tent"), model=create_model())
    assert not Path("output").exists()


@pytest.mark.usefixtures("small_digit_dataset", "skip_rendering")
def test_notebook_example_runs_and_plots(tmp_path, monkeypatch):
    def get_small_cfg(name):
        cfg = get_cfg(name)
        cfg.merge_from_list([*TINY_FIT, "MODEL.IMAGE_SIZE", 64, "CORRUPTION.NUM_EX", 16])
        cfg.merge_from_list(["CACHE_DIR", "cache", "TEST.NUM_WORKERS", 0])
        return cfg

    get_cfg = tta_methods.get_cfg
    monkeypatch.setattr(tta_methods, "get_cfg", get_small_cfg)
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    namespace = {}
    for _, code in read_code_blocks("docs/notebook.md"):
        exec(code, namespace)
    frame = namespace["frame"].sort_values(["severity", "corruption"])
    assert frame[["corruption", "severity"]].values.tolist() == [
        ["bars", 2],
        ["haze", 2],
        ["bars", 4],
        ["haze", 4],
    ]
    assert [bar.get_height() for bar in namespace["axes"].patches] == frame["error"].tolist()
    assert namespace["errors"].columns.tolist() == ["keel", "source"]
    assert namespace["result"].protocol["model"].startswith("test_vit")
