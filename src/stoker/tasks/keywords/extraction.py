"""Finds keywords for passages that have none, by TF-IDF over words."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

from stoker.generation.keywords.matching import split_words, word_key

FEWEST, MOST = 3, 8
WORDS_PER_KEYWORD = 12


def extract_keywords(texts: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each text's most telling words, those that are frequent in it and rare in the others."""
    key = cache(word_key)
    counts = [Counter(map(key, split_words(text))) for text in texts]
    holders = Counter(word for count in counts for word in count)
    rarity = {word: math.log((1 + len(texts)) / held) for word, held in holders.items()}
    found = []
    for text, count in zip(texts, counts, strict=True):
        spelling = {key(word): word for word in split_words(text)}
        found.append(tuple(spelling[word] for word in _most_telling(count, rarity)))
    return found


def _most_telling(count: Counter[str], rarity: dict[str, float]) -> list[str]:
    def merit(word: str) -> tuple[bool, float, int]:
        # Bare numbers and single characters say little, however rare. Among equals, the longer word says more.
        is_number = re.sub(r"[-+.,:/\s]", "", word).isdigit()
        return len(word) > 1 and not is_number, (1 + math.log(count[word])) * rarity[word], len(word)

    wanted = min(MOST, max(FEWEST, count.total() // WORDS_PER_KEYWORD))
    return sorted(count, key=merit, reverse=True)[:wanted]
