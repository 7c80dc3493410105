from pathlib import Path

import pytest

from tests.helpers.commands import TINY_MODELS_PLUGIN
from tta_methods.cli import main

SWEEP = "BENCHMARK: cifar10_c\nCFG: [source, tent]\nCORRUPTION: {TYPE: [fog], NUM_EX: 2}\n"


@pytest.mark.parametrize("has_manifest", [True, False], ids=["current", "0.4.0"])
def test_tune_replaces_only_its_unedited_files(has_manifest, command, capsys):
    Path("sweep.yaml").write_text(SWEEP + "TUNING: {CORRUPTION.SKIP_EX: 2}")
    arguments = ["tune", "sweep.yaml", "--trials", "3", *command("cifar10_c/", *TINY_MODELS_PLUGIN)[3:]]
    assert main(arguments) == 0
    if not has_manifest:
        Path("output/tuned/.tta_methods-outputs").unlink(missing_ok=True)
    edits = [("sweep", "[1]", "[1, 2]"), ("sweep", "GRID", "# note\nGRID"), ("tent", " LR: ", " LR: 1")]
    for name, old, new in edits:
        original = (path := Path(f"output/tuned/{name}.yaml")).read_text()
        path.write_text(edited := original.replace(old, new))
        assert main(arguments) == 1
        assert path.read_text() == edited and path.name in capsys.readouterr().err
        path.write_text(original)
    assert main(arguments) == 0
