import json
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest

from tests.helpers.results import RELEASED_RESULT, make_result, make_segments, store_result
from tta_methods import InputError, load_results
from tta_methods.io.results import read_result, write_result


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_write_result_keeps_stored_fields_and_flattens_counts():
    result = write_result(Path("run"), make_result(held_batches=3, preset="paper"), {})
    stored = json.loads(Path("run/result.json").read_text())
    assert result == read_result(Path("run/result.json")) and result.counts == {"held_batches": 3}
    assert (stored["held_batches"], stored["preset"]) == (3, "paper")
    assert not {"counts", "directory", "mean_iou"} & stored.keys()
    assert stored["segments"][0].items() >= RELEASED_RESULT["segments"][0].items()
    assert all(stored[name] == value for name, value in RELEASED_RESULT.items() if name != "segments")
    with pytest.raises(FrozenInstanceError):
        result.mean_error = 0


def test_to_records_returns_one_scalar_row_per_segment():
    segments = make_segments({"fog": 10, "snow": 20}, class_errors=[10, None])
    records = make_result(segments=segments).to_records()
    assert [(row["method"], row["segment"], row["corruption"], row["error"]) for row in records] == [
        ("eata", 0, "fog", 10),
        ("eata", 1, "snow", 20),
    ]
    assert not any(isinstance(value, list | dict) for row in records for value in row.values())


def test_load_results_sorts_by_time_and_skips_trials_and_invalid_files():
    store_result("a", 2, finished_at="2027-01-02")
    store_result("nested/b", 1, finished_at="2027-01-01")
    store_result("tuned/trials/c", 3)
    store_result("invalid", 4, segments=None)
    store_result("newer", 5, format_version=99)
    assert [result.mean_error for result in load_results("output", "output/a")] == [1, 2]
    with pytest.raises(InputError, match="is not a result"):
        read_result(Path("output/invalid/result.json"))
