"""Methods on tiny models, with learning rates at which a few updates change the logits."""

from tests.helpers.tiny_models import FAST_SETTINGS
from tta_methods import create
from tta_methods.contract import create_tiny_model, make_random_source

CLIP_METHODS = {"batclip", "dota", "tda", "tpt", "vte", "zero"}
HIGH_LR_SETTINGS = FAST_SETTINGS | {
    "adma": {"masking": "augmentation", "views": 3, "restore": 0.05, "adapters": True, "lr": 1e-4},
    "cotta": {"threshold": 1, "views": 3, "restore": 0.05, "ema": 0.5, "lr": 0.01},
    "dpcore": FAST_SETTINGS["dpcore"] | {"lr": 1e-4},  # Adam would magnify rounding
    "keel": {"max_class_imbalance": 1000, "lr": 1e-3, "source_decay": 0.9},
    "midea": {"lr": 0.01},
    "rmt": {"lr": 0.001, "ema": 0.5},
    "scalar": {"lr": 0.01, "queue_length": 4},
    # Rounding may swap two pixels in the ranking, or flip the gate of one.
    "svdp": {"prompt_pixels": 1, "threshold": 1, "scales": [0.5], "optimizer": "SGD", "lr": 0.01, "ema": 0.5},
    "vida": {"views": 3, "restore": 0.05, "ema": 0.5, "lr": 0.01, "adapter_lr": 0.001},
}


def create_test_method(name, model=None, **options):
    options = {"device": "cpu", "source": make_random_source(), **HIGH_LR_SETTINGS.get(name, {}), **options}
    return create(name, model or create_tiny_model(name), **options)
