import signal
from contextlib import contextmanager

import pytest
import torch

from tta_methods.engine.callbacks import CheckpointCallback
from tta_methods.engine.loop import Batch, Callback, run_stream
from tta_methods.errors import Stopped

BATCH = Batch(images=torch.ones(2, 3, 4, 4), size=2)


class RecordingRunner:
    def __init__(self, events, output):
        self.events = events
        self.output = output

    def __call__(self, images):
        self.events.append(f"run {self.output}")
        return self.output

    def reset(self):
        self.events.append(f"reset {self.output}")


class RecordingCallback(Callback):
    def __init__(self, events):
        self.events = events

    @contextmanager
    def activate(self):
        self.events.append("enter")
        try:
            yield
        finally:
            self.events.append("exit")

    def on_fetch_start(self):
        self.events.append("fetch")

    def on_batch_start(self, batch):
        self.events.append(f"start {batch.size}")

    def on_batch_end(self, batch, outputs):
        self.events.append(f"end {outputs}")


def test_run_stream_calls_hooks_and_runners_in_order():
    events = []
    batches = [Batch(images=BATCH.images, size=2, reset=True), Batch(images=None, size=3)]
    run_stream(batches, [RecordingRunner(events, 0), RecordingRunner(events, 1)], [RecordingCallback(events)])
    assert events == [
        "enter",
        *["fetch", "start 2", "reset 0", "reset 1", "run 0", "run 1", "end [0, 1]"],
        *["fetch", "start 3", "end []"],
        *["fetch", "exit"],
    ]


def test_checkpoint_callback_saves_when_loading_fails():
    def load_batches():
        yield BATCH
        raise OSError("unreadable")

    events = []
    checkpoint = CheckpointCallback(lambda: events.append("save"), interval_seconds=1000)
    with pytest.raises(OSError, match="unreadable"):
        run_stream(load_batches(), [RecordingRunner(events, 0)], [checkpoint])
    assert events == ["run 0", "save"]


def test_checkpoint_callback_does_not_save_an_incomplete_step():
    outputs = iter([0])
    saves = []
    checkpoint = CheckpointCallback(lambda: saves.append("save"), interval_seconds=1000)

    def fail_on_second_batch(images):
        if next(outputs, None) is None:
            raise RuntimeError("step failed")

    with pytest.raises(RuntimeError, match="step failed"):
        run_stream([BATCH, BATCH], [fail_on_second_batch], [checkpoint])
    assert saves == []


def test_checkpoint_callback_defers_a_signal_to_the_end_of_the_batch():
    events = []
    checkpoint = CheckpointCallback(lambda: events.append("save"), interval_seconds=1000)
    with pytest.raises(Stopped):
        run_stream(
            [BATCH, BATCH],
            [lambda _: signal.raise_signal(signal.SIGINT)],
            [RecordingCallback(events), checkpoint],
        )
    assert events == ["enter", "fetch", "start 2", "end [None]", "save", "exit"]
