import pytest

from tta_methods.errors import InputError, resolve_choice

OPTIONS = ["tent", "memo", "cat", "gaussian_noise", "OPTIM.LR", "TEST.BATCH_SIZE"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("tant", "tent"), ("cta", "cat"), ("gaussian", "gaussian_noise"), ("test.batchsize", "TEST.BATCH_SIZE")],
)
def test_resolve_choice_suggests_near_match(name, expected):
    with pytest.raises(InputError, match=f"Did you mean '{expected}'"):
        resolve_choice(name, OPTIONS, "name")


@pytest.mark.parametrize("name", ["moment", "OPTIM.STEPS", "TEST.IMAGE_SIZE", "gaussian_blur", ""])
def test_resolve_choice_lists_options_without_near_match(name):
    with pytest.raises(InputError, match="Choose from: tent, memo"):
        resolve_choice(name, OPTIONS, "name")
