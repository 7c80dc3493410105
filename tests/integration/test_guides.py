"""The commands and code in the README and the guides, as printed, with tiny models and data put in."""

import csv
import re
import sys
from pathlib import Path

import pytest

from tests.helpers.commands import load_runs, parse_commands, read_code_blocks, read_prediction_rows
from tests.helpers.images import write_image
from tests.helpers.paths import REPOSITORY_ROOT
from tta_methods.cli import COMMANDS, main
from tta_methods.registry import METHODS

NO_WORKERS = ("TEST.NUM_WORKERS", 0)


def run_command(arguments, *extra_arguments):
    assert main([*arguments, *map(str, extra_arguments)]) == 0, arguments


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch, isolated_registry, skip_rendering, small_digit_dataset):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/adapt-your-model.md"])
def test_deployment_guide_runs(page, balanced_checkpoint):
    for seed in range(40):
        for directory in ("train", "camera"):
            write_image(Path(directory, ("cat", "dog")[seed % 2], f"pic_{seed:03}.jpg"), seed)
    tiny = {"fit": ("--arch", "two_block_vit", "--from-scratch", "--image-size", 32, "--epochs", 1)}
    if page == "README.md":
        Path("mine.safetensors").write_bytes(balanced_checkpoint.read_bytes())
    for language, text in read_code_blocks(page):
        for arguments in parse_commands(text) if not language else ():
            if "--labels" in arguments:
                labels = [
                    (row["image"], row["image"][:3]) for row in read_prediction_rows("check/to_label.csv")
                ]
                with Path("check/to_label.csv").open("w", newline="") as file:
                    csv.writer(file).writerows([("image", "class"), *labels, ("cat/pic_000.jpg", "cat")])
            if arguments[0] in ("fit", "check", "adapt"):
                run_command(arguments, *tiny.get(arguments[0], NO_WORKERS))
        if language == "python" and "FastAPI(" not in text:  # which has a test of its own
            exec(text, {})
    assert Path("check/check.html").exists()


def test_reproduction_guide_runs(data_dir, checkpoints):
    Path("data").symlink_to(data_dir)
    Path("photos").symlink_to(data_dir / "source/imagenet_c")
    tiny = ("MODEL.CKPT_PATH", checkpoints["imagenet_c"], "CORRUPTION.TYPE", "fog", "CORRUPTION.NUM_EX", 2)
    for _, text in read_code_blocks("docs/reproduce-the-papers.md"):
        for arguments in (arguments for arguments in parse_commands(text) if arguments[0] != "fetch"):
            run_command(
                arguments, *(*tiny, *NO_WORKERS, "CACHE_DIR", data_dir / "cache") * (arguments[0] != "report")
            )
    assert len(load_runs()) == 7 and Path("output/report.html").exists()


def test_research_guide_runs(monkeypatch):
    (_, method), (_, contract), *rest = read_code_blocks("docs/write-a-paper.md")
    Path("confident.py").write_text(method)
    monkeypatch.syspath_prepend(".")
    exec(contract, {})
    del sys.modules["confident"], METHODS.classes["confident"]  # the commands start in a new process
    tiny = ("MODEL.ARCH", "two_block_vit", "MODEL.IMAGE_SIZE", 32, "FIT.PRETRAINED", False, "FIT.EPOCHS", 1)
    tiny += ("CORRUPTION.NUM_EX", 8, "CACHE_DIR", "cache", *NO_WORKERS)
    for language, text in rest:
        if language == "yaml":
            Path("paper.yaml").write_text(text)
        for arguments in parse_commands(text):
            run_command(arguments, *tiny * (arguments[0] in ("run", "tune")))
    assert len(load_runs()) == 9 and "Confident" in Path("output/ranking.tex").read_text("utf-8")
    assert "The losses and other values" in Path("output/report.html").read_text("utf-8")


def test_cli_prints_help_and_an_example_per_command(capsys):
    assert main([]) == 0 and "leaderboard" in capsys.readouterr().out
    for name in COMMANDS:
        with pytest.raises(SystemExit):
            main([name, "--help"])
        assert capsys.readouterr().out.splitlines()[-1].startswith(f"  tta-bench {name} ")


def test_documentation_links_resolve():
    for page in [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page.name, file, anchor)
