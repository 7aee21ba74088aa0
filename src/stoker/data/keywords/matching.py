"""Whether a keyword appears in a text: as whole words and their inflections, or as a substring in Chinese."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import regex

from stoker.data.keywords.inflection import word_forms

# Scripts that put no space between words, and Korean, whose particles attach to the word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}--{_UNSPACED}]"
_UNSPACED_RUN = regex.compile(rf"{_UNSPACED}+")
_WORD = regex.compile(rf"{_LETTER}+", regex.V1)
_RUN = regex.compile(rf"{_UNSPACED}+|{_LETTER}+(?:['’]{_LETTER}+)*", regex.V1)
_PIECE = regex.compile(rf"(?P<word>{_LETTER}+)|(?P<gap>(?<={_LETTER})[\s-]+(?={_LETTER})|\s+)|.", regex.V1)


def normalize(text: str) -> str:
    """Remove the differences that do not make another word: case, character width and the kind of apostrophe."""
    return unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def missing_keywords(keywords: Iterable[str], text: str) -> list[str]:
    """Return the keywords that do not appear in the text, in their given order."""
    text = normalize(text)
    return [keyword for keyword in keywords if not _appears(keyword, text)]


def coverage(keyword_sets: Sequence[Sequence[str]], texts: Sequence[str]) -> float:
    """Return the percentage of all keywords that appear in their own text."""
    total = sum(map(len, keyword_sets))
    missing = sum(len(missing_keywords(keywords, text)) for keywords, text in zip(keyword_sets, texts, strict=True))
    return 100 * (total - missing) / total if total else 100.0


def spellings(keyword: str) -> list[str]:
    """Return ways to write a keyword that count as it: as given, then with one word inflected, then capitalised."""
    forms = [keyword]
    for word in [] if has_unspaced_script(keyword) else _WORD.finditer(keyword):
        for form in sorted(word_forms(word[0].lower())):
            shared = next((size for size in range(len(form), 0, -1) if word[0].lower().startswith(form[:size])), 0)
            forms.append(keyword[: word.start() + shared] + form[shared:] + keyword[word.end() :])
    return list(dict.fromkeys(forms + [form[0].upper() + form[1:] for form in forms]))


def runs(text: str) -> list[str]:
    """Return the text without its spaces and punctuation: words, and stretches of Chinese."""
    return _RUN.findall(text)


def is_letter(character: str) -> bool:
    """Tell whether a character would run together with a word next to it. Chinese characters do not."""
    return _WORD.fullmatch(character) is not None


def has_unspaced_script(text: str) -> bool:
    """Tell whether the text has any character of a script that is written without spaces."""
    return _UNSPACED_RUN.search(text) is not None


def is_unspaced(texts: Iterable[str]) -> bool:
    """Tell whether the texts are mostly in a script that is written without spaces, such as Chinese."""
    return sum(sum(map(len, _UNSPACED_RUN.findall(text))) - len(_WORD.findall(text)) for text in texts) > 0


def _appears(keyword: str, text: str) -> bool:
    pattern, start = _pattern(keyword), 0
    while found := pattern.search(text, start):
        first, last = found.span()
        if has_unspaced_script(found[0]) or not (_splits_word(text, first) or _splits_word(text, last)):
            return True
        start = first + 1
    return False


def _splits_word(text: str, place: int) -> bool:
    return 0 < place < len(text) and _WORD.fullmatch(text, place - 1, place + 1) is not None


@lru_cache(maxsize=10_000)
def _pattern(keyword: str) -> re.Pattern[str]:
    keyword = normalize(keyword).strip()
    pieces = [re.escape(keyword)] if has_unspaced_script(keyword) else map(_piece_pattern, _PIECE.finditer(keyword))
    return re.compile("".join(pieces))


def _piece_pattern(piece: regex.Match[str]) -> str:
    if piece["word"]:
        return "(?:" + "|".join(sorted(word_forms(piece["word"]), key=len, reverse=True)) + ")"
    return r"[\s-]+" if piece["gap"] else re.escape(piece[0])
