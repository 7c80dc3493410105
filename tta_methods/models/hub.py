"""Read the config files of a model on the Hugging Face hub or in a local directory."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tta_methods.errors import InputError, get_first_line

HUB_PREFIX = "hf-hub:"
OPEN_CLIP_PREFIX = "open_clip:"


def is_open_clip_name(name: str) -> bool:
    """Return whether `name` has open_clip's prefix, or is like "RN50.openai" or "ViT-B-32.weights/a.pt"."""
    return bool(re.match(rf"{OPEN_CLIP_PREFIX}|(RN\d|ViT-)[^/.]*(\.|$)", name)) and not Path(name).is_dir()


def strip_hub_prefix(name: str) -> str:
    """Return `name` without "hf-hub:", and without "timm/", since timm resolves those models offline."""
    return name.replace("hf_hub:", HUB_PREFIX).removeprefix(HUB_PREFIX).removeprefix("timm/")


def read_model_json(name: str, filename: str) -> dict[str, Any]:
    """Return the JSON file `filename` of the directory or hub model `name`, or {} if there is none."""
    from huggingface_hub import errors

    if is_open_clip_name(name) or (
        not Path(name, filename).is_file()
        and not Path(name, "config.json").is_file()
        and "/" not in strip_hub_prefix(name)
    ):
        return {}
    try:
        return dict(json.loads(_resolve_file(name, filename).read_bytes()))
    except Exception as error:  # the hub client's exceptions have no common base class
        is_missing = isinstance(error, errors.EntryNotFoundError | FileNotFoundError)
        # Offline, the hub cache cannot distinguish a missing file from one that was never downloaded.
        if is_missing and (filename != "config.json" or Path(name).is_dir()):
            return {}
        raise InputError(
            f"Cannot read the {filename} of {name}, as a directory or on the Hugging Face hub: "
            f"{get_first_line(error)} For a file, set MODEL.CKPT_PATH."
        ) from error


def read_model_card_metadata(name: str) -> dict[str, Any]:
    """Return the YAML front matter of the model `name`'s README. It is optional, so errors give {}."""
    from huggingface_hub import metadata_load

    with suppress(Exception):
        return metadata_load(_resolve_file(name, "README.md")) or {}
    return {}


def parse_label_names(labels: Any) -> list[str] | None:
    """Return the class names in index order, or None. `labels` is a list, an id2label or a label2id."""
    if isinstance(labels, dict):
        is_id_to_label = all(str(key).isdigit() for key in labels)
        pairs = labels.items() if is_id_to_label else [(index, name) for name, index in labels.items()]
        labels = [name for _, name in sorted(pairs, key=lambda pair: int(pair[0]))]
    return [str(name).strip() for name in labels] if labels else None


def _resolve_file(name: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name, filename)
    repository, _, revision = strip_hub_prefix(name).partition("@")
    return Path(hf_hub_download(repository, filename, revision=revision or None))
