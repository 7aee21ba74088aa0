"""Rows as batches: keywords as a prefix, and targets on the passage and its end token only."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stoker.data.loader import BatchIndices, Integers, SeekableLoader, Shuffle, scramble
from stoker.data.tokenizer import Tokenizer
from stoker.generation.keywords.inflection import word_forms
from stoker.generation.keywords.matching import missing_keywords, split_words, word_key
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.runtime.errors import InputError, naming
from stoker.runtime.labels import IGNORED
from stoker.tasks.keywords.rows import KeywordRow

SHORTEST_BLOCK = 8
# Rows are sorted by length within this many updates: enough to leave little padding, and few enough to stay mixed.
UPDATES_PER_GROUP = 50


@dataclass(frozen=True)
class _Example:
    keywords: tuple[str, ...]
    targets: Integers
    length: int
    is_cut: bool = False
    spare: tuple[str, ...] = ()
    """Other rows' keywords that this passage holds too."""
    borrowed: int = 0
    """How many of the spare ones it is shown with."""


class KeywordDataset:
    """Tokenized rows. For training, each epoch shows a row's keywords in a new order, and with some borrowed ones.

    A borrowed keyword is one of another row that this passage happens to hold. Each is one more lesson in using a
    keyword, at the cost of two tokens, and rows with few keywords then teach the model to handle many.
    """

    def __init__(
        self,
        rows: Sequence[KeywordRow],
        tokenizer: Tokenizer,
        prompt_format: PromptFormat,
        block_size: int,
        *,
        shuffle_keywords: bool = False,
        extra_keywords: int = 0,
    ) -> None:
        if block_size < SHORTEST_BLOCK:
            raise InputError(f"Keywords and a passage need a --block-size of at least {SHORTEST_BLOCK}.")
        self.rows, self.tokenizer, self.format, self.block_size = rows, tokenizer, prompt_format, block_size
        self._shuffle_keywords = shuffle_keywords
        self._examples = [self._example(row) for row in rows]
        if extra_keywords:
            self._lend_keywords(extra_keywords)
        self.lengths = np.array([example.length + 2 * example.borrowed for example in self._examples])
        self.cut = sum(example.is_cut for example in self._examples)
        """How many rows were too long for the block."""

    def __len__(self) -> int:
        return len(self._examples)

    def fetch(self, batch: BatchIndices) -> dict[str, Tensor]:
        """Return a batch that is padded on the right, to its own longest row."""
        examples = [self._examples[index] for index in batch.indices]
        chances = batch.uniform(max(len(example.keywords) + len(example.spare) for example in examples))
        prompts = [self._drawn_prompt(example, chance) for example, chance in zip(examples, chances, strict=True)]
        return self.batch(batch.indices, prompts)

    def batch(self, indices: Integers, prompts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """Return these rows' passages after these prompts."""
        targets = [self._examples[index].targets for index in indices]
        width = min(self.block_size, max(len(a) + len(b) - 1 for a, b in zip(prompts, targets, strict=True)))
        inputs = np.full((len(targets), width), self.tokenizer.end_id, dtype=np.int64)
        labels, mask = np.full_like(inputs, IGNORED), np.zeros_like(inputs)
        for row, (prompt, passage) in enumerate(zip(prompts, targets, strict=True)):
            prompt = prompt[len(prompt) + len(passage) - 1 - width :] if len(prompt) + len(passage) > width else prompt
            stop = len(prompt) + len(passage) - 1  # The last target is read by no position.
            inputs[row, :stop] = np.concatenate([prompt, passage[:-1]])
            labels[row, len(prompt) - 1 : stop] = passage
            mask[row, :stop] = 1
        arrays = {"input_ids": inputs, "attention_mask": mask, "shift_labels": labels}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def prompt(self, index: int) -> list[int]:
        """Return a row's prompt, with its keywords in the order given."""
        return self.format.prompt_ids(self.tokenizer, self._examples[index].keywords)

    def targets(self, index: int) -> Integers:
        """Return a row's passage and, unless it was cut, the end token."""
        return self._examples[index].targets

    def _drawn_prompt(self, example: _Example, chances: np.ndarray) -> list[int]:
        own = len(example.keywords)
        keywords = list(example.keywords)
        if self._shuffle_keywords:
            picks = np.argsort(chances[own : own + len(example.spare)])[: example.borrowed]
            keywords = [keywords[place] for place in np.argsort(chances[:own])]
            for pick in picks:
                # The digits of a pick's own chance that did not decide the pick decide its place.
                keywords.insert(int(chances[own + pick] * 2**40) % (len(keywords) + 1), example.spare[pick])
        prompt = self.format.prompt_ids(self.tokenizer, keywords)
        if len(prompt) + len(example.targets) - 1 > self.block_size:
            return self.format.prompt_ids(self.tokenizer, example.keywords)
        return prompt

    def _example(self, row: KeywordRow) -> _Example:
        with naming(row.place):
            targets = [*self.format.passage_ids(self.tokenizer, row.text), self.tokenizer.end_id]
            length = self._prompt_length(row.keywords) + len(targets) - 1
        if length <= self.block_size:
            return _Example(row.keywords, np.array(targets), length)
        keywords = list(row.keywords)
        while keywords and self._prompt_length(keywords) > max(
            self.block_size // 2, self.block_size + 1 - len(targets)
        ):
            keywords.pop()
        targets = targets[: self.block_size + 1 - self._prompt_length(keywords)]
        # A keyword that only the lost part holds would teach the model that keywords can be left out.
        lost = set(missing_keywords(keywords, self.tokenizer.decode(targets))) - set(
            missing_keywords(keywords, row.text)
        )
        kept = tuple(keyword for keyword in keywords if keyword not in lost)
        return _Example(kept, np.array(targets), self.block_size, is_cut=True)

    def _prompt_length(self, keywords: Sequence[str]) -> int:
        return len(self.format.prompt_ids(self.tokenizer, keywords))

    def _lend_keywords(self, most: int) -> None:
        popularity = Counter(keyword for row in self.rows for keyword in row.keywords)
        keyword_of: dict[str, str] = {}
        for keyword, _ in popularity.most_common():
            for form in word_forms(word_key(keyword)):
                keyword_of.setdefault(form, keyword)
        # The number is fixed for a row, so that its length is known when batches are planned.
        numbers = (scramble(np.arange(len(self)), 0) % np.uint64(most + 1)).tolist()
        for index, (row, example, number) in enumerate(zip(self.rows, self._examples, numbers, strict=True)):
            if number and not example.is_cut:
                own = {form for word in split_words(word_key(" ".join(row.keywords))) for form in word_forms(word)}
                words = [word for word in split_words(word_key(row.text)) if word not in own]
                spare = tuple(dict.fromkeys(keyword_of[word] for word in words if word in keyword_of))
                self._examples[index] = replace(example, spare=spare, borrowed=min(number, len(spare)))


class LengthGroupedLoader(SeekableLoader):
    """Shuffles so that each update holds rows of about one length, and little is spent on padding."""

    examples: KeywordDataset

    def order(self, epoch: int) -> Integers:
        size, per_update = len(self.examples), self.global_batch_size or self.batch_size
        shuffled = super().order(epoch)[np.arange(size)]
        whole = size - size % per_update
        groups = np.arange(whole) // (per_update * UPDATES_PER_GROUP)
        updates = shuffled[np.lexsort((self.examples.lengths[shuffled[:whole]], groups))].reshape(-1, per_update)
        mixed = updates[Shuffle(len(updates), self.seed, epoch, 1)[np.arange(len(updates))]]
        return np.concatenate([mixed.ravel(), shuffled[whole:]])
