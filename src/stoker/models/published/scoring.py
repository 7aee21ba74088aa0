"""Turns on the shortcuts of `RowScorer` that are exact for a model, which is found by trying them on it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from stoker.models.gpt.model import GPT
from stoker.models.published.scorer import RowScorer
from stoker.runtime import console
from stoker.runtime.labels import IGNORED
from stoker.runtime.modes import evaluating

Batch = dict[str, Tensor]

_HALF = (torch.bfloat16, torch.float16)
# As a share of the largest logit. Rounding in fp32 stays under a tenth of it.
_TOLERANCE = 1e-4
_TOKENS_AT_ONCE = 2048


def score_targets_only(model: Any) -> RowScorer:
    """From now on, a call with `shift_labels`, on rows padded on the right, returns `RowScores`.

    Other calls, and so decoding, are as they were.
    """
    if isinstance(model.forward, RowScorer):
        return model.forward
    scorer = RowScorer(model)
    model.forward = scorer
    scorer.packs = True
    if isinstance(model, GPT):
        return scorer
    is_half = any(weight.dtype in _HALF for weight in model.parameters())
    dtype = next((weight.dtype for weight in model.parameters() if weight.dtype in _HALF), torch.bfloat16)
    ids = _trial_rows(model)
    with evaluating(model), torch.autocast(ids.device.type, dtype, enabled=is_half):
        scorer.has_plain_head = _has_plain_head(model, ids)
        try:
            obstacle = _leak(scorer, ids) or _difference(scorer, ids)
        except Exception as error:  # A family that cannot take a pack fails in a way of its own.
            obstacle = f"it does not take a pack ({type(error).__name__}: {error})"
    if obstacle:
        scorer.packs = False
        console.record(f"Rows are padded for this model, not packed: {obstacle}.")
    return scorer


def padded(threads: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
    """A batch of rows, each given as its token ids and which of them are targets."""
    width = max(len(ids) for ids, _ in threads) - 1
    inputs = np.zeros((len(threads), width), dtype=np.int64)
    labels = np.full_like(inputs, IGNORED)
    for row, (ids, is_target) in enumerate(threads):
        inputs[row, : len(ids) - 1] = ids[:-1]
        labels[row, : len(ids) - 1] = np.where(is_target[1:], ids[1:], IGNORED)
    return {"input_ids": torch.from_numpy(inputs), "shift_labels": torch.from_numpy(labels)}


@torch.no_grad()
def log_probabilities(
    model: nn.Module,
    examples: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]],
    advance: Callable[[int], Any] = lambda rows: None,
) -> Tensor:
    """The summed log-probability of the targets of each example, which is one or more rows as `padded` takes them."""
    score_targets_only(model)
    device = next(model.parameters()).device
    totals = torch.zeros(len(examples), dtype=torch.float64)
    threads = [(index, thread) for index in range(len(examples)) for thread in examples[index]]
    longest = max((len(ids) for _, (ids, _) in threads), default=1)
    step = max(1, _TOKENS_AT_ONCE // longest)
    for start in range(0, len(threads), step):
        owners, rows = zip(*threads[start : start + step], strict=True)
        batch = {name: tensor.to(device) for name, tensor in padded(rows).items()}
        totals.index_add_(0, torch.tensor(owners), model(**batch, by_row=True).log_probs.cpu().double())
        advance(len(rows))
    return totals


def _trial_rows(model: Any) -> Tensor:
    """Three rows. The first two share their beginning, and the last shares nothing and comes last in a pack."""
    table = model.get_input_embeddings().weight
    # Special tokens, which can stand for images, are at either end of a vocabulary.
    ids = len(table) // 4 + torch.randint(len(table) // 2, (3, 8), generator=torch.Generator().manual_seed(0))
    ids[1, :3] = ids[0, :3]
    ids[2, 0] = ids[0, 0] + 1
    return ids.to(table.device)


def _has_plain_head(model: Any, ids: Tensor) -> bool:
    """Whether large logits leave the model as they leave its head. On small ones a cap would not show."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    ramp = torch.linspace(-1000, 1000, head.out_features, device=ids.device).view(1, 1, -1)
    with head.register_forward_hook(lambda *_: ramp.clone()):
        return torch.equal(model(input_ids=ids[:1, :2], use_cache=False).logits, ramp)


def _leak(scorer: RowScorer, ids: Tensor) -> str | None:
    """A row must have no gradient at all in another's tokens. However weak a leak is now, training may widen it."""
    embedded = []

    def watch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    length = ids.shape[1]
    with torch.enable_grad(), scorer.model.get_input_embeddings().register_forward_hook(watch):
        (gradient,) = torch.autograd.grad(scorer.losses(ids, ids, each=True)[-length:].sum(), embedded[:1])
    return "it has layers besides attention that look at earlier tokens" if gradient[0, :-length].any() else None


def _difference(scorer: RowScorer, ids: Tensor) -> str | None:
    """Packed rows must score as they do alone."""
    labels = ids.roll(1)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(ids.device.type, enabled=False), _InFp32():
            packed = scorer.losses(ids, labels, each=True)
            logits = torch.cat([scorer.model(input_ids=row[None], use_cache=False).logits[0] for row in ids])
    finally:
        torch.set_float32_matmul_precision(precision)
    error = (packed - F.cross_entropy(logits, labels.flatten(), reduction="none")).abs().max()
    is_equal = error <= _TOLERANCE * logits.nan_to_num(neginf=0).abs().max()
    return None if is_equal else f"packed rows score up to {error:.2g} away from rows taken alone"


class _InFp32(TorchFunctionMode):
    """Widens each half-precision weight as it is used. Their own rounding would hide what the check looks for."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if value.dtype in _HALF else value
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

        return function(*tree_map(widened, args), **tree_map(widened, kwargs or {}))
