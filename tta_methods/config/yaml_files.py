"""Find YAML configs and read them as values by dotted upper-case key."""

import io
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from tta_methods.config.external_formats import validate_native_config
from tta_methods.config.keys import get_inherited_keys, get_setting_keys, import_plugins, list_parent_methods
from tta_methods.data.dataset import DATASETS
from tta_methods.errors import InputError, resolve_choice
from tta_methods.io.migrations import migrate_config
from tta_methods.io.text import read_text
from tta_methods.registry import METHODS
from tta_methods.tasks.task import TASKS

BASE_KEY = "_BASE_"
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# A wheel has the configs inside the package, and a checkout next to it.
SHIPPED_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "cfgs"
    if (_PACKAGE_DIRECTORY / "cfgs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "cfgs"
)
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NULL_TAG = "tag:yaml.org,2002:null"
_QUOTED_LITERAL = re.compile(r"""(['"])([-+.\d][\d._eE+-]*|True|False)\1""")


class _ConfigLoader(yaml.SafeLoader):
    """Load scalars as strings and mappings by dotted key.

    The schema converts the strings later, so `1e-5` is a number and a directory named `2024` is not.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        character: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE_TAG, _NULL_TAG)]
        for character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_dotted_mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        """Construct `node`. Unlike PyYAML, merge a repeated group and reject a conflicting repeated key."""
        explicit_key_nodes = {key_node for key_node, _ in node.value}
        self.flatten_mapping(node)  # expands `<<`
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            name = self.construct_scalar(key_node).upper()
            value = self.construct_object(value_node, deep=True)
            values = {name: value}
            if isinstance(value, dict):
                if nested := [key.value for key, child in value_node.value if child.id == "mapping"]:
                    raise InputError(
                        f"{name}.{nested[0].upper()} takes a value, not further keys. "
                        "Check the indentation below it."
                    )
                values = {f"{name}.{key}": item for key, item in value.items()}
            if key_node not in explicit_key_nodes:
                merged |= values
                continue
            for key, item in values.items():
                if explicit.setdefault(key, item) != item:
                    mark = key_node.start_mark
                    raise InputError(f"{mark.name} sets {key} a second time, on line {mark.line + 1}.")
        return merged | explicit


_ConfigLoader.add_constructor("tag:yaml.org,2002:map", _ConfigLoader.construct_dotted_mapping)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the values in the YAML file at `path` by dotted upper-case key, with scalars as strings."""
    stream = io.StringIO(read_text(path))
    stream.name = str(path)  # PyYAML cites it in error positions
    try:
        values = yaml.load(stream, _ConfigLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold lines of the form `KEY: value`.")
    return values


@cache
def list_shipped_configs() -> Mapping[str, Path]:
    """Return the path of each shipped config by its name, such as `imagenet_c/midea`."""
    return {
        f"{path.parent.name}/{path.stem}": path for path in sorted(SHIPPED_CONFIG_DIRECTORY.glob("*/*.yaml"))
    }


def read_named_config(
    name: str, directory: Path = Path(), included_by: tuple[Path, ...] = (), allow_external: bool = False
) -> dict[str, Any]:
    """Return the values that a config sets, by dotted upper-case key.

    Args:
        name: A file, a shipped config such as `imagenet_c/midea`, or any `<data set>/<method>`.
        directory: The directory that a relative file name starts from.
        included_by: The files whose `_BASE_` chain leads here.
        allow_external: Whether to accept a file that appears to be another harness's.
    """
    if (directory / name).is_file():
        return read_config(directory / name, included_by, allow_external)
    shipped = list_shipped_configs()
    short_name = name.removeprefix("cfgs/").removesuffix(".yaml").lower()
    if short_name in shipped:
        return read_config(shipped[short_name], included_by)
    benchmark, _, method_name = short_name.partition("/")
    base_path = shipped.get(f"{benchmark}/base")
    base = read_config(base_path) if base_path else {"CORRUPTION.DATASET": benchmark}
    if method_name and base["CORRUPTION.DATASET"] in DATASETS.list_names():
        if method_name == "base":
            return base
        if method_name in METHODS.list_names() and list_parent_methods(METHODS[method_name]):
            return _read_parent_config(benchmark, method_name)
        custom_dataset = TASKS[DATASETS[base["CORRUPTION.DATASET"]].task].custom_dataset_name
        values = _read_method_values(method_name, custom_dataset, shipped)
        # A method for CLIP keeps its model.
        return values | base | {key: values[key] for key in values.keys() & {"MODEL.ARCH"}}
    try:
        generated_names = [f"{dataset}/{method_name}" for dataset in DATASETS.list_names()]
        resolve_choice(short_name, [*shipped, *generated_names], "shipped config")
    except InputError as error:
        raise InputError(f"No file at {directory / name}. {error}") from None
    raise InputError(f"{name} names no method. Add one, as in {benchmark}/keel.")


def _read_parent_config(benchmark: str, method_name: str) -> dict[str, Any]:
    """Return the config of a plug-in's parent method, without the fields whose default it changes."""
    method = METHODS[method_name]
    parent = list_parent_methods(method)[0]
    excluded = {*get_setting_keys(parent.name, parent.settings_class).values()} - {
        *get_inherited_keys(method)
    }
    values = read_named_config(f"{benchmark}/{parent.name}") | {"MODEL.ADAPTATION": method_name}
    return {key: value for key, value in values.items() if key not in excluded}


def _read_method_values(method_name: str, custom_dataset: str, shipped: Mapping[str, Path]) -> dict[str, Any]:
    """Return the method's batch size and preset from its config for users' data, without that base config."""
    path = shipped.get(f"{custom_dataset}/{method_name}")
    if not path:
        return {"MODEL.ADAPTATION": method_name}
    values = read_yaml(path)
    base_name = str(values.pop(BASE_KEY, "")).removeprefix(f"{custom_dataset}/")
    return values if base_name == "base" else _read_method_values(base_name, custom_dataset, shipped) | values


def read_config(
    path: Path, included_by: tuple[Path, ...] = (), allow_external: bool = False
) -> dict[str, Any]:
    """Return the values of the file at `path`, on top of those of its `_BASE_`.

    `included_by` and `allow_external` are as in `read_named_config`.
    """
    if path.resolve() in included_by:
        raise InputError(f"{path} is its own {BASE_KEY}.")
    values = read_yaml(path)
    for key, value in values.items():
        if isinstance(value, list) and any(isinstance(item, list | dict | None) for item in value):
            raise InputError(f"{key} in {path} should be a value, or a list of values such as [a, b].")
        # yacs evaluates strings, so its users write "'2024'" for a string that looks like a number.
        if isinstance(value, str) and (match := _QUOTED_LITERAL.fullmatch(value)):
            values[key] = match[2]
    values = migrate_config(values)
    if base_name := values.pop(BASE_KEY, None):
        import_plugins(values.get("PLUGINS"))  # the base may name their data set or method
        chain = (*included_by, path.resolve())
        return read_named_config(str(base_name), path.parent, chain, allow_external) | values
    if not allow_external:
        validate_native_config(values, path)
    return values
