import pytest

from tta_methods import InputError
from tta_methods.data.classes import apply_class_names, get_display_names, load_imagenet_wnids, match_classes
from tta_methods.label_space import LabelSpace

MODEL = LabelSpace(4, ["cat", "dog", "sea_turtle", "truck"])
DUPLICATE_MODEL = LabelSpace(4, ["crane", "heron", "crane", "truck"])


@pytest.mark.parametrize(
    "names",
    [
        ["dog", "cat", "truck", "sea_turtel"],
        ["class", "cat", "dog", "sea_turtle"],
        ["DOG", "CAT", "LORRY", "TURTLE"],
        ["dogs", "cats", "trucks", "sea turtles"],
        ["0: dog", "1: cat", "2: truck", "3: sea_turtle"],
    ],
)
def test_with_classes_refuses_to_move_a_known_name(names):
    with pytest.raises(InputError, match=r"would rename output \d to .* the model's name for output \d"):
        apply_class_names(MODEL, names)


def test_with_classes_ignores_case_and_underscores():
    assert apply_class_names(MODEL, ["TRUCK", "Sea Turtle", "DOG", "CAT"]) == MODEL
    assert apply_class_names(MODEL, ["TRUCK", "Cat"]).class_indices == [0, 3]
    with pytest.raises(InputError, match="same output"):
        apply_class_names(MODEL, ["cat", "CAT"])


@pytest.mark.parametrize(
    "names", [["cat", "hound", "turtle", "truck"], ["CAT", "DOG", "SEA_TURTLE", "TRUCK"]]
)
def test_with_classes_renames_outputs_in_order(names):
    assert apply_class_names(MODEL, names).class_names == names


def test_with_classes_refuses_reordered_imagenet_descriptions():
    names = [f"{name} ({index})" for index, name in enumerate(get_display_names(LabelSpace(1000)))]
    with pytest.raises(InputError, match="would rename output 1 "):
        apply_class_names(LabelSpace(1000), ["class", *names[:-1]])
    unrelated_names = ["tiger", *(f"product {index}" for index in range(999))]
    assert apply_class_names(LabelSpace(1000), unrelated_names).class_names == unrelated_names


def test_match_classes_prefers_the_exact_case():
    assert match_classes(["A", "a", "B"], LabelSpace(3, ["a", "A", "b"])) == [1, 0, 2]


@pytest.mark.parametrize("resolve", [apply_class_names, lambda model, names: match_classes(names, model)])
def test_duplicate_output_name_is_refused(resolve):
    with pytest.raises(InputError, match=r"ambiguous.*'crane \(0\)', 'crane \(2\)'"):
        resolve(DUPLICATE_MODEL, ["crane", "heron"])


def test_duplicate_output_name_resolves_by_index():
    assert match_classes(["crane (2)", "crane (0)", "truck"], DUPLICATE_MODEL) == [2, 0, 3]
    subset = apply_class_names(DUPLICATE_MODEL, ["crane (0)", "heron"])
    assert subset.class_indices == [0, 1] and match_classes(["crane"], subset) == [0]
    assert match_classes(["crane (517)", load_imagenet_wnids()[134]], LabelSpace(1000)) == [517, 134]
