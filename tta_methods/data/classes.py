"""Class names, and matching those of a data set to a model's outputs."""

import json
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tta_methods.data.class_directories import get_natural_sort_key, is_visible_name, normalize_unicode
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.io.text import read_text
from tta_methods.label_space import LabelSpace

logger = logging.getLogger(__name__)

IMAGENET_FILES = Path(__file__).parent / "imagenet"
CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905
CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can
    castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin
    elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard
    lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear
    pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal
    shark shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank
    telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
""".split()  # noqa: SIM905
DOMAINNET126 = """
    aircraft_carrier alarm_clock ant anvil asparagus axe banana basket bathtub bear bee bird blackberry
    blueberry bottlecap broccoli bus butterfly cactus cake calculator camel camera candle cannon canoe
    carrot castle cat ceiling_fan cello cell_phone chair chandelier coffee_cup compass computer cow crab
    crocodile cruise_ship dog dolphin dragon drums duck dumbbell elephant eyeglasses feather fence fish
    flamingo flower foot fork frog giraffe goatee grapes guitar hammer helicopter helmet horse kangaroo
    lantern laptop leaf lion lipstick lobster microphone monkey mosquito mouse mug mushroom onion panda
    peanut pear peas pencil penguin pig pillow pineapple potato power_outlet purse rabbit raccoon rhinoceros
    rifle saxophone screwdriver sea_turtle see_saw sheep shoe skateboard snake speedboat spider squirrel
    strawberry streetlight string_bean submarine swan table teapot teddy-bear television The_Eiffel_Tower
    The_Great_Wall_of_China tiger toe train truck umbrella vase watermelon whale zebra
""".split()  # noqa: SIM905


@cache
def load_imagenet_wnids() -> list[str]:
    """Return ImageNet's 1,000 WordNet ids, ordered by class index."""
    indices = json.loads((IMAGENET_FILES / "imagenet_class_to_id_map.json").read_bytes())
    return sorted(indices, key=indices.get)


def read_class_names(path: Path, allow_blank_lines: bool = True) -> list[str]:
    """Return the class names in the text file at `path`, one per line.

    Set `allow_blank_lines` to false where a line's index is a label that nothing else verifies.
    """
    if not path.is_file():
        raise InputError(f"No file of class names at {path}.")
    lines = [normalize_unicode(line.strip()) for line in read_text(path).strip().splitlines()]
    names = [line for line in lines if line]
    if not names or (len(names) < len(lines) and not allow_blank_lines):
        raise InputError(f"{path} must name one class per line, from the label 0 on, with no blank line.")
    _validate_unique_names(names, str(path))
    return names


def list_class_directories(root: Path) -> list[str]:
    """Return the sorted names of the directories in `root`, unless their order is ambiguous."""
    names = sorted(
        normalize_unicode(path.name)
        for path in root.iterdir()
        if path.is_dir() and is_visible_name(path.name)
    )
    if not names:
        raise InputError(f"{root} has no class directories to take the class names from.")
    if names != sorted(names, key=get_natural_sort_key):
        raise InputError(
            f"The directories of {root} sort in one way for torchvision and in another for timm: "
            f"{format_truncated_list(names)}. List the classes in a text file, one per line."
        )
    return names


def get_display_names(label_space: LabelSpace) -> list[str]:
    """Return a name for each predicted class of `label_space`: its name, ImageNet's, or else its index."""
    names = label_space.class_names or (
        load_imagenet_wnids() if is_imagenet(label_space) else list(map(str, range(label_space.num_classes)))
    )
    names = [names[index] for index in label_space.output_indices]
    return list(map(get_wnid_description, names)) if set(names) <= set(load_imagenet_wnids()) else names


def has_class_names(label_space: LabelSpace) -> bool:
    """Return whether `label_space` has stored class names, or is ImageNet's."""
    return bool(label_space.class_names) or is_imagenet(label_space)


def match_classes(classes: Sequence[str], label_space: LabelSpace, ordered: bool = False) -> list[int]:
    """Map the classes of a data set to the columns of a model's logits.

    Args:
        classes: The class names of the data set.
        label_space: The model's outputs.
        ordered: Whether the user stated the order of `classes`. Otherwise they are sorted directory names.

    Returns:
        For each class, its index in `label_space.output_indices`.
    """
    is_named = has_class_names(label_space)
    outputs = (
        _match_by_name(classes, label_space) if is_named else _match_by_index(classes, label_space, ordered)
    )
    columns = {output: column for column, output in enumerate(label_space.output_indices)}
    if excluded := [name for name, output in zip(classes, outputs, strict=True) if output not in columns]:
        raise InputError(
            f"The data has the classes {format_truncated_list(excluded)}, which MODEL.CLASSES leaves out."
        )
    return [columns[output] for output in outputs]


def apply_class_names(label_space: LabelSpace, names: Sequence[str]) -> LabelSpace:
    """Rename the outputs in order if `names` has one per output, or else restrict `label_space` to them.

    A permutation of the model's names changes nothing. A renaming that would move a name of the model to
    another output raises `InputError`.
    """
    if len(names) < 2:
        raise InputError(
            f"There must be at least two classes, each named once; got {format_truncated_list(names)}."
        )
    _validate_unique_names(names, "The class list")
    known = set(label_space.class_names or (load_imagenet_wnids() if is_imagenet(label_space) else ()))
    if len(names) == label_space.num_classes and not set(names) <= known:
        matches = _find_outputs(names, label_space) if known else []
        is_permutation = bool(matches) and all(matches)
        if not is_permutation or all(index in outputs for index, outputs in enumerate(matches)):
            if known:
                _validate_renaming(names, label_space, matches)
            return replace(label_space, class_names=list(names))
    if not known:
        raise InputError(
            f"{len(names)} classes are named ({format_truncated_list(names)}), but the model has "
            f"{label_space.num_classes}, and no class names. A class file has one name per line, "
            "and no header."
        )
    class_indices = _match_by_name(names, replace(label_space, class_indices=None))
    counts = Counter(class_indices)
    if aliases := [name for name, output in zip(names, class_indices, strict=True) if counts[output] > 1]:
        raise InputError(f"The classes {format_truncated_list(aliases)} name the same output more than once.")
    return replace(
        label_space,
        class_indices=sorted(class_indices) if len(class_indices) < label_space.num_classes else None,
    )


def _validate_unique_names(names: Sequence[str], source: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            examples = format_truncated_list(
                repr(f"{name} ({index})") for index, other in enumerate(names) if other == name
            )
            raise InputError(
                f"{source} has {name!r} {count} times, but classes are each named once. If these are "
                f"different outputs, add each one's index, as in {examples}."
            )


def _validate_renaming(names: Sequence[str], label_space: LabelSpace, matches: list[list[int]]) -> None:
    """Raise `InputError` if `names[index]` spells the name of an output other than `index`."""
    unknown = [name for name, outputs in zip(names, matches, strict=True) if not outputs]
    if not label_space.class_names and 2 * len(unknown) > len(names):
        return  # Weights with 1,000 unnamed outputs need not be ImageNet's.
    stem_index = _build_name_index(_list_aliases(label_space), _extract_stem)
    for index, name in enumerate(names):
        outputs = matches[index] or stem_index.get(_extract_stem(name))
        if outputs and index not in outputs:
            raise InputError(
                f"The class list would rename output {index} to {name!r}, which is the model's name for "
                f"output {outputs[0]}. The model does not know the classes "
                f"{format_truncated_list(map(repr, unknown))}: correct a misspelling, or remove a header "
                "line. To rename outputs, list them in the model's order: "
                f"{format_truncated_list(get_display_names(replace(label_space, class_indices=None)))}."
            )


def is_imagenet(label_space: LabelSpace) -> bool:
    """Return whether `label_space` has 1,000 classes that are unnamed or have ImageNet's names."""
    if label_space.num_classes != len(load_imagenet_wnids()):
        return False
    return not label_space.class_names or (
        label_space.class_names[0].startswith("tench") and label_space.class_names[-1].startswith("toilet")
    )


def _match_by_index(classes: Sequence[str], label_space: LabelSpace, ordered: bool) -> list[int]:
    """By convention, the outputs of weights without class names follow the data set's class order."""
    if label_space.num_classes != len(classes):
        raise InputError(
            f"The model has {label_space.num_classes} unnamed classes, but the data has {len(classes)}. "
            "Name the model's classes with MODEL.CLASSES."
        )
    if not ordered and (natural := sorted(classes, key=get_natural_sort_key)) != list(classes):
        raise InputError(
            "The weights name no classes, and these directories sort in two ways: "
            f"{format_truncated_list(classes)} for torchvision, but {format_truncated_list(natural)} for "
            "timm. List them in the model's order, with MODEL.CLASSES."
        )
    mapping = format_truncated_list((f"{index} is {name}" for index, name in enumerate(classes)), 20)
    logger.info(f"The weights name no classes, so the outputs follow the data's order: {mapping}.")
    return list(range(label_space.num_classes))


def _match_by_name(classes: Sequence[str], label_space: LabelSpace) -> list[int]:
    model_names = label_space.class_names or load_imagenet_wnids()
    classes = [name.strip() for name in classes]
    numbers = [str(number) for number in range(len(classes))]
    if classes in (CIFAR10, CIFAR100) and set(model_names) == set(numbers):  # fitted on numbered directories
        classes = numbers
    matches = _find_outputs(classes, label_space)
    if unknown := [name for name, outputs in zip(classes, matches, strict=True) if not outputs]:
        raise InputError(
            f"The model does not know the classes {format_truncated_list(unknown)}; its classes are "
            f"{format_truncated_list(model_names)}. Name the classes as the model does, or fine-tune a model "
            "on them with `tta-bench fit`."
        )
    predicted_outputs = set(label_space.output_indices)
    matches = [
        [output for output in outputs if output in predicted_outputs] or outputs for outputs in matches
    ]
    for name, outputs in zip(classes, matches, strict=True):
        if len(outputs) > 1:
            examples = format_truncated_list(repr(f"{name} ({output})") for output in outputs)
            raise InputError(
                f"The class {name!r} is ambiguous: it names the outputs {format_truncated_list(outputs)}. "
                f"Add the output's index to the directory name or list entry: {examples}."
            )
    return [outputs[0] for outputs in matches]


def _find_outputs(names: Sequence[str], label_space: LabelSpace) -> list[list[int]]:
    """Return the output indices that each name may mean. An exact match precedes a normalized one."""
    exact_index = _build_name_index(
        list(enumerate(label_space.class_names or load_imagenet_wnids())), normalize_unicode
    )
    normalized_index: dict[str, list[int]] = {}
    if not exact_index.keys() >= set(names):  # ImageNet's descriptions import timm, which is slow
        aliases = _list_aliases(label_space)
        aliases += [(output, f"{alias} ({output})") for output, alias in aliases]
        exact_index = _build_name_index(aliases, normalize_unicode) | exact_index
        normalized_index = _build_name_index(aliases, normalize_class_name)
    return [exact_index.get(name) or normalized_index.get(normalize_class_name(name), []) for name in names]


def _list_aliases(label_space: LabelSpace) -> list[tuple[int, str]]:
    """Return `(output_index, name)` for the model's names, and for ImageNet's wnids and descriptions."""
    aliases = list(enumerate(label_space.class_names or ()))
    if is_imagenet(label_space):
        aliases += [
            *enumerate(load_imagenet_wnids()),
            *enumerate(map(get_wnid_description, load_imagenet_wnids())),
        ]
    return aliases


def _build_name_index(aliases: list[tuple[int, str]], get_key: Callable[[str], str]) -> dict[str, list[int]]:
    outputs_by_key = defaultdict(set)
    for output, alias in aliases:
        outputs_by_key[get_key(alias)].add(output)
    return {key: sorted(outputs) for key, outputs in outputs_by_key.items() if key}


def normalize_class_name(name: str) -> str:
    """Return `name` without differences in letter case, Unicode form, underscores and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _extract_stem(name: str) -> str:
    """Also ignore digits, punctuation, accents and a plural s, so that '3: "Cats",' resembles 'cat'."""
    return re.sub(r"[\W\d]", "", unicodedata.normalize("NFD", normalize_class_name(name))).removesuffix("s")


def get_wnid_description(wnid: str) -> str:
    """Return the first WordNet lemma of `wnid`. Raise `KeyError` if it is not in ImageNet-21k."""
    return _load_imagenet_info().label_name_to_description(wnid).partition(",")[0]


@cache
def _load_imagenet_info() -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo()
