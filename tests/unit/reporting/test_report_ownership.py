from pathlib import Path

import pytest

from tta_methods.cli import main

SMALL_STREAM = ("CORRUPTION.TYPE", "fog", "CORRUPTION.NUM_EX", 2)


def test_leaderboard_replaces_only_its_unedited_tables(bench, capsys):
    assert bench("cifar10_c/tent", *SMALL_STREAM) == 0
    assert main(["leaderboard", "output"]) == 0
    Path("output/.tta_methods-outputs").unlink(missing_ok=True)  # as release 0.4.0 left the directory
    assert main(["leaderboard", "output"]) == 0
    for path in (Path(f"output/ranking.{suffix}") for suffix in ("csv", "md", "tex", "bib")):
        path.write_bytes(expected := path.read_bytes() + b"edited")
        assert main(["leaderboard", "output"]) == 1
        assert path.read_bytes() == expected and path.name in capsys.readouterr().err
        path.unlink()


@pytest.mark.parametrize("name", ["leaderboard.csv", "report.html"])
def test_run_and_report_keep_user_file(name, bench, capsys):
    Path("output").mkdir()
    Path("output", name).write_text("user content")
    assert bench("cifar10_c/source", *SMALL_STREAM) == 0
    assert name != "report.html" or main(["report", "output"]) == 1
    assert Path("output", name).read_text() == "user content" and "is not replaced" in capsys.readouterr().err
