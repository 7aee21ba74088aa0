"""Trying a model of transformers on a few tokens, to find what its name and its configuration don't tell."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from stoker import __version__
from stoker.runtime.device import choose_device
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, write_json
from stoker.runtime.hub import quiet_transformers
from stoker.runtime.modes import evaluating, leaving_no_trace
from stoker.runtime.randomness import forked_random
from stoker.runtime.weights import count_parameters

_HALF = (torch.bfloat16, torch.float16)
# As a share of the largest logit. Rounding in fp32 stays under a tenth of it.
_TOLERANCE = 1e-4
_LENGTH = 8
_ODD_LENGTH = 131
_FEWEST_WEIGHTS_REMEMBERED = 1e8
# Weights that are widened at once: on a CPU, for each row of input so many as stay in its cache.
_SLAB, _SLAB_PER_ROW, _SLAB_ON_GPU = 1 << 22, 1 << 18, 1 << 25
_WITHOUT_ARITHMETIC = frozenset(["__get__", "__len__", "dim", "is_floating_point", "numel", "size"])

T = TypeVar("T")


def require_causal(model: Any, source: object) -> None:
    """Refuse a model whose prediction of a token depends on that token or a later one."""
    name = type(model).__name__
    try:
        sees_ahead = remembered(model, "sees ahead", partial(_sees_ahead_on_any_device, model))
    except Exception as error:  # Each family fails in a way of its own.
        raise InputError(
            f"{source} describes a {name}, which does not run on token ids alone ({cause_of(error)}). "
            "Check its config.json, or choose another model."
        ) from error
    if sees_ahead:
        is_encoder = getattr(model.config, "is_decoder", None) is False
        remedy = ', or for a new model set "is_decoder": true in its config.json' if is_encoder else ""
        raise InputError(
            f"{source} is not a causal language model: {name} sees the tokens that it should predict, so its loss "
            f"would mean nothing. Choose a causal model, such as gpt2{remedy}."
        )


def remembered(model: Any, question: str, trial: Callable[[], T]) -> T:
    """A trial's answer. That of a large model is slow to get, so it is kept in Hugging Face's cache of assets."""
    is_stock = type(model).__module__.startswith("transformers.")  # The code of any other class may change.
    if not is_stock or count_parameters(model.parameters()) < _FEWEST_WEIGHTS_REMEMBERED:
        return trial()
    from huggingface_hub import constants

    path = Path(constants.HF_ASSETS_CACHE, "stoker", "trials", f"{_key(model, question)}.json")
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # The cache may be read-only, or on a file system without locks.
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock")))  # One rank tries, and the others read its answer.
        with suppress(InputError, KeyError):
            return read_json(path)["answer"]
        answer = trial()
        with suppress(OSError):
            write_json(path, {"question": question, "answer": answer})
        return answer


def _key(model: Any, question: str) -> str:
    """Of the code, the configuration, the layers and a few values of each weight but an adapter's."""
    weights = [weight for name, weight in model.named_parameters() if "lora_" not in name]
    values = torch.cat([weight.detach()[(0,) * (weight.ndim - 1)].flatten()[:8].float() for weight in weights])
    parts = [
        question,
        *map(version, ("torch", "transformers")),
        __version__,
        model.config.to_json_string(),
        model,
        _device_of(model).type,
        [weight.dtype for weight in weights],
        values.tolist(),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def runs(model: Any, context: int) -> bool:
    """Whether the model gives logits for a row that is no whole number of chunks."""
    ids = trial_rows(model).flatten().repeat(_LENGTH)[None, : min(context - 1, _ODD_LENGTH)]
    try:
        with on_trial(model):
            model(input_ids=ids, use_cache=False)
    except Exception:
        return False
    return True


@contextmanager
def on_trial(model: Any) -> Iterator[None]:
    """Eval mode without gradients. Afterwards the model and the random state are as they were."""
    dtype = next((weight.dtype for weight in model.parameters() if weight.dtype in _HALF), None)
    autocast = torch.autocast(_device_of(model).type, dtype or torch.bfloat16, enabled=dtype is not None)
    with forked_random(0), leaving_no_trace(model), evaluating(model), quiet_transformers(), autocast:
        yield


@contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """Compute in full fp32, whatever the weights are stored in. Their rounding would hide what a check looks for."""
    is_half = any(weight.dtype in _HALF for weight in model.parameters())
    # Unlike `get_float32_matmul_precision`, these can be read whichever of torch's two ways the user has set them.
    libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [library.fp32_precision for library in libraries]
    for library in libraries:
        library.fp32_precision = "ieee"
    try:
        with torch.autocast(_device_of(model).type, enabled=False), _Widening() if is_half else nullcontext():
            yield
    finally:
        for library, precision in zip(libraries, precisions, strict=True):
            library.fp32_precision = precision


@torch.no_grad()
def widened_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` in fp32, outside autograd, for a weight in 16 bits of which only a slab is widened at a time."""
    size = min(_SLAB, _SLAB_PER_ROW * max(1, x.shape[:-1].numel())) if x.is_cpu else _SLAB_ON_GPU
    parts = weight.split(max(1, size // weight.shape[1]))
    # glibc is slow to reuse the aligned blocks that torch asks for, and the heap would grow by the whole model.
    slab = torch.from_numpy(np.empty(parts[0].shape, np.float32)) if x.is_cpu else x.new_empty(parts[0].shape)
    outputs = [F.linear(x, slab[: len(part)].copy_(part)) for part in parts]
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


def trial_rows(model: Any, seed: int = 0) -> Tensor:
    """Three rows. The first two share their beginning, and the last shares nothing and comes last in a pack."""
    table = model.get_input_embeddings().weight
    # Special tokens, which can stand for images, are at either end of a vocabulary.
    ordinary = torch.arange(len(table) // 4, len(table) - len(table) // 4)
    order = torch.randperm(len(ordinary), generator=torch.Generator().manual_seed(seed))
    ids = ordinary[order[torch.arange(3 * _LENGTH) % len(order)]].view(3, _LENGTH)
    ids[1, :3] = ids[0, :3]
    ids[2, 0] = (ids[0, 0] + 1) % len(table)
    return ids.to(table.device)


def is_rounding(difference: Tensor, logits: Tensor) -> bool:
    """Whether a difference between two results is no more than fp32's rounding of such logits."""
    largest = logits.masked_fill(logits < -1e4, 0).abs().max()  # Some families rule tokens out with a huge penalty.
    return bool(difference.abs().max() <= _TOLERANCE * largest)


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def _sees_ahead_on_any_device(model: Any) -> bool:
    """A family whose kernels do not run on the host is tried on the accelerator, and then moved back."""
    host = _device_of(model)
    try:
        return _sees_ahead(model)
    except Exception:
        if not torch.accelerator.is_available():
            raise
    try:
        return _sees_ahead(model.to(choose_device()))
    finally:
        model.to(host)


def _sees_ahead(model: Any) -> bool:
    with on_trial(model), in_fp32(model):
        # Rounding can tip a router to another expert, but not on every draw of tokens.
        return all(_earlier_logits_move(model, trial_rows(model, seed)[0]) for seed in range(2))


def _earlier_logits_move(model: Any, row: Tensor) -> bool:
    """Change the last token, and then the later half. No logit before them may move."""
    kept = (len(row) - 1, len(row) // 2)
    others = (row + 1) % len(model.get_input_embeddings().weight)
    rows = [row, *(torch.cat([row[:count], others[count:]]) for count in kept)]
    logits, *changed = model(input_ids=torch.stack(rows), use_cache=False).logits.float()
    moves = [(after - logits)[:count].nan_to_num() for after, count in zip(changed, kept, strict=True)]
    return not is_rounding(torch.cat(moves), logits.nan_to_num())


def _device_of(model: Any) -> torch.device:
    return next(model.parameters()).device


class _Widening(TorchFunctionMode):
    """Has each half-precision tensor pass for one in fp32, and widens it only where it is computed with."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _WITHOUT_ARITHMETIC:
            result = function(*args, **kwargs)
            return _widened(result) if isinstance(result, torch.dtype) else result
        if function is F.embedding:
            return _widened(function(*args, **kwargs))
        if name == "to" and _is_half_matrix(args[0]) and args[1:] == (torch.float32,):
            return args[0]
        if name in ("linear", "matmul") and len(args) > 1 and not kwargs and _is_half_matrix(args[1]):
            x, weight, *rest = args
            output = widened_linear(_widened(x), weight if name == "linear" else weight.T)
            return output + rest[0] if rest and rest[0] is not None else output
        return function(*tree_map(_widened, args), **tree_map(_widened, kwargs))


def _is_half_matrix(value: Tensor) -> bool:
    return value.dtype in _HALF and value.ndim == 2


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value
