"""Read a weight file into a flat state dict, without executing any pickled code."""

import codecs
import json
import logging
import os
import pickle
import re
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor, nn

from tta_methods.errors import InputError, format_truncated_list
from tta_methods.io.tensor_files import read_metadata, read_tensors

METADATA_KEY = "tta_methods"
# The keys under which training scripts nest a state dict, in timm's order of precedence.
STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict", "net")
WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")
WEIGHT_LOAD_ERRORS = (
    safetensors.SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile,
    EOFError, RuntimeError, LookupError, ValueError, OSError,
)  # fmt: skip
# Training scripts store metrics, paths and timestamps next to the weights. They unpickle as placeholders.
IGNORED_GLOBALS = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{mod}.{name}" for mod in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    "numpy.dtype", "numpy.ndarray", "datetime.datetime", "datetime.date", "datetime.timedelta",
]  # fmt: skip
LIGHTNING_VERSION_KEY = "pytorch-lightning_version"
# The attributes of a training module that are not part of its model, such as `criterion` or `val_acc`.
AUXILIARY_NAME_PATTERN = re.compile(
    r"(^|_)(criteri(on|a)|loss(es)?|metrics?|acc(uracy)?|ema|teacher)(_|$)", re.I
)
WEIGHTS_ONLY_VARIABLE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
FILE_HEADER_BYTES = 200

Weights = dict[str, Tensor]

logger = logging.getLogger(__name__)


class ArchitectureMismatchError(InputError):
    """The tensors of a file are not those of the architecture."""


class _Placeholder:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_weights(path: Path) -> tuple[Weights, dict[str, Any] | None]:
    """Return the state dict in `path`, and the metadata that `save_model` stored with it, or None."""
    if not path.is_file():
        raise InputError(f"No checkpoint at {path}.")
    with path.open("rb"):  # a PermissionError must not be reported as a corrupt file
        pass
    try:
        content, metadata = _deserialize_file(path)
    except WEIGHT_LOAD_ERRORS as error:
        raise InputError(f"{path} is not a valid weight file: {diagnose_weight_file(path)}.") from error
    if isinstance(content, dict):
        keys = [key for key in STATE_DICT_KEYS if isinstance(content.get(key), dict)]
        if len(keys) > 1:
            logger.info(f"{path} contains {' and '.join(keys)}. Using {keys[0]}, as timm does.")
        if keys:
            content = content[keys[0]]
    if not (isinstance(content, dict) and content and all(map(torch.is_tensor, content.values()))):
        raise InputError(
            f"{path} contains no state dict, at the top level or under any of: {', '.join(STATE_DICT_KEYS)}."
        )
    weights = {str(key).replace("_orig_mod.", ""): tensor for key, tensor in content.items()}
    return _strip_wrapper_prefixes(weights), metadata


def select_model_weights(weights: Weights, path: Path) -> Weights:
    """Return the part of `weights`, from `path`, that is the model inside a training module.

    The model's attribute name, such as "net.", is removed. The keys that are left out are logged.
    """
    keys = _map_model_keys(weights)
    _log_omitted_keys(weights.keys() - keys.values(), path)
    return {name: weights[key] for name, key in keys.items()}


def load_module_weights(module: nn.Module, weights: Weights, path: Path) -> None:
    """Load `weights` from `path` strictly into a user's `module`. Either may be inside a training module."""
    current = module.state_dict()
    full_keys = {key.replace("_orig_mod.", ""): key for key in current}
    module_keys = _map_model_keys({key: current[full_key] for key, full_key in full_keys.items()})
    if weights.keys() != full_keys.keys():
        # The module's own auxiliary tensors, such as its criterion's, keep their values.
        retained = {key: current[full_keys[key]] for key in full_keys.keys() - module_keys.values()}
        selected = select_model_weights(weights, path)
        weights = {
            key: weights.get(key, tensor)
            for key, tensor in retained.items()
            if _is_auxiliary(key) or key in weights
        }
        weights |= {module_keys.get(name, name): tensor for name, tensor in selected.items()}
    weights = {full_keys.get(key, key): tensor for key, tensor in weights.items()}
    load_state_dict_strict(module, weights, path, type(module).__name__)


def _map_model_keys(weights: Weights, prefix: str = "") -> dict[str, str]:
    """Return the keys of the model in `weights`, by their names inside it. All keys start with `prefix`."""
    names = {key.removeprefix(prefix): key for key in weights}
    names = {name: key for name, key in names.items() if not _is_auxiliary(name)} or names
    layer_names = [name for name, key in names.items() if weights[key].ndim > 1 or name.endswith(".bias")]
    children = {name.partition(".")[0] for name in layer_names}
    if len(children) != 1 or all(name.count(".") < 2 for name in layer_names):
        return names
    prefix += f"{children.pop()}."
    return _map_model_keys({key: weights[key] for key in weights if key.startswith(prefix)}, prefix)


def _is_auxiliary(key: str) -> bool:
    return bool(AUXILIARY_NAME_PATTERN.search(key.partition(".")[0]))


def _log_omitted_keys(keys: Collection[str], path: Path) -> None:
    if keys:
        logger.warning(
            f"Left out of {path}, as not part of the model: {format_truncated_list(sorted(keys))}."
        )


def _strip_wrapper_prefixes(weights: Weights) -> Weights:
    for prefix in WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in weights):
            return _strip_wrapper_prefixes({key.removeprefix(prefix): weights[key] for key in weights})
    return weights


def read_checkpoint_metadata(path: Path) -> dict[str, Any] | None:
    """Return the metadata that `save_model` stored in the safetensors file `path`, or None."""
    return json.loads(read_metadata(path).get(METADATA_KEY, "null"))


def diagnose_weight_file(path: Path) -> str:
    """Return the likely reason why `path` failed to load, as a clause for an error message."""
    with path.open("rb") as file:
        header = file.read(FILE_HEADER_BYTES).removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not header:
        return "it is empty"
    if header.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "it is a web page, probably from a failed download"
    if header.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so run `git lfs pull`"
    with suppress(*WEIGHT_LOAD_ERRORS), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            return "it is TorchScript, which contains code. Save the original model's state_dict() instead"
        if names := set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - set(IGNORED_GLOBALS):
            listed_names = format_truncated_list(sorted(names), 3)
            return f"it contains Python objects, which are never loaded: {listed_names}"
    return "it is truncated, or it contains Python objects, which are never loaded"


@contextmanager
def force_weights_only_load() -> Iterator[None]:
    """Force `weights_only=True` on the `torch.load` calls of other libraries."""
    previous_value = os.environ.get(WEIGHTS_ONLY_VARIABLE)
    os.environ[WEIGHTS_ONLY_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[WEIGHTS_ONLY_VARIABLE]
        else:
            os.environ[WEIGHTS_ONLY_VARIABLE] = previous_value


def _deserialize_file(path: Path) -> tuple[Any, dict[str, Any] | None]:
    if path.suffix.lower() == ".safetensors":
        weights, metadata = read_tensors(path)
        return weights, json.loads(metadata.get(METADATA_KEY, "null"))
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}, None
    try:
        return _unpickle_file(path, IGNORED_GLOBALS), None
    except pickle.UnpicklingError:
        # Lightning stores the hyperparameters, which may be any objects, beside the weights.
        content = _unpickle_file(path, torch.serialization.get_unsafe_globals_in_checkpoint(path))
        if isinstance(content, dict) and LIGHTNING_VERSION_KEY in content:
            return content, None
        raise


def _unpickle_file(path: Path, ignored_globals: Collection[str]) -> Any:
    substitutes = [
        (OrderedDict if name.endswith((".AttributeDict", "builtins.dict")) else _Placeholder, name)
        for name in ignored_globals
    ]
    with torch.serialization.safe_globals([Namespace, *substitutes]):
        return torch.load(path, map_location="cpu", weights_only=True)


def load_state_dict_strict(model: nn.Module, weights: Weights, path: Path, architecture: str) -> None:
    """Load `weights` into `model`, rejecting missing, unexpected, mismatched or NaN tensors.

    `path` and `architecture` are used in the error messages.
    """
    expected = model.state_dict()
    optional_keys = {key for key in expected if key.endswith(".num_batches_tracked")}  # absent from old files
    shared_keys = expected.keys() & weights.keys()
    invalid_keys = {
        "missing": expected.keys() - weights.keys() - optional_keys,
        "unexpected": weights.keys() - expected.keys(),
        "with a different shape": {key for key in shared_keys if expected[key].shape != weights[key].shape},
    }
    if any(invalid_keys.values()):
        details = "; ".join(
            f"{kind}: {format_truncated_list(sorted(keys), 3)}" for kind, keys in invalid_keys.items() if keys
        )
        raise ArchitectureMismatchError(f"{path} does not match {architecture}. Tensors {details}.")
    if nan_keys := [key for key, tensor in weights.items() if tensor.isnan().any()]:
        raise InputError(
            f"{path} has NaN in {format_truncated_list(nan_keys, 3)}. Its training probably diverged."
        )
    model.load_state_dict(weights)


def count_classes(weights: Weights, head_name: str, architecture: str, path: Path) -> int:
    """Return the width of the layer `head_name` in `weights`. Errors name `architecture` and `path`."""
    if f"{head_name}.weight" not in weights:
        if nested_key := next((key for key in weights if key.endswith(f".{head_name}.weight")), None):
            raise ArchitectureMismatchError(
                f"{path} has {nested_key} beside other layers, so its model is more than a {architecture}. "
                "Name the function that builds that model, as in my_model.py:build_model."
            )
        raise ArchitectureMismatchError(
            f"{path} has no {head_name}.weight, so it is not a classifier of type {architecture}. Its keys "
            f"are {format_truncated_list(weights, 3)}. If it has no head, train one with `tta-bench fit`. "
            "If it is your own module, name its builder, as in my_model.py:build_model."
        )
    return len(weights[f"{head_name}.weight"])
