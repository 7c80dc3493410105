"""The page of `check` in Chromium, through two rounds of labels."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers.commands import read_prediction_rows
from tests.helpers.images import make_image
from tta_methods import check_adaptation, load_model
from tta_methods.cli import main
from tta_methods.data.classes import CIFAR10
from tta_methods.models.checkpoint import save_model

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
CLASS_NAMES = ["</script>", "=cmd()", *CIFAR10[2:]]
VIEWPORT = {"width": 400, "height": 800}


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(autouse=True)
def create_inputs(balanced_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(load_model(balanced_checkpoint, classes=CLASS_NAMES), Path("model.safetensors"))
    Path("my camera").mkdir()
    for seed in range(160):
        make_image(seed).resize((96, 48)).save(f"my camera/{('<b>', '=cmd()')[seed % 2]}{seed}.png")


def pick_labels(page, start=0, stop=None):
    """Assign the classes in turn, which favors no candidate."""
    page.eval_on_selector_all(
        "select",
        """(selects, [start, stop]) => selects.slice(start, stop ?? undefined).forEach((select, index) => {
            select.selectedIndex = 1 + (start + index) % 10;
            select.dispatchEvent(new Event("change"));
        })""",
        [start, stop],
    )


def save_and_run_printed_command(page):
    with page.expect_download() as download:
        page.click("#save")
    path = Path(page.inner_text("#label-path"))
    assert download.value.suggested_filename == path.name
    download.value.save_as(path)
    assert not [cell for row in read_prediction_rows(path) for cell in row.values() if cell.startswith("=")]
    assert main(shlex.split(page.inner_text("#check-command"))[1:]) == 0
    page.reload()
    return json.loads(Path("my check/check.json").read_text())


def test_page_keeps_and_saves_two_rounds_of_labels(browser):
    options = "--methods neo --metric balanced_accuracy --out 'my check' PRECISION fp32 TEST.NUM_WORKERS 0"
    assert main(shlex.split(f"check 'my camera' --model model.safetensors {options}")) == 0
    page, errors, urls = browser.new_page(viewport=VIEWPORT), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.add(request.url))
    page.goto(url := Path("my check/check.html").resolve().as_uri())
    image_count = page.locator("select").count()
    assert page.locator("h2").first.inner_text() == f"Next step: label {image_count} images"
    assert page.locator("select").first.bounding_box()["y"] < VIEWPORT["height"]

    page.locator(".enlarge").first.click()
    assert page.eval_on_selector("dialog img", "image => [image.naturalWidth, image.naturalHeight]") == [
        96,
        48,
    ]
    assert page.locator("dialog img").bounding_box()["width"] > 300 and ".png" in page.inner_text("dialog")
    page.click("dialog button")

    page.locator("select").first.select_option(label="Cannot tell")
    pick_labels(page, 1, 10)
    page.reload()
    assert page.inner_text("#progress") == f"10 of {image_count} are labelled."
    page.goto("about:blank")
    page.go_back()
    assert page.inner_text("#progress") == f"10 of {image_count} are labelled."
    page.click("#save")
    assert page.locator(".missing").count() == image_count - 10 and page.is_visible("#save-incomplete")

    pick_labels(page, 10)
    assert not page.is_visible("#missing")
    first = save_and_run_printed_command(page)
    assert (first["used_labels"], first["unrecognized_images"]) == (image_count, 1)
    assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT["width"]
    gain_box = page.locator("#gains [data-column=Gain]").first.bounding_box()
    assert gain_box["x"] + gain_box["width"] <= VIEWPORT["width"] and "neo" in page.inner_text("#terms")

    image_count += page.locator("select").count()
    pick_labels(page)
    assert save_and_run_printed_command(page)["used_labels"] == image_count > first["used_labels"]
    assert not errors and urls <= {url, "about:blank"}


def test_page_works_in_the_frame_of_a_notebook(browser):
    report = check_adaptation("model.safetensors", "my camera", methods="neo", num_workers=0)
    Path("notebook.html").write_text(f"<meta charset=utf-8>{report._repr_html_()}", encoding="utf-8")
    page = browser.new_page()
    page.goto(Path("notebook.html").resolve().as_uri())
    frame = page.frames[1]
    pick_labels(frame)
    with page.expect_download() as download:
        frame.click("#save")
    assert all(row["class"] for row in read_prediction_rows(download.value.path()))
    assert "check_adaptation(..., labels='check/to_label.csv')" in frame.inner_text("#check-command")
