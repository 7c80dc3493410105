import pytest
import timm
from torch.testing import assert_close

from tests.helpers.methods import CLIP_METHODS, create_test_method
from tta_methods import InputError, available
from tta_methods.contract import create_tiny_vit, make_random_batches

UNSUPPORTED_METHODS = [
    "cotta",
    "dpcore",
    "foa",
    "lame",
    "memo",
    "neo",
    "pea",
    "cmf",
    "rmt",
    "roid",
    "svdp",
    "vdp",
    "vida",
    *sorted(CLIP_METHODS),
]
CASES = [
    (name, {}) for name in available() if name not in [*UNSUPPORTED_METHODS, "input_alignment", "keel"]
]  # those two have their own tests
CASES += [("cotta", {"threshold": 0}), ("roid", {"prior_correction": False})]


@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_export_reproduces_next_logits(name, settings):
    method, exported = create_test_method(name, precision="fp32", **settings), create_tiny_vit()
    first, second, third = make_random_batches(4, 4, 4)
    method(first), method(second)
    exported.load_state_dict(method.export().state_dict())
    assert_close(
        exported(2 * third - 1),
        (method.predict if method.predicts_after_adapting else method)(third),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("name", UNSUPPORTED_METHODS)
def test_export_rejects_method_without_inference_model(name):
    with pytest.raises(InputError, match="not the output of one fixed network"):
        create_test_method(name).export()


def test_export_rejects_per_batch_statistics():
    with pytest.raises(InputError, match="each batch's own statistics"):
        create_test_method("tent", timm.create_model("test_resnet"), batch_norm="batch").export()
