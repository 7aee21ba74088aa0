"""Text that spells one of a tokenizer's special tokens, such as <|endoftext|> between stories."""

import re
from collections import Counter
from collections.abc import Iterable

from stoker.data.readers import ReadOptions, some_of
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.errors import InputError

_FEWEST_COMMON = 100
_CHARACTERS_BETWEEN_COMMON = 20_000


def marker_pattern(markers: list[str]) -> re.Pattern[str]:
    """Matches any of the spellings, the longest first as tokenizers do."""
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))


class MarkerCount:
    """Counts the special tokens that texts spell."""

    def __init__(self, tokenizer: Tokenizer, *, must_be_rare: bool = False) -> None:
        """With `must_be_rare`, a text is refused in which they are so common that they may be meant as tokens."""
        self._must_be_rare = must_be_rare
        self._unknown = None if tokenizer.unknown_id is None else tokenizer.tokens[tokenizer.unknown_id]
        self._characters = 0
        self.pattern = marker_pattern(tokenizer.special_tokens)
        self._starts = {marker[0] for marker in tokenizer.special_tokens}
        self._counts = Counter[str]()

    def add(self, text: str, before: str) -> None:
        """`before` is the text just before it, in which a marker may begin."""
        joined = before + text
        self._characters += len(text)
        if any(map(joined.__contains__, self._starts)):  # Far quicker than the pattern, and mostly the answer.
            self._counts.update(found[0] for found in self.pattern.finditer(joined) if found.end() > len(before))
            common = max(_FEWEST_COMMON, self._characters / _CHARACTERS_BETWEEN_COMMON)
            if self._must_be_rare and self._counts.total() - self._counts[self._unknown or ""] >= common:
                raise InputError(
                    f"The text spells special tokens again and again: {some_of(list(self._counts))}. Add "
                    "--special-tokens parse if they mark where documents or turns end, or --special-tokens text if "
                    "they are ordinary text."
                )

    def describe(self, choice: str | None) -> str | None:
        """What became of them under this value of --special-tokens."""
        if not self._counts:
            return None
        counted = some_of([f"{marker} ({count:,})" for marker, count in self._counts.most_common()])
        line = f"Special tokens in the text, read as {'tokens' if choice == 'parse' else 'text'}: {counted}"
        return line if choice else f"{line}. --special-tokens parse makes them tokens."


def with_special_tokens(
    tokenizer: Tokenizer, texts: Iterable[str], choice: str | None, read_options: ReadOptions
) -> Tokenizer:
    """The tokenizer that reads as --special-tokens says. Those that the texts spell are noted in the report."""
    markers = MarkerCount(tokenizer)
    for text in texts:
        markers.add(text, "")
    if line := markers.describe(choice):
        read_options.report.note(line)
    return tokenizer.parsing() if choice == "parse" else tokenizer
