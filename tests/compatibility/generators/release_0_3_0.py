"""Writes one of each file that release 0.3.0 stores. `0.3.0.tar.xz` is what it gave with commit 5d74419.

From an empty directory: PYTHONPATH=<that commit> python <this file>
"""

import signal
from pathlib import Path

import numpy as np
import torch
from PIL import Image

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
MACHINE = "DEVICE cpu PRECISION fp32 TEST.NUM_WORKERS 0"
CLASSIFY = f"DATA_DIR . MODEL.CKPT_PATH classifier.safetensors CORRUPTION.TYPE fog,snow {MACHINE}"
SEGMENT = f"DATA_DIR scenes MODEL.CKPT_PATH segmenter.safetensors CORRUPTION.TYPE none {MACHINE}"
RUNS = {
    "midea": f"run --cfg cifar10_c/midea {CLASSIFY} OPTIM.LR 0.01",
    "keel": f"run --cfg cifar10_c/keel {CLASSIFY} TEST.BATCH_SIZE 4 KEEL.LEAN_LIMIT 1000",
    "cotta": f"run --cfg cifar10_c/cotta {CLASSIFY} COTTA.THRESHOLD 0.1 GUARD.ENABLED True",
    "segmenter": f"run --cfg label_maps/tent {SEGMENT}",
}
ADAPT = "adapt scenes/images --batch-size 2 --model"
ADAPTS = {
    "midea": f"{ADAPT} classifier.safetensors --out midea.csv --method midea OPTIM.LR 0.01 {MACHINE}",
    "keel": f"{ADAPT} classifier.safetensors --out keel.csv KEEL.LEAN_LIMIT 1000 {MACHINE}",
    "segmenter": f"{ADAPT} segmenter.safetensors --out segmenter.csv {MACHINE}",
}
SPEED = f"speed --method source --model smallest_vit --seconds 0.01 --out speed.json {MACHINE}"
METHODS = ["adma", "cotta", "eata", "keel", "midea", "neo", "roid", "sar", "tent"]


def probe():
    return torch.linspace(0, 1, 4 * 3 * 32 * 32).mul(50).sin().abs().view(4, 3, 32, 32)


def main():
    import architectures  # noqa: F401
    from tta_methods.harness.loop import Schedule
    from tta_methods.models.names import create_model, create_segmenter

    from tests.scenes import tiny_segformer, write_scene
    from tta_methods import cli, create, guard, load_model
    from tta_methods.models.checkpoint import save_model

    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    Path("CIFAR-10-C").mkdir()
    np.save("CIFAR-10-C/labels.npy", np.tile(np.arange(8, dtype=np.uint8), 5))
    for name in ("fog", "snow"):
        blocks = generator.integers(0, 256, (40, 4, 4, 3), np.uint8)
        np.save(f"CIFAR-10-C/{name}.npy", blocks.repeat(8, 1).repeat(8, 2))
    for frame in range(8):
        write_scene(*(Path(f"scenes/{kind}/{frame}.png") for kind in ("images", "labels")), frame, [0, 1, 2])
        Image.open(path := f"scenes/images/{frame}.png").save(path, optimize=True)

    classifier = create_model("smallest_vit", None, num_classes=10)
    classifier.pretrained_cfg["label_names"] = CLASSES
    segmenter = create_segmenter("smallest_vit", [32, 48], False, 3)
    for parameter in (*classifier.parameters(), *segmenter.parameters()):
        parameter.data += 0.3 * torch.randn_like(parameter)
    tiny_segformer(["sky", "road", "car"]).save_pretrained("segformer")
    models = {"classifier": classifier, "segmenter": segmenter, "segformer": load_model("segformer")}
    expected = {}
    for name, model in models.items():
        save_model(model, Path(f"{name}.safetensors"))
        expected[name] = create("source", model, precision="fp32")(probe())[..., :4].clone()
    for name in METHODS:
        method = guard(create(name, classifier, precision="fp32"), classifier)
        method(probe().flip(1))
        torch.save(method.copy_state(), f"{name}.pt")
        expected[name] = method(probe())
    torch.save(expected, "expected.pt")

    for command in RUNS.values():
        assert cli.main([*command.split(), "SAVE_DIR", "finished"]) == 0
    assert cli.main(f"run --cfg cifar10_c/adma {CLASSIFY} SAVE_DIR finished TEST.ANALYSE True".split()) == 0
    for name, command in ADAPTS.items():
        assert cli.main(command.replace(f"{name}.csv", f"finished/{name}.csv").split()) == 0
        Path(f"finished/{name}.state.safetensors").unlink()
    assert cli.main(SPEED.split()) == 0

    def stop_in_the_second_batch(schedule, images, call=Schedule.__call__):
        if schedule.updates == 1:
            signal.raise_signal(signal.SIGINT)
        return call(schedule, images)

    Schedule.__call__ = stop_in_the_second_batch
    for command in (*RUNS.values(), *ADAPTS.values()):
        assert cli.main(command.split()) == 130


if __name__ == "__main__":
    main()
