"""The changelog's upgrade steps, as a user applies them to a command or a call written for an old release.

Stored files are never passed through these tables: the package must migrate them. The tables are
independent of the package's migrations, so that an error in one does not cancel in the other.
"""

RENAMED_SETTINGS = {  # {method name or "guard": {old setting: new setting}}
    "guard": {
        "variety": "min_diversity_ratio",
        "erosion": "max_majority_class_drop",
        "probation": "cooldown_images",
    },
    "adma": {"lean_limit": "max_class_imbalance"},
    "keel": {
        "doubt_power": "uncertainty_exponent",
        "lean_limit": "max_class_imbalance",
        "reach": "bn_target_weight",
        "tones": "input_alignment_strength",
    },
    "midea": {"lean_limit": "max_class_imbalance"},
    "svdp": {"haste": "prompt_ema_uncertainty_weight"},
    "versatile": {"pull": "source_regularization_weight"},
}
RENAMED_KEYS = {}  # {old config key: new config key}, for keys outside the groups above
RENAMED_VALUES = {}  # {old config key or ONNX metadata key: {old value: new value}}


def upgrade_settings(owner, settings):
    """Rename the keyword arguments of the method `owner`, or of `guard`."""
    return {RENAMED_SETTINGS.get(owner, {}).get(name, name): value for name, value in settings.items()}


def upgrade_value(key, value):
    return ",".join(RENAMED_VALUES.get(key, {}).get(item, item) for item in value.split(","))


def upgrade_command(command):
    """Split `command` into arguments, with its config keys and values renamed."""
    keys = RENAMED_KEYS | {
        f"{owner}.{old}".upper(): f"{owner}.{new}".upper()
        for owner, renamed in RENAMED_SETTINGS.items()
        for old, new in renamed.items()
    }
    words = command.split()
    return [
        keys.get(word) or upgrade_value(previous, word)
        for previous, word in zip(["", *words], words, strict=False)
    ]
