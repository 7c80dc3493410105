"""Natural domain shifts: custom domains, and the published data sets on small directory trees."""

import random
import tarfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import datasets, models

from tests.helpers.commands import load_runs, read_leaderboard
from tests.helpers.images import write_image
from tta_methods import load_model
from tta_methods.cli import main
from tta_methods.data.classes import CIFAR10, DOMAINNET126, load_imagenet_wnids
from tta_methods.data.images import crop_like_imagenet_c

TREE = {"day": {"bird": 3, "cat": 2, "dog": 2}, "=night": {"cat": 1, "ship": 3}}


@pytest.fixture
def domains(bench, balanced_checkpoint):
    for number, (domain, classes) in enumerate(TREE.items()):
        for name, count in classes.items():
            for index in range(count):
                write_image(
                    Path("mine", domain, name, f"{index}.png"),
                    [number, index, *name.encode()],
                    40 + 9 * index,
                )
    keys = (
        "DATA_DIR",
        "mine",
        "MODEL.CKPT_PATH",
        balanced_checkpoint,
        "PRECISION",
        "fp32",
        "CORRUPTION.TYPE",
        "day,=night",
    )
    return lambda method, *more: bench(f"domains/{method}", *keys, "TEST.BATCH_SIZE", 3, *more)


def compute_expected_error(checkpoint, domain, classes=CIFAR10):
    network, wrong = load_model(checkpoint), []
    for path in Path("mine", domain).glob("*/*"):
        image = Image.open(path)
        image = crop_like_imagenet_c(image, (32, 32))
        logits = network(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1)[0]
        wrong.append(max(classes, key=lambda name: logits[CIFAR10.index(name)]) != path.parent.name)
    return 100 * np.mean(wrong)


@pytest.mark.parametrize("setting", ["continual", "mixed_domains", "correlated", "reset_each_shift"])
def test_domains_report_an_error_per_domain_and_their_mean(setting, domains, balanced_checkpoint):
    assert domains("source", "SETTING", setting, "MODEL.CLASSES", "data") == 0
    expected = [
        compute_expected_error(balanced_checkpoint, domain, ["bird", "cat", "dog", "ship"]) for domain in TREE
    ]
    ((_, result, arrays),), (row,) = load_runs(), read_leaderboard()
    assert [s["error"] for s in result["segments"]] == pytest.approx(expected) and expected[0] != expected[1]
    assert [float(row[key]) for key in ("error_day", "error_=night", "mean")] == pytest.approx(
        [*expected, np.mean(expected)], abs=1e-3
    )
    assert sorted(arrays["labels"].ravel()) == [0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 3]


@pytest.mark.usefixtures("skip_rendering")
def test_domains_run_resumes_and_appears_in_every_report(domains, steps):
    steps.stop_at, keys = (
        (2, 4),
        ("OPTIM.LR", 0.1, "CORRUPTION.TYPE", "day,=night/haze", "TEST.ANALYSE", True),
    )
    assert [domains("tent", *keys) for _ in range(4)] == [130, 130, 0, 0] and steps.count == 10
    (_, _, resumed), (_, _, uninterrupted) = load_runs()
    np.testing.assert_equal(resumed, uninterrupted)
    assert (uninterrupted["lengths"].tolist(), uninterrupted["format_version"]) == ([7, 4], 2)
    assert main(["leaderboard", "output"]) == main(["report", "output"]) == 0
    for name in ("ranking.md", "ranking.tex", "ranking.csv", "report.html"):
        assert "=night/haze" in Path("output", name).read_text("utf-8")
    drawn = {path.stem.split("-", 3)[3] for path in Path("output/figures").glob("*.png")}
    assert drawn >= {"stream", "corruptions", "calibration", "divergence"}


def test_domains_bare_weights_use_the_union_of_classes(domains):
    torch.save(timm.create_model("two_block_vit", num_classes=4).state_dict(), "bare.pt")
    assert (
        domains(
            "source",
            "MODEL.CKPT_PATH",
            "bare.pt",
            "MODEL.ARCH",
            "two_block_vit",
            "CORRUPTION.TYPE",
            "=night,day",
        )
        == 0
    )
    assert sorted(load_runs()[0][2]["labels"][:4]) == [1, 3, 3, 3]


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("tnet", [], "Did you mean 'tent'"),
        ("tent", ["CORRUPTION.TYPE", "dya"], "Did you mean 'day'"),
        ("tent", ["DATA_DIR", "mine/day"], "use the data set `folder`"),
        ("tent", ["MODEL.CLASSES", "cat,dog"], "bird, which MODEL.CLASSES leaves out"),
        ("tent", ["MODEL.MEAN", 0.5], "mean and std must be given together"),
        ("rmt", ["SOURCE.DATA_DIR", "mine/day"], "leak their labels"),
    ],
)
def test_domains_invalid_input_names_the_cause(method, keys, message, domains, capsys):
    assert domains(method, *keys) == 1 and message in capsys.readouterr().err


def write_tree(root, directories):
    for index, directory in enumerate(directories):
        for name in ("b.jpg", "a.jpg"):
            write_image(Path(root, directory, name), index, side=50)
    Path(root, "README.txt").touch()


@pytest.mark.parametrize(
    ("name", "start", "total"),
    [("imagenet_r", [1, 2, 4, 6, 8], 86_135), ("imagenet_a", [6, 11, 13, 15, 17], 102_178)],
)
def test_imagenet_r_and_a_restrict_the_model_to_200_classes(name, start, total, bench, checkpoints):
    write_tree(name.replace("_", "-"), [load_imagenet_wnids()[index] for index in (988, *start[1:3])])
    assert bench(f"{name}/tent", "DATA_DIR", ".", "MODEL.CKPT_PATH", checkpoints["imagenet_c"]) == 0
    ((_, result, arrays),) = load_runs()
    class_indices = result["protocol"]["kept"]
    assert (class_indices[:5], class_indices[-1], sum(class_indices), len(class_indices)) == (
        start,
        988,
        total,
        200,
    )
    assert sorted(set(arrays["labels"])) == [1, 2, 199] and result["protocol"]["subset"] == "partial"
    assert arrays["confidences"].min() > 1 / 200


@pytest.mark.parametrize(
    ("name", "root", "directories", "labels"),
    [
        (
            "imagenet_v2",
            "imagenet-v2/imagenetv2-matched-frequency-format-val",
            ["10", "100", "2"],
            [10, 100, 2],
        ),
        ("imagenet_k", "ImageNet-Sketch/sketch", ["n01440764", "n01443537", "n15075141"], [0, 1, 999]),
    ],
)
def test_imagenet_variant_order_matches_the_doebler_harness(
    name, root, directories, labels, bench, checkpoints
):
    write_tree(root, directories)
    Path("theirs.yaml").write_text(
        f'CORRUPTION:\n  DATASET: {name}\n  SEVERITY: [""]\n  TYPE: [""]\nMODEL:\n  ARCH: resnet50'
    )
    keys = ["DATA_DIR", ".", "MODEL.CKPT_PATH", str(checkpoints["imagenet_c"]), "TEST.NUM_WORKERS", "0"]
    assert main(["run", "--dialect", "doebler", "--cfg", "theirs.yaml", *keys]) == 0
    assert bench(f"{name}/source", *keys, "DATA_DIR", root) == 0
    samples = datasets.ImageFolder(root).samples
    random.Random(1).shuffle(samples)
    assert [arrays["labels"].tolist() for *_, arrays in load_runs()] == [
        [labels[label] for _, label in samples]
    ] * 2


def test_domainnet_reads_its_lists_and_the_adacontrast_checkpoint(bench, seen):
    assert len(DOMAINNET126) == 126 and sorted(DOMAINNET126, key=str.upper) == DOMAINNET126
    for number, domain in enumerate(("real", "sketch", "clipart")):
        write_tree(Path("DomainNet-126", domain), ["bird", "zebra", "not_listed"])
        lines = [f"{domain}/bird/a.jpg 11", f"{domain}/zebra/b.jpg 125"]
        Path(f"DomainNet-126/{domain}_list.txt").write_text("\n".join(lines[: 1 + number % 2]))
    torch.manual_seed(0)
    encoder = nn.Sequential(models.resnet50(num_classes=256), nn.BatchNorm1d(256))
    theirs = nn.Sequential(OrderedDict(encoder=encoder, fc=nn.utils.weight_norm(nn.Linear(256, 126)))).eval()
    theirs.fc.weight_g.data *= torch.rand(126, 1)
    torch.save({"state_dict": nn.DataParallel(theirs).state_dict()}, "best_painting_2020.pth")
    keys = ("DATA_DIR", ".", "MODEL.CKPT_PATH", "best_painting_2020.pth", "MODEL.IMAGE_SIZE", 28)
    assert bench("domainnet126/source", *keys) == 0
    ((_, result, arrays),) = load_runs()
    assert [s["corruption"] for s in result["segments"]] == ["real", "sketch", "clipart"]
    assert sorted(arrays["labels"]) == [11, 11, 11, 125]
    resized = Image.open("DomainNet-126/real/bird/a.jpg").resize((32, 32), Image.Resampling.BILINEAR)
    assert np.array_equal(seen[0], np.array(resized)[2:30, 2:30])
    images = torch.randn(2, 3, 32, 32)
    assert_close(load_model("best_painting_2020.pth")(images), theirs(images), rtol=1e-4, atol=1e-3)


def test_ccc_reads_shards_in_order(bench, checkpoints, seen, capsys):
    (directory := Path("CCC/baseline_20_transition+speed_1000_seed_44")).mkdir(parents=True)
    for shard in range(3):
        with tarfile.open(directory / f"serial_{shard:05d}.tar", "w") as archive:
            for sample in range(9 + 2 * shard, 11 + 2 * shard):
                Image.new("RGB", (32, 32), (10 * sample,) * 3).save("input.jpg")
                Path("output.cls").write_text(str(sample)), Path("info").touch()
                for name in ("info", "input.jpg", "output.cls"):
                    archive.add(name, f"sample_{sample}.{name}")
    keys = ("ccc/tent", "DATA_DIR", ".", "MODEL.CKPT_PATH", checkpoints["imagenet_c"], "TEST.BATCH_SIZE", 4)
    assert bench(*keys) == 0
    assert (
        load_runs()[0][2]["labels"].tolist()
        == [round(image.mean() / 10) for image in seen]
        == list(range(9, 15))
    )
    (directory / "serial_00001.tar").unlink()
    assert bench(*keys, "CORRUPTION.NUM_EX", 2) == 0
    assert bench(*keys) == 1 and "lacks serial_00001.tar" in capsys.readouterr().err
