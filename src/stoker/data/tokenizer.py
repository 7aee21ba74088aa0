"""Text to token ids and back, on the `tokenizers` library alone: importing transformers would cost seconds."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import tokenizers

from stoker.data.text import tokenizer_files, vocabulary
from stoker.data.text.vocabulary import CJK, Texts
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike

# Tokenizers with the same vocabulary can still differ in how they treat case, accents, digits and spaces.
_PROBE = "It's 1234567 O'Clock,  don’t   Ｇo!\n\n\tCafé cafe\u0301 naïve_x=y;\r\n中文，かな 한글 Привет 🙂 "
_SPACE_BESIDE_CJK = re.compile(f"(?<=[{CJK}]) | (?=[{CJK}])")
_FALLBACK_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_UNKNOWN_WARNINGS = 3  # Held-out Chinese has a new character in every other row.


class Tokenizer:
    """A tokenizer that adds no special tokens, and reads text that spells one as ordinary text, unless `parsing`."""

    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any], parses_special: bool = False) -> None:
        """`config` is the content of tokenizer_config.json; its `eos_token` ends each document."""
        backend.no_truncation()
        backend.no_padding()
        self._backend, self._config = backend, config
        self._parses_special = parses_special
        self._warned: set[str] = set()
        self._warnings_left = _UNKNOWN_WARNINGS
        self.end_id = cast(int, backend.token_to_id(config["eos_token"]))

    @classmethod
    def load(cls, name_or_folder: PathLike) -> Self:
        """The tokenizer of a Hugging Face name, a model, run or prepared folder, or a tokenizer.json."""
        return cls(*tokenizer_files.load(name_or_folder))

    def save(self, folder: PathLike) -> None:
        """Write the files from which `AutoTokenizer` loads it."""
        tokenizer_files.save(self._backend, self._config, Path(folder))

    @property
    def config(self) -> dict[str, Any]:
        """The settings that are saved with it: its named tokens, and its chat template if it has one."""
        return dict(self._config)

    def with_config(self, **changes: Any) -> Self:
        """The same tokenizer with other settings."""
        return type(self)(self._backend, self._config | changes, self._parses_special)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._backend, self._config, self._parses_special)

    def parsing(self) -> Self:
        """The same tokenizer, but text that spells a special token becomes that token."""
        return type(self)(self._backend, self._config, parses_special=True)

    @cached_property
    def definition(self) -> dict[str, Any]:
        """The content of tokenizer.json."""
        return json.loads(self._backend.to_str())

    @cached_property
    def tokens(self) -> dict[int, str]:
        """The spelling of each id in the vocabulary."""
        return {index: token for token, index in self._backend.get_vocab().items()}

    @cached_property
    def vocab_size(self) -> int:
        """One more than the greatest id."""
        return max(self.tokens) + 1

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The narrower of the two widths of token file that holds every id."""
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")

    @cached_property
    def unknown_id(self) -> int | None:
        """The id that stands for text outside the vocabulary, if there is one."""
        model = self.definition["model"]
        if model.get("unk_id") is not None:
            return model["unk_id"]
        token = model.get("unk_token") or self._config.get("unk_token")
        return self._backend.model.token_to_id(token) if token else None

    @cached_property
    def special_tokens(self) -> list[str]:
        """How its special tokens are spelt."""
        return [token["content"] for token in self.definition["added_tokens"] if token["special"]]

    @cached_property
    def opening_ids(self) -> tuple[int, ...]:
        """The special tokens that transformers would put before a text, such as Llama's start token."""
        spellable = next(filter(None, (self.decode([index]).strip() for index in sorted(self.tokens))), "")
        encoding = self._backend.encode(spellable)
        return tuple(encoding.ids[: encoding.sequence_ids.index(0)]) if 0 in encoding.sequence_ids else ()

    @cached_property
    def is_character_level(self) -> bool:
        """Whether each character is one token, whatever stands around it."""
        model, steps = self.definition["model"], ("normalizer", "pre_tokenizer")
        return (
            model["type"] == "BPE"
            and not any(model.get(key) for key in ("merges", "byte_fallback", "fuse_unk", "ignore_merges"))
            and not any(model.get(key) for key in ("continuing_subword_prefix", "end_of_word_suffix"))
            and not any(self.definition[step] for step in steps)
            and all(token["special"] for token in self.definition["added_tokens"])
        )

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, wherever and by whichever library version they were saved."""
        try:
            probe = self.encode_quietly([_PROBE])
        except InputError:
            probe = []
        meaning = [sorted(self.tokens.items()), self.definition["model"].get("merges"), self.end_id, probe]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int]:
        """The ids of a text. A character outside the vocabulary becomes the unknown token, with a warning."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, computed on all cores."""
        rows, unknown = self.encode_quietly(texts), self.unknown_id
        strange = "".join(text for text, ids in zip(texts, rows, strict=True) if unknown in ids)
        if strange and (new := [item for item in self.unknown_characters(strange) if item not in self._warned]):
            self._warned.update(new)
            if self._warnings_left:
                self._warnings_left -= 1
                last = "" if self._warnings_left else " Further such characters are not named."
                named = name_characters(new)
                console.warn(f"the tokenizer has no token for {named}, so it reads its unknown token there.{last}")
        return rows

    def encode_quietly(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode_batch` for a caller that reports unknown tokens itself."""
        try:
            return [row.ids for row in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # The library has no error class of its own.
            unknown = self.unknown_characters("".join(texts))
            raise InputError(
                f"The tokenizer cannot encode {name_characters(unknown) if unknown else f'this text ({error})'}. "
                "Change the text, or use another tokenizer."
            ) from error

    def unknown_characters(self, text: str) -> list[str]:
        """The characters of a text that the vocabulary cannot spell, each once."""
        return [character for character in dict.fromkeys(text) if not self._can_spell(character)]

    def decode(self, ids: Iterable[int], *, show_special: bool = False) -> str:
        """The text of some ids. End and padding tokens are left out unless asked for; unknown tokens always show."""
        hidden = frozenset() if show_special else self._textless_ids
        text = self._backend.decode([index for index in map(int, ids) if index not in hidden], False)
        # BERT's tokenizers put spaces around Chinese characters, and their decoders leave them there.
        spaces_cjk = (self.definition["normalizer"] or {}).get("handle_chinese_chars")
        return _SPACE_BESIDE_CJK.sub("", text) if spaces_cjk else text

    def count_bytes(self, ids: np.ndarray) -> int:
        """How many bytes of UTF-8 text the ids stand for. It is an estimate where the tokenizer discards spacing."""
        return int(self._byte_counts[np.asarray(ids)].sum(dtype=np.int64))

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        return tokenizer_files.encoding_backend(self.definition, self.unknown_id, parse_special=self._parses_special)

    @cached_property
    def _textless_ids(self) -> frozenset[int]:
        special = {token["id"] for token in self.definition["added_tokens"] if token["special"]}
        return frozenset(special - {self.unknown_id} | {self.end_id})

    @cached_property
    def _byte_counts(self) -> np.ndarray:
        byte_level = '"ByteLevel"' in json.dumps([self.definition["pre_tokenizer"], self.definition["decoder"]])
        added = {token["id"] for token in self.definition["added_tokens"]}
        counts = np.zeros(self.vocab_size, np.int32)
        for index, token in self.tokens.items():
            if index in added or self.is_character_level:
                counts[index] = len(token.encode())
            else:
                counts[index] = len(token) if byte_level else _bytes_of(token, self.definition["model"])
        if self.unknown_id is not None:
            counts[self.unknown_id] = 1
        counts[list(self._textless_ids)] = 0
        return counts

    def _can_spell(self, character: str) -> bool:
        try:
            return self.unknown_id not in self._encoder.encode(character, add_special_tokens=False).ids
        except Exception:
            return False


def build_tokenizer(
    spec: str | None, texts: Texts, vocab_size: int | None = None, val_texts: Texts = list, largest: int | None = None
) -> Tokenizer:
    """A tokenizer made for `texts` ("char", "bpe", or None to choose between them), or the one that `spec` names.

    Characters also cover `val_texts`. BPE can spell anything, and learns nothing from them.
    """
    if is_named(spec):
        tokenizer = Tokenizer.load(str(spec))
        if vocab_size not in (None, tokenizer.vocab_size):
            raise InputError(
                f"--vocab-size {vocab_size} does not fit the tokenizer {spec}, which has {tokenizer.vocab_size:,} "
                "tokens. Leave it out, or train a vocabulary of that size with --tokenizer bpe."
            )
        return tokenizer
    return Tokenizer(*vocabulary.learn(spec and spec.lower(), texts, vocab_size, val_texts, largest))


def is_named(spec: str | None) -> bool:
    """Whether `--tokenizer` names an existing tokenizer, as opposed to one that is made for the data."""
    return spec is not None and spec.lower() not in ("char", "bpe")


def name_characters(characters: Sequence[str]) -> str:
    """The first few characters, for a message."""
    named = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in characters[:5])
    return named + (f" and {len(characters) - 5:,} more" if len(characters) > 5 else "")


def _bytes_of(token: str, model: dict[str, Any]) -> int:
    if model.get("byte_fallback") and _FALLBACK_BYTE.fullmatch(token):
        return 1
    prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    if prefix and token.startswith(prefix):
        return len(token.removeprefix(prefix).encode())
    follows_space = (
        (bool(prefix) or model["type"] == "WordLevel") and token[:1].isalnum() and not re.match(f"[{CJK}]", token)
    )
    return len((token.replace(suffix, " ") if suffix else token).replace("▁", " ").encode()) + follows_space
