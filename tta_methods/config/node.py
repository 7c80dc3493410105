"""The yacs `CfgNode` that is generated from the schema."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from typing import Any

from yacs.config import CfgNode

from tta_methods.config.keys import (
    DEPENDENT_DEFAULT,
    get_all_keys,
    get_dependent_keys,
    import_plugins,
    parse_values,
    remove_quotes,
)
from tta_methods.config.yaml_files import read_named_config
from tta_methods.errors import InputError

_YACS_TYPES = (tuple, list, str, int, float, bool, type(None))


class ConfigNode(CfgNode):
    """A `CfgNode` that converts merged values to the schema's types.

    yacs alone compares a value's type with the default's, so it would reject `3` for a float or `fog,snow`
    for a list. Keys may have any letter case, and a mistake raises `InputError`.
    """

    def merge_from_file(self, cfg_filename: str | os.PathLike[str]) -> None:
        """Merge `cfg_filename`, a YAML file or the name of a shipped config, after its `_BASE_`."""
        self.merge_from_dict(read_named_config(os.fspath(cfg_filename)))

    def merge_from_other_cfg(self, cfg_other: CfgNode) -> None:
        """Merge all values of `cfg_other`."""
        self.merge_from_dict(flatten_node(cfg_other))

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        """Merge `cfg_list`, which alternates keys and values."""
        self.merge_from_dict(parse_overrides(cfg_list))

    def merge_from_dict(self, values: Mapping[str, Any]) -> None:
        """Merge `values`, by dotted key. If one is invalid, nothing is merged."""
        import_plugins(values.get("PLUGINS"))
        parsed = parse_values(values)
        self.add_missing_defaults()
        pairs = []
        for key, value in parsed.items():
            group, name = self._locate_key(key)
            group[name] = None  # yacs lets any type replace None
            if value is MISSING:
                pairs += [key, DEPENDENT_DEFAULT]
            else:  # yacs cannot hold a plug-in's Path or Enum, which is converted again later
                pairs += [key, value if type(value) in _YACS_TYPES else values[key]]
        super().merge_from_list(pairs)

    def add_missing_defaults(self) -> None:
        """Add each key that the node lacks, such as those of a method that was registered later."""
        for key, default in get_default_values().items():
            group, name = self._locate_key(key)
            group.setdefault(name, default)

    def _locate_key(self, key: str) -> tuple[CfgNode, str]:
        """Return the node that holds `key`, creating it if needed, and the key's name within it."""
        group_name, _, name = key.rpartition(".")
        if group_name and group_name not in self:
            self[group_name] = CfgNode()
        return self[group_name] if group_name else self, name

    @classmethod
    def _decode_cfg_value(cls, value: Any) -> Any:
        """Return `value` unchanged: it is already parsed, and yacs would turn the path "2024" into an int."""
        return value


def get_cfg(name: str | os.PathLike[str] | None = None) -> ConfigNode:
    """Return a new, mutable yacs `CfgNode` with every config key.

    A key whose default depends on the method, its preset or the data set, such as `OPTIM.LR`, holds the
    string "default" until it is set.

    Args:
        name: A shipped config such as "imagenet_c/midea", or a YAML file, to merge into the defaults.
    """
    node = ConfigNode()
    if name is None:
        node.add_missing_defaults()
    else:
        node.merge_from_file(name)
    return node


def get_default_values() -> dict[str, Any]:
    """Return the values of the default node by dotted key."""
    dependent_keys = get_dependent_keys()
    return {
        key: DEPENDENT_DEFAULT if key in dependent_keys else spec.default
        for key, spec in get_all_keys().items()
    }


def flatten_node(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of `node` by dotted upper-case key, each starting with `prefix`."""
    values: dict[str, Any] = {}
    for name, value in node.items():
        key = f"{prefix}{name}".upper()
        values |= flatten_node(value, f"{key}.") if isinstance(value, CfgNode) else {key: value}
    return values


def parse_overrides(overrides: Sequence[Any]) -> dict[str, Any]:
    """Return `overrides`, which alternates keys and values, as a dictionary by upper-case key."""
    keys = [str(key) for key in overrides[::2]]
    if options := [key for key in keys if key.startswith("--")]:
        raise InputError(f"{options[0]} must come before the KEY VALUE pairs.")
    if len(overrides) % 2:
        raise InputError(
            f"Overrides come in pairs, KEY VALUE, but these do not: {' '.join(map(str, overrides))}"
        )
    return {
        key.upper(): os.fspath(value) if isinstance(value, os.PathLike) else remove_quotes(value)
        for key, value in zip(keys, overrides[1::2], strict=True)
    }
