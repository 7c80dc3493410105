"""The generated reference tables are complete and up to date."""

import re
import runpy

import pytest

from tests.helpers.paths import REPOSITORY_ROOT
from tta_methods import available
from tta_methods.cli import main
from tta_methods.config.keys import get_all_keys, get_harness_keys, get_setting_keys, is_builtin_method
from tta_methods.registry import METHODS


def test_reference_pages_are_current():
    pages = runpy.run_path(str(REPOSITORY_ROOT / "docs" / "generate_reference.py"))["render_pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert len(pages) == 2
    assert not stale, "Run: python docs/generate_reference.py"


def test_every_builtin_key_has_description():
    keys = set(get_harness_keys())
    for method in filter(is_builtin_method, map(METHODS.__getitem__, available())):
        keys.update(get_setting_keys(method.name, method.settings_class).values())
    specs = get_all_keys()
    assert sorted(key for key in keys if not specs[key].description) == []


def test_list_prints_descriptions_and_presets(capsys):
    assert main(["list", "midea"]) == 0
    output = capsys.readouterr().out
    assert "Whether SGD uses Nesterov momentum." in output
    assert "Preset custom_model" in output and "lr_per_image=2.5e-05" in output


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tent", "none"),
        ("keel", "optional: source statistics"),
        ("actmad", "required: source images"),
        ("foa", "required: source images or source statistics"),
    ],
)
def test_list_states_source_data(name, expected, capsys):
    assert main(["list", name]) == 0
    assert re.search(f"^Source data +{expected}$", capsys.readouterr().out, re.MULTILINE)
