"""Hooks of the test session. The shared fixtures are in fixtures.py."""

import gc
import os
from pathlib import Path

import pytest

# Most objects belong to torch and other libraries, and live until the end. Collections only traverse them.
GC_THRESHOLD = 50_000


def pytest_configure(config):
    os.environ["OMP_NUM_THREADS"] = "1"  # the models are too small to gain from more
    # The controller of pytest-xdist runs no test, so it need not import torch.
    if config.getoption("dist") == "no" or hasattr(config, "workerinput") or config.option.collectonly:
        gc.disable()
        os.register_at_fork(after_in_child=gc.freeze)  # a destructor may wait for a thread of the parent
        config.pluginmanager.import_plugin("tests.fixtures")


def pytest_collection_modifyitems(items):
    """Skip the tests that an earlier run of `tests.on_gpu` recorded as passed."""
    if (path := os.environ.get("PASSED_TESTS")) and Path(path).exists():
        passed = set(Path(path).read_text().splitlines())
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    gc.enable()


@pytest.fixture(scope="module", autouse=True)
def freeze_surviving_objects():
    """Exclude from later collections the libraries that the module's tests imported."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_logreport(report):
    is_collector = "PYTEST_XDIST_WORKER" not in os.environ
    if (path := os.environ.get("PASSED_TESTS")) and is_collector and report.when == "call" and report.passed:
        with Path(path).open("a") as file:
            print(report.nodeid, file=file)
