"""The loss of padded rows with the least work: packed, and with the head run on the targets only.

`RowScorer` has these fast paths. The functions after it try each on a model, and turn on those that are exact.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.data.loader import Integers
from stoker.kernels.head import head_logits, head_loss, head_losses
from stoker.kernels.int8 import int8_of
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.packing import IMPLEMENTATION, Pack, PackedAttention, attending_over
from stoker.models.huggingface.trial import cause_of, in_fp32, is_rounding, on_trial, remembered, trial_rows
from stoker.runtime import console
from stoker.runtime.device import to_device
from stoker.runtime.labels import IGNORED

Batch = dict[str, Tensor]

# Packing must save a share of the tokens where it has a price: on long rows, since its masks may
# grow with the square of their length, and in our GPT, which has a faster attention for rows of one length.
_LONG_ROW = 2048
_LEAST_SAVING = 0.2


class RowScores(dict[str, Tensor]):
    """What a call with `shift_labels` returns. It is a dict, since that is where back ends look for tensors."""

    @property
    def loss(self) -> Tensor:
        """The mean over the targets; there is none with `by_row`."""
        return self["loss"]

    @property
    def log_probs(self) -> Tensor:
        """With `by_row`: each row's sum over its targets."""
        return self["log_probs"]

    @property
    def token_log_probs(self) -> Tensor:
        """With `by_row`: in the shape of the labels, and 0 where there is no target."""
        return self["token_log_probs"]


class RowScorer:
    """Stands in for a model's `forward`, so that the names of its weights stay as they are.

    The model's own forward pass does the work, so whatever is particular to its family is kept.
    """

    takes_host_batches = True
    """Rows are packed on the host. Sent to a GPU first, they would have to be read back, and the host would wait."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.packs: bool | None = None
        """None until packing has been tried."""
        self.picks_targets = False
        """Whether the head may be given the positions of the targets alone."""
        self.has_penalty = False
        """Whether the model's own loss has a further term, such as the balancing of its experts."""
        self.has_plain_head = False
        """Whether the logits are the head's product and no more, so that the loss can be taken without them."""
        self._stock_attention = None if isinstance(model, GPT) else model.config.get_text_config()._attn_implementation

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._stock_forward)

    @property
    def _stock_forward(self) -> Any:
        return type(self.model).forward.__get__(self.model)

    def __call__(self, *args: Any, by_row: bool = False, temperature: float = 1.0, **inputs: Any) -> Any:
        labels = inputs.get("shift_labels")
        if labels is None:
            self._use_attention(self._stock_attention)
            return self._stock_forward(*args, **inputs)
        ids = args[0] if args else inputs["input_ids"]
        losses = self.losses(ids.flatten(0, -2), labels.flatten(0, -2), each=by_row, temperature=temperature)
        if not by_row:
            return RowScores(loss=losses)
        places = to_device((labels.cpu() != IGNORED).flatten().nonzero()[:, 0], losses.device)
        log_probs = -losses.new_zeros(labels.numel()).index_copy(0, places, losses).view(labels.shape)
        return RowScores(log_probs=log_probs.sum(-1), token_log_probs=log_probs)

    @torch.compiler.disable(recursive=False)
    def losses(self, ids: Tensor, labels: Tensor, *, each: bool, temperature: float = 1.0) -> Tensor:
        """The loss of each target at a `temperature`, row after row, or else their mean."""
        ids, labels = ids.cpu(), labels.cpu()
        is_target = (labels != IGNORED).numpy()
        targets = self._on_device(labels[labels != IGNORED])
        if 0 < len(rows_with_targets := np.flatnonzero(is_target.any(1))) < len(ids):
            ids, labels, is_target = ids[rows_with_targets], labels[rows_with_targets], is_target[rows_with_targets]
        # Nothing after a row's last target matters to a causal model, so padding on the right needs no mask.
        lengths = (is_target * np.arange(1, labels.shape[1] + 1)).max(1).clip(min=1)
        pack = self._pack(ids, lengths)
        if pack is None:
            ids = self._on_device(ids[:, : lengths.max()])
            places = np.flatnonzero(is_target[:, : lengths.max()])
        else:
            rows = zip(pack.places, is_target, strict=True)
            places = np.concatenate([path[wanted[: len(path)]] for path, wanted in rows])
        index = self._on_device(torch.from_numpy(places))

        if isinstance(self.model, GPT):
            return _losses_of_gpt(self.model, ids, pack, index, targets, each, temperature)
        if self.has_plain_head and len(targets):
            with self._loss_at_head(index, targets, each, temperature) as found:
                self._output(ids, pack)
            return found[0]
        is_penalised = self.has_penalty and self.model.training and not each
        with self._head_on(index) as picked, self.without_own_loss() if is_penalised else nullcontext():
            output = self._output(ids, pack, **({"labels": self._on_device(labels)} if is_penalised else {}))
        logits = output.logits.flatten(0, 1)
        losses = _cross_entropies(logits if picked else logits[index], targets, temperature)
        if each:
            return losses
        loss = losses.sum() / max(1, len(targets))
        # The penalty steers the update, and is no part of the loss that is reported.
        return loss + (output.loss - output.loss.detach()) if is_penalised else loss

    @contextmanager
    def without_own_loss(self) -> Iterator[list[bool]]:
        """Leave only the further terms in the model's `.loss`. The list stays empty if its class does not allow it."""
        calls = []

        def zero(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append(True)
            return logits.new_zeros((), dtype=torch.float32)

        stock = self.model.loss_function
        self.model.loss_function = zero
        try:
            yield calls
        finally:
            self.model.loss_function = stock

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _on_device(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self._device)

    def _pack(self, ids: Tensor, lengths: Integers) -> Pack | None:
        if not self.packs:
            return None
        pack = Pack([row[:length] for row, length in zip(ids.numpy(), lengths, strict=True)])
        saving = 1 - len(pack) / (len(lengths) * lengths.max())
        is_free = lengths.max() <= _LONG_ROW and not isinstance(self.model, GPT)
        return pack if is_free or saving >= _LEAST_SAVING else None

    def _output(self, ids: Tensor, pack: Pack | None, **inputs: Tensor) -> Any:
        if pack is None:
            self._use_attention(self._stock_attention)
            return self._stock_forward(input_ids=ids, use_cache=False, **inputs)
        tokens, positions = _as_one_row(pack, self._device)
        self._use_attention(IMPLEMENTATION)
        with attending_over(pack):
            # Without a mask, transformers would take each jump in the positions for the start of an unrelated row.
            mask = torch.ones_like(tokens)
            return self._stock_forward(
                input_ids=tokens, position_ids=positions, attention_mask=mask, use_cache=False, **inputs
            )

    def _use_attention(self, name: str | None) -> None:
        """It stays in use after the call, because activation checkpointing runs the blocks again."""
        if name is not None and (config := self.model.config.get_text_config())._attn_implementation != name:
            config._attn_implementation = name

    @contextmanager
    def _head_on(self, index: Tensor) -> Iterator[list[bool]]:
        """Give the head these positions only. The list stays empty if the model does not call its head."""
        picked = []

        def pick(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            picked.append(True)
            return args[0].flatten(0, -2).index_select(0, index)[None], *args[1:]

        head = self.model.get_output_embeddings() if self.picks_targets else None
        with nullcontext() if head is None else head.register_forward_pre_hook(pick):
            yield picked

    @contextmanager
    def _loss_at_head(self, index: Tensor, targets: Tensor, each: bool, temperature: float) -> Iterator[list[Tensor]]:
        """Take the loss while the head runs, when a sharded model has its weight whole. The head gets no rows."""
        hidden, found = [], []

        def take(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            hidden.append(args[0].flatten(0, -2).index_select(0, index))
            return args[0][:, :0].detach()

        def score(head: Any, args: Any, output: Tensor) -> None:
            found.append(_at_plain_head(hidden.pop(), head, targets, each, temperature))

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(take), head.register_forward_hook(score, prepend=True):
            yield found


def _cross_entropies(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return F.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")


def _as_one_row(pack: Pack, device: torch.device) -> tuple[Tensor, Tensor]:
    return to_device((torch.from_numpy(pack.tokens)[None], torch.from_numpy(pack.positions)[None]), device)


def _losses_of_gpt(
    model: GPT, ids: Tensor, pack: Pack | None, index: Tensor, targets: Tensor, each: bool, temperature: float
) -> Tensor:
    if pack is None:
        hidden = model.trunk(ids, torch.arange(ids.shape[1], device=ids.device)[None], None)
    else:
        hidden = model.trunk(*_as_one_row(pack, index.device), PackedAttention(pack, index.device))
    hidden = hidden.flatten(0, 1).index_select(0, index)
    head = model.get_output_embeddings()
    if model.config.logit_cap is None and len(targets):
        return _at_plain_head(hidden, head, targets, each, temperature)
    losses = _cross_entropies(head_logits(hidden, head.weight, model.config.logit_cap), targets, temperature)
    return losses if each else losses.sum() / max(1, len(targets))


def _at_plain_head(hidden: Tensor, head: Any, targets: Tensor, each: bool, temperature: float) -> Tensor:
    hidden = hidden if temperature == 1 else hidden / temperature
    return (head_losses if each else head_loss)(hidden, head.weight, targets, int8=int8_of(head))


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


def padded(rows: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
    """A batch of rows, each given as its token ids and which of them are targets."""
    width = max(len(ids) for ids, _ in rows) - 1
    inputs = np.zeros((len(rows), width), dtype=np.int64)
    labels = np.full_like(inputs, IGNORED)
    for row, (ids, is_target) in enumerate(rows):
        inputs[row, : len(ids) - 1] = ids[:-1]
        labels[row, : len(ids) - 1] = np.where(is_target[1:], ids[1:], IGNORED)
    return {"input_ids": torch.from_numpy(inputs), "shift_labels": torch.from_numpy(labels)}


def _install(model: Any) -> RowScorer:
    """The model's scorer, with the fast paths at the head that give the cross-entropy of its whole logits."""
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
        scorer.has_plain_head = not _trying(scorer, _difference_of_mean)
    return scorer


def _trying(scorer: RowScorer, find_obstacle: Callable[[RowScorer, Tensor], str | None]) -> str | None:
    """What stands in the way of a fast path, or None."""

    def trial() -> str | None:
        with on_trial(scorer.model):
            return find_obstacle(scorer, trial_rows(scorer.model))

    fast_paths = (scorer.packs, scorer.picks_targets, scorer.has_penalty, scorer.has_plain_head)
    try:
        return remembered(scorer.model, f"{find_obstacle.__name__} with {fast_paths}", trial)
    except Exception as error:  # A family that cannot take a fast path fails in a way of its own.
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


def _difference_of_mean(scorer: RowScorer, ids: Tensor) -> str | None:
    return _difference(scorer, ids, each=False)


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
