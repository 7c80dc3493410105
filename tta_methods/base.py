"""The base class of test-time adaptation methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.method_export import export_model
from tta_methods.method_state import copy_method_state, load_method_state
from tta_methods.method_validation import (
    complete_probe,
    validate_batch,
    validate_gradient_path,
    validate_model,
    validate_pixel_range,
    validate_source_data,
)
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.batch_norm import POOLED_BATCH_SIZE, is_pooled, pool_statistics
from tta_methods.models.loader_registry import find_model_metadata
from tta_methods.models.model_copy import unwrap_model
from tta_methods.models.source_statistics import SourceStatistics, StatisticsChoice, find_source_statistics
from tta_methods.models.validation import validate_classifier
from tta_methods.models.wrapping import convert_to_patch_model
from tta_methods.ops.class_prior import ClassImbalanceGate
from tta_methods.ops.ema import Ema
from tta_methods.ops.restore import StochasticRestore
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.engine import can_read_without_sync, use_engine
from tta_methods.runtime.finite_check import FiniteCheck
from tta_methods.runtime.generator import Generator
from tta_methods.runtime.optimizer import Optimizer
from tta_methods.runtime.source_data import SourceData
from tta_methods.runtime.step_executor import StepExecutor, get_uncompiled_engine
from tta_methods.settings import OptimSettings, Settings


class Method(Protocol):
    """The members that `TTAMethod`, which documents them, shares with `SourceFallbackWrapper`."""

    @property
    def name(self) -> str: ...
    @property
    def settings(self) -> Any: ...
    @property
    def runtime(self) -> Runtime: ...
    @property
    def used_source_data(self) -> bool: ...
    @property
    def answered_by_source(self) -> bool: ...
    @property
    def counts(self) -> dict[str, int]: ...
    @property
    def skipped_batches(self) -> int: ...
    @property
    def filling_class(self) -> tuple[int, float] | None: ...
    @property
    def logged(self) -> dict[str, Tensor]: ...
    def __call__(self, images: Tensor) -> Tensor: ...
    def predict(self, images: Tensor) -> Tensor: ...
    def get_inference_model(self) -> Backbone: ...
    def export(self) -> nn.Module: ...
    def copy_state(self) -> dict[str, Any]: ...
    def load_state(self, state: Mapping[str, Any]) -> None: ...
    def reset(self) -> None: ...


class TTAMethod(nn.Module, ABC):
    """Base class for test-time adaptation methods. Subclasses implement `setup` and `step`.

    The state of a method is its submodules, parameters and buffers. Build one with `tta_methods.create`.

    Args:
        model: The backbone to adapt, which the method modifies in place.
        settings: An instance of `settings_class`.
        seed: The seed of `generator` and of the layers that `setup` creates.
        source: Labelled source images for `learn_from_source`, if any.
        source_statistics: The training images' statistics for `get_source_statistics`, or "auto" or "none".

    Attributes:
        generator: The random number generator for `step`; it is part of the state.
        finite: `finite.tripped` is 1 while updates are skipped: in `predict`, and after a non-finite value.
        branch_taken: The result of `choose_branch` for the current batch.
        with_buffers: The submodules whose direct buffers are rolled back after a skipped step.
        class_shares: The class prior of the stream, shape `(num_classes,)`, if the user stated it.
        source_statistics: The statistics that `get_source_statistics` found, if it was called.
        source_logits: The source model's logits for the latest batch, if `step` set them. The guard then
            skips its own pass. A step that sets them cannot be captured in a CUDA graph.
        last_loss: The loss of the latest step, if it had one.
        last_image_size: The height and width of the latest batch.
        logged: The loss and the values passed to `log` in the latest step.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1  # increment it whenever the same settings would give different results
    settings_class: ClassVar[type[Settings]] = OptimSettings
    cost: ClassVar[str] = ""  # of a step, in forward (F) and backward (B) passes
    reconstruction: ClassVar[bool] = False  # an unofficial implementation: no code or full recipe is public
    accepts_source_statistics: ClassVar[bool] = False  # `setup` may call `get_source_statistics`

    # Supported models.
    classifies: ClassVar[bool] = True
    segments: ClassVar[bool] = False  # `step` supports logits of shape (B, num_classes, H, W)
    needs_patches: ClassVar[bool] = False  # requires patch tokens
    needs_head: ClassVar[bool] = False  # reads `model.head`, `model.num_classes` or the feature
    needs_class_token: ClassVar[bool] = False  # also standard blocks and absolute position embeddings
    needs_text_encoder: ClassVar[bool] = False  # requires a zero-shot model with its text tower
    supports_torchscript: ClassVar[bool] = False  # never accesses the model's layers
    supports_black_box: ClassVar[bool] = False  # needs only the model's logits, so it runs on an ONNX file

    # Properties of `step`.
    predicts_with: str | None = None  # the attribute name of the one network whose logits `step` returns
    predicts_after_adapting: bool = False  # the logits of a batch depend on the update on that batch
    takes_single_images: ClassVar[bool] = False  # batch size 1 adapts as well as larger batches
    branches_on_host: ClassVar[bool] = False  # must run as Python, so it is never captured in a CUDA graph
    writes_only_through_ops: ClassVar[bool] = False  # never writes `.data`, so bf16 copies may be cached
    growing_buffers: ClassVar[tuple[str, ...]] = ()  # names of buffers that it may replace by larger ones

    def __init__(
        self,
        model: Backbone,
        settings: Settings,
        seed: int,
        source: SourceData | None = None,
        source_statistics: StatisticsChoice = "auto",
    ) -> None:
        super().__init__()
        method_class = type(self)
        validate_model(method_class, model.network)
        validate_source_data(method_class, settings, has_source_data=source is not None)
        if isinstance(source_statistics, SourceStatistics):
            source_statistics.validate_model(model)
        self._statistics_choice = source_statistics
        self.source_statistics: SourceStatistics | None = None
        self.model = model
        self.settings: Any = settings
        self.runtime = model.runtime
        self.used_source_data = source is not None
        self.generator = Generator(seed)
        self.finite = FiniteCheck()
        self.optimizers = nn.ModuleList()
        self.source_logits: Tensor | None = None
        self.last_loss: Tensor | None = None
        self.logged: dict[str, Tensor] = {}
        self.branch_taken = 0
        self.class_shares: Tensor | None = None
        self.with_buffers: list[nn.Module] = []
        self.last_image_size: tuple[int, ...] | None = None
        self._is_range_validated = False
        pooled_norms: list[nn.Module] = []  # filled after `setup`, which converts the layers
        self._executor = StepExecutor(
            method_class,
            batch_context=partial(pool_statistics, pooled_norms),
            has_branches=method_class.choose_branch is not TTAMethod.choose_branch,
            has_custom_answer=method_class.answer is not TTAMethod.answer,
        )
        with torch.random.fork_rng(devices=[]):  # seeds new layers, and preserves the caller's RNG state
            torch.default_generator.manual_seed(seed)
            seeded_rng_state = torch.get_rng_state()
            self.setup()
            self._has_random_init = source is not None or not torch.get_rng_state().equal(seeded_rng_state)
            self._update_gates = [child for child in self.children() if isinstance(child, ClassImbalanceGate)]
            self._has_pooled_batch_norm = self.runtime.batch_norm == "pooled" and model.has_batch_dependence
            self.to(self.runtime.device)
            if source is not None:
                self._executor.batch_size = source.batch_size
                engine = get_uncompiled_engine(self.runtime.engine)
                with torch.enable_grad(), self.runtime.use_full_precision(), use_engine(engine):
                    self.learn_from_source(source)
                self.last_loss = None
            elif settings.source_use() == "required":  # so `accepts_source_statistics` is set
                statistics = self.get_source_statistics()
                if statistics is None or not self.learn_from_statistics(statistics):
                    raise InputError(
                        f"{self.name} needs this model's source statistics, or labelled source images. Run "
                        "`tta-bench calibrate`, set SOURCE.DATA_DIR, or pass source=... to create()."
                    )
        pooled_norms.extend(filter(is_pooled, self.modules()))
        self._executor.cache_weights(
            self, (module for module in self.modules() if isinstance(module, Backbone))
        )
        self._initial_state = self.copy_state()

    # Hooks for subclasses.

    @classmethod
    def prepare_model(cls, model: nn.Module) -> nn.Module:
        """Return the network to adapt, given the user's `model`, which must not be modified.

        By default, a ViT of another library is converted to timm's class if `needs_patches` is set.
        """
        validate_classifier(unwrap_model(model))
        return convert_to_patch_model(model) if cls.needs_patches else model

    def setup(self) -> None:
        """Create the method's networks and buffers, and select the trainable parameters with `optimize`.

        Called once, by the constructor. New modules and buffers are moved to the device afterwards.
        """

    def learn_from_source(self, source: SourceData) -> None:
        """Prepare the method on source data. Called once after `setup`; `reset` returns to its result.

        Args:
            source: Labelled images. Given only if the settings' `source_use()` is not "none".
        """

    def learn_from_statistics(self, statistics: SourceStatistics) -> bool:
        """Replace `learn_from_source` if required source images are absent. Set `accepts_source_statistics`.

        Args:
            statistics: Statistics of the training images.

        Returns:
            Whether `statistics` holds the tensors that the method needs.
        """
        return False

    def choose_branch(self, images: Tensor) -> Tensor | None:
        """Select the control flow of the next `step`. Each branch gets its own CUDA graph.

        Args:
            images: The batch that `step` will receive.

        Returns:
            A boolean or integer scalar tensor, which `step` reads as the int `branch_taken`. None means 0.
        """
        return None

    @abstractmethod
    def step(self, images: Tensor) -> Tensor:
        """Adapt to one batch.

        Args:
            images: Finite fp32 images in [0, 1] on the method's device, shape `(B, C, H, W)`.

        Returns:
            Logits of shape `(B, num_classes)`, or `(B, num_classes, H, W)` for segmentation.
        """

    def answer(self, images: Tensor) -> Tensor:
        """Compute the logits of `step` without the work for adapting. `predict` calls it.

        A subclass that overrides `step` must also define `answer` or `predicts_with`; otherwise `predict`
        makes a dry run of `step`.

        Args:
            images: As for `step`.

        Returns:
            Logits, as for `step`.
        """
        if self.predicts_with is None:
            return self.step(images)
        with torch.no_grad():
            return self.get_inference_model().logits(images)

    def upgraded(self, tensors: Mapping[str, Tensor], version: int) -> Mapping[str, Tensor]:
        """Migrate a stored state. `load_state` calls it if the state's version is below `self.version`.

        Args:
            tensors: The stored state dict.
            version: The `version` of the method that stored it.

        Returns:
            The state dict for the current version.
        """
        return tensors

    @property
    def counts(self) -> dict[str, int]:
        """The increments of the result's named counters for the latest batch."""
        return {name: count for gate in self._update_gates for name, count in gate.counts.items()}

    @property
    def answered_by_source(self) -> bool:
        """Whether the logits of the latest batch were those of the source model."""
        return False

    @property
    def requires_audit(self) -> bool:
        """Whether the guard must check the latest batch: false if the method compared it with the source."""
        return True

    @property
    def filling_class(self) -> tuple[int, float] | None:
        """`(class_index, fraction)` of the most frequently predicted class while adaptation is paused."""
        return None

    # Helpers for `setup` and `step`.

    def get_source_statistics(self) -> SourceStatistics | None:
        """Return the given statistics, or else the model's own, and mark the result as using source data."""
        choice = self._statistics_choice
        statistics = find_source_statistics(self.model) if choice == "auto" else choice
        if not isinstance(statistics, SourceStatistics):
            return None
        self.source_statistics = statistics
        self.used_source_data = True
        return statistics.select_classes(self.model.class_indices)

    def get_source_quantile_range(self) -> Tensor | None:
        """Return the source statistics' `quantile_range`, or by default that of the model's metadata."""
        if statistics := self.get_source_statistics():
            return statistics.input.quantile_range
        metadata = find_model_metadata(self.model.network)
        if self._statistics_choice == "none" or not (metadata and metadata.source_quantile_range):
            return None
        self.used_source_data = True
        return torch.tensor(metadata.source_quantile_range)

    def optimize(self, parameters: Iterable[nn.Parameter], lr: float | None = None) -> None:
        """Add a parameter group to train. Parameters in no group stay frozen.

        Args:
            parameters: The parameters of the group; at least one.
            lr: The learning rate of the group. None uses that of the settings.
        """
        optimizer = Optimizer(parameters, self.settings, lr)
        if not optimizer.trained:
            raise InputError(f"{self.name} finds nothing to train in a {type(self.model.network).__name__}.")
        self.optimizers.append(optimizer)

    def moving_average(
        self, averages: Iterable[Tensor], currents: Iterable[Tensor], decay: float | Callable[[Tensor], float]
    ) -> Ema:
        """Create an exponential moving average whose `update` does nothing in a skipped step or `predict`.

        Args:
            averages: The tensors to update in place, such as a teacher's parameters.
            currents: The tensors that they follow, in the same order.
            decay: The weight of the old average, or a function that returns it for each tensor.

        Returns:
            The `Ema`. Call its `update`, or pass it to `update` as `then`.
        """
        return Ema(averages, currents, decay, self.finite)

    def stochastic_restore(self, parameters: Iterable[nn.Parameter], rate: float) -> StochasticRestore:
        """Return a module that resets each element of `parameters` to its source with probability `rate`."""
        return StochasticRestore(parameters, rate, self.generator, self.finite)

    def log(self, name: str, value: Tensor) -> None:
        """Record the mean of `value` as `logged[name]`. It works inside CUDA graphs."""
        self._executor.log_value(name, value)

    def update(
        self,
        loss: Tensor,
        only_if: Tensor | None = None,
        lr_scale: float | Tensor = 1.0,
        then: Ema | None = None,
    ) -> None:
        """Backpropagate and step the optimizers, unless the batch, the loss or a gradient is not finite.

        Args:
            loss: The scalar loss.
            only_if: A boolean scalar tensor; if false, the optimizer step is skipped.
            lr_scale: A factor on the learning rate of every group.
            then: A moving average to update afterwards, fused with the step where the engine supports it.
        """
        optimizers: list[Any] = list(self.optimizers)
        for optimizer in optimizers:
            optimizer.clear_gradients()  # an interrupted step may have left gradients
        if only_if is None or not can_read_without_sync(only_if) or only_if:
            validate_gradient_path(self, loss)
            loss.backward()
        self.last_loss = loss.detach()
        gradients = [gradient for optimizer in optimizers for gradient in optimizer.get_gradients()]
        self.finite.require_finite([self.last_loss, *gradients])
        skip = self.finite.get_skip_flag(only_if)
        batch_size = self._executor.batch_size
        if self._has_pooled_batch_norm and batch_size < POOLED_BATCH_SIZE:
            # Several small batches then move the weights as far as one batch of POOLED_BATCH_SIZE.
            lr_per_image = self.settings.get_learning_rate(batch_size) / batch_size
            target_lr_per_image = self.settings.get_learning_rate(POOLED_BATCH_SIZE) / POOLED_BATCH_SIZE
            lr_scale = lr_scale * (target_lr_per_image / lr_per_image if lr_per_image else 1)
        ema_targets = dict(then.pairs) if then and only_if is None else None
        fused_parameters: set[Tensor] = set()
        for optimizer in optimizers:
            fused_parameters |= optimizer.step(batch_size, skip, lr_scale, ema_targets)
        if then:
            then.update(done=fused_parameters)

    # The interface for callers.

    def forward_and_adapt(self, images: Tensor) -> Tensor:
        """Predict one batch and adapt to it.

        An image with a non-finite pixel gets NaN logits, and its batch leaves the state unchanged.

        Args:
            images: Float images in [0, 1] on any device, shape `(B, C, H, W)`.

        Returns:
            fp32 logits on the device of `images`, shape `(B, num_classes)` or `(B, num_classes, H, W)`.
        """
        self._validate_images(images)
        self.last_image_size = tuple(images.shape[2:])
        return self._executor.run_step(self, images, adapt=True)

    def forward(self, images: Tensor) -> Tensor:
        """Return `forward_and_adapt(images)`."""
        return self.forward_and_adapt(images)

    def predict(self, images: Tensor) -> Tensor:
        """Return the logits that `forward_and_adapt(images)` would return, without changing the state."""
        self._validate_images(images)
        return self._executor.run_step(self, images, adapt=False)

    @property
    def last_batch_size(self) -> int:
        """The number of images in the latest batch."""
        return self._executor.batch_size

    @property
    def uses_seed(self) -> bool:
        """Whether a different seed could have changed any result so far."""
        return self._has_random_init or self.generator.has_drawn

    @property
    def skipped_batches(self) -> int:
        """The number of batches since the last reset whose update was skipped for a non-finite value."""
        return int(self.finite.skipped)

    def get_inference_model(self) -> Backbone:
        """Return the network that `predicts_with` names, or else `model`."""
        return getattr(self, self.predicts_with or "model")

    def get_rollback_modules(self) -> list[nn.Module]:
        """Return the modules whose direct buffers are restored after a skipped step."""
        return [self, self.generator, *self.with_buffers, *self._update_gates]

    def export(self) -> nn.Module:
        """Return a CPU copy of the adapted model. Like the original, it takes normalized images."""
        return export_model(self, self._initial_state["tensors"])

    def copy_state(self) -> dict[str, Any]:
        """Return a CPU snapshot of everything that adaptation changes. `torch.save` can store it."""
        return copy_method_state(self)

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, a result of `copy_state`. A mismatch raises before anything changes."""
        load_method_state(self, state, self._initial_state["tensors"])

    def reset(self) -> None:
        """Restore the state of a newly created method."""
        self.load_state(self._initial_state)
        self.finite.skipped.zero_()
        self.last_loss = None
        self.logged = {}

    def train(self, mode: bool = True) -> Self:
        """Ignore `mode` and return the method: the training mode of each layer is part of the algorithm."""
        return self

    def _validate_images(self, images: Tensor) -> None:
        validate_batch(images, channel_count=len(self.model.mean))
        complete_probe(self, images)
        # Reading values synchronizes a GPU, so only its first batch is checked.
        if images.device.type == "cpu" or not self._is_range_validated:
            validate_pixel_range(images)
            self._is_range_validated = True
