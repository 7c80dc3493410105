"""A method's own copy of the text encoder of a zero-shot model."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.model_copy import copy_model
from tta_methods.models.zero_shot import TEXT_TOWER_ATTRIBUTE, TextTower


class TextClassifier:
    """Computes class embeddings with gradients. It is no module, so its frozen weights are in no state.

    Args:
        model: A zero-shot model with its text tower.
        get_prompts: Returns the sentences for a class, given its name and the model's sentences.

    Attributes:
        tower: The model's text tower, which has the logit scale.
        encoder: A frozen copy of the text encoder, on the model's device.
    """

    def __init__(self, model: Backbone, get_prompts: Callable[[str, Sequence[str]], Sequence[str]]) -> None:
        self.tower: TextTower = getattr(model.network, TEXT_TOWER_ATTRIBUTE)
        self.encoder = copy_model(self.tower.encoder).to(model.runtime.device)
        self._runtime = model.runtime
        indices = range(model.num_classes) if model.class_indices is None else model.class_indices.tolist()
        prompts = [get_prompts(self.tower.class_names[index], self.tower.prompts[index]) for index in indices]
        self._tokens = self.encoder.tokenize_prompts(prompts).to(model.runtime.device)

    def embed_classes(self) -> Tensor:
        """Return the unit embedding of each class, shape `(num_classes, D)`."""
        with self._runtime.autocast():
            return self.encoder.embed_classes(self._tokens)
