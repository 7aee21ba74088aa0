"""Turns on the shortcuts of `RowScorer` that are exact for a model, which is found by trying them on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.models.gpt.model import GPT
from stoker.models.huggingface.trial import cause_of, in_fp32, is_rounding, on_trial, trial_rows
from stoker.runtime import console
from stoker.runtime.labels import IGNORED

if TYPE_CHECKING:
    from stoker.models.huggingface.scorer import RowScorer

Batch = dict[str, Tensor]

_TOKENS_AT_ONCE = 2048


def score_from_logits(model: Any) -> None:
    """From now on, a call with `shift_labels`, on rows padded on the right, has their cross-entropy as its `loss`.

    Our GPT does that by itself. A class of transformers has a loss of its own, which may mean anything.
    """
    if not isinstance(model, GPT):
        _install(model)


def score_targets_only(model: Any) -> RowScorer:
    """As `score_from_logits`, for rows of any length: they are packed, and the call returns `RowScores`.

    Other calls, and so decoding, are as they were.
    """
    scorer = _install(model)
    if scorer.packs is not None:
        return scorer
    scorer.packs = True
    if isinstance(model, GPT):
        return scorer
    if obstacle := _trying(scorer, _leak) or _trying(scorer, _difference):
        scorer.packs = False
        console.record(f"Rows are padded for this model, not packed: {obstacle}.")
    return scorer


def takes_host_batches(model: nn.Module) -> bool:
    """Whether the model moves its batches to the device itself."""
    return any(getattr(module.forward, "takes_host_batches", False) for module in model.modules())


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
    totals = torch.zeros(len(examples), dtype=torch.float64)
    threads = [(index, thread) for index in range(len(examples)) for thread in examples[index]]
    longest = max((len(ids) for _, (ids, _) in threads), default=1)
    step = max(1, _TOKENS_AT_ONCE // longest)
    for start in range(0, len(threads), step):
        owners, rows = zip(*threads[start : start + step], strict=True)
        totals.index_add_(0, torch.tensor(owners), model(**padded(rows), by_row=True).log_probs.cpu().double())
        advance(len(rows))
    return totals


def _install(model: Any) -> RowScorer:
    """The model's scorer, with the shortcuts at the head that give the cross-entropy of its whole logits."""
    from stoker.models.huggingface.scorer import RowScorer  # It imports torch's compiler, which takes a second.

    if isinstance(model.forward, RowScorer):
        return model.forward
    scorer = RowScorer(model)
    model.forward = scorer
    if isinstance(model, GPT):
        return scorer
    scorer.has_penalty = not _trying(scorer, _lack_of_penalty)
    scorer.picks_targets = True
    if obstacle := _trying(scorer, _difference):
        scorer.picks_targets = False
        console.record(f"This model's head is computed at every position, not only for targets: {obstacle}.")
    elif not scorer.has_penalty and not _trying(scorer, _work_after_head):
        scorer.has_plain_head = True
        scorer.has_plain_head = not _trying(scorer, partial(_difference, each=False))
    return scorer


def _trying(scorer: RowScorer, find_obstacle: Callable[[RowScorer, Tensor], str | None]) -> str | None:
    """What stands in the way of a shortcut, or None."""
    try:
        with on_trial(scorer.model):
            return find_obstacle(scorer, trial_rows(scorer.model))
    except Exception as error:  # A family that cannot take a shortcut fails in a way of its own.
        return f"it fails otherwise ({cause_of(error)})"


def _lack_of_penalty(scorer: RowScorer, ids: Tensor) -> str | None:
    scorer.model.train()
    with scorer.without_own_loss() as calls:
        rest = scorer.model(input_ids=ids, labels=ids, use_cache=False).loss
    return None if calls and rest != 0 else "its loss has no further term"


def _work_after_head(scorer: RowScorer, ids: Tensor) -> str | None:
    """Large logits must leave the model as they leave its head. On small ones a cap would not show."""
    head = scorer.model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return "its head is more than a matrix"
    ramp = torch.linspace(-1000, 1000, head.out_features, device=ids.device).view(1, 1, -1)
    with head.register_forward_hook(lambda *_: ramp.clone()):
        logits = scorer.model(input_ids=ids[:1, :2], use_cache=False).logits
    return None if torch.equal(logits, ramp) else "it changes the logits after its head"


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


def _difference(scorer: RowScorer, ids: Tensor, *, each: bool = True) -> str | None:
    """The scorer must give the cross-entropy of the logits that each row has alone."""
    labels = ids.roll(1)
    labels[0, 1] = labels[1, 4] = IGNORED
    with in_fp32(scorer.model):
        found = scorer.losses(ids, labels, each=each)
        logits = torch.cat([scorer.model(input_ids=row[None], use_cache=False).logits[0] for row in ids])
    expected = F.cross_entropy(logits.float(), labels.flatten(), reduction="none")[labels.flatten() != IGNORED]
    error = found - (expected if each else expected.mean())
    return None if is_rounding(error, logits) else f"it would score up to {error.abs().max():.2g} away from its logits"
