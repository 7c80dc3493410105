"""`Backbone`: the interface through which a method accesses any model."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tta_methods.errors import InputError
from tta_methods.models.backbones.outputs import (
    OutputSpec,
    get_first_tensor,
    get_output_tensor,
    invert_activation,
    is_close,
    make_probe_images,
)
from tta_methods.models.batch_norm import POOLED_BATCH_SIZE, enable_test_time_bn, restrict_statistics
from tta_methods.models.input_correction import pop_input_correction
from tta_methods.models.model_copy import copy_model
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.engine import can_read_without_sync, is_compiled_engine, is_reference_engine

NORM_CLASSES = (_BatchNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
LOWER_LAYER_FRACTION = 3 / 4
MAX_LAUNCH_BOUND_BATCH_SIZE = 32  # up to this size, launching GPU kernels takes longer than running them
CHANNELS_LAST_LIBRARIES = {"torch", "torchvision", "timm"}
NO_CLASSIFIER_MESSAGE = "This method needs a model whose logits come from a torch.nn.Linear layer."
MIN_BIAS_GAIN = 1e-3  # the change of a logit per unit of bias, below which the bias counts as unused


@dataclass(frozen=True)
class BackboneOutput:
    """The result of a forward pass, in fp32.

    Attributes:
        logits: Shape `(batch_size, num_classes)`, followed by `(height, width)` for segmentation.
        feature: The classifier's input, shape `(batch_size, width)`, or the logits if there is no head.
    """

    logits: Tensor
    feature: Tensor

    def get_chunk(self, index: int, num_chunks: int) -> Self:
        """Split the batch into `num_chunks` equal chunks, and return the output of chunk `index`."""
        chunks: dict[str, Any] = {
            name: value.chunk(num_chunks)[index]
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, **chunks)


class Backbone(nn.Module):
    """A classifier that takes images in [0, 1]. It starts frozen and in evaluation mode.

    Args:
        network: The model, which takes normalized images. It is modified in place.
        mean: The normalization mean of each channel.
        std: The normalization standard deviation of each channel.
        runtime: The device, precision and engine.
        class_indices: The outputs to restrict the logits to, or None for all.
        outputs: What `probe_model` observed about the outputs of `network`.

    Attributes:
        segments: Whether it is a segmentation model, whose logits have the spatial size of the images.
        is_black_box: Whether the network provides only logits, without gradients or features.
        input_correction: The correction that an export embedded in the network. It is applied here.
    """

    segments: ClassVar[bool] = False
    is_black_box: ClassVar[bool] = False
    mean: Tensor
    std: Tensor
    class_indices: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        runtime: Runtime,
        class_indices: Sequence[int] | None,
        outputs: OutputSpec,
    ):
        super().__init__()
        self.input_correction = pop_input_correction(network)  # a fast path would bypass its hook
        self.network: Any = network
        self.runtime = runtime
        self.outputs = outputs
        self.is_grayscale = has_grayscale_input(network) or outputs.is_grayscale
        # Convolutions are faster in channels-last format, but custom modules often call `view`.
        libraries = {type(module).__module__.partition(".")[0] for module in network.modules()}
        self._supports_channels_last = libraries <= CHANNELS_LAST_LIBRARIES
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))
        indices = None if class_indices is None else torch.tensor(class_indices)
        self.register_buffer("class_indices", indices, persistent=False)
        self.to(runtime.device, torch.float32).requires_grad_(False).eval()
        for parameter in self.parameters():
            parameter.data = parameter.data.contiguous()
            parameter.grad = None

    def forward(self, images: Tensor, *, tokens: bool = True) -> BackboneOutput:
        """Run the network.

        Args:
            images: Shape `(batch_size, channels, height, width)`, in [0, 1].
            tokens: Unused here. In a `PatchBackbone`, False skips the computation of unused patch tokens.

        Returns:
            The logits and the pooled feature.
        """
        images = self.normalize_images(images)
        if not is_reference_engine() and self._supports_channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        with self.runtime.autocast():
            return self.compute_output(self.network, images)

    if TYPE_CHECKING:
        __call__ = forward

    @staticmethod
    def can_bypass_forward(network: nn.Module) -> bool:
        """Return whether this class may call the layers of `network` instead of its `forward`."""
        return True

    def run_self_test(self, images: Tensor) -> Tensor:
        """Return the logits of `images` by the most optimized path, for comparison with the model's own."""
        return self.logits(images)

    def compute_output(self, function: Callable[[Tensor], Any], inputs: Tensor) -> BackboneOutput:
        """Return the logits and the feature of `function(inputs)`, a call that ends with the model's head."""
        head_name, logits_name = self.outputs.head_name, self.outputs.logits_module_name
        with (
            capture_inputs(_get_submodules(self.network, head_name)) as features,
            capture_outputs(_get_submodules(self.network, logits_name)) as captured_logits,
        ):
            outputs = get_output_tensor(function(inputs))
        logits = self.convert_outputs(outputs, captured_logits).float()
        return BackboneOutput(logits, features[-1].flatten(1).float() if features else logits)

    def convert_outputs(self, outputs: Tensor, captured_logits: Sequence[Any]) -> Tensor:
        """Return logits of shape `(batch_size, num_classes)`, whichever activation the model ends with.

        Args:
            outputs: The tensor that the model returned.
            captured_logits: The outputs of the submodule `outputs.logits_module_name`, if there is one.
        """
        logits = (
            captured_logits[-1] if captured_logits else invert_activation(outputs, self.outputs.activation)
        )
        if logits.ndim != 2:  # `squeeze()` also removes the batch dimension of a single image
            logits = logits.reshape(-1, self.outputs.num_outputs or 1)
        return self.select_class_logits(logits)

    def classify_features(self, features: Tensor) -> Tensor:
        """Return the model's logits for `features`, inputs of `head` of shape `(batch_size, width)`."""
        if self.outputs.classifier_name is None:
            raise InputError(
                "This method needs a model whose logits are the output of one head. In this "
                f"{type(self.network).__name__}, they are scaled or combined with other outputs afterwards."
            )
        if isinstance(self.head, nn.Conv2d):
            features = features[..., None, None]
        classifier = self.network.get_submodule(self.outputs.classifier_name)
        return self.select_class_logits(classifier(features).reshape(len(features), -1))

    def logits(self, images: Tensor) -> Tensor:
        """Return only the logits for `images`, which skips the computation of patch tokens."""
        return self(images, tokens=False).logits

    def select_class_logits(self, outputs: Tensor) -> Tensor:
        """Convert the head's `outputs` to logits of shape `(batch_size, num_classes)`."""
        logits = expand_binary_logits(outputs)
        return logits if self.class_indices is None else logits.index_select(1, self.class_indices)

    def normalize_images(self, images: Tensor) -> Tensor:
        """Return `images` with the channels and the normalization that the network expects."""
        images = (self.convert_channels(images) - self.mean) / self.std
        return images if self.input_correction is None else self.input_correction(images)

    def convert_channels(self, images: Tensor) -> Tensor:
        """Return `images`, in grayscale if the network has one input channel."""
        return convert_to_grayscale(images) if self.is_grayscale else images

    @property
    def head(self) -> Any:
        """The linear layer or 1 × 1 convolution that produces the logits."""
        if self.outputs.head_name is None:
            raise InputError(NO_CLASSIFIER_MESSAGE)
        return self.network.get_submodule(self.outputs.head_name)

    @property
    def num_classes(self) -> int:
        """The number of logits, after any restriction to `class_indices`."""
        if self.class_indices is not None:
            return len(self.class_indices)
        if not self.outputs.num_outputs:
            raise InputError(NO_CLASSIFIER_MESSAGE)
        return max(2, self.outputs.num_outputs)

    @property
    def has_head(self) -> bool:
        """Whether `head` was found."""
        return self.outputs.head_name is not None

    @property
    def has_input_correction(self) -> bool:
        """Whether the model is an export that corrects its input, so that a method must not do so again."""
        return self.input_correction is not None

    @property
    def has_batch_dependence(self) -> bool:
        """Whether an image's logits depend on the other images in its batch."""
        return bool(self.get_test_time_batch_norms())

    def get_test_time_batch_norms(self) -> list[Any]:
        """Return the batch norms that normalize by statistics of the current batch."""
        norms = self._find_layers(_BatchNorm)
        return [norm for norm in norms if norm.training or not norm.track_running_stats]

    @contextmanager
    def select_forward_subset(self, sample_mask: Tensor) -> Iterator[Tensor | slice]:
        """Prepare a forward pass in which only the samples in `sample_mask`, shape `(batch_size,)`, matter.

        Yields:
            Their indices, or a slice of the whole batch if a device synchronization would cost more than it
            saves. Batch norms then ignore the other samples.
        """
        norms = self.get_test_time_batch_norms()
        if norms:  # each new batch size also makes cuDNN plan its convolutions again
            is_worth_sync = len(sample_mask) > POOLED_BATCH_SIZE
        else:
            is_worth_sync = len(sample_mask) > MAX_LAUNCH_BOUND_BATCH_SIZE and not is_compiled_engine()
        if can_read_without_sync(sample_mask) or is_worth_sync:
            yield sample_mask.nonzero()[:, 0]
        else:
            with restrict_statistics(norms, sample_mask):
                yield slice(None)

    def get_cacheable_weights(self) -> list[nn.Parameter]:
        """Return the weights whose cached bf16 copies the forward pass can use."""
        return []

    @torch.no_grad()
    def shift_logits(self, network: Any, shift: Tensor) -> None:
        """Add `shift`, shape `(num_classes,)`, to the logits of `network`, a CPU copy of this one.

        Raises:
            InputError: If a change of the head's bias does not change the logits in proportion.
        """
        head_name = self.outputs.head_name or next(reversed(self.outputs.output_layer_names), None)
        if head_name is None:
            raise InputError(NO_CLASSIFIER_MESSAGE)
        head = network.get_submodule(head_name)
        bias = torch.zeros(self.outputs.num_outputs) if head.bias is None else head.bias.clone()
        gain = self._measure_bias_gain(network, head, bias) if self.has_head else 1.0
        indices = slice(None) if self.class_indices is None else self.class_indices.cpu()
        bias[indices] += (shift[1] - shift[0] if len(bias) == 1 else shift) / gain
        head.bias = nn.Parameter(bias, requires_grad=False)

    def _measure_bias_gain(self, network: Any, head: Any, bias: Tensor) -> float:
        """Return the change of a logit per unit of `bias`: 1 / T under a temperature, 0.5 for two heads."""
        if self.outputs.input_shape is None:
            return 1.0
        backbone = Backbone(network, [0.0], [1.0], Runtime(torch.device("cpu"), "fp32"), None, self.outputs)
        images = make_probe_images(self.outputs.input_shape)
        step = torch.linspace(1, -1, len(bias))
        logits = []
        for value in (bias, bias + step):
            head.bias = nn.Parameter(value.clone(), requires_grad=False)
            logits.append(backbone.logits(images))
        change, expected = logits[1] - logits[0], expand_binary_logits(step.expand(len(images), -1))
        change, expected = (values - values.mean(1, keepdim=True) for values in (change, expected))
        gain = float((change * expected).sum() / expected.square().sum())
        if abs(gain) < MIN_BIAS_GAIN or not is_close(change, gain * expected):
            raise InputError(
                f"A logit correction cannot be exported: the logits of this {type(network).__name__} are not "
                f"linear in the bias of its head, {self.outputs.head_name}. Save the method's state instead."
            )
        return gain

    def frozen_copy(self) -> Self:
        """Return a deep copy without gradients, for use as a teacher or an anchor."""
        return copy_model(self).requires_grad_(False)

    def weights_and_biases(self) -> list[nn.Parameter]:
        """Return the parameters that CoTTA trains, which exclude the class token and position embeddings."""
        return [
            parameter for name, parameter in self.named_parameters() if name.endswith((".weight", ".bias"))
        ]

    def get_body_parameters(self) -> list[nn.Parameter]:
        """Return all parameters except those of the head or decode head."""
        outputs = self.outputs
        if hasattr(self.network, "decode_head"):
            heads = [self.network.decode_head]
        elif outputs.classifier_name:
            heads = _get_submodules(self.network, outputs.classifier_name)
        else:
            heads = _get_submodules(self.network, *outputs.output_layer_names)
        head_parameters = set(nn.ModuleList(heads).parameters())
        return [parameter for parameter in self.parameters() if parameter not in head_parameters]

    def get_batch_norms(self) -> list[Any]:
        """Return the batch norms that have running statistics."""
        return [norm for norm in self._find_layers(_BatchNorm) if norm.running_mean is not None]

    def norm_parameters(self) -> list[nn.Parameter]:
        """Return the affine parameters of the normalization layers."""
        norms = filter(is_norm, self.modules())
        return [parameter for norm in norms for parameter in norm.parameters(recurse=False)]

    def get_lower_norm_parameters(self) -> list[nn.Parameter]:
        """Return `norm_parameters` without a ResNet's last stage, or the last quarter of another network."""
        top_parameters = set(self._get_top_layers().parameters())
        return [parameter for parameter in self.norm_parameters() if parameter not in top_parameters]

    def get_attention_layers(self) -> list[nn.Linear]:
        """Return the query, key, value and output projections. A CNN has none."""
        return [
            layer for name, layer in get_token_layers(self.network) if "attn" in name or "attention" in name
        ]

    def attention_parameters(self) -> set[nn.Parameter]:
        """Return the weights and biases of the attention projections."""
        # BEiT, EVA and `nn.MultiheadAttention` store these outside any linear layer.
        suffixes = (".q_bias", ".v_bias", ".in_proj_weight", ".in_proj_bias")
        parameters = {parameter for name, parameter in self.named_parameters() if name.endswith(suffixes)}
        return parameters.union(*(layer.parameters() for layer in self.get_attention_layers()))

    def get_adapter_layers(self) -> list[Any]:
        """Return the layers for ViDA's adapters: the attention projections, or else the convolutions."""
        layers = self.get_attention_layers() or self._find_layers(nn.Conv2d)
        # A hook recomputes the weight of a pruned or weight-normalized layer, so it cannot be parametrized.
        return [layer for layer in layers if "weight" not in vars(layer)]

    def _get_top_layers(self) -> nn.Module:
        stages = [module for name, module in self.named_modules() if name.endswith(".layer4")]
        norms = [module for module in self.modules() if is_norm(module)]
        return nn.ModuleList(stages or norms[math.ceil(len(norms) * LOWER_LAYER_FRACTION) :])

    def _find_layers(self, layer_class: type[nn.Module]) -> list[Any]:
        return [module for module in self.modules() if isinstance(module, layer_class)]

    def use_channels_last_weights(self) -> None:
        """On a CPU, store convolution weights in the memory format of their input. Call it before `optimize`.

        Otherwise every pass converts them, and every backward pass converts their gradients back.
        """
        if (
            self._supports_channels_last
            and self.runtime.device.type == "cpu"
            and self.runtime.engine != "plain"
        ):
            for layer in self._find_layers(nn.Conv2d):
                for parameter in layer.parameters(recurse=False):
                    if parameter.ndim == 4:
                        parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    def use_batch_statistics(self) -> None:
        """Convert the batch norms to use test statistics, in the mode `runtime.batch_norm`."""
        enable_test_time_bn(self._find_layers(_BatchNorm), self.runtime.batch_norm)


def _get_submodules(network: nn.Module, *names: str | None) -> list[nn.Module]:
    return [network.get_submodule(name) for name in names if name is not None]


def expand_binary_logits(logits: Tensor) -> Tensor:
    """Expand `logits` with one output, the log-odds of class 1, to two classes. Others are unchanged."""
    logits = logits[:, None] if logits.ndim == 1 else logits
    return torch.cat([torch.zeros_like(logits), logits], dim=1) if logits.shape[1] == 1 else logits


def convert_to_grayscale(images: Tensor) -> Tensor:
    """Return the ITU-R 601 luma of `images`, shape `(..., 3 or 1, height, width)`, with one channel."""
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, dim=-3)
    return (0.2989 * red).add(green, alpha=0.587).add(blue, alpha=0.114)


def has_grayscale_input(network: Any) -> bool:
    """Return whether `network` is a timm model with `in_chans=1`."""
    names = getattr(network, "pretrained_cfg", {}).get("first_conv")
    layer = dict(network.named_modules()).get(names if isinstance(names, str | None) else names[0])
    return getattr(layer, "in_channels", 3) == 1


def get_token_layers(root: nn.Module) -> list[tuple[str, nn.Linear]]:
    """Return the named linear layers in `root`, except those of position biases and attention pooling."""
    layers = [(name, module) for name, module in root.named_modules() if isinstance(module, nn.Linear)]
    return [(name, layer) for name, layer in layers if "rel_pos" not in name and "attn_pool" not in name]


def is_norm(module: nn.Module) -> bool:
    """Return whether `module` is a normalization layer."""
    # timm's RmsNorm and SimpleNorm classes share no base class with torch's.
    return isinstance(module, NORM_CLASSES) or type(module).__name__.startswith(("RmsNorm", "SimpleNorm"))


@contextmanager
def capture_inputs(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield a list that collects the first argument of each call to `layers`."""
    inputs: list[Tensor] = []
    hooks = [layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])) for layer in layers]
    try:
        yield inputs
    finally:
        for hook in hooks:
            hook.remove()


@contextmanager
def capture_outputs(layers: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield a list that collects the first output of each call to `layers`."""
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(lambda _, __, output: outputs.append(get_first_tensor(output)))
            )
        yield outputs
