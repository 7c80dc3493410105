"""Generates `0.4.0.tar.xz`: one of each file that release 0.4.0 (commit b13ba77) stores.

From an empty directory: PYTHONPATH=<checkout of b13ba77> python <this file> <archive path>

`manifest.json` in the archive lists the commands and settings, under 0.4.0's names, and what 0.4.0 predicted
next. The only edit to the release's output is that text files get relative paths.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

import architectures  # noqa: F401
import numpy as np
import torch
from PIL import Image
from tta_methods.assembly.schedule import Schedule
from tta_methods.models.loader import card_of, create_model

from tests.scenes import tiny_segformer, write_scene
from tta_methods import Predictor, available, cli, create, guard, load_model
from tta_methods.models.checkpoint import save_model
from tta_methods.registry import METHODS

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
BATCH_SIZE = 8

# Each setting has a distinct non-default value, so that a dropped or swapped one changes the predictions.
KEEL = {"lr": 0.01, "train_share": 0.25, "keep": 0.5, "doubt_power": 1.5, "lean_limit": 0.9, "reach": 0.45}
KEEL |= {"memory_decay": 0.95, "tones": 0.35}
GUARD = {"share": 0.3, "window": 40, "disagreement": 0.02, "variety": 0.99, "confidence": 0.4}
GUARD |= {"erosion": 0.2, "probation": 44}
SETTINGS = {
    "adacontrast": {"queue_length": 32, "warm_up_images": 8, "neighbours": 2, "ema": 0.9},
    "adma": {"views": 2, "restore": 0.01, "few_classes_rate": 0.5, "lean_limit": 0.5, "lr": 1e-3},
    "cotta": {"views": 2, "ema": 0.8, "restore": 0.02},
    "deyo": {"entropy_margin": 1.0, "drop_margin": 0.01, "tiles": 2},
    "dpcore": {"first_steps": 2, "prompts": 2},
    "eata": {"entropy_margin": 0.9},
    "foa": {"population": 4, "prompts": 1},
    "keel": KEEL,
    "lame": {"iterations": 3},
    "memo": {"views": 2, "share": 0.3},
    "midea": {"lr": 0.01, "restore": 0.01},
    "norm": {"statistics": "ema", "share": 0.3},
    "rmt": {"projection_width": 8, "warm_up_images": 8, "ema": 0.8},
    "rotta": {"memory_size": 10, "update_every": 8, "share": 0.2, "ema": 0.8},
    "santa": {"projection_width": 8},
    "sar": {"entropy_margin": 0.9},
    "scalar": {"queue_length": 16, "lr": 0.01},
    "svdp": {"scales": [], "dropout_runs": 2, "prompt_pixels": 20, "haste": 0.3, "ema": 0.8, "lr": 1e-3},
    "vdp": {"ema": 0.8},
    "versatile": {"pull": 0.5},
    "vida": {
        "views": 2,
        "high_rank": 4,
        "ema": 0.8,
        "restore": 0.01,
        "adapter_lr": 0.01,
        "warm_up_images": 8,
    },
}
DEFAULT_MODELS = {"norm": "cnn", "rotta": "cnn", "svdp": "segmenter"}
# (method, model, settings, guard settings), in addition to one state of every method.
EXTRA_STATES = {
    "keel_fallback": ("keel", "vit", KEEL, GUARD),
    "keel_cnn": ("keel", "cnn", KEEL, None),
    "keel_paused": ("keel", "vit", {"lean_limit": 0.001}, None),
    "keel_class_shares": ("keel", "vit", {"class_shares": [3, 2, *[1] * 8], "lr": 0.01}, None),
    "keel_segmenter": ("keel", "segmenter", {"lr": 1e-3, "tones": 0.35}, {}),
    "midea_gate": ("midea", "vit", {"lr": 0.01, "lean_limit": 0.045}, None),
    "tent_cnn": ("tent", "cnn", {"lr": 0.01}, None),
    "memo_cnn": ("memo", "cnn", {"views": 2, "share": 0.3}, None),
}


def format_overrides(group, settings):
    return " ".join(f"{'OPTIM' if k == 'lr' else group}.{k.upper()} {v}" for k, v in settings.items())


MACHINE = "DEVICE cpu PRECISION fp32 TEST.NUM_WORKERS 0"
COMMON = f"CACHE_DIR cache TEST.BATCH_SIZE {BATCH_SIZE} {MACHINE}"
CIFAR = f"DATA_DIR . MODEL.CKPT_PATH vit.safetensors CORRUPTION.TYPE fog,snow {COMMON}"
SHORT_CIFAR = f"{CIFAR} CORRUPTION.NUM_EX 16"
PHOTOS = f"DATA_DIR photos MODEL.CKPT_PATH vit.safetensors {COMMON}"
SCENES = f"DATA_DIR scenes MODEL.CKPT_PATH segmenter.safetensors CORRUPTION.TYPE none {MACHINE}"
SCENES += " CACHE_DIR cache"
KEEL_KEYS, GUARD_KEYS = format_overrides("KEEL", KEEL), format_overrides("GUARD", GUARD)
SHARES = "3,2,1,1,1,1,1,1,1,1"
STOPPED_RUNS = {
    "keel_fallback": f"run --cfg cifar10_c/keel {CIFAR} {KEEL_KEYS} GUARD.ENABLED True {GUARD_KEYS}",
    "keel_class_shares": f"run --cfg cifar10_c/keel {SHORT_CIFAR} KEEL.CLASS_SHARES {SHARES} "
    "KEEL.CENTRING False KEEL.RUNS False OPTIM.LR 0.01 ENGINE plain",
    "midea_gate": f"run --cfg cifar10_c/midea {SHORT_CIFAR} OPTIM.LR 0.01 MIDEA.LEAN_LIMIT 0.005 "
    "MIDEA.RESTORE 0.01",
    "budget": f"run --cfg cifar10_c/cotta {SHORT_CIFAR} {format_overrides('COTTA', SETTINGS['cotta'])} "
    "TEST.BUDGET 2",
    "simple_corruptions": f"run --cfg folder/tent {PHOTOS} OPTIM.LR 0.01 CORRUPTION.SITUATION runs "
    "CORRUPTION.TYPE grain,salt,soft_focus,streaks,haze,glare,bars,mottle CORRUPTION.SEVERITY 3",
    "segmenter": f"run --cfg label_maps/source {SCENES} MODEL.ADAPTATION keel KEEL.TONES 0.35",
}
FINISHED_RUNS = {
    "beside": f"run --cfg cifar10_c/tent {SHORT_CIFAR} TEST.WITH_SOURCE True TEST.BESIDE cifar10_c/neo",
    "analysis": f"run --cfg cifar10_c/adma {SHORT_CIFAR} TEST.ANALYSE True ADMA.VIEWS 2 "
    "ADMA.FEW_CLASSES_RATE 0.5 ADMA.LEAN_LIMIT 0.5 ADMA.RESTORE 0.01",
    "kept_classes": f"run --cfg folder/source {PHOTOS} CORRUPTION.TYPE none MODEL.CLASSES data",
    "natural_domains": f"run --cfg domains/source {PHOTOS} DATA_DIR sites CORRUPTION.TYPE north,south",
} | {
    name: f"run --cfg folder/{name} {PHOTOS} CORRUPTION.TYPE none MODEL.CKPT_PATH cnn.safetensors "
    + format_overrides(name.upper(), SETTINGS[name])
    for name in ("adacontrast", "deyo", "memo", "norm", "rotta", "vdp", "versatile")
}
FINISHED_RUNS["svdp"] = (
    f"run --cfg label_maps/svdp {SCENES} CORRUPTION.NUM_EX 2 SVDP.SCALES 1.0 SVDP.DROPOUT_RUNS 2 "
    "SVDP.HASTE 0.3 SVDP.EMA 0.8 SVDP.RESTORE 0.02"
)
ADAPT = f"adapt camera --batch-size {BATCH_SIZE} --model vit.safetensors"
ADAPTS = {
    "keel_fallback": f"{ADAPT} {KEEL_KEYS} {GUARD_KEYS}",
    "keel_class_shares": f"{ADAPT} --class-shares {SHARES} OPTIM.LR 0.01 INPUT.QUICK False",
    "midea_gate": f"{ADAPT} --method midea OPTIM.LR 0.01 MIDEA.LEAN_LIMIT 0.02",
    "segmenter": "adapt scenes/images --model segmenter.safetensors OPTIM.LR 0.001",
}
# `Predictor` takes no guard settings, so a large learning rate causes the fallback.
PREDICTORS = {
    "keel_fallback": ("vit", "keel", {"lr": 3.0, "lean_limit": 1000, "centring": False, "source_decay": 1}),
    "keel": ("vit", "keel", KEEL),
    "keel_cnn": ("cnn", "keel", KEEL),
    "midea_gate": ("vit", "midea", {"lr": 0.01, "lean_limit": 0.02}),
    "segmenter": ("segmenter", "keel", {"lr": 1e-3}),
}
CHECK = f"check camera --model vit.safetensors --reference photos --methods keel,neo --out check {MACHINE}"
SPEED = f"speed --method source --model smallest_vit --seconds 0.01 --out speed.json {MACHINE} ENGINE plain"
# A sweep identifies runs by absolute paths. This prefix is the same in every working directory on Linux.
SWEEP = """BENCHMARK: cifar10_c
DATA_DIR: /proc/self/cwd
SAVE_DIR: /proc/self/cwd/swept
CACHE_DIR: /proc/self/cwd/cache
MODEL: {CKPT_PATH: /proc/self/cwd/cnn.safetensors}
CORRUPTION: {TYPE: fog, NUM_EX: 16}
TEST: {BATCH_SIZE: 8, NUM_WORKERS: 0}
DEVICE: cpu
PRECISION: fp32
TUNING: {CORRUPTION.TYPE: snow}
GRID:
  - CFG: [source, tent]
  - {CFG: norm, NORM.STATISTICS: ema}
"""


def run_command(command, expected_status=0):
    assert cli.main(command.split()) == expected_status, command


def run_until_interrupt(command, in_fallback):
    """Send SIGINT after the second batch or, with `in_fallback`, once the cooldown has doubled."""
    original = Schedule.__call__

    def call_and_interrupt(schedule, images):
        logits = original(schedule, images)
        call_and_interrupt.count += 1
        if has_doubled_cooldown(schedule.method) if in_fallback else call_and_interrupt.count == 2:
            signal.raise_signal(signal.SIGINT)
        return logits

    call_and_interrupt.count = 0
    with patch.object(Schedule, "__call__", call_and_interrupt):
        run_command(command, 130)


def has_doubled_cooldown(method):
    """Whether no field of the guard's state has its initial value."""
    is_doubled = method.is_falling_back and method._probation > method.limits.probation
    return is_doubled and len(method._recent) > 0 and method._owed != method.limits.window


def write_images():
    generator = np.random.default_rng(0)

    def generate_images(count):
        blocks = generator.integers(0, 8, (count, 4, 4, 3)) + generator.integers(0, 9, (count, 1, 1, 3))
        return (17 * blocks).astype(np.uint8).repeat(8, 1).repeat(8, 2)

    def save_images(pattern, count):
        for index, pixels in enumerate(generate_images(count)):
            path = Path(pattern.format(index=index, label=CLASSES[1 + index % 4]))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path, optimize=True)

    Path("CIFAR-10-C").mkdir()
    np.save("CIFAR-10-C/labels.npy", np.tile(np.arange(96, dtype=np.uint8) % 10, 5))
    for name in ("fog", "snow"):
        np.save(f"CIFAR-10-C/{name}.npy", np.tile(generate_images(96), (5, 1, 1, 1)))
    save_images("camera/{index:03}.png", 192)
    save_images("photos/{label}/{index}.png", 20)
    save_images("sites/north/{label}/{index}.png", 8)
    save_images("sites/south/{label}/{index}.png", 12)
    for index in range(6):
        paths = (Path(f"scenes/{kind}/{index}.png") for kind in ("images", "labels"))
        write_scene(*paths, index, [0, 1, 2], (48, 32))
    np.save("images.npy", images := generate_images(320))
    return images


def write_checkpoints(images):
    torch.manual_seed(0)
    for name in ("vit", "cnn"):
        model = create_model(f"smallest_{name}", [32, 32], classes=10)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
            for _ in range(30):  # estimates the batch norm statistics
                model.train()(2 * images - 1)
            head = model.eval().get_classifier()  # rescaled so that predictions are balanced and confident
            head.weight /= model(2 * images - 1).std(0)[:, None] / 2
            head.bias -= model(2 * images - 1).mean(0)
        model.pretrained_cfg["label_names"] = CLASSES
        save_model(model, Path(f"{name}.safetensors"))
    for name, changes in {
        "center_crop": {"crop_mode": "center", "crop_pct": 0.7},
        "kept_classes": {"kept": [5, 1, 3]},
    }.items():
        model = load_model("vit.safetensors")
        save_model(card_of(model).attach(model, **changes), Path(f"{name}.safetensors"))
    fit = "--arch smallest_vit --from-scratch --epochs 20 --lr 0.01 --batch-size 2 --device cpu"
    with patch("tta_methods.config.schema.DEFAULT_WORKERS", 0):
        run_command(f"fit scenes --out segmenter.safetensors --image-size 48x32 {fit}")
        run_command(f"fit photos --out whole_frame.safetensors --crop whole {fit} --epochs 2")
    assert card_of(load_model("segmenter.safetensors")).tones
    tiny_segformer(["sky", "road", "car"]).save_pretrained("segformer")
    save_model(load_model("segformer"), Path("segformer.safetensors"))
    shutil.rmtree("segformer")


def describe_answers(answers):
    return [[answer.label, answer.index, answer.answered_by, answer.confidence] for answer in answers]


def write_method_states(images):
    cases = {}
    for name in available():
        has_rate = "lr" in {field.name for field in fields(METHODS[name].settings_class)}
        settings = ({"lr": 0.01} if has_rate else {}) | SETTINGS.get(name, {})
        cases[name] = (name, DEFAULT_MODELS.get(name, "vit"), settings, None)
    Path("states").mkdir()
    manifest, source = {}, [(image, index % 10) for index, image in enumerate(images[-20:])]
    for case, (name, model_name, settings, limits) in (cases | EXTRA_STATES).items():
        model = load_model(f"{model_name}.safetensors")
        method = create(name, model, device="cpu", precision="fp32", source=source, **settings)
        method = method if limits is None else guard(method, model, **limits)
        batch_size = 2 if model_name == "segmenter" or name == "memo" else BATCH_SIZE
        batches, start = images.split(batch_size), 0
        while not (has_doubled_cooldown(method) if case == "keel_fallback" else start == 3):
            method(batches[start])
            start += 1
        torch.save(method.copy_state(), f"states/{case}.pt")
        stop = start + (16 if case == "keel_fallback" else 2)
        logits = torch.cat([method(batch) for batch in batches[start:stop]])
        torch.save(logits[..., ::8, ::8].clone() if logits.ndim == 4 else logits, f"states/{case}.logits.pt")
        manifest[case] = {"method": name, "model": model_name, "settings": settings, "guard": limits}
        manifest[case] |= {"batch_size": batch_size, "start": start, "stop": stop}
        manifest[case]["final_guard_state"] = method.copy_state().get("guard", {}) | {"recent": []}
    return manifest


def write_predictor_states(pixels):
    manifest = {}
    for case, (model, method, settings) in PREDICTORS.items():
        predictor = Predictor(f"{model}.safetensors", method, device="cpu", precision="fp32", **settings)
        start = 0
        while not (predictor.status().is_falling_back if case == "keel_fallback" else start == 16):
            assert predictor(list(pixels[start : start + BATCH_SIZE]))
            start += BATCH_SIZE
        predictor.save(f"states/predictor_{case}.safetensors")
        manifest[case] = {"model": model, "method": method, "settings": settings, "start": start}
        manifest[case]["answers"] = describe_answers(predictor(list(pixels[start : start + 24])))
    return manifest


def write_bibliography():
    """Rank a copy of one result for every method, so that the bibliography cites them all."""
    result = json.loads(next(Path("finished/kept_classes").glob("*/result.json")).read_text())
    for name in available():
        Path("cited", name).mkdir(parents=True)
        Path("cited", name, "result.json").write_text(json.dumps(result | {"method": name}))
    run_command("leaderboard cited")
    next(Path("cited").glob("*.bib")).rename("references.bib")
    shutil.rmtree("cited")


def write_archive(path):
    shutil.rmtree("cache")
    root = str(Path.cwd())
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for file in sorted(filter(Path.is_file, Path().rglob("*")), key=lambda file: (file.suffix, file)):
            if file.suffix in (".yaml", ".txt", ".json", ".html"):
                file.write_text(file.read_text().replace(f"{root}/", "").replace(root, "."))
            archive.add(file)


def main():
    pixels = write_images()
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    write_checkpoints(images)
    for path in Path().rglob("*"):  # sweeps hash modification times, which tar stores inexactly
        os.utime(path, (1_700_000_000, 1_700_000_000))

    manifest = {"checkpoints": {}, "runs": STOPPED_RUNS | FINISHED_RUNS, "stopped_runs": list(STOPPED_RUNS)}
    for path in sorted(Path().glob("*.safetensors")):
        predictor = Predictor(path, "source", device="cpu", precision="fp32")
        manifest["checkpoints"][path.stem] = describe_answers(predictor(list(pixels[:4, :, :24])))
    manifest["method_states"] = write_method_states(images)
    manifest["predictor_states"] = write_predictor_states(pixels)
    for case, command in manifest["runs"].items():
        run_command(f"{command} SAVE_DIR finished/{case}")
    for case, command in STOPPED_RUNS.items():
        run_until_interrupt(f"{command} SAVE_DIR stopped/{case}", case == "keel_fallback")
    manifest["adapts"] = {case: f"{command} {MACHINE}" for case, command in ADAPTS.items()}
    for case, command in manifest["adapts"].items():
        run_command(f"{command} --out finished/{case}.csv")
        Path(f"finished/{case}.state.safetensors").unlink()
        run_until_interrupt(f"{command} --out stopped/{case}.csv", case == "keel_fallback")

    Path("sweep.yaml").write_text(SWEEP)
    manifest |= {"check": CHECK, "speed": SPEED, "tune": "tune sweep.yaml --trials 3"}
    for command in (CHECK, SPEED, manifest["tune"], "sweep swept/tuned/sweep.yaml"):
        run_command(command)
    predictor = Predictor("vit.safetensors", "source", device="cpu", precision="fp32")
    predictor.export("vit.onnx")
    write_bibliography()
    Path("manifest.json").write_text(json.dumps(manifest, indent=1))
    write_archive(sys.argv[1])


if __name__ == "__main__":
    main()
