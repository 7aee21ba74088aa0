"""Which device and number format to compute in."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Literal

import torch

from stoker.runtime import console
from stoker.runtime.errors import InputError

Precision = Literal["fp32", "bf16", "fp16"]
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CPU = torch.device("cpu")
_BUILDS_OF_TORCH = "https://pytorch.org/get-started/locally"


def choose_device(name: str = "auto") -> torch.device:
    """The named device, or for "auto" the best one present. Under torchrun each rank gets its own GPU."""
    if name == "auto":
        # Collectives do not run on MPS, so several ranks on a Mac use its CPU.
        alone = os.environ.get("WORLD_SIZE", "1") == "1"
        name = "cuda" if torch.cuda.is_available() else "mps" if alone and torch.backends.mps.is_available() else "cpu"
        if name == "cpu":
            _tell_of_idle_gpu()
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.") from error
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= present:
        remedy = "Use --device cpu or fewer processes, or install a build of torch for this device."
        cause = _why_no_cuda() if device.type == "cuda" and not present else None
        raise InputError(
            f"Device {device} is not available: {cause or f'torch finds {present} of that kind. {remedy}'}"
        )
    if device.type == "cuda" and torch.version.cuda:
        _require_kernels_for(device)
    return device


@cache
def _tell_of_idle_gpu() -> None:
    if cause := _why_no_cuda():
        console.say(f"This runs on the CPU, and not on the GPU: {cause}")


def _why_no_cuda() -> str | None:
    """The cause and the remedy, if NVIDIA's driver is installed and its cards have not been hidden on purpose."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. Install a build with it, from {_BUILDS_OF_TORCH}."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "driver" not in (cause := str(error).partition(". ")[0]):
            return f"CUDA does not start ({cause}). See what nvidia-smi says."
        return (
            f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda} ({cause}). "
            f"Update the driver, or install a build of torch for an older CUDA, from {_BUILDS_OF_TORCH}."
        )
    return None


def _require_kernels_for(device: torch.device) -> None:
    """torch only warns of a card that it was not built for, and then fails at the first kernel."""
    major, minor = torch.cuda.get_device_capability(device)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs within its major version, and PTX on every later card.
    if builds and not any(
        (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major) for kind, a, b in builds
    ):
        raise InputError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, of compute "
            f"capability {major}.{minor}. Install a build that has, from {_BUILDS_OF_TORCH}, or use --device cpu."
        )


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    features = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def choose_precision(name: str, device: torch.device) -> Precision:
    """The named precision, or for "auto" the fastest that is accurate on the device. So is all beside int8."""
    match name:
        case "auto" | "int8":
            return "bf16" if has_native_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
        case "fp32" | "bf16" | "fp16":
            return name
    raise InputError(f"Unknown precision {name!r}. Use auto, fp32, bf16, fp16 or int8.")


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    """The context in which a forward pass computes in `precision`."""
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, HALF_DTYPES[precision])


@contextmanager
def varying_shapes() -> Iterator[None]:
    """Around work whose lengths keep changing. cuDNN's attention would spend up to a second planning for each."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Within the block torch takes only kernels that give the same bits every time."""
    before = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        kernel, is_lacking, _ = str(error).partition(" does not have a deterministic implementation")
        if not is_lacking:
            raise
        raise InputError(
            f"This model needs {kernel}, of which torch has no deterministic form. "
            "Give --no-deterministic, or take another model or --device."
        ) from error
    finally:
        torch.use_deterministic_algorithms(before, warn_only=only_warned)


def to_device(value: Any, device: torch.device) -> Any:
    """`value` with every tensor in it on `device`. Copies to a GPU are pinned, so they overlap its work."""
    if isinstance(value, torch.Tensor):
        if value.device == device:
            return value
        if device.type == "cuda" and _can_be_pinned(value):
            return value.pin_memory().to(device, non_blocking=True)
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if hasattr(value, "to"):  # A PackedSequence or a graph knows best which of its parts move.
        return value.to(device)
    if isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _can_be_pinned(tensor: torch.Tensor) -> bool:
    """Pinning copies into memory of the same strides, which torch refuses where `expand` has made one of them 0."""
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and 0 not in tensor.stride()
