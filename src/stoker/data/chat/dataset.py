"""Conversations as tokens and targets. Each answer is trained after exactly the tokens that would prompt it."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.markers import ID, Piece, spells_marker
from stoker.data.chat.messages import Conversation, Preference, Row, sides
from stoker.data.chat.round_trip import RoundTrip
from stoker.data.rows import SpellingCheck
from stoker.runtime import console
from stoker.runtime.errors import InputError

TrainOn = Literal["assistant", "last", "all"]

# Rows that are tokenized together. What they have in common, such as a system turn, is encoded and stored once.
CHUNK = 512


class TokenSequence(NamedTuple):
    """Tokens that the model reads from position 0. Where `targets` is true, that id is predicted from those before."""

    ids: np.ndarray
    targets: np.ndarray


Example = tuple[TokenSequence, ...]
"""A conversation: one token sequence, or one for each answer where the template rewrites earlier turns."""


class Pair(NamedTuple):
    chosen: Example
    rejected: Example


@dataclass(frozen=True, slots=True)
class _Stored:
    """A sequence, as pieces that it shares with others and the ranges of its targets."""

    pieces: tuple[bytes, ...]
    spans: tuple[tuple[int, int], ...]

    def cut(self, size: int) -> "_Stored":
        return _Stored(self.pieces, tuple((start, min(stop, size)) for start, stop in self.spans if start < size))

    @property
    def length(self) -> int:
        return self.spans[-1][1]

    def sequence(self) -> TokenSequence:
        targets = np.zeros(self.length, bool)
        for start, stop in self.spans:
            targets[start:stop] = True
        return TokenSequence(np.frombuffer(b"".join(self.pieces), ID)[: self.length].copy(), targets)


_Side = tuple[_Stored, ...]


class _Exchange(NamedTuple):
    prompt: list[Piece]
    whole: list[Piece]
    answer: str
    spells_marker: bool


class _Encoded(NamedTuple):
    sides: tuple[_Side, ...]
    spells_marker: bool


class ChatDataset(Sequence[Any]):
    """The rows that have targets, each as an `Example` or a `Pair`. It counts those that were cut or left out."""

    def __init__(
        self,
        rows: Sequence[Row],
        chat: ChatFormat,
        block_size: int,
        *,
        train_on: TrainOn = "assistant",
        bad_row: Callable[[Row, InputError], None] | None = None,
        is_checked: bool = True,
    ) -> None:
        """`bad_row` is given each row that fails the round trip, with its error. Without it, the error is raised."""
        self.is_pairs = any(isinstance(row, Preference) for row in rows[:1])
        self.rows: list[Row] = []
        self.cut: list[str] = []
        """The places of rows that lost their end to `block_size`, and with it their end token."""
        self.unanswered: list[str] = []
        self.too_long: list[str] = []
        """The places of rows whose prompt alone fills `block_size`."""
        self.tied: list[str] = []
        self.with_markers: list[str] = []
        """The places of rows whose text spells a token that marks turns."""
        self._stored: list[tuple[_Side, ...]] = []
        encoder = _Encoder(chat, train_on, bad_row, is_checked)
        with console.progress("Tokenizing", len(rows)) as advance:
            for start in range(0, len(rows), CHUNK):
                chunk = rows[start : start + CHUNK]
                for row, encoded in encoder.encode_or_report(chunk):
                    self._add(row, encoded.sides, block_size)
                    self.with_markers += [row.place] * encoded.spells_marker
                advance(len(chunk))

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: Any) -> Any:
        examples = [tuple(stored.sequence() for stored in side) for side in self._stored[index]]
        return Pair(*examples) if self.is_pairs else examples[0]

    def sequences(self, index: int) -> list[TokenSequence]:
        """All that the model reads for a row, on both sides of a pair."""
        return [stored.sequence() for side in self._stored[index] for stored in side]

    def select(self, indices: np.ndarray) -> "ChatDataset":
        """A dataset of these rows only."""
        selected = copy.copy(self)
        for name in ("lengths", "target_counts", "longest", "fingerprint"):
            vars(selected).pop(name, None)
        selected.rows = [self.rows[index] for index in indices]
        selected._stored = [self._stored[index] for index in indices]
        return selected

    @cached_property
    def lengths(self) -> np.ndarray:
        """How many tokens each row has, over all its sequences."""
        return np.array([sum(stored.length for side in row for stored in side) for row in self._stored], np.int64)

    @cached_property
    def target_counts(self) -> np.ndarray:
        spans = ((span for side in row for stored in side for span in stored.spans) for row in self._stored)
        return np.array([sum(stop - start for start, stop in row) for row in spans], np.int64)

    @cached_property
    def longest(self) -> int:
        """The length of the longest sequence."""
        return max((stored.length for row in self._stored for side in row for stored in side), default=0)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same ids and targets in the same order."""
        digest = hashlib.sha256()
        for row in self._stored:
            digest.update(repr([[stored.spans for stored in side] for side in row]).encode())
            for side in row:
                for stored in side:
                    digest.update(_bytes_of(stored))
        return digest.hexdigest()[:16]

    def _add(self, row: Row, encoded: tuple[_Side, ...], block_size: int) -> None:
        if not all(encoded):
            self.unanswered.append(row.place)
            return
        is_cut = any(stored.length > block_size for side in encoded for stored in side)
        if is_cut:
            shortened = ([stored.cut(block_size) for stored in side] for side in encoded)
            encoded = tuple(tuple(stored for stored in side if stored.spans) for side in shortened)
        if not all(encoded):
            self.too_long.append(row.place)
        elif self.is_pairs and list(map(_bytes_of, encoded[0])) == list(map(_bytes_of, encoded[1])):
            (self.too_long if is_cut else self.tied).append(row.place)
        else:
            if is_cut:
                self.cut.append(row.place)
            self.rows.append(row)
            self._stored.append(encoded)


def _bytes_of(stored: _Stored) -> bytes:
    return b"".join(stored.pieces)[: stored.length * ID.itemsize]


class _Encoder:
    """Renders rows, checks that nothing of them is lost, and tokenizes them."""

    def __init__(
        self, chat: ChatFormat, train_on: TrainOn, bad_row: Callable[[Row, InputError], None] | None, is_checked: bool
    ) -> None:
        self._chat = chat
        self._train_on = train_on
        self._bad_row = bad_row
        self._is_checked = is_checked
        self._round_trip = RoundTrip(chat.template)
        self._check_spelling = SpellingCheck(chat.markers.can_spell)

    def encode_or_report(self, rows: Sequence[Row]) -> Iterator[tuple[Row, _Encoded]]:
        try:
            encoded = self._encode(rows)
        except InputError as error:
            if len(rows) > 1:
                for row in rows:
                    yield from self.encode_or_report([row])
                return
            named = InputError(f"{rows[0].place}: {error} Mend the row.")
            if self._bad_row is None:
                raise named from error
            self._bad_row(rows[0], named)
        else:
            yield from zip(rows, encoded, strict=True)

    def _encode(self, rows: Sequence[Row]) -> list[_Encoded]:
        rendered = [[self._exchanges(side) for side in sides(row)] for row in rows]
        exchanges = (exchange for row in rendered for side in row for exchange in side)
        ids = self._chat.markers.encode(piece for exchange in exchanges for piece in exchange.prompt + exchange.whole)
        return [
            _Encoded(
                tuple(_sequences(side, ids, self._chat, self._train_on) for side in row),
                any(side and side[-1].spells_marker for side in row),
            )
            for row in rendered
        ]

    def _exchanges(self, conversation: Conversation) -> list[_Exchange]:
        chat = self._chat
        prepared = chat.prepared(conversation)
        texts = chat.template.exchanges(prepared, only_last=self._train_on == "last")
        if self._is_checked and texts:
            self._round_trip.check(prepared, texts)
            for text in conversation.texts():
                self._check_spelling(text)
        split = chat.markers.split
        exchanges = []
        for position, (prompt, written) in texts.items():
            answer = chat.up_to_end(written, prepared.messages[position])
            whole = prompt + answer
            exchanges.append(_Exchange(split(prompt), split(whole), answer, spells_marker(whole)))
        return exchanges


def _sequences(exchanges: list[_Exchange], ids: dict[Piece, bytes], chat: ChatFormat, train_on: TrainOn) -> _Side:
    """Join each answer to the sequence before it, if its prompt begins with that whole sequence."""
    sequences: list[_Stored] = []
    earlier = b""
    for exchange in exchanges:
        prompt = b"".join(ids[piece] for piece in exchange.prompt)
        pieces = [ids[piece] for piece in exchange.whole]
        whole = b"".join(pieces)
        if not whole.startswith(prompt) or whole == prompt:
            # A token spans the prompt's end and the answer's start. The model will be given the prompt alone.
            pieces = [ids[piece] for piece in exchange.prompt] + _answer_alone(exchange.answer, chat)
            whole = b"".join(pieces)
        continues = bool(sequences) and prompt.startswith(earlier)
        start = len(prompt) // ID.itemsize
        if train_on == "all":
            start = len(earlier) // ID.itemsize if continues else _after_earlier_turns(prompt, earlier)
        spans = sequences.pop().spans if continues else ()
        sequences.append(_Stored(tuple(pieces), _shared((*spans, (max(start, 1), len(whole) // ID.itemsize)))))
        earlier = whole
    return tuple(sequences)


@lru_cache(maxsize=4096)
def _shared(spans: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
    """Many rows have their targets in the same places, and one copy is kept."""
    return spans


def _answer_alone(answer: str, chat: ChatFormat) -> list[bytes]:
    (_, text), *rest = chat.markers.split(answer)
    ids = chat.markers.encode(rest)
    return [chat.markers.encode_sequel(text), *(ids[piece] for piece in rest)]


def _after_earlier_turns(prompt: bytes, earlier: bytes) -> int:
    """Where in a prompt the turns end that an earlier sequence held, though they may be rewritten here."""
    if not earlier:
        return 0
    now = np.frombuffer(prompt, ID)
    before = np.frombuffer(earlier, ID)
    ends = np.flatnonzero(now == before[-1])
    count = np.count_nonzero(before == before[-1])
    return int(ends[count - 1]) + 1 if count <= len(ends) else len(now)
