from contextlib import nullcontext
from dataclasses import replace

import pytest
import timm
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers.patterns import compute_statistics
from tests.helpers.segmentation import create_tiny_segformer
from tests.helpers.tiny_models import FAST_SETTINGS, create_small_cnn
from tta_methods import InputError, create
from tta_methods.contract import (
    check_contract,
    create_tiny_model,
    create_tiny_segmenter,
    make_random_batches,
    make_random_source,
)
from tta_methods.methods.keel import AdaptationMode
from tta_methods.models.wrapping import build_backbone
from tta_methods.ops.selective_alignment import AlignmentMode
from tta_methods.registry import METHODS, available
from tta_methods.runtime import device
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.source_data import SourceData

VARIANTS = [
    (name, FAST_SETTINGS.get(name, {})) for name in available() if not METHODS[name].branches_on_host
] + [("adma", {"masking": "augmentation", "views": 2, "restore": 0.01, "adapters": True})]
CASES = [(*variant, False) for variant in VARIANTS]
CASES += [(name, {}, True) for name in ("source", "tent", "midea")]
CASES += [(name, {"scales": [1.5]}, True) for name in ("cotta", "vida", "svdp", "adma")]


META_OUTPUT_LAYOUTS = {}


def describe_argument(value):
    if torch.is_tensor(value):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(describe_argument, value)) if isinstance(value, list | tuple) else (type(value), value)


def call_with_meta_cache(function, args, kwargs):
    """Most meta kernels are slow Python. Reuse the output layout of a successful call on equal layouts."""
    is_aliasing = any(argument.alias_info for argument in function._schema.arguments)
    if is_aliasing or not (args and torch.is_tensor(args[0]) and args[0].is_meta):
        return function(*args, **kwargs)
    key = function, describe_argument([args, *kwargs.items()])
    if key not in META_OUTPUT_LAYOUTS:
        result = function(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        if all(map(torch.is_tensor, outputs)):
            META_OUTPUT_LAYOUTS[key] = describe_argument(outputs)
        return result
    outputs = tuple(
        torch.empty_strided(shape, strides, dtype=dtype, device=output_device)
        for shape, strides, dtype, output_device in META_OUTPUT_LAYOUTS[key]
    )
    return outputs if len(outputs) > 1 else outputs[0]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((str(function), args))
        if "batch_norm_update_stats" in str(function) and args[0].is_meta:  # CPUs and CUDA have it
            return torch.var_mean(args[0], (0, 2, 3))
        # These kernels return nothing, and not all torch releases have them for tensors without data.
        on_meta = "_fused_" in str(function) and args[0][0].is_meta
        return None if on_meta else call_with_meta_cache(function, args, kwargs or {})


@pytest.mark.parametrize("has_bf16", [False, True])
def test_runtime_resolves_precision_from_hardware(has_bf16, monkeypatch):
    monkeypatch.setattr(device, "_has_bf16", lambda _: has_bf16)
    assert Runtime.resolve("cpu").precision == ("bf16" if has_bf16 else "fp32")
    assert Runtime.resolve("cpu", "fp32").precision == "fp32"


CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def mock_gpus(monkeypatch, capabilities, architectures=CUDA_13_ARCHITECTURES):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capabilities[gpu.index or 0])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "Tesla")


@pytest.mark.parametrize(
    ("capabilities", "architectures", "expected_device", "expected_build"),
    [
        ([(7, 0)], CUDA_13_ARCHITECTURES, "cpu", "cu126"),
        ([(6, 0)], CUDA_13_ARCHITECTURES, "cpu", "cu126"),
        ([(6, 1), (8, 0)], CUDA_13_ARCHITECTURES, "cuda:1", "cu126"),
        ([(12, 0)], ["sm_70", "sm_90a"], "cpu", "cu130"),
    ],
)
def test_runtime_skips_gpu_without_kernels(
    capabilities, architectures, expected_device, expected_build, monkeypatch, caplog
):
    mock_gpus(monkeypatch, capabilities, architectures)
    assert [str(Runtime.resolve().device) for _ in range(2)] == [expected_device] * 2
    assert caplog.text.count(f"({expected_build})") == 1
    for name in ("cuda", "cuda:0"):
        with pytest.raises(InputError, match=f"no kernels for the Tesla .*{expected_build}"):
            Runtime.resolve(name)


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        *((capability, CUDA_13_ARCHITECTURES) for capability in [(7, 5), (8, 9), (10, 3), (13, 0)]),
        ((7, 0), ["sm_50", "sm_60", "sm_70"]),
        ((9, 4), ["gfx90a", "gfx942"]),
    ],
)
def test_runtime_selects_gpu_with_kernels(capability, architectures, monkeypatch):
    mock_gpus(monkeypatch, [capability], architectures)
    assert Runtime.resolve().device == torch.device("cuda")


@pytest.mark.parametrize("name", ["tent", "midea", "adma"])
def test_bf16_precision_keeps_fp32_weights(name, model):
    half, full = (create(name, model, device="cpu", precision=precision) for precision in ("bf16", "fp32"))
    for images in make_random_batches(4, 4):
        with Recorder() as recorder:
            logits = half(images)
        assert_close(logits, full(images), atol=0.25, rtol=0)
    assert any(op == "aten.addmm.default" and args[1].dtype == torch.bfloat16 for op, args in recorder.calls)
    assert {p.dtype for p in half.parameters()} == {torch.float32}
    # Every trained tensor got a gradient, although a pass without gradients may have cast it first.
    moments = [(k, v) for k, v in half.optimizers.state_dict().items() if "momentum" in k]
    assert [key for key, moment in moments if not moment.any()] == []


@pytest.mark.parametrize(("name", "settings", "segformer"), CASES, ids=str)
def test_step_stays_on_device(name, settings, segformer, monkeypatch):
    run_step_on_meta_device(
        name,
        create_tiny_segformer("0123456789") if segformer else create_tiny_model(name),
        settings,
        monkeypatch,
    )


@pytest.mark.parametrize(("alignment_mode", "mode"), list(zip(AlignmentMode, AdaptationMode, strict=True)))
@pytest.mark.parametrize("network", ["test_resnet", "test_convnext", "test_vit", "segformer", "segmenter"])
def test_keel_branch_stays_on_device(network, alignment_mode, mode, monkeypatch):
    if network.startswith("test_"):
        model = timm.create_model(network, num_classes=10, **{"img_size": 32} if "vit" in network else {})
    else:
        model = create_tiny_segformer("0123456789") if network == "segformer" else create_tiny_segmenter()
    statistics = replace(compute_statistics(model, torch.rand(16, 3, 32, 32)), model_fingerprint=None)
    monkeypatch.setattr(METHODS["keel"], "get_source_statistics", lambda self: statistics)
    mode = min(mode, AdaptationMode.ADAPTING) if network == "test_resnet" else mode
    run_step_on_meta_device("keel", model, {}, monkeypatch, len(AdaptationMode) * alignment_mode + mode)


@pytest.mark.parametrize("name", ["roid", "cmf", "deyo"])
def test_second_pass_through_batch_norms_stays_on_device(name, monkeypatch):
    run_step_on_meta_device(name, create_small_cnn(), {}, monkeypatch)


def run_step_on_meta_device(name, model, settings, monkeypatch, branch=True):
    """The meta device has no data, so reading a value on the host raises."""
    cls = METHODS[name]
    monkeypatch.setattr(cls, "copy_state", lambda self: None)
    monkeypatch.setattr(Runtime, "autocast", lambda self: nullcontext())
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # as a move to CUDA does
    swap = torch.utils.swap_tensors
    monkeypatch.setattr(torch.utils, "swap_tensors", lambda old, new: old.is_meta or swap(old, new))
    monkeypatch.setattr(Runtime, "use_full_precision", lambda self: nullcontext())
    backbone = build_backbone(model, Runtime(torch.device("meta"), "fp32"), None, None)
    source = SourceData(make_random_source(), 10, 4, 1, torch.device("meta"))
    if name in ("actmad", "actmad_vit", "input_alignment"):  # they accumulate source statistics on the host
        method = create(name, model, source=make_random_source(), device="cpu", precision="fp32").to("meta")
    else:
        with Recorder():
            method = cls(
                backbone,
                cls.settings_class(**settings),
                1,
                source if name in ("gtta", "rmt", "santa") else None,
            )
    images = torch.empty(4, 3, 32, 32, device="meta")
    with Recorder() as recorder, method.finite.step(method):
        if name == "keel":
            method.choose_branch(images)
        method.branch_taken, method._executor.batch_size = branch, 4
        assert method.step(images).shape[:2] == (4, backbone.num_classes)
    on_host = [op for op, args in recorder.calls if any(torch.is_tensor(a) and not a.is_meta for a in args)]
    assert on_host == []


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "settings", "segformer"), CASES, ids=str)
def test_cuda_step_matches_cpu_without_sync(name, settings, segformer):
    model, source = (
        (create_tiny_segformer(), None) if segformer else (create_tiny_model(name), make_random_source())
    )
    gpu, cpu = (
        create(name, model, device=where, precision="fp32", source=source, **settings)
        for where in ("cuda", "cpu")
    )
    for index, images in enumerate(make_random_batches(4, 4, 4, 4)):
        on_gpu = images.cuda()
        # Libraries start in the first step, the third is recorded, and some methods read their gate.
        has_gate = name in ("cotta", "svdp", "keel")
        torch.cuda.set_sync_debug_mode("error" if index % 2 and not has_gate else "default")
        try:
            logits = gpu(on_gpu)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(logits.cpu(), cpu(images), atol=0.05, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", available())
def test_contract_holds_on_cuda(name):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        check_contract(name, device="cuda", **FAST_SETTINGS.get(name, {}))
