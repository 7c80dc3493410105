"""Adapters for mariodoebler/test-time-adaptation, whose modules are imported only by `register`."""

import logging
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from yacs.config import CfgNode

from tta_methods.config.keys import get_setting_keys
from tta_methods.factory import create
from tta_methods.registry import METHODS, list_classifier_methods

PREFIX = "tta_"

logger = logging.getLogger(__name__)


def register() -> list[str]:
    """Register the classification methods with that harness. Call it before the harness reads its config.

    Each method is `tta_<name>`, and also `<name>` unless the harness already has that name. Its settings are
    the YAML group of its shortest name, and OPTIM.

    Returns:
        The registered names, or an empty list if `register` was called before.
    """
    import_module("methods")
    cfg = import_module("conf").cfg
    harness_registry = import_module("utils.registry").ADAPTATION_REGISTRY
    existing_names = set(harness_registry.registered_names())
    names = []
    if f"{PREFIX}source" in existing_names:
        return []
    cfg.TTA = CfgNode({"PRECISION": "auto"})
    merged_keys = _track_merged_keys(cfg)
    for name in list_classifier_methods():
        aliases = [PREFIX + name] if name in existing_names else [PREFIX + name, name]
        keys = get_setting_keys(aliases[-1], METHODS[name].settings_class)
        for group, _, key in (full_key.partition(".") for full_key in keys.values()):
            if group != "OPTIM":
                cfg.setdefault(group, CfgNode())[key] = None  # selects the default; any type may replace None
        for alias in aliases:
            harness_registry.register(
                type(alias, (_create_adapter_class(name, keys, dict(cfg.OPTIM), merged_keys),), {})
            )
        names += aliases
    return names


def _track_merged_keys(cfg: CfgNode) -> set[str]:
    """Return a set that collects the keys that a file or the command line sets. yacs does not record them."""
    merged_keys: set[str] = set()

    def merge_from_other_cfg(other: CfgNode) -> None:
        merged_keys.update(f"OPTIM.{key}" for key in other.get("OPTIM", ()))
        CfgNode.merge_from_other_cfg(cfg, other)

    def merge_from_list(arguments: list[str]) -> None:
        merged_keys.update(arguments[::2])
        CfgNode.merge_from_list(cfg, arguments)

    vars(cfg).update(merge_from_other_cfg=merge_from_other_cfg, merge_from_list=merge_from_list)
    return merged_keys


def _create_adapter_class(
    name: str, keys: dict[str, str], harness_defaults: dict[str, object], merged_keys: set[str]
) -> type:
    base: Any = import_module("methods.base").TTAMethod

    class Adapter(base):
        """The base class still handles list inputs, the sliding window, steps and resets."""

        def configure_model(self) -> None:
            overrides = {}
            for field, full_key in keys.items():
                group, _, key = full_key.partition(".")
                # Most methods diverge at the harness's default, Adam at 1e-3, so only explicit values apply.
                default = harness_defaults[key] if group == "OPTIM" else None
                if full_key in merged_keys or self.cfg[group][key] != default:
                    overrides[field] = self.cfg[group][key]
            network, mean, std = _split_normalization(self.model)
            batch_size = (
                self.cfg.TEST.BATCH_SIZE if self.cfg.TEST.BATCH_SIZE > 1 else self.cfg.TEST.WINDOW_LENGTH
            )
            source_use = METHODS[name].settings_class(**overrides).source_use()
            needs_source = source_use == "required" or (
                source_use == "optional" and self.cfg.SOURCE.NUM_SAMPLES > 0
            )
            self.tta_method = create(
                name,
                network,
                mean=mean,
                std=std,
                seed=self.cfg.RNG_SEED,
                batch_norm="batch",
                precision=self.cfg.TTA.PRECISION,
                source=_load_source_dataset(self.cfg, self.model, batch_size) if needs_source else None,
                source_batch_size=batch_size,
                **overrides,
            )
            precision = self.tta_method.runtime.precision
            logger.info(f"tta_methods runs {name} in {precision} with {self.tta_method.settings}")

        def collect_params(self) -> tuple[list, list]:
            return [], []

        def copy_model_and_optimizer(self) -> tuple[None, None]:
            return None, None

        def reset(self) -> None:
            self.tta_method.reset()

        def forward_and_adapt(self, x: list[Tensor]) -> Tensor:
            return self.tta_method(x[0])

        def forward_sliding_window(self, x: list[Tensor]) -> Tensor:
            return self.tta_method.predict(x[0])

    return Adapter


def _split_normalization(model: Any) -> tuple[nn.Module, Any, Any]:
    """Return `(network, mean, std)`. Most of the harness's models are a `normalize` layer and a `model`."""
    if isinstance(model, nn.Sequential) and list(dict(model.named_children())) == ["normalize", "model"]:
        layers: Any = model
        return layers.model, layers.normalize.mean, layers.normalize.std
    return model, 0.0, 1.0


def _load_source_dataset(cfg: CfgNode, model: Any, batch_size: int) -> Any:
    dataset, _ = import_module("datasets.data_loading").get_source_loader(
        dataset_name=cfg.CORRUPTION.DATASET,
        adaptation="source",
        preprocess=model.model_preprocess,
        data_root_dir=cfg.DATA_DIR,
        batch_size=batch_size,
        use_clip=False,
        ckpt_path=cfg.MODEL.CKPT_PATH,
        num_samples=cfg.SOURCE.NUM_SAMPLES,
        percentage=cfg.SOURCE.PERCENTAGE,
    )
    return dataset
