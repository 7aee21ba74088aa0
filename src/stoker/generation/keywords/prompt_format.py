"""How keywords are put to a model, and `keywords.json`, which keeps that in the model folder.

    <end token> dog, frisbee, catch = A dog catches a frisbee.<end token>
    <end token>上衣,白色,简约=简约的白色上衣。<end token>

In spaced text every keyword follows a space, as it does in the passage. Both places then have the same token, and the
model has only to copy it. The opening end token keeps the first keyword off position 0, which GPTs learn to ignore.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stoker import migrations
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json, write_json

FILE_NAME = "keywords.json"
FORMAT_VERSION = 1

# Later marks serve a tokenizer of characters that was built on text without the earlier ones.
_SEPARATORS = ",，、;；/"
_CLOSERS = "=:：|\n。."


@dataclass(frozen=True)
class PromptFormat:
    """The marks around keywords, and the limits of decoding that were measured on the training passages."""

    space: str = " "
    """What precedes each keyword, the closer and the passage: a space, or nothing for Chinese."""
    separator: str = ","
    closer: str = "="
    max_new_tokens: int = 200
    no_repeat_ngram_size: int = 0
    start_token: bool = False
    """Whether a prompt opens with the tokenizer's start token, and not with its end token."""
    frequency_penalty: float = 0.0
    keywords_field: str = ""
    text_field: str = ""
    """The columns that were named for training, if any were."""

    @classmethod
    def for_tokenizer(cls, tokenizer: Tokenizer, *, spaced: bool, start_token: bool = False) -> "PromptFormat":
        """Choose marks that the tokenizer can encode."""
        space = " " if spaced and not tokenizer.unknown_characters(" ") else ""
        marks = _first_encodable(tokenizer, _SEPARATORS), _first_encodable(tokenizer, _CLOSERS)
        return cls(space, *marks, start_token=start_token and bool(tokenizer.opening_ids))

    @classmethod
    def load(cls, folder: Path) -> "PromptFormat | None":
        """Read a model folder's format. A model that was not trained on keywords has none."""
        path = folder / FILE_NAME
        if not path.exists():
            return None
        stored: dict[str, Any] = (
            {"keywords_field": "", "text_field": ""} | migrations.KEYWORD_FORMAT_OF_0_1_0 | read_json(path)
        )
        check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
        defaults = asdict(cls())
        for name, default in defaults.items():
            if type(stored.get(name)) is not type(default):
                raise InputError(f'{path} needs "{name}" with a value like {default!r}. Restore it from a copy.')
        return cls(**{name: stored[name] for name in defaults})

    def save(self, folder: Path) -> None:
        """Write the format into a model folder."""
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **asdict(self)})

    def keyword_text(self, keywords: Sequence[str]) -> str:
        """Return the keywords as they stand between the opening end token and the closer."""
        return self.separator.join(self.space + keyword for keyword in keywords)

    def opening_ids(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        """Return what precedes the keywords."""
        return tokenizer.opening_ids if self.start_token else (tokenizer.end_id,)

    def prompt_ids(self, tokenizer: Tokenizer, keywords: Sequence[str]) -> list[int]:
        """Return all that precedes the passage."""
        return [*self.opening_ids(tokenizer), *tokenizer.encode(self.keyword_text(keywords) + self.space + self.closer)]

    def passage_ids(self, tokenizer: Tokenizer, text: str) -> list[int]:
        """Return a passage, or the beginning of one, without its end token."""
        return tokenizer.encode(self.space + text) if text else []


def _can_encode(tokenizer: Tokenizer, text: str) -> bool:
    return not tokenizer.unknown_characters(text) and any(tokenizer.encode_quietly([text]))


def _first_encodable(tokenizer: Tokenizer, marks: str) -> str:
    for mark in marks:
        if _can_encode(tokenizer, mark):
            return mark
    raise InputError(
        f"The tokenizer has none of the marks {marks!r}, and one is needed to set keywords apart. "
        "Use a model with a wider vocabulary, or train from scratch."
    )
