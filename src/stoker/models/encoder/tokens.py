"""Texts as token ids, and batches of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PADDING = -1
"""Fills a batch's shorter rows. No encoder computes on it."""
SECOND_TEXT = 2**24
"""Added to the ids whose token type is 1, as in the second text of a pair."""
Role = Literal["query", "document"]

_TEXTS_AT_ONCE = 1024
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class Tokens:
    """The ids of many texts, one after the other."""

    ids: NDArray[np.int32]
    lengths: NDArray[np.int64]
    dropped: NDArray[np.int64]
    """For each text, how many tokens were beyond the length."""

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return self.lengths.cumsum() - self.lengths

    def batch(self, indices: NDArray[np.int64]) -> Tensor:
        """The ids of these texts, shaped (*indices.shape, longest). An index of -1 gives only padding."""
        lengths = np.where(indices < 0, 0, self.lengths[indices])
        places = np.arange(lengths.max(initial=1))
        is_token = places < lengths[..., None]
        ids = np.full(is_token.shape, PADDING, dtype=np.int64)
        ids[is_token] = self.ids[(self._starts[indices][..., None] + places)[is_token]]
        return torch.from_numpy(ids)

    def by_length(self, most_tokens: int) -> Iterator[NDArray[np.int64]]:
        """The indices of all texts, the longest first, in batches of up to `most_tokens` with their padding."""
        order = np.argsort(-self.lengths, kind="stable")
        while len(order):
            batch, order = np.split(order, [max(most_tokens // max(self.lengths[order[0]], 1), 1)])
            yield batch

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(*(np.concatenate([vars(self)[name], vars(other)[name]]) for name in self.__dataclass_fields__))


def without_tokens(ids: Tensor, is_dropped: Tensor) -> Tensor:
    """A batch of texts with the gaps closed. Each keeps its first and last token, which mark its ends."""
    places = torch.arange(ids.shape[1])
    is_inner = (places > 0) & (places < (ids != PADDING).sum(1, keepdim=True) - 1)
    ids = ids.masked_fill(is_dropped & is_inner, PADDING)
    return ids.gather(1, (ids == PADDING).byte().argsort(dim=1, stable=True))


@dataclass
class TextReader:
    """A model's tokenizer, with all else that decides which ids it is given."""

    tokenizer: Any
    max_length: int
    """The tokens in one window, special ones included."""
    position_limit: int
    """The highest `max_length` that the model can take."""
    windows: int = 1
    """A longer text is cut into up to so many windows. The encoder reads each alone, and averages their features."""
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    lower_case: bool = False

    def prompt(self, role: Role | None = None) -> str:
        """What is put before each text, such as E5's "query: "."""
        names = [name for name in _PROMPT_NAMES.get(role or "", ()) if name in self.prompts]
        prompts = [self.prompts[name] for name in names] or [self.prompts.get(self.default_prompt_name or "", "")]
        return next(filter(None, prompts), "")

    def join(self, columns: Sequence[str]) -> str:
        """Several columns of a row as one text, with the model's separator token between them."""
        return (f" {self.tokenizer.sep_token} " if self.tokenizer.sep_token else "\n").join(columns)

    def tokenize(self, texts: Sequence[str], role: Role | None = None) -> Tokens:
        """A text's windows follow each other, each with its special tokens. All but the last are `max_length` long."""
        before, after = self._special_ids
        room = self.max_length - len(before) - len(after)
        kept = room * self.windows
        chunks = [np.empty(0, np.int32)]
        lengths: list[int] = []
        dropped = []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            rows = []
            for whole in self._ids([self.prompt(role) + text for text in texts[first : first + _TEXTS_AT_ONCE]]):
                ids = whole[-kept:] if self.tokenizer.truncation_side == "left" else whole[:kept]
                windows = (before + ids[start : start + room] + after for start in range(0, len(ids) or 1, room))
                rows.append(list(chain.from_iterable(windows)))
                dropped.append(len(whole) - len(ids))
            lengths += map(len, rows)
            chunks.append(np.fromiter(chain.from_iterable(rows), np.int32))
        return Tokens(np.concatenate(chunks), np.array(lengths, np.int64), np.array(dropped, np.int64))

    def tokenize_pairs(self, pairs: Sequence[tuple[str, str]]) -> Tokens:
        """Two texts that are read together, in one window. The longer is cut first."""
        rows: list[NDArray[np.int32]] = []
        dropped = []
        for first in range(0, len(pairs), _TEXTS_AT_ONCE):
            left, right = map(list, zip(*pairs[first : first + _TEXTS_AT_ONCE], strict=True))
            sides = self._cased([self.prompt() + text for text in left]), self._cased(right)
            whole = self.tokenizer(*sides, verbose=False)["input_ids"]
            cut = self.tokenizer(*sides, truncation="longest_first", max_length=self.max_length)
            for number, ids in enumerate(cut["input_ids"]):
                types = cut["token_type_ids"][number] if "token_type_ids" in cut else 0
                rows.append((np.array(ids) + SECOND_TEXT * np.equal(types, 1)).astype(np.int32))
                dropped.append(len(whole[number]) - len(ids))
        ids = np.concatenate([np.empty(0, np.int32), *rows])
        return Tokens(ids, np.array([len(row) for row in rows], np.int64), np.array(dropped, np.int64))

    def _cased(self, texts: list[str]) -> list[str]:
        return [text.lower() for text in texts] if self.lower_case else texts

    def _ids(self, texts: list[str], *, special: bool = False) -> list[list[int]]:
        unneeded = {"return_attention_mask": False, "return_token_type_ids": False}
        return self.tokenizer(self._cased(texts), add_special_tokens=special, verbose=False, **unneeded)["input_ids"]

    @cached_property
    def _special_ids(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before and after a text."""
        [bare], [whole] = self._ids(["a"]), self._ids(["a"], special=True)
        start = next(start for start in range(len(whole) + 1) if whole[start : start + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]
