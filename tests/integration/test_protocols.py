from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_tensor

from tests.helpers.commands import load_runs, read_code_blocks, read_leaderboard
from tta_methods import Segment, StreamProtocol, create, load_model, register_protocol
from tta_methods.protocols.base import PROTOCOLS

TWO_CORRUPTIONS = ("CORRUPTION.TYPE", "fog,snow", "DEVICE", "cpu", "PRECISION", "fp32")


def load_cifar_images(data_dir, name):
    return torch.stack([to_tensor(pixels) for pixels in np.load(data_dir / f"CIFAR-10-C/{name}.npy")[16:]])


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ([], "a b c d"),
        (["SETTING", "reset_each_shift"], "a b | c d"),
        (["MODEL.EPISODIC", True, "OPTIM.STEPS", 2], "aa | bb | cc | dd"),
        (["MODEL.RESET_AFTER_NUM_UPDATES", 3], "a b c | d"),
    ],
)
def test_run_applies_resets_and_steps(options, calls, bench, data_dir, checkpoints):
    assert bench("cifar10_c/tent", *TWO_CORRUPTIONS, "TEST.BATCH_SIZE", 2, "OPTIM.LR", 0.1, *options) == 0
    batches = torch.cat([load_cifar_images(data_dir, name) for name in ("fog", "snow")]).split(2)
    expected = []
    for episode in calls.split(" | "):
        method = create(
            "tent",
            load_model(checkpoints["cifar10_c"]),
            optimizer="Adam",
            lr=0.1,
            device="cpu",
            precision="fp32",
        )
        for steps in episode.split():
            expected += (
                [method(batches["abcd".index(letter)]) for letter in steps][-1].softmax(1).amax(1).tolist()
            )
    assert load_runs()[0][2]["confidences"].ravel().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("setting", ["mixed_domains", "mixed_domains_correlated"])
def test_mixed_stream_permutes_the_same_images(setting, bench):
    assert bench("cifar10_c/source", *TWO_CORRUPTIONS) == 0
    assert bench("cifar10_c/source", *TWO_CORRUPTIONS, "SETTING", setting, "CORRUPTION.ROUNDS", 2) == 0
    (_, continual, in_order), (_, mixed, arrays) = load_runs()
    assert np.count_nonzero(np.diff(arrays["domains"])) > 1
    assert (np.diff(arrays["labels"]) >= 0).all() == setting.endswith("correlated")
    assert arrays["labels"].tolist() == in_order["labels"][arrays["images"]].tolist()
    np.testing.assert_allclose(
        arrays["confidences"][1], in_order["confidences"][arrays["domains"], arrays["images"]], atol=1e-6
    )
    expected = [(n, row["corruption"], row["error"]) for n in (1, 2) for row in continual["segments"]]
    assert [(row["round"], row["corruption"], row["error"]) for row in mixed["segments"]] == expected
    assert continual["protocol"] != mixed["protocol"]


def test_forgetting_measurement_does_not_change_predictions(bench, capsys):
    options = (*TWO_CORRUPTIONS, "OPTIM.LR", 1, "TEST.BATCH_SIZE", 3, "TEST.WITH_SOURCE", True)
    assert bench("folder/tent", *options) == 0
    assert bench("folder/tent", *options, "TEST.FORGETTING", True) == 0
    _, (_, unmeasured, without), (_, source, _), (_, tent, arrays) = load_runs()
    assert np.array_equal(arrays["confidences"], without["confidences"])
    assert unmeasured["clean_error_before"] is None
    assert source["clean_error_before"] == source["clean_error_after"] == tent["clean_error_before"]
    assert "forgetting" in capsys.readouterr().out and "forgetting" in read_leaderboard()[0]


def test_source_data_is_flagged_and_disjoint_from_the_stream(bench, data_dir, capsys):
    same_directory = (*TWO_CORRUPTIONS, "SOURCE.DATA_DIR", data_dir / "clean", "CORRUPTION.NUM_EX", 5)
    assert bench("folder/eata", *same_directory, "SOURCE.SKIP_EX", 3) == 1
    assert "2 source images are also in the stream" in capsys.readouterr().err
    for name in ("eata", "eta", "vdp"):
        assert bench(f"folder/{name}", *same_directory, "SOURCE.SKIP_EX", 5) == 0
    marks = {(row["method"], row["description"]): row["marks"] for row in read_leaderboard()}
    assert marks == {("eata", ""): "source data", ("eata", "ETA"): "", ("vdp", ""): "reconstruction"}


def test_corruption_none_selects_the_clean_images(bench, capsys):
    assert bench("folder/source", "CORRUPTION.TYPE", "none", "TEST.FORGETTING", True) == 0
    assert load_runs()[0][1]["mean_error"] == load_runs()[0][1]["clean_error_before"]
    assert bench("imagenet_c/source", "CORRUPTION.TYPE", "none") == 1
    assert "no clean images" in capsys.readouterr().err


@pytest.fixture
def isolated_protocols(monkeypatch):
    PROTOCOLS.list_names()
    monkeypatch.setattr(PROTOCOLS, "classes", dict(PROTOCOLS.classes))


def test_protocol_plugin_from_the_docs_runs_and_resumes(bench, steps, isolated_protocols):
    (code,) = [code for _, code in read_code_blocks("docs/extending.md") if "register_protocol" in code]
    Path("round_trip.py").write_text(code)
    overrides = (*TWO_CORRUPTIONS, "PLUGINS", "round_trip.py", "SETTING", "Round_Trip")
    steps.stop_at = (2,)
    assert [bench("cifar10_c/tent", *overrides) for _ in range(2)] == [130, 0] and steps.count == 4
    ((_, result, _),) = load_runs()
    assert [(row["corruption"], row["round"]) for row in result["segments"]] == [
        ("fog", 1), ("snow", 1), ("snow", 2), ("fog", 2)
    ]  # fmt: skip
    assert read_leaderboard()[0]["protocol"].startswith("cifar10_c-round_trip-")


def register_fixed_protocol(segments):
    @register_protocol("fixed")
    class Fixed(StreamProtocol):
        def plan_segments(self):
            return segments


def test_redefined_protocol_starts_a_new_run(bench, steps, isolated_protocols):
    steps.stop_at = (1,)
    for segment_count, expected_status in ((2, 130), (3, 0)):
        register_fixed_protocol([Segment([("fog", 5)])] * segment_count)
        assert bench("cifar10_c/tent", "SETTING", "fixed") == expected_status
    assert steps.count == 1 + 3


@pytest.mark.parametrize(
    ("segments", "message"),
    [([], "at least one segment"), (["fog"], "got 'fog'"), ([Segment([("fog", 6)])], "got 6 for fog")],
)
def test_run_rejects_an_invalid_plan(segments, message, bench, capsys, isolated_protocols):
    register_fixed_protocol(segments)
    assert bench("cifar10_c/tent", "SETTING", "fixed") == 1
    assert message in capsys.readouterr().err and not Path("output").exists()
