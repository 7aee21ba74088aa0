"""`KeywordGPT`: a causal language model that is given keywords and a passage as two padded tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.data.tokenizer import Tokenizer
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.models.gpt.model import GPT
from stoker.models.language import load_language_model
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike
from stoker.runtime.hub import local_folder
from stoker.runtime.labels import IGNORED
from stoker.runtime.run_folder import RunFolder


@dataclass
class KeywordOutput:
    """What `KeywordGPT` returns."""

    loss: Tensor | None
    """The mean over the targets, when there were labels."""
    compute_logits: Callable[[], Tensor] = field(repr=False)

    @cached_property
    def logits(self) -> Tensor:
        """(batch, positions of `input_ids`, vocabulary): at each position, the scores of the token after it."""
        return self.compute_logits()


class KeywordGPT(nn.Module):
    """Puts the keywords before the passage and learns the passage only, so `model` stays a stock language model.

    Args:
        model: Our GPT, or a causal model of transformers.
        end_id: The token that ends a passage.
        pad_id: The token that pads both tensors, on either side; the end token if unset.
        opening: Token ids to put before the keywords.
        closing: Token ids to put between the keywords and the passage.

    Example:
        >>> model = KeywordGPT.from_pretrained("distilbert/distilgpt2")
        >>> model(input_ids=passages, keyword_ids=keywords, labels=passages).loss
    """

    def __init__(
        self,
        model: nn.Module,
        end_id: int,
        pad_id: int | None = None,
        opening: Sequence[int] = (),
        closing: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.model, self.end_id, self.opening, self.closing = model, end_id, tuple(opening), tuple(closing)
        self.pad_id = end_id if pad_id is None else pad_id

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike, pad_id: int | None = None) -> Self:
        """Load a run, a model folder or a Hugging Face name, with its own prompt format or else the usual one."""
        run = RunFolder(name_or_folder)
        folder = run.best_model() if run.exists() else local_folder(name_or_folder)
        tokenizer = Tokenizer.load(folder)
        form = PromptFormat.load(folder) or PromptFormat.for_tokenizer(tokenizer, spaced=True)
        opening = form.opening_ids(tokenizer)
        closing = form.prompt_ids(tokenizer, ())[len(opening) :]
        return cls(load_language_model(folder), tokenizer.end_id, pad_id, opening, closing)

    def forward(
        self,
        input_ids: Tensor,
        keyword_ids: Tensor,
        labels: Tensor | None = None,
        attention_mask: Tensor | None = None,
        keyword_mask: Tensor | None = None,
    ) -> KeywordOutput:
        """Score the passages after their keywords.

        `labels` are aligned with `input_ids`, usually equal to them, with -100 where there is nothing to learn.
        A mask that is not given is found from `pad_id`. Where that is also the end token, the first one after a
        passage is its real end and is learnt, and the rest are padding.
        """
        ids, real, places = self._joined(input_ids, keyword_ids, attention_mask, keyword_mask)
        targets = None
        if labels is not None:
            labels = F.pad(labels, (ids.shape[1] - labels.shape[1], 0), value=IGNORED)
            targets = _to_left(labels.masked_fill(~real, IGNORED), real)
        width = max(1, int(real.sum(1).max()))
        inputs = {
            "input_ids": _to_left(ids.masked_fill(~real, self.end_id), real)[:, :width],
            "attention_mask": _to_left(real, real)[:, :width].long(),
        }
        if targets is None or isinstance(self.model, GPT):
            output = self.model(**inputs, labels=None if targets is None else targets[:, :width])
            loss = output.loss
        else:  # Not every class of transformers shifts its labels.
            output = self.model(**inputs)
            loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1).float(), targets[:, 1:width].flatten())
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        return KeywordOutput(loss, lambda: output.logits[rows, places])

    def count_targets(self, batch: Mapping[str, Tensor]) -> int:
        """Return how many targets a batch's loss is the mean of. The Trainer weights batches by it."""
        masks = batch.get("attention_mask"), batch.get("keyword_mask")
        _, real, places = self._joined(batch["input_ids"], batch["keyword_ids"], *masks)
        # A token with nothing before it cannot be predicted.
        return int((real[:, -places.shape[1] :] & (places > 0) & (batch["labels"] != IGNORED)).sum())

    def _joined(
        self, input_ids: Tensor, keyword_ids: Tensor, attention_mask: Tensor | None, keyword_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return all the ids side by side, which are real, and where each of `input_ids` is once padding is gone."""
        if input_ids.ndim != 2 or keyword_ids.ndim != 2 or len(input_ids) != len(keyword_ids):
            raise InputError(
                "input_ids and keyword_ids must both be (batch, positions) with the same batch, "
                f"not {tuple(input_ids.shape)} and {tuple(keyword_ids.shape)}."
            )
        opening, closing = (
            input_ids.new_tensor(ids).expand(len(input_ids), -1) for ids in (self.opening, self.closing)
        )
        masks = [
            torch.ones_like(opening),
            keyword_ids != self.pad_id if keyword_mask is None else keyword_mask,
            torch.ones_like(closing),
            self._passage_mask(input_ids) if attention_mask is None else attention_mask,
        ]
        real = torch.cat([mask.bool() for mask in masks], dim=1)
        places = (real.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        return torch.cat([opening, keyword_ids, closing, input_ids], dim=1), real, places

    def _passage_mask(self, input_ids: Tensor) -> Tensor:
        real = input_ids != self.pad_id
        return real | F.pad(real[:, :-1], (1, 0)) if self.pad_id == self.end_id else real


def _to_left(values: Tensor, real: Tensor) -> Tensor:
    """Move each row's real entries to its start, in order, so that padding takes up no position between them."""
    return values.gather(1, torch.argsort((~real).byte(), dim=1, stable=True))
