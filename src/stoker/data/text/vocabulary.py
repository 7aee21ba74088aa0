"""Makes a tokenizer for a corpus: its characters, or byte-level BPE learnt from a bounded sample."""

import heapq
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from stoker.data.text.tokenizer_files import END
from stoker.runtime import console
from stoker.runtime.errors import InputError

CJK = "\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
"""Chinese and Japanese writing and its punctuation, as the inside of a character class."""
UNKNOWN = "<unk>"
CODE_POINTS = 0x110000

MIN_BPE_SIZE = 256 + 1
SMALL_CORPUS_BYTES = 2_000_000
SMALL_CJK_CORPUS_BYTES = 50_000_000
SAMPLE_BYTES = 16_000_000
# The trainer's memory follows the distinct words, and in Chinese nearly every clause is a word of its own.
SAMPLE_DISTINCT_BYTES = 3_000_000

_PASSAGE_CHARACTERS = 2**13
_LONG_RUN = re.compile(r"(\S{200}|\s{200})")

Texts = Callable[[], Iterable[str]]
Learnt = tuple[tokenizers.Tokenizer, dict[str, Any]]
"""A tokenizer and the content of its tokenizer_config.json."""


def learn(
    kind: str | None, texts: Texts, vocab_size: int | None, val_texts: Texts, largest: int | None = None
) -> Learnt:
    """`kind` is "char", "bpe", or None for whichever suits the texts. They are read once."""
    if vocab_size is not None:
        _check_size(kind, vocab_size)
        kind = "bpe"
    survey = _Survey(texts())
    if kind is None:
        kind, reason = survey.suitable_kind()
        console.say(f"Picked --tokenizer {kind} for {console.byte_size(survey.size)} of {reason}.")
    if kind == "char":
        return character_tokenizer(sorted({*survey.alphabet(), *_Survey(val_texts()).alphabet()}))
    suitable = suitable_bpe_size(survey.size)
    tokenizer, config = _bpe_tokenizer(survey.sample(), vocab_size or min(suitable, largest or suitable))
    if vocab_size and tokenizer.get_vocab_size() < vocab_size:
        console.say(f"The text is too short for {vocab_size:,} tokens, so BPE stops at {tokenizer.get_vocab_size():,}.")
    return tokenizer, config


def suitable_bpe_size(text_bytes: int) -> int:
    """A power of two that grows as a corpus's stock of words does, so that every token is seen often."""
    return min(max(2 ** round(math.log2(2 * math.sqrt(max(text_bytes, 1)))), 512), 32768)


def number_tokenizer(vocab_size: int) -> Learnt:
    """Stands in for the missing tokenizer of bare ids by spelling each as its number."""
    tokenizer = tokenizers.Tokenizer(models.WordLevel({str(index): index for index in range(vocab_size)}, UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([END])
    return tokenizer, {"eos_token": END}


def code_points(text: str) -> np.ndarray:
    """The number of each character."""
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _check_size(kind: str | None, vocab_size: int) -> None:
    if kind == "char":
        raise InputError("--vocab-size does not apply to characters. Leave it out, or use --tokenizer bpe.")
    if not MIN_BPE_SIZE <= vocab_size <= 2**22:
        raise InputError(
            f"--vocab-size {vocab_size} is out of range: byte-level BPE needs at least {MIN_BPE_SIZE} tokens, one for "
            f"each byte and the end token, and takes at most {2**22:,}."
        )


class _Survey:
    """One pass over a corpus: its size, its characters, and passages drawn evenly from all of it."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.size = 0
        self._seen = np.zeros(CODE_POINTS, bool)
        self._kept: list[tuple[float, int, list[str]]] = []
        draws, kept_bytes = random.Random(0), 0
        for passage in _passages(texts):
            joined = "".join(passage)
            self._seen[code_points(joined)] = True
            size = len(joined.encode())
            self.size, kept_bytes = self.size + size, kept_bytes + size
            heapq.heappush(self._kept, (draws.random(), size, passage))
            while kept_bytes > SAMPLE_BYTES:
                kept_bytes -= heapq.heappop(self._kept)[1]

    def alphabet(self) -> list[str]:
        return [chr(point) for point in np.flatnonzero(self._seen)]

    def sample(self) -> Iterator[str]:
        """The kept texts in random order, until they hold as many distinct words as the trainer can afford."""
        words, distinct_bytes = set[bytes](), 0
        for *_, passage in sorted(self._kept):
            new = set(" ".join(passage).encode().split()) - words
            words |= new
            distinct_bytes += sum(map(len, new))
            yield from passage
            if distinct_bytes > SAMPLE_DISTINCT_BYTES:
                return

    def suitable_kind(self) -> tuple[str, str]:
        """Characters where BPE would leave too few tokens to learn from, or where one already means a word."""
        glimpse = "".join(text for *_, passage in heapq.nlargest(16, self._kept) for text in passage)
        if len(re.findall(f"[{CJK}]", glimpse)) > len(glimpse) / 3:
            return "char" if self.size < SMALL_CJK_CORPUS_BYTES else "bpe", "Chinese or Japanese text"
        return "char" if self.size < SMALL_CORPUS_BYTES else "bpe", "text"


def _passages(texts: Iterable[str]) -> Iterator[list[str]]:
    """Runs of texts of about equal length, so that the sample costs the same for short documents and long ones."""
    short: list[str] = []
    size = 0
    for text in texts:
        if 0 < len(text) < _PASSAGE_CHARACTERS - size:  # Most texts fit whole.
            short.append(text)
            size += len(text)
            continue
        for start in range(0, len(text), _PASSAGE_CHARACTERS):
            short.append(text[start : start + _PASSAGE_CHARACTERS])
            size += len(short[-1])
            if size >= _PASSAGE_CHARACTERS:
                yield short
                short, size = [], 0
    yield short


def character_tokenizer(alphabet: list[str]) -> Learnt:
    """Each character's id is its place in the alphabet."""
    vocabulary = {token: index for index, token in enumerate([*alphabet, END, UNKNOWN])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=UNKNOWN))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([END, UNKNOWN])
    return tokenizer, {"eos_token": END, "unk_token": UNKNOWN, "split_special_tokens": True}


def _bpe_tokenizer(sample: Iterable[str], vocab_size: int) -> Learnt:
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Learning from one word takes time quadratic in its length, so endless runs are broken up.
    texts = (part for text in sample for part in _LONG_RUN.split(text) if part)
    console.status("Learning a vocabulary")
    tokenizer.train_from_iterator(texts, trainer)
    console.status("")
    return tokenizer, {"eos_token": END, "split_special_tokens": True}
