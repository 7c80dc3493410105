import multiprocessing
import os
import signal

import numpy as np
import pytest

from tests.helpers.commands import simulate_full_disk
from tests.helpers.predictors import create_pattern_predictor, draw_frames, stack_probabilities
from tta_methods import InputError

FRAMES = draw_frames(96, is_shifted=True)
EVERY_CALL = 1e-9  # a snapshot interval


@pytest.fixture
def state(tmp_path):
    return tmp_path / "camera.safetensors"


def test_timed_snapshots_follow_the_interval_and_are_bounded(state, monkeypatch):
    clock = [0]
    monkeypatch.setattr("tta_methods.inference.snapshots.time.monotonic", lambda: clock[0])
    predictor = create_pattern_predictor(state=state, snapshot_interval=20, snapshot_count=2)
    for clock[0] in range(0, 90, 10):
        predictor(FRAMES[0])
    snapshots = predictor.list_snapshots()
    assert [path.name[:6] for path in snapshots] == ["000003", "000004"]
    assert snapshots[-1].read_bytes() == state.read_bytes()
    predictor.close()
    clock[0] = 1000
    predictor(FRAMES[0])
    assert predictor.list_snapshots() == snapshots


def test_rollback_is_exact_survives_a_restart_and_keeps_its_snapshot(state):
    options = {"state": state, "snapshot_interval": EVERY_CALL, "snapshot_count": 2}
    predictor = create_pattern_predictor(**options, class_shares="balanced")
    assert predictor.status().loaded_state is None and "no state was loaded" in str(predictor.status())
    predictor(FRAMES[:48])
    (snapshot,) = predictor.list_snapshots()
    content, expected = snapshot.read_bytes(), stack_probabilities(predictor(FRAMES[48:]))
    predictor.load_state(snapshot)
    assert (predictor.status().loaded_state, predictor.status().update_count) == (str(snapshot), 12)
    assert np.array_equal(stack_probabilities(predictor(FRAMES[48:])), expected)
    predictor.load_state(snapshot)
    predictor.close()

    restarted = create_pattern_predictor(**options)
    assert restarted.status().loaded_state == str(state)
    assert np.array_equal(stack_probabilities(restarted(FRAMES[48:])), expected)
    assert len(restarted.list_snapshots()) == 3 and snapshot.read_bytes() == content


def test_first_snapshot_preserves_the_state_that_was_loaded(state):
    with create_pattern_predictor(state=state) as predictor:
        predictor(FRAMES[:8])
    content = state.read_bytes()
    predictor = create_pattern_predictor(state=state, snapshot_interval=EVERY_CALL)
    predictor(FRAMES[8])
    assert [path.read_bytes() == content for path in predictor.list_snapshots()] == [True, False]


def test_load_state_rejects_an_unusable_file_and_changes_nothing(state):
    predictor, reference = create_pattern_predictor(), create_pattern_predictor()
    predictor(FRAMES[:8]), reference(FRAMES[:8])
    with pytest.raises(InputError, match="no state file"):
        predictor.load_state(state)
    create_pattern_predictor("source").save(state)
    with pytest.raises(InputError, match="a state of source"):
        predictor.load_state(state)
    with pytest.raises(InputError, match="state="):
        predictor.save_snapshot()
    assert predictor(FRAMES[8:16]) == reference(FRAMES[8:16])


def test_failed_snapshot_is_counted_and_loses_no_prediction(state, caplog):
    predictor = create_pattern_predictor(state=state, snapshot_interval=EVERY_CALL)
    predictor(FRAMES[0])
    content = state.read_bytes()
    with simulate_full_disk(1000):
        assert predictor(FRAMES[1]).label
    assert predictor.get_metrics().snapshot_failure_count == 1 and "snapshot failed" in caplog.text
    assert state.read_bytes() == content


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("sync_count", "saved_count"), [(3, 1), (4, 2)], ids=["state", "snapshot"])
def test_predictor_killed_during_a_write_restarts_from_its_last_state(state, sync_count, saved_count):
    def predict_until_killed():
        remaining = iter(range(sync_count - 1, -1, -1))
        os.fsync = lambda _: next(remaining) or os.kill(os.getpid(), signal.SIGKILL)
        predictor = create_pattern_predictor(state=state, snapshot_interval=EVERY_CALL)
        for frame in FRAMES:
            predictor(frame)

    expected = [(reference := create_pattern_predictor())(FRAMES[0]), *map(reference, FRAMES[1:3])]
    process = multiprocessing.get_context("fork").Process(target=predict_until_killed, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    restarted = create_pattern_predictor(state=state, snapshot_interval=EVERY_CALL)
    assert restarted(FRAMES[saved_count]) == expected[saved_count]
    assert not list(state.parent.rglob(".writing-*"))
