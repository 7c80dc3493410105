import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.classification import MulticlassCalibrationError, MulticlassJaccardIndex

import tta_methods
from tests.helpers.commands import load_runs, read_leaderboard
from tests.helpers.segmentation import CUSTOM_CLASSES, create_tiny_segformer, write_custom_dataset
from tta_methods.cli import main
from tta_methods.config.yaml_files import list_shipped_configs
from tta_methods.contract import create_tiny_segmenter, make_random_batches
from tta_methods.data.cityscapes_classes import RAW_IDS
from tta_methods.data.corruptions.imagenet_c import corrupt_image
from tta_methods.factory import create
from tta_methods.metrics import compute_class_ious, compute_mean_iou
from tta_methods.models.checkpoint import load_model
from tta_methods.ops import label_maps
from tta_methods.tasks.segmentation_scores import update_confusion_matrix

SMALL_SIZE_OPTIONS = ("MODEL.IMAGE_SIZE", "114x64")  # half of it is SegFormer's minimum size
CONFIGS = [name for name in list_shipped_configs() if name.startswith(("acdc", "label_maps"))]


def read_half_size_image(path):
    pixels = torch.tensor(np.asarray(Image.open(path))).permute(2, 0, 1)[None].float()
    return (torch.nn.functional.avg_pool2d(pixels, 2) + 0.5).floor() / 255


@pytest.fixture
def dataset_root(tmp_path):
    write_custom_dataset(tmp_path / "mine")
    return tmp_path / "mine"


@pytest.mark.parametrize("name", CONFIGS)
def test_shipped_config_runs_and_adapts(name, bench):
    domain = "fog" if name.startswith("acdc") else "dusk"
    keys = ("CORRUPTION.NUM_EX", 1, "CORRUPTION.ROUNDS", 2, "CORRUPTION.TYPE", domain, "PRECISION", "fp32")
    assert bench(name, *SMALL_SIZE_OPTIONS, *keys) == 0
    ((directory, result, saved),) = load_runs()
    assert np.array_equal(*saved["calibration"]) == (result["method"] == "source")
    assert [(s["corruption"], s["severity"]) for s in result["segments"]] == [(domain, 0)] * 2
    assert result["skipped_batches"] == 0 and "mean mIoU" in (directory / "log.txt").read_text()


@pytest.mark.parametrize(("dataset", "workers"), [("acdc", 0), ("cityscapes", 2)])
def test_scores_match_torchmetrics_reference_loop(dataset, workers, bench, data_dir, checkpoints):
    options = ["CORRUPTION.DATASET", dataset, "CORRUPTION.SPLIT", "val", "MODEL.IMAGE_SIZE", "96x54"]
    root = Path(shutil.copytree(data_dir / dataset.replace("acdc", "ACDC"), "large"))
    for path in root.rglob("*.png"):  # twice the model's size, as the real ones are
        Image.open(path).resize((192, 108), Image.Resampling.NEAREST).save(path)
    options += ["DATA_DIR", root, "TEST.NUM_WORKERS", workers, "PRECISION", "fp32", "OPTIM.LR", 0.01]
    domains = ["night", "fog"] if dataset == "acdc" else ["none"]
    assert bench("acdc/tent", *options, "CORRUPTION.TYPE", ",".join(domains), "CORRUPTION.ROUNDS", 2) == 0

    ((_, result, _),), model = load_runs(), tta_methods.load_model(checkpoints["acdc"])
    method = tta_methods.create("tent", model, optimizer="Adam", lr=0.01, hard_labels=True, precision="fp32")
    for row, domain in zip(result["segments"], domains * 2, strict=True):
        metrics = [MulticlassJaccardIndex(19, average, ignore_index=255) for average in ("macro", "none")]
        metrics.append(MulticlassCalibrationError(19, 15, ignore_index=255))
        directories = (
            ("rgb_anon/" + domain, "gt/" + domain) if dataset == "acdc" else ("leftImg8bit", "gtFine")
        )
        images, maps = (sorted((root / directory).glob("val/*/*[nts].png")) for directory in directories)
        for image, path in zip(images, maps, strict=True):
            labels = torch.tensor(np.asarray(Image.open(path))).long()
            if dataset == "cityscapes":
                labels.apply_(lambda raw: RAW_IDS.index(raw) if raw in RAW_IDS else 255)
            logits = torch.nn.functional.interpolate(
                method(read_half_size_image(image)), (108, 192), mode="bilinear"
            )
            for metric in metrics:
                metric.update(logits.softmax(1), labels[None])
        miou, ious, calibration = ((100 * metric.compute()).tolist() for metric in metrics)
        assert row["samples"] == len(images) and row["miou"] > 0
        assert (row["miou"], row["calibration_error"]) == pytest.approx([miou, calibration], abs=0.01)
        assert [iou or 0 for iou in row["iou"]] == pytest.approx(ious, abs=0.01)
    unweighted_mean = np.mean([row["miou"] for row in result["segments"]])  # regardless of segment lengths
    assert (result["mean_iou"], 100 - result["mean_error"]) == pytest.approx([unweighted_mean] * 2)


@pytest.mark.parametrize("seed", range(30))
def test_compute_label_map_matches_resized_logits(seed, monkeypatch):
    generator = torch.Generator().manual_seed(seed)
    classes, *logit_size, height, width = torch.randint(1, 40, [5], generator=generator).tolist()
    monkeypatch.setitem(label_maps.VALUES_AT_ONCE, "cpu", classes * width * (seed % 7))
    logits = 3 * torch.randn(classes, *logit_size, generator=generator, dtype=torch.float64)
    logits[-1] = logits[0]  # the first wins a tie
    resized = torch.nn.functional.interpolate(logits[None], (height, width), mode="bilinear")[0]
    expected = resized.softmax(0).amax(0), resized[: max(1, classes - 1)].argmax(0)
    torch.testing.assert_close(label_maps.compute_label_map(logits, (height, width)), expected)
    confidences, predictions = label_maps.compute_label_map(torch.nan * logits, (height, width))
    assert confidences.isnan().all() and not predictions.any()


@pytest.mark.parametrize("seed", range(10))
def test_mean_iou_matches_torchmetrics(seed, monkeypatch):
    monkeypatch.setitem(label_maps.VALUES_AT_ONCE, "cpu", 300)
    generator, classes = torch.Generator().manual_seed(seed), 3 + seed
    confusion = torch.zeros(classes, classes + 1, dtype=torch.long)
    reference = MulticlassJaccardIndex(classes, ignore_index=-100)
    for size in ((9, 14), (20, 7)):
        logits = torch.randn(classes, *size, generator=generator) - 50 * (torch.arange(classes) == 1).view(
            -1, 1, 1
        )
        labels = torch.randint(1, classes, size, generator=generator)
        labels[labels == 1] = -100  # class 0 is only predicted, and class 1 never occurs
        confidence, _ = update_confusion_matrix(confusion, logits, labels)
        torch.testing.assert_close(confidence, logits.softmax(0).amax(0))
        reference.update(logits[None], labels[None])
    assert compute_mean_iou(confusion.numpy()) == pytest.approx(100 * reference.compute().item(), abs=1e-4)
    assert np.isnan(compute_class_ious(confusion.numpy())[1])


def test_mean_iou_counts_non_finite_logits_as_errors():
    confusion = torch.zeros(2, 3, dtype=torch.long)
    for value in (1.0, torch.nan):
        update_confusion_matrix(confusion, torch.tensor([value, 0]).view(2, 1, 1), torch.zeros(2, 2))
    assert compute_mean_iou(confusion.numpy()) == 50


def test_run_resumes_after_corrupt_label_map(bench, dataset_root, capsys):
    options = ("DATA_DIR", dataset_root, "CORRUPTION.ROUNDS", 2, "OPTIM.LR", 1e-3, "GUARD.ENABLED", True)
    assert bench("label_maps/adma", *options) == 0
    broken = dataset_root / "day/labels/10.png"
    content = broken.read_bytes()
    broken.write_bytes(content[:60])
    assert bench("label_maps/adma", *options) == 1 and "day/labels/10.png" in capsys.readouterr().err
    broken.write_bytes(content)
    assert bench("label_maps/adma", *options) == 0 and "from image 7 of 16" in capsys.readouterr().err
    (_, uninterrupted, expected), (_, resumed, arrays) = load_runs()
    assert resumed["segments"] == uninterrupted["segments"]
    np.testing.assert_equal(arrays, expected)


def test_scores_are_independent_of_file_encoding(bench, dataset_root):
    options = ("DATA_DIR", dataset_root, "CORRUPTION.TYPE", "DUSK")
    assert bench("label_maps/source", *options) == 0
    for frame, mode in enumerate(("P", "RGB", "RGBA", "I;16", "LA"), 8):
        path = dataset_root / f"dusk/labels/{frame}.png"
        Image.open(path).convert(mode).save(path.with_suffix(".PNG"))
        path.unlink()
    (dataset_root / "dusk/labels/.DS_Store").touch()
    for encoding in ("utf-8-sig", "utf-16"):
        (dataset_root / "classes.txt").write_text(
            " \r\n".join([*CUSTOM_CLASSES, "", ""]), encoding, newline=""
        )
        assert bench("label_maps/source", *options) == 0
    first, *others = (result["segments"] for _, result, _ in load_runs())
    assert others == [first, first]


def test_run_matches_classes_by_name(bench, dataset_root):
    options = ("DATA_DIR", dataset_root, "CORRUPTION.TYPE", "dusk")
    assert bench("label_maps/source", *options) == 0
    (dataset_root / "classes.txt").write_text("\n".join(["void", *CUSTOM_CLASSES[::-1]]))
    for path in dataset_root.glob("dusk/labels/*"):
        Image.open(path).point(lambda value: 3 - value).save(path)
    assert bench("label_maps/source", *options, "CORRUPTION.IGNORE_INDEX", 0) == 0
    assert load_runs()[0][1]["segments"] == load_runs()[1][1]["segments"]


def test_source_scores_are_independent_of_order_and_batch_size(bench):
    assert bench("label_maps/source", "PRECISION", "fp32") == 0
    assert (
        bench("label_maps/source", "PRECISION", "fp32", "SETTING", "mixed_domains", "TEST.BATCH_SIZE", 3) == 0
    )
    sequential, mixed = (
        [(s["samples"], s["miou"]) for s in result["segments"]] for _, result, _ in load_runs()
    )
    np.testing.assert_allclose(mixed, sequential, atol=0.02)


@pytest.mark.parametrize(
    ("modify_dataset", "overrides", "message"),
    [
        (lambda dataset_root: (dataset_root / "dusk/labels/9.png").unlink(), [], "no label map for 9.png"),
        (
            lambda dataset_root: Image.new("RGB", (50, 40), "red").save(dataset_root / "dusk/labels/8.png"),
            [],
            "is in color",
        ),
        (
            lambda dataset_root: Image.new("L", (40, 50)).save(dataset_root / "dusk/labels/9.png"),
            [],
            "another shape",
        ),
        (lambda dataset_root: Image.new("L", (50, 40)).save(dataset_root / "dusk/labels/9.jpg"), [], "JPEG"),
        (lambda dataset_root: (dataset_root / "classes.txt").write_text("sky\nsky"), [], "each named once"),
        (
            lambda dataset_root: (dataset_root / "classes.txt").write_text("sky\nlake\nroad"),
            [],
            "does not know the classes lake",
        ),
        (
            lambda dataset_root: (dataset_root / "classes.txt").unlink(),
            ["CORRUPTION.IGNORE_INDEX", 255],
            "holds the label 3",
        ),
        (None, ["CORRUPTION.TYPE", "dsuk"], "Did you mean 'dusk'"),
        (None, ["CORRUPTION.TYPE", "day/fgo"], "Did you mean 'fog'"),
        (None, ["CORRUPTION.NUM_EX", 4], "need 4 images"),
        (None, ["CORRUPTION.DATASET", "acdc"], "acdc.vision.ee.ethz.ch"),
        (None, ["DATA_DIR", "."], "images and labels"),
        (None, ["SETTING", "correlated"], "requires a classifier"),
        (None, ["MODEL.ADAPTATION", "roid"], "roid only classifies"),
        (None, ["MODEL.CKPT_PATH", ""], "needs a segmentation model"),
        (None, ["MODEL.IMAGE_SIZE", "960,540"], "such as 960x540"),
        (None, ["MODEL.ADAPTATION", "vida", "SOURCE.DATA_DIR", "mine/day"], "leak their labels"),
    ],
)
def test_run_rejects_invalid_input_before_writing(
    modify_dataset, overrides, message, bench, dataset_root, capsys
):
    if modify_dataset:
        modify_dataset(dataset_root)
    assert bench("label_maps/source", "DATA_DIR", dataset_root, *overrides) == 1
    assert message in capsys.readouterr().err and not Path("output").exists()


def test_run_rejects_task_mismatch(bench, checkpoints, capsys):
    assert bench("label_maps/source", "MODEL.CKPT_PATH", checkpoints["folder"]) == 1
    assert bench("folder/source", "MODEL.CKPT_PATH", checkpoints["label_maps"]) == 1
    printed = capsys.readouterr().err
    assert (
        "classification, but label_maps has label maps" in printed and "segmentation, but folder" in printed
    )


@pytest.mark.parametrize("architecture", ["test_vit", "SegFormer"])
def test_fit_trains_segmenter_and_checkpoint_runs(architecture, bench, data_dir, checkpoints, capsys):
    train, name = data_dir / "own/train", architecture.replace("SegFormer", str(checkpoints["acdc"]))
    options = "--from-scratch --image-size 96x64 --ignore-index 3 --epochs 25 --lr 2e-3 --out own.safetensors"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tta_methods.config.schema.DEFAULT_WORKERS", 0)
        assert (
            main(["fit", str(train), "--val", str(data_dir / "own/day"), "--arch", name, *options.split()])
            == 0
        )
    printed = float(capsys.readouterr().out.split()[-2])
    assert bench("label_maps/source", "MODEL.CKPT_PATH", "own.safetensors", "CORRUPTION.TYPE", "day") == 0
    ((_, result, _),) = load_runs()
    assert result["protocol"]["classes"] == CUSTOM_CLASSES
    assert result["mean_iou"] == pytest.approx(printed, abs=0.1) and printed > 60
    assert create("keel", load_model("own.safetensors")).used_source_data


def test_sweep_leaderboard_and_report_show_miou(command, bench, data_dir, capsys):
    Path("grid.yaml").write_text(
        "GRID:\n- CFG: label_maps/source\n- CFG: label_maps/adma\n  OPTIM.LR: [0.01, 0.02]"
    )
    extras = ("TEST.ANALYSE", True, "TEST.FORGETTING", True, "TEST.CLEAN_DIR", data_dir / "own/train")
    assert bench("label_maps/source", *extras) == 0
    assert [bench("label_maps/adma", *extras, "OPTIM.LR", lr) for lr in (0.01, 0.02)] == [0, 0]
    assert bench("imagenet_c/source", "CORRUPTION.TYPE", "fog") == 0
    assert main(["sweep", "grid.yaml", *command("label_maps/source", *extras)[3:]]) == 0
    printed = capsys.readouterr()
    assert "3 are finished" in printed.err and "mIoU %" in printed.out

    scores = sorted((result["mean_iou"] for _, result, _ in load_runs()[:3]), reverse=True)
    for table in (
        read_leaderboard(),
        list(csv.DictReader(Path("output/ranking.csv").read_text().splitlines())),
    ):
        segmentation_rows = [row for row in table if row["miou"]]
        assert [float(row["miou"]) for row in segmentation_rows] == pytest.approx(scores, abs=1e-3)
        assert all(row["miou_day/fog"] and not (row["mean"] or row["fog"]) for row in segmentation_rows)
    assert main(["report", "output"]) == 0
    figure_names = {path.stem.split("-", 3)[3] for path in Path("output/figures").glob("label_maps*.png")}
    assert figure_names >= {"stream", "classes", "overlays", "calibration", "forgetting", "ablation-adma-lr"}


def test_adapt_writes_maps_and_overlays_at_image_size(command, dataset_root, checkpoints, capsys):
    frames, model = dataset_root / "day/images", checkpoints["label_maps"]
    arguments = ["adapt", str(frames), "--model", str(model), "--out", str(frames / "out.csv")]
    arguments += [
        "--method",
        "tent",
        "--export",
        "new.safetensors",
        "TEST.NUM_WORKERS",
        "0",
        "PRECISION",
        "fp32",
    ]
    assert main(arguments) == 0
    image = frames / "8.png"
    logits = tta_methods.create("source", tta_methods.load_model(model), precision="fp32")(
        read_half_size_image(image)
    )
    expected = torch.nn.functional.interpolate(logits, (64, 96), mode="bilinear")[0].argmax(0).numpy()
    labels = Image.open(frames / "out.maps/labels/8.png.png")
    assert np.array_equal(labels, expected)
    blend = 0.55 * np.asarray(labels.convert("RGB")) + 0.45 * np.asarray(Image.open(image))
    assert np.abs(np.asarray(Image.open(frames / "out.maps/overlays/8.png.jpg")) - blend).mean() < 15
    assert tta_methods.load_model("new.safetensors").tta_metadata.classes == CUSTOM_CLASSES

    Path("new.safetensors").unlink()
    assert (
        main(arguments) == 0 and "0 predictions added" in capsys.readouterr().err
    )  # output maps are not inputs
    rows = list(csv.DictReader((frames / "out.csv").read_text().splitlines()))
    assert [row["image"] for row in rows] == ["8.png", "9.png", "10.png"]
    assert int(rows[0]["class_index"]) == np.bincount(expected.ravel()).argmax()
    for path in (Path("new.safetensors"), *frames.glob("out.[cs]*")):
        path.unlink()
    assert main(arguments) == 1 and "out.maps is not from this input" in capsys.readouterr().err


def test_fallback_detects_collapsed_segmenter():
    model = create_tiny_segmenter()
    method, batches = (
        tta_methods.guard(tta_methods.create("tent", model), model),
        make_random_batches(*[8] * 20),
    )
    for images in batches[:10]:
        method(images)
    assert method.fallbacks == 0
    method.method.model.head.bias[3] = 100
    logits = [method(images) for images in batches[10:]]
    assert method.fallbacks == 1 and method.answered_by_source
    assert logits[0].argmax(1).unique().tolist() == [3] and len(logits[-1].argmax(1).unique()) > 3


def test_speed_measures_segformer(tmp_path, capsys):
    options = "--method adma --model segformer_b0 --batch-size 1 --seconds 0.01 MODEL.IMAGE_SIZE 96x48"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tta_methods.benchmark.speed.measure.measure_matmul_throughput", lambda *_: 1e15)
        assert main(["speed", *options.split(), "TEST.NUM_WORKERS", "0"]) == 0
    assert "segformer_b0" in capsys.readouterr().out


def test_darkness_reduces_exposure_by_severity_plus_one_stops():
    gray = np.full((64, 64, 3), 200, np.uint8)
    for severity in (1, 5):
        exposure = (corrupt_image(gray, "darkness", severity, seed=1) / 200) ** 2.2
        assert exposure.mean() == pytest.approx(2.0 ** -(severity + 1), rel=0.01) and exposure.std() > 0


def test_scores_are_independent_of_exif_orientation(bench, dataset_root):
    options = ("DATA_DIR", dataset_root, "CORRUPTION.TYPE", "dusk")
    assert bench("label_maps/source", *options) == 0
    for path in dataset_root.glob("dusk/*/*.png"):
        angle, (exif := Image.Exif())[274] = (180, 3) if len(path.stem) == 1 else (90, 6)
        Image.open(path).rotate(angle, expand=True).save(path, exif=exif)
    assert bench("label_maps/source", *options) == 0
    assert load_runs()[0][1]["segments"] == load_runs()[1][1]["segments"]


def test_run_and_fit_reject_masks_of_0_and_255(bench, dataset_root, capsys):
    (dataset_root / "classes.txt").write_text("sky\nroad")
    for path in dataset_root.glob("*/labels/*"):
        Image.open(path).point(lambda value: 255 * (value > 1)).save(path)
    assert bench("label_maps/source", "DATA_DIR", dataset_root, "CORRUPTION.IGNORE_INDEX", 255) == 1
    assert (
        main(
            [
                "fit",
                str(dataset_root / "train"),
                "--arch",
                "test_vit",
                "--from-scratch",
                "--out",
                "a.safetensors",
            ]
        )
        == 1
    )
    assert capsys.readouterr().err.count("convert the maps to 0 and 1") == 2


def test_reduce_labels_shifts_label_maps(bench, dataset_root):
    create_tiny_segformer(["sky", "bed ", "road"]).save_pretrained("ade")
    options = (
        "DATA_DIR",
        dataset_root,
        "CORRUPTION.TYPE",
        "dusk",
        "MODEL.CKPT_PATH",
        "ade",
        *SMALL_SIZE_OPTIONS,
    )
    (dataset_root / "classes.txt").write_text("void\nsky\nbed\nroad")
    assert bench("label_maps/source", *options, "CORRUPTION.IGNORE_INDEX", 0) == 0
    (dataset_root / "classes.txt").unlink()
    Path("ade/preprocessor_config.json").write_text('{"do_reduce_labels": true}')
    assert bench("label_maps/source", *options, "CORRUPTION.IGNORE_INDEX", 255) == 0
    assert load_runs()[0][1]["segments"] == load_runs()[1][1]["segments"]
