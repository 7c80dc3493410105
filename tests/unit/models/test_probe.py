"""A user's module gives its own logits and adapts like its plain equivalent, or is rejected."""

import copy
from functools import partial

import numpy as np
import pytest
import timm
import torch
from timm.models import VisionTransformer
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from tta_methods import InputError, Predictor, create, guard

OPTIONS = {"mean": 0, "std": 1, "precision": "fp32", "device": "cpu"}
VIT_SHAPE = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 5}
KEEL_SETTINGS = {"class_shares": [3, 1, 1, 1, 1], "runs": False}
IMAGES = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * torch.linspace(
    0.2, 1, 8
).view(8, 1, 1, 1)
SOURCE = [(image, index % 5) for index, image in enumerate(IMAGES)]
assert_near = partial(assert_close, atol=1e-4, rtol=1e-4)


class Wrapper(nn.Module):
    """Computes `function(self, images)` with the submodules `modules`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)
        self.eval()

    def forward(self, images):
        return self.function(self, images)


class NormalizingViT(VisionTransformer):
    def forward(self, images):
        return super().forward((images - 0.5) / 0.25)


class LoraLinear(nn.Module):
    """Has the layers of PEFT's LoRA, in the same order."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer
        self.lora_A = nn.Linear(base_layer.in_features, 2, bias=False)
        self.lora_B = nn.Linear(2, base_layer.out_features, bias=False)

    def forward(self, inputs):
        return self.base_layer(inputs) + 4 * self.lora_B(self.lora_A(inputs))


def create_vit(model_class=VisionTransformer, **options):
    torch.manual_seed(0)
    model = model_class(**VIT_SHAPE | options).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def create_cnn(*last_layers):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 5), *last_layers).eval()


def create_wrapped_vit():
    encoder = create_vit(num_classes=0)
    head = nn.Sequential(nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 5))
    return Wrapper(lambda self, images: self.head(self.encoder(images)), head=head, encoder=encoder)


def create_transformers_vit():
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.ViTConfig(**shape, image_size=32, patch_size=8, num_labels=5, initializer_range=0.2)
    return transformers.ViTForImageClassification(config).eval()


def create_torchvision_vit():
    from torchvision.models import VisionTransformer

    torch.manual_seed(0)
    model = VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=5).eval()
    nn.init.normal_(model.heads.head.weight, std=0.3)
    return model


def run_steps(name, model, count=3, **settings):
    method = create(name, model, **OPTIONS, **settings)
    return method, torch.stack([method(IMAGES) for _ in range(count)])


@pytest.mark.parametrize("engine", ["plain", "eager"])
@pytest.mark.parametrize("kind", ["subclass", "pre_hook", "hook"])
def test_source_runs_own_forward_and_hooks_of_vit(kind, engine):
    model = create_vit(NormalizingViT if kind == "subclass" else VisionTransformer)
    if kind == "pre_hook":
        model.register_forward_pre_hook(lambda _, args: (args[0] - 0.5) / 0.25)
    if kind == "hook":
        model.register_forward_hook(lambda _, __, logits: logits.flip(1))
    for name in ("source", "midea"):
        assert_near(create(name, model, engine=engine, **OPTIONS)(IMAGES), model(IMAGES))


def test_source_runs_hook_of_segformer():
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    torch.manual_seed(0)
    config = transformers.SegformerConfig(**shape, decoder_hidden_size=8, initializer_range=0.3)
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    model.register_forward_pre_hook(lambda _, args: (args[0] - 0.5) / 0.25)
    expected = nn.functional.interpolate(model(IMAGES).logits, 32, mode="bilinear")
    assert_near(create("source", model, **OPTIONS)(IMAGES), expected)


ACTIVATIONS = {
    "softmax_layer": lambda model: nn.Sequential(model, nn.Softmax(1)),
    "log_softmax_layer": lambda model: nn.Sequential(model, nn.LogSoftmax(1)),
    "softmax_function": lambda model: Wrapper(lambda self, x: self.model(x).softmax(-1), model=model),
    "log_softmax_function": lambda model: Wrapper(lambda self, x: self.model(x).log_softmax(1), model=model),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("name", "settings"), [("keel", KEEL_SETTINGS), ("tent", {"lr": 0.1})])
def test_final_softmax_does_not_change_adaptation(name, settings, activation):
    model = create_cnn()
    model[-1].weight.data *= 1000  # some probabilities underflow to 0
    _, expected = run_steps(name, model, **settings)
    assert_near(run_steps(name, ACTIVATIONS[activation](model), **settings)[1], expected)


def test_softmax_in_vit_head_is_removed():
    model, expected = create_vit(), create_vit()(IMAGES)
    model.head = nn.Sequential(model.head, nn.Softmax(1))
    assert_near(create("midea", model, **OPTIONS)(IMAGES), expected)


def test_averaged_probabilities_become_log_probabilities():
    def average_flips(self, images):
        return (self.model(images).softmax(1) + self.model(images.flip(3)).softmax(1)) / 2

    model = Wrapper(average_flips, model=create_vit())
    assert_near(create("source", model, **OPTIONS)(IMAGES).softmax(1), model(IMAGES))


def test_sigmoid_is_removed_from_one_output_and_rejected_on_several():
    def apply_sigmoid(self, images):
        return self.model(images).sigmoid().squeeze()

    binary = Wrapper(apply_sigmoid, model=create_vit(num_classes=1))
    assert_near(create("source", binary, **OPTIONS)(IMAGES).softmax(1)[:, 1], binary(IMAGES))
    with pytest.raises(InputError, match="multi-label"):
        create("source", Wrapper(apply_sigmoid, model=create_vit()), **OPTIONS)


def test_squeezed_output_of_single_image_keeps_its_classes():
    model = Wrapper(lambda self, images: self.model(images).squeeze(), model=create_cnn())
    assert_near(create("source", model, **OPTIONS)(IMAGES[:1]), model(IMAGES[:1])[None])


@pytest.mark.parametrize("stated_count", [0, 1000])
def test_replaced_head_gives_class_count(stated_count, tmp_path):
    model = timm.create_model("test_resnet", num_classes=stated_count).eval()
    model.fc = nn.Linear(model.num_features, 3)
    frame = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    predictor = Predictor(model, "source", image_size=32, precision="fp32")
    assert predictor(frame).label in ("0", "1", "2")
    predictor.export(tmp_path / "model.safetensors")
    reopened = Predictor(tmp_path / "model.safetensors", "source", precision="fp32")
    assert reopened(frame).confidence == pytest.approx(predictor(frame).confidence)


def test_head_replaced_by_identity_is_rejected():
    model = create_vit()
    model.head = nn.Identity()
    with pytest.raises(InputError, match="no classification head"):
        create("source", model, **OPTIONS)


def test_head_is_found_by_call_order():
    model = create_wrapped_vit()
    model.auxiliary_head = nn.Linear(32, 7)
    method = create("neo", model, **OPTIONS)
    assert method.model.head is method.model.network.head[2] and method(IMAGES).shape == (8, 5)


@pytest.mark.parametrize("target", ["forward", "submodule"])
def test_compiled_model_adapts_copy(target):
    model = create_cnn()
    if target == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        model[1] = torch.compile(model[1], backend="eager")
    assert_near(run_steps("tent", model, lr=0.1)[1], run_steps("tent", create_cnn(), lr=0.1)[1])
    assert all(parameter.grad is None for parameter in model.parameters())


def test_forward_bound_to_original_is_rejected_before_it_runs():
    model = create_cnn().train()
    state = copy.deepcopy(model.state_dict())
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    with pytest.raises(InputError, match=r"still uses the original's 0\.weight"):
        create("tent", model, **OPTIONS)
    assert_close(model.state_dict(), state, atol=0, rtol=0)


def create_model_with_composite_head(kind):
    model = create_vit()
    if kind == "distilled":
        return create_vit(timm.models.deit.VisionTransformerDistilled)
    if kind == "temperature":
        return Wrapper(lambda self, images: (self.model(images) / 2).softmax(1), model=model)
    if kind == "lora_qkv":
        for block in model.blocks:
            block.attn.qkv = LoraLinear(block.attn.qkv)
    model.head = LoraLinear(model.head)
    return model


@pytest.mark.parametrize("kind", ["lora_head", "lora_qkv", "distilled", "temperature"])
def test_keel_export_equals_method_with_composite_head(kind):
    model = create_model_with_composite_head(kind)
    method, _ = run_steps("keel", model, 6, **KEEL_SETTINGS)
    exported = method.export()
    expected = method.predict(IMAGES).log_softmax(1)
    actual, source = (create("source", item, **OPTIONS)(IMAGES).log_softmax(1) for item in (exported, model))
    # `predict` also counts its own batch in the logit correction.
    assert (actual - expected).abs().max() < 0.25 * (source - expected).abs().max()
    assert exported.state_dict().keys() == model.state_dict().keys()


def test_adma_supports_lora_in_mlp():
    model = create_vit()
    model.blocks[0].mlp.fc2 = LoraLinear(model.blocks[0].mlp.fc2)
    method, logits = run_steps("adma", model, 1)
    assert_near(logits[0], model(IMAGES))
    assert method.model.get_first_mlp_output_layer() is method.model.encoder.blocks[0].mlp.fc2.base_layer


def test_keel_export_rejects_nonlinear_head():
    method, _ = run_steps("keel", create_cnn(nn.Tanh()), **KEEL_SETTINGS)
    with pytest.raises(InputError, match="not linear in the bias"):
        method.export()


@pytest.mark.parametrize("name", ["norm", "cotta", "tent"])
@pytest.mark.parametrize("layer_class", [nn.BatchNorm2d, timm.layers.BatchNormAct2d])
def test_frozen_batch_norms_adapt(name, layer_class):
    model = create_cnn()
    model[1] = layer_class(8).eval()
    frozen = copy.deepcopy(model)
    timm.utils.freeze(frozen)
    settings = {"views": 2} if name == "cotta" else {}
    assert_near(run_steps(name, frozen, **settings)[1], run_steps(name, model, **settings)[1])


def test_norm_rejects_fused_batch_norms():
    model = create_cnn()
    model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    with pytest.raises(InputError, match="nothing to adapt"):
        create("norm", model, **OPTIONS)(IMAGES)


def test_step_rejects_model_that_blocks_gradients():
    model = Wrapper(lambda self, x: self.head(self.body(x).detach()), body=create_cnn(), head=nn.Linear(5, 3))
    with pytest.raises(InputError, match=r"nothing to adapt.*no_grad"):
        create("tent", model, **OPTIONS)(IMAGES)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["tent", "cotta", "keel", "vida"])
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        partial(prune.l1_unstructured, name="weight", amount=0.2),
    ],
    ids=["weight_norm", "parametrization", "prune"],
)
def test_reparametrized_layers_adapt(reparametrize, name):
    model = create_vit()
    reparametrize(model.head), reparametrize(model.blocks[0].attn.qkv)
    settings = {"views": 2} if name in ("cotta", "vida") else {}
    method, logits = run_steps(name, model, **settings)
    assert logits.isfinite().all() and method.skipped_batches == 0
    if name in ("tent", "keel"):
        assert_near(create("source", model, **OPTIONS)(IMAGES), model(IMAGES))
        assert method.export().state_dict().keys() == model.state_dict().keys()


def test_predictor_runs_bfloat16_module():
    model = create_cnn().bfloat16()
    frame = (255 * IMAGES[-1]).byte()
    prediction = Predictor(model, "source", image_size=32, **OPTIONS)(frame)
    expected = copy.deepcopy(model).float()(frame[None] / 255).softmax(1)
    assert prediction.confidence == pytest.approx(expected.max().item(), abs=1e-4)
    assert model[0].weight.dtype == torch.bfloat16


PATCH_METHOD_SETTINGS = {
    "midea": {"lr": 0.01},
    "adma": {"optimizer": "SGD", "lr": 0.01},
    "keel": {"optimizer": "SGD", "lr": 0.01, **KEEL_SETTINGS},
    "rem": {"optimizer": "SGD", "lr": 0.01},
    "foa": {"population": 2, "prompts": 1, "source": SOURCE},
    "dpcore": {"first_steps": 2, "lr": 1e-4, "source": SOURCE},
}


@pytest.mark.parametrize("name", PATCH_METHOD_SETTINGS)
def test_wrapped_vit_adapts_like_vit_with_same_head(name):
    wrapped, plain = create_wrapped_vit(), create_vit(num_classes=0)
    plain.head, plain.num_classes = wrapped.head, 5
    method, actual = run_steps(name, wrapped, **PATCH_METHOD_SETTINGS[name])
    assert_near(actual, run_steps(name, plain, **PATCH_METHOD_SETTINGS[name])[1])
    assert not torch.allclose(actual[-1], wrapped(IMAGES), atol=1e-4)
    if name in ("midea", "adma"):
        assert_near(actual[0], wrapped(IMAGES))
        assert_near(method.export()(IMAGES), method.predict(IMAGES))


@pytest.mark.parametrize(
    ("create_model", "name"),
    [
        (create_transformers_vit, "midea"),
        (create_transformers_vit, "adma"),
        (create_torchvision_vit, "midea"),
    ],
)
def test_wrapped_vit_of_other_library_adapts_like_converted_vit(create_model, name):
    model = create_model()
    wrapped = Wrapper(lambda self, images: self.model(images), model=model)
    actual, expected = (run_steps(name, item, **PATCH_METHOD_SETTINGS[name])[1] for item in (wrapped, model))
    assert_near(actual, expected)
    assert not torch.equal(actual[0], actual[-1])


def test_keel_masks_pixels_if_head_needs_every_patch():
    model = Wrapper(
        lambda self, images: self.head(self.encoder.forward_features(images).flatten(1)),
        encoder=create_vit(num_classes=0),
        head=nn.Linear(17 * 32, 5),
    )
    method, _ = run_steps("keel", model, 6, **KEEL_SETTINGS)
    assert method.last_loss > 0


def test_patch_method_rejects_wrapper_that_runs_vit_twice():
    model = Wrapper(lambda self, x: self.model(x) + self.model(x.flip(3)), model=create_vit())
    assert_near(create("tent", model, **OPTIONS)(IMAGES), model(IMAGES))
    with pytest.raises(InputError, match="runs a ViT 2 times"):
        create("midea", model, **OPTIONS)


@pytest.mark.parametrize(
    "make_output",
    [
        lambda logits: {"logits": logits[:, None], "pred_boxes": logits[:, None, :4]},
        lambda logits: [{"boxes": row[None, :4], "scores": row[4:]} for row in logits],
        lambda logits: logits[:, None].expand(-1, 10, -1),
    ],
    ids=["transformers", "torchvision", "yolo"],
)
def test_detector_is_rejected(make_output):
    with pytest.raises(InputError, match="detector"):
        create("source", Wrapper(lambda self, x: make_output(self.model(x)), model=create_cnn()), **OPTIONS)


def test_clip_model_is_rejected():
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=shape, vision_config=shape))
    with pytest.raises(InputError, match=r"CLIPModel is not an image classifier.*text"):
        create("source", model, **OPTIONS)(IMAGES)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_model_of_unknown_size_is_probed_at_first_batch(channel_count):
    model = nn.Sequential(nn.Flatten(), nn.Linear(channel_count * 5 * 7, 5), nn.Softmax(1))
    images = IMAGES[:, :channel_count, :5, :7]
    assert_near(create("source", model, **OPTIONS)(images), model[:2](images))
    with pytest.raises(InputError, match=r"fails on a float32 batch of shape \(2, 3, 32, 32\)"):
        create("source", model, **OPTIONS)(IMAGES)


def test_probe_runs_once_per_structure():
    model, batch_sizes = create_cnn(), []
    model.reductions = {"sum": lambda values: values.sum()}  # as in a metric of torchmetrics
    model.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    for name in ("tent", "norm", "keel"):
        guard(create(name, model, **OPTIONS), model)
    assert batch_sizes == [2]
    model[-1] = nn.Linear(8, 3)
    assert create("neo", model, **OPTIONS).model.num_classes == 3
    assert batch_sizes == [2, 2]
