"""The sentences that describe each class to a text encoder."""

import json
import re
from ast import literal_eval
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tta_methods.data.classes import get_wnid_description, load_imagenet_wnids, normalize_class_name
from tta_methods.errors import InputError, format_truncated_list, require_extra
from tta_methods.io.path_names import expand_home
from tta_methods.io.text import read_text
from tta_methods.settings import Scope, Settings, setting

PLACEHOLDER = "{}"
DEFAULT_TEMPLATES = ("a photo of a {}.",)
FILE_MODES = ("cupl", "all_prompts")
# The template list in `open_clip.zero_shot_metadata` of each mode that uses one.
TEMPLATE_LIST_NAMES = {
    "ensemble": "OPENAI_IMAGENET_TEMPLATES",
    "all_prompts": "OPENAI_IMAGENET_TEMPLATES",
    "simple_ensemble": "SIMPLE_IMAGENET_TEMPLATES",
}


def _parse_templates(value: Any) -> Any:
    """A string is one template, commas included, unless it is a Python list."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, SyntaxError, TypeError):
        if isinstance(items := literal_eval(value.strip()), list | tuple):
            return items
    return [value]


def _validate_template(template: str) -> str:
    if template.count(PLACEHOLDER) != 1:
        raise ValueError(f"each template needs exactly one {PLACEHOLDER}, where the class name goes")
    return template


Templates = Annotated[
    tuple[Annotated[str, AfterValidator(_validate_template)], ...],
    Field(min_length=1),
    BeforeValidator(_parse_templates),
]


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Settings):
    """The group CLIP: the prompts from which the head of a zero-shot model is computed."""

    prompt_mode: Literal["custom", "ensemble", "simple_ensemble", "cupl", "all_prompts"] = setting(
        "custom",
        "`custom` uses `CLIP.PROMPT_TEMPLATE`; `ensemble` OpenAI's 80 templates; `simple_ensemble` seven of "
        "them; `cupl` the file `CLIP.PROMPT_PATH`; `all_prompts` the 80 templates and the file.",
    )
    prompt_template: Templates = setting(
        DEFAULT_TEMPLATES, "One template or a list of them, each with `{}` for the class name."
    )
    prompt_path: Annotated[str, BeforeValidator(str), AfterValidator(expand_home)] = setting(
        "", "A JSON file that maps each class name to a list of sentences.", Scope.PATH
    )
    imagenet_names: Literal["wordnet", "openai"] = setting(
        "wordnet", "The words for a class that is named by its WordNet id: WordNet's, or OpenAI's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        mode = self.prompt_mode
        if (mode in FILE_MODES) != bool(self.prompt_path):
            raise InputError(
                "CLIP.PROMPT_PATH is required if CLIP.PROMPT_MODE is cupl or all_prompts, and is otherwise "
                f"not read; got the mode {mode} and the path {self.prompt_path!r}."
            )
        if mode != "custom" and self.prompt_template != DEFAULT_TEMPLATES:
            raise InputError(f"CLIP.PROMPT_TEMPLATE is read only if CLIP.PROMPT_MODE is custom, not {mode}.")


def get_readable_names(classes: Sequence[str], settings: PromptSettings) -> list[str]:
    """Return `classes` with spaces for underscores, and with the words of `settings` for WordNet ids.

    Raises:
        InputError: If there are fewer than two classes, or a name is empty or repeated.
    """
    if len(classes) < 2 or not all(map(normalize_class_name, classes)):
        raise InputError(
            f"A zero-shot model needs two or more class names, none of them empty; got {list(classes)}."
        )
    spellings = defaultdict(list)
    for name in classes:
        spellings[normalize_class_name(name)].append(name)
    if duplicates := next((names for names in spellings.values() if len(names) > 1), None):
        raise InputError(
            f"The classes {format_truncated_list(map(repr, duplicates))} would get the same prompt. "
            "Name each class once."
        )
    openai_names = {}
    if settings.imagenet_names == "openai":
        openai_names = dict(
            zip(load_imagenet_wnids(), _load_published_list("IMAGENET_CLASSNAMES"), strict=True)
        )
    return [openai_names.get(name) or _make_readable(name) for name in classes]


def _make_readable(name: str) -> str:
    if re.fullmatch(r"n\d{8}", name):
        try:
            name = get_wnid_description(name)
        except KeyError:
            raise InputError(
                f"The WordNet id {name} is not in ImageNet-21k. Name the class in words."
            ) from None
    return " ".join(name.replace("_", " ").split())


def build_prompts(classes: Sequence[str], names: Sequence[str], settings: PromptSettings) -> list[list[str]]:
    """Return the sentences that `settings` select for each of `classes`, whose readable forms are `names`."""
    mode = settings.prompt_mode
    prompts: list[list[str]] = [[] for _ in names]
    if mode == "custom":
        prompts = [
            [template.replace(PLACEHOLDER, name) for template in settings.prompt_template] for name in names
        ]
    elif mode in TEMPLATE_LIST_NAMES:
        templates = _load_published_list(TEMPLATE_LIST_NAMES[mode])
        prompts = [[fill_template(name) for fill_template in templates] for name in names]
    if mode not in FILE_MODES:
        return prompts
    sentences = _read_sentences(Path(settings.prompt_path))
    described = [
        sentences.get(normalize_class_name(label)) or sentences.get(normalize_class_name(name), [])
        for label, name in zip(classes, names, strict=True)
    ]
    if missing := [name for name, found in zip(names, described, strict=True) if not found]:
        raise InputError(
            f"{settings.prompt_path} has no sentence for {format_truncated_list(map(repr, missing))}."
        )
    return [filled + found for filled, found in zip(prompts, described, strict=True)]


def _read_sentences(path: Path) -> dict[str, list[str]]:
    """Return the sentences by normalized class name. A name that occurs twice keeps those of both entries."""
    expected = 'a JSON object such as {"dog": ["a photo of a dog.", "a puppy."]}'
    try:
        entries = json.loads(read_text(path), object_pairs_hook=tuple)
    except (OSError, json.JSONDecodeError) as error:
        raise InputError(f"Cannot read the prompts in {path} as {expected}: {error}") from error
    if not isinstance(entries, tuple):
        raise InputError(f"{path} must hold {expected}.")
    sentences: dict[str, list[str]] = defaultdict(list)
    for name, value in entries:
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(sentence, str) for sentence in values):
            raise InputError(f"{path} must hold {expected}, but its entry {name!r} is not a list of strings.")
        sentences[normalize_class_name(name)] += [" ".join(text.split()) for text in values if text.strip()]
    return sentences


def _load_published_list(name: str) -> Any:
    require_extra("open_clip", "open-clip", "OpenAI's list of templates or of class names")
    from open_clip import zero_shot_metadata

    return getattr(zero_shot_metadata, name)
