import ast
import configparser
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.helpers.paths import REPOSITORY_ROOT


def test_wheel_contains_every_module_and_data_file(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("tta_methods", "cfgs"):
        shutil.copytree(REPOSITORY_ROOT / name, tmp_path / name, ignore=ignored)
    expected = {p.relative_to(tmp_path).as_posix() for p in tmp_path.rglob("*") if p.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {name.replace("cfgs/", "tta_methods/cfgs/") for name in expected}


def test_help_imports_no_heavy_library():
    program = "import sys, tta_methods.cli; print({'torch', 'numpy', 'timm'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY_ROOT, text=True).strip()
        == "set()"
    )


def test_minimum_versions_exclude_releases_with_decoding_errors():
    """Before 17, av takes BT.709 colours for BT.601. Before 11.3, Pillow's wheels cannot read AVIF."""
    floors = dict(
        re.findall(r"^ +(av|pillow)>=(\d+\.\d+)", (REPOSITORY_ROOT / "setup.cfg").read_text(), re.MULTILINE)
    )
    assert float(floors["av"]) >= 17 and float(floors["pillow"]) >= 11.3


def read_required_distributions():
    (config := configparser.ConfigParser()).read(REPOSITORY_ROOT / "setup.cfg")
    return {re.match(r"[\w-]+", line)[0] for line in config["options"]["install_requires"].split()}


def test_install_requires_covers_every_module_level_import():
    required, distributions, missing = read_required_distributions(), packages_distributions(), set()
    for path in (REPOSITORY_ROOT / "tta_methods").rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            for package in {name.partition(".")[0] for name in names} - {
                *sys.stdlib_module_names,
                "tta_methods",
            }:
                if not required & {name.lower().replace("_", "-") for name in distributions.get(package, [])}:
                    missing.add((path.relative_to(REPOSITORY_ROOT / "tta_methods").as_posix(), package))
    # These modules are imported only after the check for their extra.
    assert {module for module, _ in missing} <= {
        "benchmark/sweeps/job.py",
        "data/corruptions/opencv_shim.py",
        "inference/onnx_editing.py",
    }


def test_plain_install_omits_corruption_libraries():
    required = read_required_distributions()
    assert not [name for name in required if re.search("opencv|corruptions", name)]


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("imagecorruptions", "corruptions", ["folder/source", "CACHE_DIR", "empty"]),
        ("kornia", "targets", ["cifar10_c/adma", "ADMA.TARGET", "sobel"]),
        ("transformers", "transformers", ["acdc/source"]),
        ("av", "video", []),
    ],
)
def test_missing_extra_is_reported_in_one_line(module, extra, arguments, bench, predict, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    Path("clip.mp4").touch()
    assert (bench(*arguments) if arguments else predict("clip.mp4")) == 1
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err.splitlines()[-1]
