"""Turns new tokens into the text that they add, in whole characters.

Decoding tokens alone is not enough: some tokenizers drop the leading space, and a token may hold part of a character.
"""

from collections.abc import Callable, Sequence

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


def _is_whole(text: str) -> bool:
    return bool(text) and BROKEN not in text
