"""Translate the YAML configs of other harnesses into native keys. No other module knows their formats.

A key that such a file omits takes that harness's default. Native keys pass through unchanged.
"""

from pathlib import Path
from typing import Any, Literal

from tta_methods.config.keys import get_all_keys, get_harness_keys
from tta_methods.console import logger
from tta_methods.data.dataset import DATASETS
from tta_methods.data.datasets.cifar_c import PAPERS_CIFAR_MODEL
from tta_methods.data.datasets.imagenet_c import PAPERS_IMAGENET_MODEL
from tta_methods.errors import InputError
from tta_methods.models.hub import OPEN_CLIP_PREFIX
from tta_methods.models.loaders.torchvision_models import TorchvisionLoader
from tta_methods.models.prompts import FILE_MODES
from tta_methods.settings import validate_value

Dialect = Literal["doebler", "cotta", "continual_mae"]
Values = dict[str, Any]

EXTERNAL_DEFAULTS = {
    "MODEL.ARCH": "Standard",
    "MODEL.ADAPTATION": "source",
    "CORRUPTION.SEVERITY": [5, 4, 3, 2, 1],
    "TEST.BATCH_SIZE": 128,
}
# Applied only to the methods that those harnesses implement: other methods diverge at this rate.
EXTERNAL_OPTIMIZER_DEFAULTS = {"OPTIM.METHOD": "Adam", "OPTIM.LR": 1e-3}
EXTERNAL_GRADIENT_METHODS = (
    "tent", "cotta", "eata", "sar", "roid", "rmt", "vida", "continual_mae",
    "adacontrast", "cmf", "deyo", "memo", "rotta", "rpl", "santa", "gtta", "tpt",
)  # fmt: skip
METHOD_NAME_MAP = {"bntest": "norm", "bnalpha": "norm", "bnema": "norm", "continual_mae": "adma"}
# These configure only logging, cuDNN or variants that are not implemented here.
IGNORED_KEYS = {
    "LOG_DEST", "LOG_TIME", "PRINT_EVERY", "DETERMINISM", "CUDNN.BENCHMARK", "BN.EPS", "BN.MOM",
    "TEST.DEBUG", "LAME.SIGMA", "CMF.TYPE", "ADACONTRAST.CE_TYPE", "ADACONTRAST.REFINE_METHOD",
    "SOURCE.NUM_WORKERS", "GTTA.STEPS_ADAIN", "GTTA.PRETRAIN_STEPS_ADAIN", "TPT.N_CTX",
}  # fmt: skip
# These are accepted only at the one value that is implemented here.
FIXED_VALUES = {
    "OPTIM.DAMPENING": 0.0, "TEST.WINDOW_LENGTH": 1, "TPT.CLASS_TOKEN_POS": "end", "SOURCE.PERCENTAGE": 1.0,
    "CONTRAST.MODE": "all", "BLOCK_SIZE": 16, "DEYO.REWEIGHT_ENT": True, "DEYO.REWEIGHT_PLPD": True,
    "DEYO.AUG_TYPE": "patch", "ADACONTRAST.CONTRAST_TYPE": "class_aware", "ADACONTRAST.DIST_TYPE": "cosine",
    "ADACONTRAST.CE_SUP_TYPE": "weak_strong",
}  # fmt: skip
DOEBLER_KEYS = {
    "M_TEACHER.MOMENTUM": ["COTTA.EMA", "RMT.EMA", "ADACONTRAST.EMA"],
    "TEST.N_AUGMENTATIONS": ["COTTA.VIEWS", "MEMO.VIEWS", "TPT.VIEWS", "VTE.VIEWS"],
    "TPT.SELECTION_P": ["TPT.SELECTION_P", "VTE.SELECTION_P"],
    "COTTA.RST": ["COTTA.RESTORE"],
    "COTTA.AP": ["COTTA.THRESHOLD"],
    "RMT.LAMBDA_CE_SRC": ["RMT.REPLAY_WEIGHT"],
    "RMT.LAMBDA_CE_TRG": ["RMT.SELF_TRAINING_WEIGHT"],
    "RMT.LAMBDA_CONT": ["RMT.CONTRASTIVE_WEIGHT"],
    "RMT.NUM_SAMPLES_WARM_UP": ["RMT.WARM_UP_IMAGES"],
    "CONTRAST.TEMPERATURE": ["RMT.TEMPERATURE", "SANTA.TEMPERATURE", "ADACONTRAST.TEMPERATURE"],
    "CONTRAST.PROJECTION_DIM": ["RMT.PROJECTION_WIDTH", "SANTA.PROJECTION_WIDTH"],
    "EATA.FISHER_ALPHA": ["EATA.FISHER_WEIGHT"],
    "EATA.D_MARGIN": ["EATA.DIVERSITY_MARGIN"],
    "EATA.MARGIN_E0": ["EATA.ENTROPY_MARGIN", "SAR.ENTROPY_MARGIN", "DEYO.WEIGHT_MARGIN"],
    "SAR.RESET_CONSTANT_EM": ["SAR.RECOVERY_LOSS"],
    "ROID.USE_WEIGHTING": ["ROID.WEIGHTING", "CMF.WEIGHTING"],
    "ROID.USE_PRIOR_CORRECTION": ["ROID.PRIOR_CORRECTION", "CMF.PRIOR_CORRECTION"],
    "ROID.USE_CONSISTENCY": ["ROID.CONSISTENCY", "CMF.CONSISTENCY"],
    "ROID.MOMENTUM_SRC": ["ROID.SOURCE_DECAY"],
    "ROID.MOMENTUM_PROBS": ["ROID.AVERAGE_DECAY", "CMF.AVERAGE_DECAY"],
    "ROID.TEMPERATURE": ["ROID.TEMPERATURE", "CMF.TEMPERATURE"],
    "CMF.ALPHA": ["CMF.SOURCE_DECAY"],
    "CMF.GAMMA": ["CMF.HIDDEN_DECAY"],
    "CMF.Q": ["CMF.NOISE"],
    "BN.ALPHA": ["NORM.SHARE", "MEMO.SHARE"],
    "DEYO.MARGIN": ["DEYO.ENTROPY_MARGIN"],
    "DEYO.PLPD": ["DEYO.DROP_MARGIN"],
    "DEYO.PATCH_LEN": ["DEYO.TILES"],
    "LAME.KNN": ["LAME.NEIGHBOURS"],
    "LAME.FORCE_SYMMETRY": ["LAME.SYMMETRIC"],
    "ROTTA.UPDATE_FREQUENCY": ["ROTTA.UPDATE_EVERY"],
    "ROTTA.ALPHA": ["ROTTA.SHARE"],
    "ROTTA.LAMBDA_T": ["ROTTA.AGE_WEIGHT"],
    "ROTTA.LAMBDA_U": ["ROTTA.ENTROPY_WEIGHT"],
    "SANTA.LAMBDA_CE_TRG": ["SANTA.ANCHORING_WEIGHT"],
    "SANTA.LAMBDA_CONT": ["SANTA.CONTRASTIVE_WEIGHT"],
    "ADACONTRAST.QUEUE_SIZE": ["ADACONTRAST.QUEUE_LENGTH"],
    "ADACONTRAST.ALPHA": ["ADACONTRAST.SELF_TRAINING_WEIGHT"],
    "ADACONTRAST.BETA": ["ADACONTRAST.CONTRASTIVE_WEIGHT"],
    "ADACONTRAST.ETA": ["ADACONTRAST.DIVERSITY_WEIGHT"],
    "ADACONTRAST.NUM_NEIGHBORS": ["ADACONTRAST.NEIGHBOURS"],
    "GTTA.LAMBDA_MIXUP": ["GTTA.MIXUP_WEIGHT"],
    "CORRUPTION.NUM_EX": ["CORRUPTION.SAMPLE"],
}
COTTA_KEYS = {
    "OPTIM.MT": ["COTTA.EMA", "VIDA.EMA"],
    "OPTIM.RST": ["COTTA.RESTORE", "VIDA.RESTORE"],
    "OPTIM.AP": ["COTTA.THRESHOLD"],
    "OPTIM.VIDALR": ["VIDA.ADAPTER_LR"],
    "OPTIM.MT_VIDA": ["VIDA.ADAPTER_EMA"],
    "TEST.VIDA_RANK1": ["VIDA.LOW_RANK"],
    "TEST.VIDA_RANK2": ["VIDA.HIGH_RANK"],
    "MASK_RATIO": ["ADMA.MASK_RATIO"],
}
COTTA_CIFAR_DEFAULTS = {
    "OPTIM.RST": 0.01, "OPTIM.AP": 0.92, "OPTIM.VIDALR": 1e-4,
    "COTTA.SYMMETRIC": False, "VIDA.SYMMETRIC": False, "VIDA.THRESHOLD": 0.05,
}  # fmt: skip
DOEBLER_PROMPT_PATH = "datasets/cupl_prompts/CuPL_ImageNet_prompts.json"
TORCHVISION_TAGS = {"IMAGENET1K_V1": "tv_in1k", "IMAGENET1K_V2": "tv2_in1k"}
# The keys that those harnesses share with this one, apart from the method settings.
SHARED_KEYS = {
    "DESC", "SETTING", "RNG_SEED", "DATA_DIR", "CKPT_DIR", "SAVE_DIR", "OPTIM.STEPS", "SOURCE.NUM_SAMPLES",
    "MODEL.ADAPTATION", "MODEL.ARCH", "MODEL.WEIGHTS", "MODEL.CKPT_PATH", "MODEL.EPISODIC",
    "MODEL.RESET_AFTER_NUM_UPDATES", "CORRUPTION.DATASET", "CORRUPTION.TYPE", "CORRUPTION.SEVERITY",
    "CORRUPTION.NUM_EX", "TEST.BATCH_SIZE", "TEST.NUM_WORKERS", "TEST.DELTA_DIRICHLET",
}  # fmt: skip
EXTERNAL_METHODS = {*EXTERNAL_GRADIENT_METHODS, *METHOD_NAME_MAP, "source", "lame", "norm", "vte"}
DOEBLER_DATASETS = {
    "cifar10_c", "cifar100_c", "imagenet_c", "imagenet_r", "imagenet_a", "imagenet_k", "imagenet_v2",
    "imagenet_d", "imagenet_d109", "domainnet126", "ccc",
}  # fmt: skip
COTTA_DATASETS = ("cifar10", "cifar100", "imagenet")
# Each file that those harnesses ship sets all of these.
EXTERNAL_FILE_KEYS = {*EXTERNAL_DEFAULTS, "CORRUPTION.DATASET", "CORRUPTION.TYPE"}


def validate_native_config(values: Values, path: Path) -> None:
    """Raise InputError if `values`, from a `path` without `_BASE_`, appear to be another harness's.

    Such a file may be valid here too, but would select other weights, image orders and defaults.
    """
    method, dataset, architecture = (
        str(values.get(key, "")).lower() for key in ("MODEL.ADAPTATION", "CORRUPTION.DATASET", "MODEL.ARCH")
    )
    if (
        method not in EXTERNAL_METHODS
        or dataset not in {*DOEBLER_DATASETS, *COTTA_DATASETS}
        or values.keys() & (get_harness_keys().keys() - SHARED_KEYS)
    ):
        return
    is_complete = values.keys() >= EXTERNAL_FILE_KEYS and not {".", "/"} & set(architecture)
    is_ambiguous = not values.get("MODEL.WEIGHTS") and get_conflicting_timm_tag(architecture)
    if not (
        is_complete or is_ambiguous or values.keys() & ({*DOEBLER_KEYS, *COTTA_KEYS} - get_all_keys().keys())
    ):
        return
    if dataset in COTTA_DATASETS:
        raise InputError(
            f"{path} appears to be a config of CoTTA's harness (CORRUPTION.DATASET {dataset}). "
            "Pass it to `tta-bench run` with --dialect cotta or --dialect continual_mae."
        )
    raise InputError(
        f"{path} appears to be a config of mariodoebler/test-time-adaptation, where the same keys select "
        "other weights, image orders and defaults. Pass it to `tta-bench run` with --dialect doebler. "
        f"If it is written for this harness, add the line `_BASE_: {dataset}/base`."
    )


def get_conflicting_timm_tag(name: str) -> str | None:
    """Return the tag of timm's default weights for `name`, if torchvision has other weights of that name."""
    if name not in TorchvisionLoader().list_model_names():
        return None
    import timm

    tag = timm.models.get_pretrained_cfg(name).tag if timm.is_model(name) else None
    return None if tag == TORCHVISION_TAGS["IMAGENET1K_V1"] else tag


def log_ambiguous_model_name(name: str) -> None:
    """Log which weights an untagged `name` selects, if mariodoebler's harness selects others."""
    if tag := get_conflicting_timm_tag(name := name.lower()):
        logger.warning(
            f"{name} resolves to timm's {name}.{tag}. mariodoebler/test-time-adaptation resolves it to "
            f"torchvision's weights, which are {name}.IMAGENET1K_V1 here."
        )


def translate_external_config(dialect: str, external_values: Values) -> Values:
    """Return native config values for `external_values`, which are by dotted key in the format `dialect`."""
    values = {
        key: value for key, value in (EXTERNAL_DEFAULTS | external_values).items() if key not in IGNORED_KEYS
    }
    for key, supported in FIXED_VALUES.items():
        if validate_value(key, type(supported), values.pop(key, supported)) != supported:
            raise InputError(f"{key} can only be {supported} here.")
    method = str(values["MODEL.ADAPTATION"]).lower()
    values["MODEL.ADAPTATION"] = method
    if method in EXTERNAL_GRADIENT_METHODS:
        values = EXTERNAL_OPTIMIZER_DEFAULTS | values
    values = (
        _translate_doebler(values)
        if validate_value("dialect", Dialect, dialect) == "doebler"
        else _translate_cotta(values)
    )
    return values | {"MODEL.ADAPTATION": METHOD_NAME_MAP.get(method, method)}


def _translate_doebler(values: Values) -> Values:
    """Translate a config of mariodoebler/test-time-adaptation."""
    defaults = {
        "CORRUPTION.DATASET": "cifar10_c",
        "COTTA.RST": 0.01,
        "COTTA.AP": 0.92,
        "EATA.FISHER_ALPHA": 2000,
        "EATA.D_MARGIN": 0.05,
        "TEST.N_AUGMENTATIONS": 32,
        "CONTRAST.TEMPERATURE": 0.1,
        "OPTIM.WD": 0,
    }
    values = _rename_keys(defaults | values, DOEBLER_KEYS)
    dataset = values["CORRUPTION.DATASET"]
    # Its natural shifts have no severity, and DomainNet's order comes from the checkpoint's name.
    if not DATASETS[str(dataset)].default_domains:
        values["CORRUPTION.SEVERITY"] = [5]
        if dataset == "domainnet126" or values.get("CORRUPTION.TYPE") == [""]:
            values.pop("CORRUPTION.TYPE", None)
    if dataset == "ccc" and "CORRUPTION.SAMPLE" in values:  # sampling would break the stream's order
        values["CORRUPTION.NUM_EX"] = values.pop("CORRUPTION.SAMPLE")
    source_image_count = validate_value("SOURCE.NUM_SAMPLES", int, values.get("SOURCE.NUM_SAMPLES", -1))
    if source_image_count > 0:
        values["EATA.FISHER_IMAGES"] = source_image_count
    else:
        values["EATA.FISHER_WEIGHT"] = 0
    architecture = str(values["MODEL.ARCH"])
    if values["MODEL.ADAPTATION"] == "sar":
        values |= {"OPTIM.METHOD": "SGD", "OPTIM.NESTEROV": False}
        if "vit_" in architecture or "swin_" in architecture:
            values["OPTIM.LR"] = 1e-3
    values = _translate_doebler_method_keys(values)
    uses_clip = validate_value("MODEL.USE_CLIP", bool, values.pop("MODEL.USE_CLIP", False))
    tag = str(values.pop("MODEL.WEIGHTS", "IMAGENET1K_V1"))
    weights = tag.upper()
    clip_values = {key: values.pop(key) for key in list(values) if key.startswith("CLIP.")}
    is_resnet = architecture.startswith(("resnet", "resnext", "wide_resnet")) and "." not in architecture
    if uses_clip:
        values |= {"MODEL.ARCH": OPEN_CLIP_PREFIX + architecture, "MODEL.WEIGHTS": tag}
        values = _translate_clip_keys(clip_values) | values
    elif is_resnet and weights in TORCHVISION_TAGS:
        values["MODEL.ARCH"] = f"{architecture}.{TORCHVISION_TAGS[weights]}"  # timm's copy of those weights
    elif architecture == "Standard_R50":
        values["MODEL.ARCH"] = "resnet50.tv_in1k"
    elif architecture in TorchvisionLoader().list_model_names():  # that harness prefers torchvision
        values["MODEL.WEIGHTS"] = weights
    is_sampled = str(values.get("CORRUPTION.SAMPLE", -1)) != "-1"
    implied = {
        "CORRUPTION.SHUFFLE": dataset != "ccc",
        "CORRUPTION.FULL_RAMP": True,
        "CORRUPTION.SEVERITY_LOOP": "inner",
        "CORRUPTION.SUBSET": "all" if is_sampled or "correlated" in str(values.get("SETTING")) else "auto",
        "MODEL.PREPROCESSING": "checkpoint",
        "COTTA.SYMMETRIC": "cifar" not in str(values["CORRUPTION.DATASET"]),
        "PRECISION": "auto"
        if validate_value("MIXED_PRECISION", bool, values.pop("MIXED_PRECISION", True))
        else "fp32",
    }
    return implied | values


def _translate_clip_keys(clip_values: Values) -> Values:
    """That harness always has a template and a file, and reads those that its mode selects."""
    values = {"CLIP.IMAGENET_NAMES": "openai", "CLIP.PROMPT_PATH": DOEBLER_PROMPT_PATH} | clip_values
    mode = str(values.get("CLIP.PROMPT_MODE", "custom")).lower()
    if mode != "custom":
        values.pop("CLIP.PROMPT_TEMPLATE", None)
    if mode not in FILE_MODES:
        del values["CLIP.PROMPT_PATH"]
    if not validate_value("CLIP.FREEZE_TEXT_ENCODER", bool, values.pop("CLIP.FREEZE_TEXT_ENCODER", True)):
        raise InputError("CLIP.FREEZE_TEXT_ENCODER can only be True here. batclip adapts both towers.")
    if str(values.pop("CLIP.PRECISION", "fp16")).lower() == "fp32":
        values["PRECISION"] = "fp32"
    return values


def _translate_doebler_method_keys(values: Values) -> Values:
    method = values["MODEL.ADAPTATION"]
    if "ROTTA.NU" in values:
        values["ROTTA.EMA"] = 1 - validate_value("ROTTA.NU", float, values.pop("ROTTA.NU"))
    if method in ("bnalpha", "bnema"):
        values["NORM.STATISTICS"] = method.removeprefix("bn")
    if method == "bnema":  # that harness uses each layer's momentum
        values.pop("NORM.SHARE", None)
    key = "GTTA.USE_STYLE_TRANSFER"
    if validate_value(key, bool, values.pop(key, False)) and method == "gtta":
        logger.warning(
            f"{key} is True, but GTTA's style-transfer variant is not implemented here. Running its mixup "
            "variant instead."
        )
    if method in ("memo", "tpt"):  # they always reset for each image here
        if not validate_value("MODEL.EPISODIC", bool, values.pop("MODEL.EPISODIC", False)):
            raise InputError(f"{method} is only episodic here. Set MODEL.EPISODIC True.")
        values[f"{method}.UPDATES".upper()] = values.pop("OPTIM.STEPS", 1)
    if method == "memo":
        values["MEMO.CROP"] = "shifted" if "cifar" in str(values["CORRUPTION.DATASET"]) else "resized"
    return values


def _translate_cotta(values: Values) -> Values:
    """Translate a config of qinenergy/cotta, or of its forks Yangsenqiao/vida and RanXu2000/continual-mae."""
    dataset = str(values.get("CORRUPTION.DATASET", "cifar10"))
    is_cifar = dataset.startswith("cifar")
    defaults = {"OPTIM.MT_VIDA": 0.999} | (COTTA_CIFAR_DEFAULTS if is_cifar else {"OPTIM.VIDALR": 5e-8})
    values = _rename_keys(defaults | values, COTTA_KEYS | {"BN.ALPHA": []})
    if dataset in COTTA_DATASETS:
        values["CORRUPTION.DATASET"] = f"{dataset}_c"
    if values["MODEL.ARCH"] in ("Standard_VITB", "Standard_VITB_MAE"):
        values["MODEL.ARCH"] = PAPERS_CIFAR_MODEL if is_cifar else PAPERS_IMAGENET_MODEL
    elif values["MODEL.ARCH"] == "Standard_R50":
        values = {"MODEL.PREPROCESSING": "cotta"} | values | {"MODEL.ARCH": "resnet50.tv_in1k"}
    return _translate_continual_mae(values) if values["MODEL.ADAPTATION"] == "continual_mae" else values


def _translate_continual_mae(values: Values) -> Values:
    hog_weight = values.pop("HOG_RATIO", 1)
    uses_hog = validate_value("use_hog", bool, values.pop("USE_HOG", False))
    if not uses_hog:
        logger.warning("This file leaves HOG off. The published run adds: use_hog True hog_ratio 0.5")
    released_recipe = {"ADMA.MASKING": "augmentation", "ADMA.RESTORE": values.get("COTTA.RESTORE", 0)}
    return released_recipe | {"ADMA.HOG_WEIGHT": hog_weight if uses_hog else 0} | values


def _rename_keys(values: Values, names: dict[str, list[str]]) -> Values:
    translated = {
        native: values[external] for external in names.keys() & values for native in names[external]
    }
    return translated | {key: value for key, value in values.items() if key not in names}
