import os
import random
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from tta_methods.io.ownership import lock_output
from tta_methods.io.run_directory import STATE_FILE, claim_run_directory
from tta_methods.io.states import STATE, write_state
from tta_methods.io.tensor_files import write_tensors

DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64]


class Identity:
    id = "1"

    def matches_run(self, directory, stored_id):
        return True


@pytest.mark.parametrize("seed", range(10))
def test_write_tensors_accepts_any_strides_and_shared_memory(seed, tmp_path):
    rng, tensors = random.Random(seed), {}
    for index in range(30):
        shape = rng.choices([0, 1, 1, 2, 3, 5], k=rng.randrange(4))
        values = 100 * torch.rand(*shape, 3, generator=torch.Generator().manual_seed(index))
        tensor = values.to(rng.choice(DTYPES))[..., 1].permute(rng.sample(range(len(shape)), len(shape)))
        tensors[f'é"{index}'] = rng.choice([tensor, tensor.clone()])
    weight = torch.arange(6.0, requires_grad=True)
    tensors |= {"shared": tensor, "weight": weight, "tied": weight, "overlapping": weight[2:]}
    write_tensors(path := tmp_path / "a.safetensors", tensors, metadata := {"text": "ü\n" * seed})
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == metadata
        assert_close({name: file.get_tensor(name) for name in file.keys()}, tensors, atol=0, rtol=0)  # noqa: SIM118
    assert list(tmp_path.iterdir()) == [path]


def test_write_tensors_uses_default_permissions(tmp_path):
    write_tensors(path := tmp_path / "a.safetensors", {"a": torch.ones(1)}, {})
    (reference := tmp_path / "reference").touch()
    assert path.stat().st_mode == reference.stat().st_mode


def test_write_state_names_file_and_keeps_previous_state_after_write_error(tmp_path):
    resource = pytest.importorskip("resource")
    write_state(path := tmp_path / STATE_FILE, {"tensors": {"a": torch.ones(1)}}, {"records": []})
    expected = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Cannot write .*{STATE_FILE}: File too large"):
            write_state(path, {"tensors": {"a": torch.ones(10**6)}}, {"records": []})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("next_writer", ["lock_output", "claim_run_directory"])
def test_next_writer_removes_staging_directory_of_killed_writer(next_writer, tmp_path):
    (directory := tmp_path / "run").mkdir()
    (directory / ".unfinished-1").touch()
    path, state = directory / STATE_FILE, {"tensors": {"a": torch.ones(1)}}

    def write_partially_and_exit(tensors, filename, metadata):
        Path(filename).with_name(".tmp123").write_text("partial")
        os._exit(0)

    if (pid := os.fork()) == 0:
        try:
            safetensors.torch.save_file = write_partially_and_exit
            write_state(path, state, {})
        finally:
            os._exit(1)
    os.waitpid(pid, 0)
    assert list(directory.rglob(".tmp123")) and not path.exists()
    if next_writer == "lock_output":
        context = lock_output(path, STATE)
    else:
        context = claim_run_directory(tmp_path, "run", Identity(), lambda directory: True)
    with context:
        assert not list(directory.rglob(".tmp123")) and not list(directory.glob(".writing-*"))
