"""Compatibility of timm releases before 1.0.22 with huggingface_hub 2.

RobustBench pins timm 1.0.9, and transformers requires huggingface_hub 2.4, so no version constraint suits
both. This module imports neither torch nor timm.
"""

import re
import sys
from importlib import import_module, metadata, reload
from typing import NoReturn

FIRST_COMPATIBLE_TIMM_VERSION = (1, 0, 22)
REMOVED_HUB_FUNCTION = "repo_type_and_id_from_hf_id"


def enable_timm_downloads() -> None:
    """Define `REMOVED_HUB_FUNCTION` if the installed timm imports it and huggingface_hub lacks it.

    timm calls it only for uploads, but disables downloads too when the import fails.
    """
    timm_version = tuple(map(int, re.findall(r"\d+", metadata.version("timm"))[:3]))
    if timm_version >= FIRST_COMPATIBLE_TIMM_VERSION:
        return
    hub = import_module("huggingface_hub")
    if not hasattr(hub, REMOVED_HUB_FUNCTION):
        setattr(hub, REMOVED_HUB_FUNCTION, _reject_upload)
        if timm_hub := sys.modules.get("timm.models._hub"):  # the caller imported timm first
            reload(timm_hub)


def _reject_upload(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(f"huggingface_hub 2 has no {REMOVED_HUB_FUNCTION}. Uploads need timm>=1.0.22.")
