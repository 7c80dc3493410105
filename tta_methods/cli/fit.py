"""Fine-tune a model on labelled images or label maps, into a checkpoint for MODEL.CKPT_PATH."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from tta_methods.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tta-bench fit` to `parser`."""
    parser.add_argument(
        "data", help="class directories; images and label maps; or cifar10 or cifar100, to download it"
    )
    parser.add_argument("--out", required=True, type=Path, help="the .safetensors file to write")
    parser.add_argument(
        "--arch",
        default="vit_small_patch16_224.augreg_in21k_ft_in1k",
        help="a model's name, or a save_pretrained directory",
    )
    parser.add_argument("--image-size", default=0, help="a side, or such as 960x540; default: the model's")
    parser.add_argument("--weights", type=Path, help="a checkpoint of that architecture to start from")
    parser.add_argument("--mean", help="the normalization mean, such as 0.5,0.5,0.5; default: the weights'")
    parser.add_argument("--std", help="the normalization standard deviation, in the same form")
    parser.add_argument("--val", help="labelled images on which to report the clean score")
    parser.add_argument("--ignore-index", default=255, help="the label of unscored pixels (default: 255)")
    parser.add_argument("--white-level", help="the value of white in files of over 8 bits, such as 4095")
    parser.add_argument(
        "--crop", default="auto", help="auto crops the central 7/8; whole uses the full frame"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", default="auto", help="auto, fp32 or bf16")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier checkpoint at --out")
    recipe = parser.add_argument_group("recipe", argument_default=SUPPRESS)
    recipe.add_argument("--epochs", help="passes over the data")
    recipe.add_argument("--batch-size", help="images per step")
    recipe.add_argument("--lr", help="AdamW's peak learning rate")
    recipe.add_argument("--shift", help="the largest random shift, as a fraction of the side")
    recipe.add_argument("--seed", help="seeds the initialization and the image order")
    recipe.add_argument(
        "--from-scratch", dest="pretrained", action="store_false", help="start from random weights"
    )


def main(arguments: Namespace) -> None:
    """Run `tta-bench fit` with the parsed `arguments`."""
    from tta_methods.config.keys import get_harness_keys, parse_value
    from tta_methods.config.schema import DEFAULT_CACHE, DEFAULT_WORKERS, Crop, IgnoreIndex
    from tta_methods.data.classes import match_classes
    from tta_methods.factory import create
    from tta_methods.io.ownership import lock_output
    from tta_methods.label_space import LabelSpace
    from tta_methods.models.checkpoint import CHECKPOINT, save_model
    from tta_methods.models.loader_registry import get_model_metadata
    from tta_methods.runtime.device import Runtime
    from tta_methods.settings import ImageSize, Positive, validate_value
    from tta_methods.tasks.task import load_labelled_data
    from tta_methods.training.clean import CleanImages
    from tta_methods.training.fit import FitSettings, fit_model

    out = arguments.out
    if out.suffix != ".safetensors":
        raise InputError(f"--out must end in .safetensors; got {out}.")
    if out.exists() and not arguments.overwrite:
        raise InputError(f"{out} exists. Choose another name, or pass --overwrite.")
    settings = FitSettings(**{k: v for k, v in vars(arguments).items() if k in FitSettings.get_annotations()})
    size = validate_value("--image-size", ImageSize, arguments.image_size)
    runtime = Runtime.resolve(arguments.device, arguments.precision)

    ignore_index = validate_value("--ignore-index", IgnoreIndex, arguments.ignore_index)
    white_level = validate_value("--white-level", Positive | None, arguments.white_level)
    use_full_frame = validate_value("--crop", Crop, arguments.crop) == "whole"
    mean, std = (
        parse_value(key, get_harness_keys()[key], value)
        for key, value in (("MODEL.MEAN", arguments.mean), ("MODEL.STD", arguments.std))
    )
    task, training = load_labelled_data(arguments.data, True, DEFAULT_CACHE, ignore_index, white_level)
    # A downloadable data set has a test split.
    validation_name = arguments.val or (None if Path(arguments.data).exists() else arguments.data)
    validation = None
    if validation_name:  # loaded first, so that an error comes before the training
        validation_task, validation = load_labelled_data(
            validation_name, False, DEFAULT_CACHE, ignore_index, white_level
        )
        if validation_task is not task:
            raise InputError("Either both the data and --val have label maps, or neither.")
        if validation.classes and training.classes:
            match_classes(validation.classes, LabelSpace(len(training.classes), training.classes))
    with lock_output(out, CHECKPOINT, map(Path, filter(None, (arguments.weights, arguments.arch)))):
        model = fit_model(
            arguments.arch,
            size,
            task,
            training,
            settings,
            runtime,
            DEFAULT_WORKERS,
            use_full_frame,
            arguments.weights,
            (mean, std),
        )
        save_model(model, out)
    print(f"Saved {out}: {get_model_metadata(model).num_classes} classes, trained on {len(training)} images.")
    if validation:
        source = create("source", model, device=runtime.device, precision=runtime.precision)
        images = CleanImages.from_data(task, validation, get_model_metadata(model))
        error = images.compute_error(source, settings.batch_size, runtime.device, DEFAULT_WORKERS)
        print(
            f"Clean {task.metric} on {len(validation)} held-out images: {task.convert_to_score(error):.2f} %"
        )
