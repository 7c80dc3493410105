"""The ResNets that AdaContrast (Chen et al., 2022) published for DomainNet-126."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn import functional as F

from tta_methods.data.classes import DOMAINNET126
from tta_methods.errors import InputError
from tta_methods.models.loader_registry import ModelLoader, ModelSpec, register_loader
from tta_methods.models.metadata import IMAGENET_MEAN, IMAGENET_STD, ModelMetadata
from tta_methods.models.weight_files import Weights, count_classes, load_state_dict_strict

ARCHITECTURE = "adacontrast_resnet50"
BOTTLENECK_WIDTH = 256
DEFAULT_IMAGE_SIZE = (224, 224)


@register_loader("adacontrast")
class AdaContrastLoader(ModelLoader):
    """Loads a ResNet-50 with a bottleneck layer and a weight-normalized head."""

    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        """Return whether `name` is `ARCHITECTURE`. `config` is unused."""
        return name == ARCHITECTURE

    def supports_state_dict(self, weights: Weights) -> bool:
        """Return whether `weights` have the keys of a published checkpoint."""
        return {"fc.weight_g", "fc.weight_v", "encoder.0.fc.weight"} <= weights.keys()

    def create(self, spec: ModelSpec) -> Any:
        """Return a randomly initialized model for `spec`."""
        from torchvision.models import resnet50

        if spec.pretrained:
            raise InputError(
                f"{ARCHITECTURE} has no downloadable weights. Set MODEL.CKPT_PATH to one of its checkpoints."
            )
        num_classes = spec.num_classes or len(DOMAINNET126)
        encoder = nn.Sequential(resnet50(num_classes=BOTTLENECK_WIDTH), nn.BatchNorm1d(BOTTLENECK_WIDTH))
        model = nn.Sequential(OrderedDict(encoder=encoder, fc=nn.Linear(BOTTLENECK_WIDTH, num_classes)))
        metadata = ModelMetadata(
            architecture=ARCHITECTURE,
            num_classes=num_classes,
            classes=DOMAINNET126 if num_classes == len(DOMAINNET126) else None,
            image_size=spec.image_size or list(DEFAULT_IMAGE_SIZE),
            mean=list(IMAGENET_MEAN),
            std=list(IMAGENET_STD),
            interpolation="bilinear",
            crop_mode="squash",
        )
        return metadata.attach(model.eval())

    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        """Return the model for `spec` with the `weights` from `path`, folding the head's weight norm."""
        weights = dict(weights)
        if self.supports_state_dict(weights):
            weights["fc.weight"] = weights.pop("fc.weight_g") * F.normalize(weights.pop("fc.weight_v"), dim=1)
        model = self.create(replace(spec, num_classes=count_classes(weights, "fc", ARCHITECTURE, path)))
        load_state_dict_strict(model, weights, path, ARCHITECTURE)
        return model
