"""Regenerate the tables in configs.md and settings.md from the fields' descriptions.

Run `python docs/generate_reference.py` after changing a config key or a method's settings.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tta_methods.config.keys import get_harness_keys, get_setting_keys, is_builtin_method
from tta_methods.registry import METHODS
from tta_methods.settings import OptimSettings, Settings, get_field_descriptions

DOCS_DIRECTORY = Path(__file__).parent
GENERATED_SECTION = re.compile(r"(?<=<!-- generated: begin -->\n).*(?=<!-- generated: end -->)", re.DOTALL)
DEFAULT_LABELS = {
    "CACHE_DIR": "per user",
    "CORRUPTION.TYPE": "the standard 15",
    "TEST.NUM_WORKERS": "per machine",
}


def format_value(value: object) -> str:
    """Return `value` as a Markdown cell, which is empty for an empty string or tuple."""
    if value in ("", ()):
        return ""
    if isinstance(value, tuple):
        return ", ".join(map(format_value, value))
    if isinstance(value, str):
        return f"`{value}`"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def format_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of `headers` and `rows`, unpadded so that a change affects only its row."""
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def format_config_keys() -> str:
    """Return the table of the keys that do not depend on the method, top-level keys first."""
    rows = [
        (f"`{key}`", DEFAULT_LABELS.get(key) or format_value(spec.default), spec.description)
        for key, spec in get_harness_keys().items()
    ]
    rows.sort(key=lambda row: row[0].rpartition(".")[0])
    return format_table(["Key", "Default", "Meaning"], rows)


def format_settings(name: str, settings_class: type[Settings], omitted_rows: Sequence[object] = ()) -> str:
    """Return the section `name` for `settings_class`, without the rows that equal `omitted_rows`."""
    rows = [row for row in list_setting_rows(name, settings_class) if row not in omitted_rows]
    blocks = [f"## `{name}`\n"]
    blocks.append(format_table(["Setting", "Key", "Default", "Meaning"], rows) if rows else "No settings.\n")
    for preset, values in settings_class.presets.items():
        items = "; ".join(f"`{field}` {format_value(value)}" for field, value in values.items())
        blocks.append(f"The preset `{preset}` sets {items}.\n")
    return "\n".join(blocks)


def list_setting_rows(group: str, settings_class: type[Settings]) -> list[tuple[str, ...]]:
    """Return the name, key in `group`, default and description of each field of `settings_class`."""
    keys = get_setting_keys(group, settings_class)
    defaults = settings_class()
    return [
        (f"`{field}`", f"`{keys[field]}`", format_value(getattr(defaults, field)), description)
        for field, description in get_field_descriptions(settings_class).items()
    ]


def format_method_settings() -> str:
    """Return the section of the shared optimizer settings, and one for each built-in method."""
    shared_rows = [row for row in list_setting_rows("OPTIM", OptimSettings) if row[0] != "`lr`"]
    sections = [
        format_settings(method.name, method.settings_class, shared_rows)
        for method in METHODS.list_classes()
        if is_builtin_method(method)
    ]
    return "\n".join([format_settings("OPTIM", OptimSettings), *sections])


def render_pages() -> dict[Path, str]:
    """Return the up-to-date text of each page that has a generated section."""
    pages = {}
    for name, section in {
        "configs.md": format_config_keys(),
        "settings.md": format_method_settings(),
    }.items():
        before, after = GENERATED_SECTION.split((DOCS_DIRECTORY / name).read_text("utf-8"))
        pages[DOCS_DIRECTORY / name] = f"{before}\n{section}\n{after}"
    return pages


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, "utf-8")
