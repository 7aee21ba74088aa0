"""The one definition of a word, and of a text having a keyword, for extraction, scoring and the constrained search."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import regex

from stoker.generation.keywords.inflection import word_forms

# Scripts that put no space between words, and Korean, whose particles attach to the word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[\p{{L}}\p{{M}}--{_UNSPACED}]"
_PART = rf"[\p{{L}}\p{{M}}\p{{N}}\p{{Sc}}_%‰°±--{_UNSPACED}]"
_THIN_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_SIGN = r"[-+](?=\p{Sc}?\.?\d)"

_UNSPACED_RUN = regex.compile(rf"({_UNSPACED}+)")
_WORD_PART = regex.compile(_PART, regex.V1)
_WORD = regex.compile(
    rf"""
    (?: {_SIGN} )? (?: (?<!{_PART}|\.) \.(?=\d) )?          # -20, .5
    {_PART}+
    (?:
        (?: (?<=\d) [.,:/{_THIN_SPACES}] (?=\d)             # 49.99, 2,500, 10:30, 1/2
          | (?<=\p{{Sc}}) \.(?=\d)                          # $.99
          | {_SIGN}                                         # GPT-4, 10-20
          | (?<=\d\s?{_LETTER}{{1,3}}) / (?={_LETTER})      # 5 km/h
          | [&']                                            # AT&T, can't
        ) {_PART}+
    )*
    (?: [+\#]++ (?!{_PART}) )?                              # C++, 18+
    """,
    regex.V1 | regex.VERBOSE,
)
# A capital inside a word is no accident of its place in a sentence, and a unit's case tells milli from mega.
_UNIT = rf"(?<=[\d°]\s?|\d\s?{_LETTER}{{1,3}}/){_LETTER}{{1,3}}(?!{_LETTER})"
_CASED = rf"(?<!{_LETTER})(?:{_LETTER}+\p{{Lu}}{_LETTER}*|{_UNIT})"
_CASED_WORD = regex.compile(rf"({_CASED})", regex.V1)
_GAP = rf"(?<={_LETTER})(?:\s+|-)(?={_LETTER}|\d)|(?<=\d)(?:\s+|-)(?={_LETTER})"
_PIECE = regex.compile(rf"(?P<cased>{_CASED})|(?P<word>{_LETTER}+)|(?P<gap>{_GAP})|(?P<space>\s+)|.", regex.V1)
# NFKC would join what these keep apart: "100，200" and "Nike™" would become one word, and "10²" a hundred and two.
_FOLDABLE = regex.compile(
    rf"(?:[^，：™℠\p{{No}}{_THIN_SPACES}]|(?<={_LETTER})\p{{No}}|[{_THIN_SPACES}](?!(?<=\d.)\d{{3}}))+", regex.V1
)
_PLAIN_MARKS = str.maketrans(
    {"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{HYPHEN}": "-"}
)


def missing_keywords(keywords: Iterable[str], text: str) -> list[str]:
    """Return the keywords that do not appear in the text, in their given order."""
    text = _plain(text)
    return [keyword for keyword in keywords if not _appears(keyword, text)]


def coverage(keyword_sets: Sequence[Sequence[str]], texts: Sequence[str]) -> float:
    """Return the percentage of all keywords that appear in their own text."""
    total = sum(map(len, keyword_sets))
    missing = sum(len(missing_keywords(keywords, text)) for keywords, text in zip(keyword_sets, texts, strict=True))
    return 100 * (total - missing) / total if total else 100.0


def split_words(text: str) -> list[str]:
    """Return the words of a text, each of which appears in it. Chinese is segmented."""
    words = []
    for place, stretch in enumerate(_UNSPACED_RUN.split(text)):
        if place % 2:
            import rjieba  # Its dictionary takes a while to load.

            words += rjieba.cut(stretch)
        else:
            words += _WORD.findall(_plain(stretch))
    return words


def word_key(text: str) -> str:
    """Return the text without the differences that make no other word, such as the case of most letters."""
    parts = _CASED_WORD.split(_plain(text))
    return "".join(part if place % 2 else part.casefold() for place, part in enumerate(parts))


def normalize(text: str) -> str:
    """Return the text without any case, character width or kind of apostrophe. Stored splits depend on it."""
    return unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def spellings(keyword: str) -> list[str]:
    """Return the ways to write a keyword: as given, and for plain words with one inflected, then capitalised."""
    if has_unspaced_script(keyword) or _CASED_WORD.search(keyword) or regex.search(r"[^\p{L}\p{M} '-]", keyword):
        return [keyword]
    forms = [keyword]
    for word in regex.finditer(r"[\p{L}\p{M}]+", keyword):
        for form in sorted(word_forms(word[0].lower())):
            shared = next((size for size in range(len(form), 0, -1) if word[0].lower().startswith(form[:size])), 0)
            forms.append(keyword[: word.start() + shared] + form[shared:] + keyword[word.end() :])
    return list(dict.fromkeys(forms + [form[0].upper() + form[1:] for form in forms]))


def has_unspaced_script(text: str) -> bool:
    """Tell whether the text has any character of a script that is written without spaces."""
    return _UNSPACED_RUN.search(text) is not None


def is_unspaced(texts: Iterable[str]) -> bool:
    """Tell whether the texts are mostly in a script that is written without spaces, such as Chinese."""
    word = regex.compile(rf"[\p{{L}}\p{{M}}\p{{N}}--{_UNSPACED}]+", regex.V1)
    return sum(sum(map(len, _UNSPACED_RUN.findall(text))) - len(word.findall(text)) for text in texts) > 0


def _plain(text: str) -> str:
    if text.isascii():
        return text
    return _FOLDABLE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text).translate(_PLAIN_MARKS)


def _appears(keyword: str, text: str) -> bool:
    pattern = _pattern(keyword)
    start = 0
    while (found := pattern.search(text, start)) and found[0]:
        first, last = found.span()
        if _is_edge(text, inside=first, outside=first - 1) and _is_edge(text, inside=last - 1, outside=last):
            return True
        start = first + 1
    return False


def _is_edge(text: str, *, inside: int, outside: int) -> bool:
    """Tell whether a keyword may stop at the character at `inside`, with the one at `outside` next to it."""
    if not 0 <= outside < len(text) or text[outside] == " " or has_unspaced_script(text[inside]):
        return True
    if _WORD_PART.match(text, outside):
        return False
    if text[outside] == "'":  # "dog's" and "l'eau" hold a word, but "can't" does not.
        return not re.match(r"'[tT]\b", text[outside : outside + 3])
    place = max(inside, outside)
    words = _WORD.finditer(text, text.rfind(" ", 0, place) + 1)
    word = next((word for word in words if word.end() > place), None)
    return word is None or word.start() >= place


@lru_cache(maxsize=10_000)
def _pattern(keyword: str) -> re.Pattern[str]:
    return re.compile("".join(_piece_patterns(_plain(keyword).strip())))


def _piece_patterns(keyword: str) -> Iterator[str]:
    is_english = not has_unspaced_script(keyword)
    for piece in _PIECE.finditer(keyword):
        text = piece[0]
        if piece["cased"]:
            is_name = is_english and len(text) > 1 and not re.search(r"\d", keyword)
            yield re.escape(text) + ("s?" if is_name else "")
        elif piece["word"]:
            forms = {text, text.casefold(), *(word_forms(text.lower()) if is_english else ())}
            yield "(?i:" + "|".join(sorted(forms, key=len, reverse=True)) + ")"
        elif piece["gap"]:
            yield r"(?:\s+|-)"
        else:
            yield r"\s+" if piece["space"] else re.escape(text)
