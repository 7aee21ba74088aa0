"""A device that is not the CPU, for machines that have none: torch's PrivateUse1 back end, written in Python.

Its tensors are plain ones whose storage lies in main memory, and each operation runs the CPU's kernel on that memory.
It refuses what CUDA or MPS would: mixed devices, float64, a generator of the CPU, a second thread, and the backward
pass of BatchNorm on input that is not contiguous. It has no autocast. A process cannot unregister it.
"""

import os
import threading
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "second"
aten = torch.ops.aten

reads = []
"""The operations so far for which the host would have had to wait."""

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_TAKES_HOST_INDICES = ("aten::index", "aten::_index_put_impl_")
_READING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_generator = torch.Generator()
_libraries = []


class Module(_DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    @contextmanager
    def device(self, device):
        yield


def install():
    _setup_privateuseone_for_python_backend(NAME, Module())
    torch.autograd.set_multithreading_enabled(False)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Models load straight onto it, as on CUDA but with one thread.
    # These would ask the device's guard, which has no such methods in Python.
    torch.accelerator.synchronize = lambda device=None: reads.append("synchronize")
    torch.accelerator.current_device_index = lambda: 0
    torch.UntypedStorage.clone = _clone_storage  # And this, which deepcopy calls, would ask for its allocator.

    everything, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, own])
    everything.fallback(_run, "PrivateUse1")
    for name in _VIEWS:
        own.impl(name, _on_metadata(getattr(aten, name).default), "PrivateUse1")
    own.impl("set_.source_Storage_storage_offset", _set_storage, "PrivateUse1")
    own.impl("set_.source_Storage", _set_whole_storage, "PrivateUse1")
    own.impl("_copy_from", _copy, "PrivateUse1")
    own.impl("convolution_overrideable", lambda *given: _run(aten.convolution.default, *given), "PrivateUse1")
    own.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")


def _on_metadata(op):
    return lambda *given, **named: op.redispatch(_CPU_KERNEL, *given, **named)


_set_storage = _on_metadata(aten.set_.source_Storage_storage_offset)


def _set_whole_storage(tensor, storage):
    return _set_storage(tensor, storage, 0, [storage.nbytes() // tensor.itemsize], [1])


def _clone_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _copy(source, target, non_blocking=False):
    _check_format(source, target)
    if target.is_cpu:
        reads.append("copy")
    _on_host(target).copy_(_on_host(source))
    return target


def _convolution_backward(grad, x, weight, *rest):
    gradients = _run(aten.convolution_backward.default, grad, x, weight, [len(weight)], *rest)
    return tuple(grad.new_empty(0) if each is None else each for each in gradients)


def _run(op, *given, **named):
    """Run the CPU's kernel on the memory of the arguments."""
    if op is aten.remainder.Tensor_out and not isinstance(given[1], torch.Tensor):
        op = aten.remainder.Scalar_out  # Python is handed a number that it cannot hand back as a tensor.
    tensors, originals = [], {}

    def to_host(value):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            originals[id(host := _on_host(value))] = value
            return host
        if isinstance(value, list | tuple):
            return [to_host(item) for item in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(to_device, value))
        if not isinstance(value, torch.Tensor):
            return value
        _check_format(value)
        if id(value) in originals:  # It was written to, and perhaps resized.
            return _point(originals[id(value)], value)
        return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    arguments, keywords = to_host(given), {name: to_host(value) for name, value in named.items()}
    _check(op, tensors, named.get("generator"))
    if _waits(op):
        reads.append(op.name())
    if _takes_generator(op):
        keywords["generator"] = _generator
    return to_device(op(*arguments, **keywords))


@cache
def _takes_generator(op):
    return any(argument.name == "generator" for argument in op._schema.arguments)


def _check(op, tensors, generator):
    _check_format(*(tensor for tensor in tensors if not tensor.is_cpu))
    strangers = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
    if strangers and op._schema.name in _TAKES_HOST_INDICES and not tensors[0].is_cpu:
        strangers = [tensor for tensor in strangers if tensor.is_floating_point()]
    if strangers or generator is not None:
        raise RuntimeError(f"Expected all of {op.name()} to be on the same device, but found {NAME} and cpu")
    if op is aten.native_batch_norm_backward.default and not tensors[1].is_contiguous():
        raise RuntimeError("BatchNorm's gradients would be wrong on MPS, since its input is not contiguous")


def _check_format(*tensors):
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("MPS crashes when it is used from several threads")
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        raise TypeError("MPS has no float64, not even on the way to the CPU or from it")


@cache
def _waits(op):
    if op is aten.index.Tensor_out:  # Only a mask makes its shape depend on values, and that goes through nonzero.
        return False
    return any(tag in op.tags for tag in _READING) or op is aten.nonzero.out


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point(tensor, host):
    """Have a tensor of the device stand for the memory of one on the host."""
    memory, storage = host.untyped_storage(), tensor.untyped_storage()
    if getattr(storage, "host", None) is not memory or storage.data_ptr() != memory.data_ptr():
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
        storage.host = memory
    elif (tensor.shape, tensor.stride()) == (host.shape, host.stride()):
        return tensor
    _set_storage(tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor
