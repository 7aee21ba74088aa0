"""Turns new tokens into the text that they add, in whole characters.

Decoding tokens alone is not enough: some tokenizers drop the leading space, and a token may hold part of a character.
"""

from collections.abc import Callable, Sequence

from stoker.data.chat.replies import before_any
from stoker.data.tokenizer import Tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_ANCHOR = 8


class Continuation:
    """Reads tokens as the sequel to some earlier ones."""

    def __init__(self, tokenizer: Tokenizer, earlier: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        tails = (list(earlier[-size:]) for size in range(1, _LONGEST_ANCHOR + 1))
        self._anchor = next((tail for tail in tails if _is_whole(tokenizer.decode(tail))), [])
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def text(self, tokens: Sequence[int]) -> str:
        """Return what the tokens add. A character that they only begin shows as U+FFFD."""
        return self._tokenizer.decode([*self._anchor, *tokens])[self._anchor_length :]


class CharacterStream:
    """Gives out text as tokens arrive, and holds back a character until its last byte has come."""

    def __init__(self, tokenizer: Tokenizer, earlier: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._continuation = Continuation(tokenizer, earlier)
        self._earlier = list(earlier)
        self._pending: list[int] = []
        self._given = 0

    def add(self, token: int) -> str:
        """Return the characters that this token completes."""
        self._pending.append(token)
        text = self._continuation.text(self._pending)
        new = text.rstrip(BROKEN)[self._given :]
        self._given += len(new)
        if text and not text.endswith(BROKEN):
            self._earlier += self._pending  # A lone space decodes to nothing, so it cannot be the anchor by itself.
            self._continuation = Continuation(self._tokenizer, self._earlier)
            self._pending, self._given = [], 0
        return new


class DecodedStream:
    """The same for any function of all the new tokens whose text only ever grows."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._tokens: list[int] = []
        self._given = 0

    def add(self, token: int) -> str:
        """Return the characters that this token completes."""
        self._tokens.append(token)
        new = self._decode(self._tokens).rstrip(BROKEN)[self._given :]
        self._given += len(new)
        return new


class TextStream:
    """Gives out a completion's text as it becomes certain. What may yet become a stop string is held back."""

    def __init__(
        self, stream: CharacterStream | DecodedStream, lead: str, stop: Sequence[str], on_text: Callable[[str], object]
    ) -> None:
        self._stream, self._lead, self._stop, self._on_text = stream, lead, stop, on_text
        self._held = ""
        self._given = 0

    def add(self, token: int) -> bool:
        """Tell whether the text has reached a stop string."""
        if new := self._stream.add(token):
            self._held += new.removeprefix(self._lead)
            self._lead = ""
        if any(stop in self._held for stop in self._stop):
            return True
        if certain := before_any(self._held, self._stop):
            self._held = self._held.removeprefix(certain)
            self._given += len(certain)
            self._on_text(certain)
        return False

    def finish(self, text: str) -> None:
        """Give out the rest of the whole text."""
        if rest := text[self._given :]:
            self._on_text(rest)


def _is_whole(text: str) -> bool:
    return bool(text) and BROKEN not in text
