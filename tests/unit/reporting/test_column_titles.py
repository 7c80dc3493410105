"""Each domain keeps its own column, and its name stays text."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers.paths import COMPATIBILITY_DIRECTORY
from tta_methods.cli import main


def write_ranking(domains):
    """Rank one result whose domains have the errors 11, 12, and so on, with a mean error of 77."""
    result = json.loads((COMPATIBILITY_DIRECTORY / "0.1.0-result.json").read_text())
    segment = result["segments"][0] | {"severity": 0}
    result["segments"] = [segment | {"corruption": name, "error": 11 + i} for i, name in enumerate(domains)]
    result["protocol"] |= {"natural": True, "segments": [f"{name} 0" for name in domains]}
    Path("output/run").mkdir(parents=True)
    Path("output/run/result.json").write_text(json.dumps(result | {"mean_error": 77}))
    assert main(["leaderboard", "output"]) == 0
    return {suffix: Path(f"output/ranking.{suffix}").read_text("utf-8") for suffix in ("tex", "md", "csv")}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "domains", [("cam 1", "cam_1"), ("cam 1", "cam  1"), ("gaussian", "gaussian_noise"), ("Error", "ECE")]
)
def test_ranking_keeps_one_column_per_domain(domains, capsys):
    tables = write_ranking(domains)
    for text in tables.values():
        assert {"11", "12", "77"} <= set(re.findall(r"[ ,](\d\d)(?:\.0+)?(?=[ ,\r\n])", text))
    header = tables["tex"].partition("\\toprule\n")[2].splitlines()[0].removesuffix(r" \\")
    assert len({title.strip("{}") for title in header.split(" & ")}) == 4
    assert "77.00" in capsys.readouterr().out


def test_ranking_escapes_domain_names():
    tables = write_ranking(["<b>", "a|b", "*x*", "a--b"])
    assert all(name in tables["md"] for name in (r"\<b\> %", r"a\|b %", r"\*x\* %"))
    assert r"{\ensuremath{<}b\ensuremath{>}}" in tables["tex"] and "{a-{}-b}" in tables["tex"]
