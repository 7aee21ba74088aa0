"""The rules that turn rows into training examples, by version. A run keeps those that it began with."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import regex

from stoker.generation.keywords import matching
from stoker.generation.keywords.inflection import word_forms


@dataclass(frozen=True)
class WordRules:
    """What a run's keywords, given, extracted or borrowed, depend on."""

    separator: re.Pattern[str]
    """Parts the keywords in a string."""
    key: Callable[[str], str]
    """Equal for two spellings of one keyword."""
    words: Callable[[str], list[str]]
    missing: Callable[[Iterable[str], str], list[str]]


# Version 1 knew only runs of letters and digits, in any case. Changing it would change the data of unfinished runs.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}--{_UNSPACED}]"
_RUN = regex.compile(rf"({_UNSPACED}+)|({_LETTER}+(?:['’]{_LETTER}+)*)", regex.V1)
_PIECE = regex.compile(rf"(?P<word>{_LETTER}+)|(?P<gap>(?<={_LETTER})[\s-]+(?={_LETTER})|\s+)|.", regex.V1)
_WORD_EDGE = rf"(?!(?<={_LETTER}){_LETTER})"


def _first_words(text: str) -> list[str]:
    import rjieba

    return [
        word for unspaced, spaced in _RUN.findall(text) for word in (rjieba.cut(unspaced) if unspaced else [spaced])
    ]


def _first_missing(keywords: Iterable[str], text: str) -> list[str]:
    text = matching.normalize(text)
    return [keyword for keyword in keywords if not regex.search(_first_pattern(keyword), text, regex.V1)]


def _first_pattern(keyword: str) -> str:
    keyword = matching.normalize(keyword).strip()
    if regex.search(_UNSPACED, keyword):
        return regex.escape(keyword)
    pattern = ""
    for piece in _PIECE.finditer(keyword):
        if piece["word"]:
            pattern += f"(?:{'|'.join(word_forms(piece[0]))})"
        else:
            pattern += r"[\s-]+" if piece["gap"] else regex.escape(piece[0])
    return _WORD_EDGE + pattern + _WORD_EDGE


FIRST = WordRules(
    re.compile(r"[;，；、\n]|(?<!\d),|,(?!\d{3}(?!\d))"), matching.normalize, _first_words, _first_missing
)
CURRENT = WordRules(
    # The commas of "1,000" and "4,5 kg" separate nothing, but that of "2019,2020" does.
    re.compile(r"[;，；、\n]|(?<!\d),|,(?!\d)|(?<=\d\d),(?=\d{4})"),
    matching.word_key,
    matching.split_words,
    matching.missing_keywords,
)
WORD_RULES = {1: FIRST, 2: CURRENT}
