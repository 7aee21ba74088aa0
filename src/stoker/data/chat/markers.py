"""Tokenizes what a template wrote, so that its own markers become special tokens and no text of a message does."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from tokenizers import AddedToken

from stoker.data.text import tokenizer_files
from stoker.data.tokenizer import Tokenizer, name_characters
from stoker.runtime.errors import InputError

ID = np.dtype(np.int32)

Piece = tuple[str, str]
"""A marker, or nothing, and the text up to the next. Tokens never span two pieces, so each is encoded once."""

# A code point that Unicode keeps for a program's own use. It breaks up a marker's spelling while the template runs.
_SHIELD = "\ufdd0"


def spells_marker(rendered: str) -> bool:
    """Whether a message in what a template wrote spells a marker, which stays text."""
    return _SHIELD in rendered


class Markers:
    """A tokenizer's special tokens, and the other added tokens that a template sets turns apart with."""

    def __init__(self, tokenizer: Tokenizer, structural: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        added = [
            token | {"special": token["special"] or token["content"] in structural}
            for token in tokenizer.definition["added_tokens"]
        ]
        markers = [token for token in added if token["special"]]
        self.ids: dict[str, int] = {token["content"]: token["id"] for token in markers}
        self._strip_left = {token["content"] for token in markers if token["lstrip"]}
        spellings = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True)))
        self._marker = re.compile(f"({spellings})(?!{_SHIELD})")
        self._first_character = re.compile(f"(?={spellings}).", re.DOTALL)
        definition: dict[str, Any] = tokenizer.definition | {"added_tokens": added}
        self._backend = tokenizer_files.encoding_backend(definition, tokenizer.unknown_id, parse_special=False)
        model = definition["model"]
        if model["type"] == "BPE" and not model.get("unk_token") and not tokenizer.is_character_level:
            # SmolLM2 lacks a few control characters, and its stated unknown token is its end of text.
            self._backend.model.unk_token = None
        # Text is encoded behind a stand-in for its marker, as some tokenizers treat the start of a text specially.
        self._backend.add_tokens(
            [AddedToken(_SHIELD + token["content"], rstrip=token["rstrip"], normalized=False) for token in markers]
        )

    def shield(self, value: Any) -> Any:
        """Text, or any JSON value, in which `split` will find no marker."""
        if isinstance(value, str):
            text = value.replace(_SHIELD, "")
            return self._first_character.sub(rf"\g<0>{_SHIELD}", text) if self._marker.search(text) else text
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield(item) for item in value]
        return value

    def spelt_in(self, text: str) -> list[str]:
        """The markers that a message's text spells."""
        return self._marker.findall(text)

    def split(self, text: str) -> list[Piece]:
        """Cut a rendered text before each marker."""
        parts = ["", *self._marker.split(text)]
        if self._strip_left:
            for index in range(2, len(parts), 2):
                if parts[index] in self._strip_left:
                    parts[index - 1] = parts[index - 1].rstrip()
        return list(zip(parts[::2], parts[1::2], strict=True))

    def encode(self, pieces: Iterable[Piece]) -> dict[Piece, bytes]:
        """The ids of each distinct piece, as the bytes of an array, which are small and quick to compare."""
        distinct = list(dict.fromkeys(pieces))
        texts = [(marker and _SHIELD + marker) + text.replace(_SHIELD, "") for marker, text in distinct]
        encoded = {}
        for piece, ids in zip(distinct, self._encode(texts), strict=True):
            marker, text = piece
            if self._tokenizer.unknown_id in ids:
                self._tokenizer.encode(text.replace(_SHIELD, ""))  # For its warning, which names the characters.
            if marker:
                ids[0] = self.ids[marker]
            encoded[piece] = np.array(ids, ID).tobytes()
        return encoded

    def encode_sequel(self, text: str) -> bytes:
        """The ids of text without markers that follows other tokens: no space is put before it."""
        text = text.replace(_SHIELD, "")
        for anchor in "\n0.":
            if not self._tokenizer.unknown_characters(anchor):
                alone, joined = self._encode([anchor, anchor + text])
                if joined[: len(alone)] == alone:
                    return np.array(joined[len(alone) :], ID).tobytes()
        return np.array(self._encode([text])[0], ID).tobytes()

    def can_spell(self, character: str) -> bool:
        """Whether a character comes back from its tokens."""
        try:
            [ids] = self._encode([character])
        except InputError:
            return False
        text = self._tokenizer.decode(ids)
        return self._tokenizer.unknown_id not in ids and bool(text) and ("\ufffd" in text) == (character == "\ufffd")

    def _encode(self, texts: list[str]) -> list[list[int]]:
        try:
            return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # The library has no error class of its own.
            plain = self._marker.sub("", "".join(texts).replace(_SHIELD, ""))
            unknown = self._tokenizer.unknown_characters(plain)
            what = name_characters(unknown) if unknown else f"this text ({error})"
            raise InputError(f"the tokenizer cannot encode {what}.") from error
