import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from tests.helpers.clip import create_tiny_clip, save_tiny_clip
from tests.helpers.images import make_image, write_image
from tests.helpers.methods import create_test_method
from tta_methods import (
    InputError,
    Predictor,
    check_adaptation,
    compute_source_statistics,
    create,
    create_zero_shot_classifier,
    get_cfg,
    load_model,
    run_benchmark,
)
from tta_methods.cli import main
from tta_methods.config.loader import load_config
from tta_methods.contract import make_random_batches
from tta_methods.methods.keel import compute_weight_scale
from tta_methods.models.checkpoint import save_model
from tta_methods.models.loader_registry import create_model, get_model_metadata
from tta_methods.models.prompts import PromptSettings, build_prompts, get_readable_names
from tta_methods.models.text_encoders import TransformersTextEncoder
from tta_methods.models.zero_shot import build_zero_shot_head, find_text_tower
from tta_methods.registry import METHODS, available

CLASSES = ["dog", "sea turtle", "horse"]
OPEN_CLIP_TOWERS = {
    "vit": {"image_size": 32, "patch_size": 8, "layers": 2, "width": 32, "head_width": 16},
    "resnet": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4},
}


@pytest.fixture(scope="module")
def classifier(clip_directory):
    return create_zero_shot_classifier(clip_directory, CLASSES)


def compute_pipeline_logits(model, path, classes):
    from transformers import pipeline

    zero_shot = pipeline("zero-shot-image-classification", str(model), device="cpu")
    inputs = zero_shot.preprocess(str(path), classes, hypothesis_template="a photo of a {}.")
    return zero_shot.forward(inputs)["logits"][0]


def compute_source_logits(predictor, path):
    logits = []
    predictor.method.get_inference_model().head.register_forward_hook(
        lambda _, __, output: logits.append(output)
    )
    predictor(path)
    return logits[0][0]


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_source_logits_equal_the_pipeline_from_a_file(family, tmp_path):
    directory = save_tiny_clip(tmp_path / "model", family)
    predictor = Predictor(directory, "source", classes=CLASSES, guard=False, device="cpu")
    # The two libraries' bicubic filters may round a resized pixel differently.
    for size, tolerance in (((32, 32), 1e-4), ((70, 45), 0.02)):
        make_image(0).resize(size).save(path := tmp_path / "image.png")
        expected = compute_pipeline_logits(directory, path, CLASSES)
        assert expected.std() > 0.2
        torch.testing.assert_close(compute_source_logits(predictor, path), expected, rtol=0, atol=tolerance)


@pytest.mark.real
def test_source_logits_equal_the_pipeline_on_real_weights(tmp_path):
    name = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
    make_image(0).resize((224, 224)).save(path := tmp_path / "image.png")
    predictor = Predictor(name, "source", classes=CLASSES, guard=False, device="cpu")
    expected = compute_pipeline_logits(name, path, CLASSES)
    torch.testing.assert_close(compute_source_logits(predictor, path), expected, rtol=0, atol=1e-3)


def test_head_is_the_normalized_mean_of_normalized_prompt_embeddings():
    model, processor = create_tiny_clip()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    templates = ["a {}.", "a drawing of a {}, in ink."]
    classifier = create_zero_shot_classifier(model, CLASSES, processor=processor, prompt_template=templates)
    for row, name in zip(classifier.head.classifier.weight, CLASSES, strict=True):
        tokens = processor(text=[text.format(name) for text in templates], padding=True, return_tensors="pt")
        mean = F.normalize(model.get_text_features(**tokens).pooler_output).mean(0)
        torch.testing.assert_close(row, model.logit_scale.exp() * mean / mean.norm(), rtol=0, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_name_directory_and_object_give_one_model(clip_directory, classifier):
    from transformers import CLIPModel

    image = make_image(0)
    expected = Predictor(classifier, "source")(image).probabilities
    for model in (clip_directory, CLIPModel.from_pretrained(clip_directory)):
        np.testing.assert_array_equal(
            Predictor(model, "source", classes=CLASSES)(image).probabilities, expected
        )
    torch.testing.assert_close(
        load_model(clip_directory, classes=CLASSES).state_dict(), classifier.state_dict()
    )


@pytest.mark.parametrize("name", [name for name in available() if METHODS[name].classifies])
def test_every_classification_method_runs_on_the_image_tower(name, classifier):
    source = [(image, index % 3) for index, image in enumerate(make_random_batches(8)[0])]
    statistics = (
        {"source_statistics": compute_statistics(classifier)} if name in ("pea", "input_alignment") else {}
    )
    method = create_test_method(name, classifier, source=source, **statistics)
    for images in make_random_batches(4, 4):
        logits = method(images)
        assert logits.shape == (4, 3) and logits.isfinite().all()
    assert method.skipped_batches == 0


def compute_statistics(model):
    return compute_source_statistics(model, list(make_random_batches(16)[0]))


def test_adapt_exports_a_model_without_the_text_encoder(clip_directory, data_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(clip_directory, "model")
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    arguments = ["adapt", str(data_dir / "clean"), "--model", directory, "--mix"]
    options = ["--classes", "classes.txt", "--method", "midea", "--export", "adapted.safetensors"]
    assert not main([*arguments, *options, "CLIP.PROMPT_TEMPLATE", "a {}, a pet.", "TEST.NUM_WORKERS", "0"])
    assert not main([*arguments, "TEST.NUM_WORKERS", "0"])  # the state supplies the classes and the prompts
    shutil.rmtree(directory)
    exported = load_model("adapted.safetensors")
    assert find_text_tower(exported) is None and Predictor(exported)(make_image(0)).label in CLASSES
    with pytest.raises(InputError, match="text tower"):
        create("tpt", exported)


def test_run_takes_the_class_names_from_the_directories(clip_directory, tmp_path):
    for index, name in enumerate(["n01440764", "sea_turtle"] * 2):
        write_image(tmp_path / "data" / name / f"{index}.png", index)
    cfg = get_cfg("folder/source")
    cfg.merge_from_list(
        ["MODEL.ARCH", clip_directory, "DATA_DIR", tmp_path / "data", "CORRUPTION.TYPE", "none"]
    )
    cfg.merge_from_list(["SAVE_DIR", tmp_path / "output", "CACHE_DIR", tmp_path, "TEST.NUM_WORKERS", 0])
    result = run_benchmark(cfg)
    expected = run_benchmark(cfg, create_zero_shot_classifier(clip_directory, ["n01440764", "sea_turtle"]))
    assert result.protocol["weights"] == expected.protocol["weights"]
    assert str(clip_directory) not in json.dumps(result.protocol)
    assert load_config(result.directory / "config.yaml").clip == PromptSettings()


def test_check_adaptation_takes_class_names(clip_directory, data_dir, tmp_path):
    options = {"classes": CLASSES, "prompt_template": "a {}.", "methods": "tda", "num_workers": 0}
    check_adaptation(clip_directory, data_dir / "clean", output_directory=tmp_path, **options)
    assert "sea turtle" in (tmp_path / "check.json").read_text()


def test_classes_may_be_a_directory_of_class_directories(clip_directory, tmp_path):
    with pytest.raises(InputError, match="no class directories"):
        Predictor(clip_directory, classes=tmp_path)
    for name in ("sea_turtle", "dog", ".ipynb_checkpoints"):
        (tmp_path / name).mkdir()
    assert Predictor(clip_directory, classes=tmp_path).classes == {0: "dog", 1: "sea_turtle"}
    (tmp_path / "Ox").mkdir()
    with pytest.raises(InputError, match="sort in one way"):
        Predictor(clip_directory, classes=tmp_path)


def test_keel_aligns_to_natural_photos_and_trains_at_a_quarter_of_its_rate(classifier):
    method = create("keel", classifier)
    weight_scale = compute_weight_scale(classifier.blocks.parameters())
    assert method.alignment.input is not None
    assert method.model_lr_scale == 0.25 * min(2, weight_scale / 0.0026)


def test_fit_still_gets_a_trainable_classifier(clip_directory):
    assert type(create_model(str(clip_directory), num_classes=4)).__name__ == "CLIPForImageClassification"


def test_class_names_are_made_readable():
    classes = ["n01440764", "sea_turtle", "n02012849", "n03126707"]
    assert get_readable_names(classes, PromptSettings()) == ["tench", "sea turtle", "crane", "crane"]
    assert get_readable_names(classes, PromptSettings(imagenet_names="openai"))[2:] == [
        "crane bird",
        "construction crane",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_modes_select_templates_and_sentences(encoding, tmp_path):
    path = tmp_path / "prompts.json"
    path.write_text(
        '{"Sea Turtle": [" a café. ", ""], "tench": "fish", "tench": ["carp"], "x": []}', encoding
    )
    classes, names = ["sea_turtle", "n01440764"], ["sea turtle", "tench"]

    def build(mode, **options):
        return build_prompts(classes, names, PromptSettings(prompt_mode=mode, **options))

    assert build("cupl", prompt_path=path) == [["a café."], ["fish", "carp"]]
    assert build("custom", prompt_template="{a} {}, b") == [["{a} sea turtle, b"], ["{a} tench, b"]]
    assert [len(build(mode)[0]) for mode in ("ensemble", "simple_ensemble")] == [80, 7]
    assert build("all_prompts", prompt_path=path)[1] == [*build("ensemble")[1], "fish", "carp"]


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        ([], {}, "needs class names"),
        (["dog"], {}, "two or more"),
        (["dog", " "], {}, "none of them empty"),
        (["sea_turtle", "dog", "Sea turtle"], {}, "'sea_turtle', 'Sea turtle' would get the same prompt"),
        (["n00000000", "dog"], {}, "n00000000 is not in ImageNet-21k"),
        (CLASSES, {"prompt_template": "a photo"}, "exactly one {}"),
        (CLASSES, {"prompt_template": "very " * 20 + "{}"}, "context length of 64"),
        (CLASSES, {"prompt_mode": "cupl"}, "PROMPT_PATH is required"),
        (CLASSES, {"prompt_mode": "ensemble", "prompt_template": "{}"}, "only if CLIP.PROMPT_MODE is custom"),
        (CLASSES, {"prompt_mode": "cupl", "prompt_path": '{"dog": ["a"]}'}, "no sentence for 'sea turtle'"),
        (CLASSES, {"prompt_mode": "cupl", "prompt_path": '["dog"]'}, "must hold a JSON object"),
        (CLASSES, {"prompt_mode": "cupl", "prompt_path": '{"dog": [1]}'}, "'dog' is not a list of strings"),
        (CLASSES, {"prompt_mode": "cupl", "prompt_path": "dog: a"}, "Cannot read the prompts"),
    ],
)
def test_invalid_classes_and_prompts_are_refused(classes, options, message, clip_directory, tmp_path):
    if "prompt_path" in options:
        (tmp_path / "prompts.json").write_text(options["prompt_path"])
        options = options | {"prompt_path": tmp_path / "prompts.json"}
    with pytest.raises(InputError, match=message):
        create_zero_shot_classifier(clip_directory, classes, **options)


def test_incomplete_or_unsuitable_models_are_refused(clip_directory, checkpoints, tmp_path):
    model, _ = create_tiny_clip()
    with pytest.raises(InputError, match="needs class names"):
        Predictor(clip_directory)
    with pytest.raises(InputError, match="needs class names"):
        create("source", load_model(clip_directory))
    with pytest.raises(InputError, match="processor="):
        Predictor(model, classes=CLASSES)
    with pytest.raises(InputError, match="CLIP keys have no effect"):
        Predictor(checkpoints["folder"], prompt_template="a {}")
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        Predictor(tmp_path, classes=CLASSES)


def test_many_prompts_are_encoded_once(clip_directory, tmp_path, monkeypatch):
    model, settings = (
        load_model(clip_directory),
        PromptSettings(prompt_template=[f"{n} {{}}" for n in range(40)]),
    )
    expected = build_zero_shot_head(model, CLASSES, settings, tmp_path).head.state_dict()
    (path,) = (tmp_path / "prompts").iterdir()
    path.write_bytes(path.read_bytes()[:20])  # a damaged file is replaced
    build_zero_shot_head(model, CLASSES, settings, tmp_path)
    monkeypatch.setattr(TransformersTextEncoder, "embed_classes", lambda *_: pytest.fail("encoded again"))
    torch.testing.assert_close(
        build_zero_shot_head(model, CLASSES, settings, tmp_path).head.state_dict(), expected
    )
    find_text_tower(model).encoder.projection.weight[0, 0] += 1
    with pytest.raises(pytest.fail.Exception):
        build_zero_shot_head(model, CLASSES, settings, tmp_path)


@pytest.mark.parametrize("tower", OPEN_CLIP_TOWERS)
def test_open_clip_model_gives_its_own_logits_and_reopens(tower, tmp_path, monkeypatch):
    import open_clip

    name, text = f"ViT-tiny-{tower}", {"context_length": 16, "width": 8, "heads": 2, "layers": 1}
    config = {"embed_dim": 16, "quick_gelu": True, "vision_cfg": OPEN_CLIP_TOWERS[tower], "text_cfg": text}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, config)
    torch.manual_seed(0)
    model, _, transform = open_clip.create_model_and_transforms(name)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    image = make_image(0).resize((50, 40), Image.Resampling.BICUBIC)
    tokens = open_clip.get_tokenizer(name)([f"a photo of a {label}." for label in CLASSES])
    with torch.no_grad():
        expected = model.eval().get_logits(transform(image)[None], tokens)[0][0].softmax(0).numpy()

    classifier = create_zero_shot_classifier(f"{name}.{tmp_path / 'weights.pt'}", CLASSES)
    assert (
        hasattr(classifier, "blocks") == (tower == "vit")
        and get_model_metadata(classifier).architecture == name
    )
    save_model(classifier, tmp_path / "export.safetensors")
    for source in (classifier, tmp_path / "export.safetensors"):
        np.testing.assert_allclose(Predictor(source, "source")(image).probabilities, expected, atol=1e-5)
    assert create("tpt", classifier, views=2)(make_random_batches(1)[0]).isfinite().all()
    with pytest.raises(InputError, match="context length of 16"):
        build_zero_shot_head(
            create_model(f"{name}.{tmp_path / 'weights.pt'}"), ["a " * 10, "b"], PromptSettings()
        )


def test_doebler_config_selects_open_clip_and_its_class_names(tmp_path):
    path = tmp_path / "tpt.yaml"
    path.write_text(
        "MODEL: {ADAPTATION: tpt, ARCH: RN50, WEIGHTS: openai, USE_CLIP: True, EPISODIC: True}\n"
        "CORRUPTION: {DATASET: imagenet_r, SEVERITY: [''], TYPE: ['']}\n"
        "OPTIM: {METHOD: AdamW, LR: 0.005, STEPS: 2, WD: 0.01}\n"
        "TEST: {BATCH_SIZE: 1, N_AUGMENTATIONS: 16}\nCLIP: {PRECISION: fp32}\nTPT: {SELECTION_P: 0.25}\n"
    )
    cfg = load_config(path, dialect="doebler")
    assert (cfg.model.arch, cfg.model.weights, cfg.precision) == ("open_clip:RN50", "openai", "fp32")
    assert cfg.clip == PromptSettings(imagenet_names="openai") and (cfg.steps, cfg.model.episodic) == (
        1,
        False,
    )
    assert cfg.settings == METHODS["tpt"].settings_class(views=16, selection_p=0.25, updates=2)
