"""Finds keywords for passages that have none, by TF-IDF over words."""

import math
from collections import Counter
from collections.abc import Sequence

from stoker.data.keywords.matching import has_unspaced_script, normalize, runs

FEWEST, MOST = 3, 8
WORDS_PER_KEYWORD = 12


def split_words(text: str) -> list[str]:
    """Return the words of a text as it spells them. Chinese is segmented."""
    words = []
    for run in runs(text):
        if has_unspaced_script(run):
            import rjieba  # Its dictionary takes a while to load.

            words += rjieba.cut(run)
        else:
            words.append(run)
    return words


def extract_keywords(texts: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each text's most telling words, those that are frequent in it and rare in the others."""
    counts = [Counter(map(normalize, split_words(text))) for text in texts]
    holders = Counter(word for count in counts for word in count)
    rarity = {word: math.log((1 + len(texts)) / held) for word, held in holders.items()}
    return [_most_telling(text, count, rarity) for text, count in zip(texts, counts, strict=True)]


def _most_telling(text: str, count: Counter[str], rarity: dict[str, float]) -> tuple[str, ...]:
    def merit(word: str) -> tuple[bool, float, int]:
        # Numbers and single characters say little, however rare. Among equals, the longer word says more.
        return len(word) > 1 and not word.isdigit(), (1 + math.log(count[word])) * rarity[word], len(word)

    wanted = min(MOST, max(FEWEST, count.total() // WORDS_PER_KEYWORD))
    spelling = {normalize(word): word for word in split_words(text)}
    return tuple(spelling[word] for word in sorted(count, key=merit, reverse=True)[:wanted])
