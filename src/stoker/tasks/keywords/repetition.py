"""How much texts repeat themselves."""

from collections.abc import Hashable, Iterable, Sequence

from stoker.generation.keywords.matching import has_unspaced_script, split_words, word_key


def repeated_share(sequences: Iterable[Sequence[Hashable]], size: int) -> float:
    """Return the share of all runs of `size` items that stand earlier in their own sequence too."""
    total = distinct = 0
    for items in sequences:
        runs = [tuple(items[start : start + size]) for start in range(len(items) - size + 1)]
        total += len(runs)
        distinct += len(set(runs))
    return 1 - distinct / total if total else 0.0


def repetition(texts: Iterable[str]) -> float:
    """Return the percentage of pairs of neighbouring words, or Chinese characters, that their text already had."""
    return 100 * repeated_share(map(_units, texts), 2)


def _units(text: str) -> list[str]:
    words = split_words(word_key(text))
    return [unit for word in words for unit in (word if has_unspaced_script(word) else [word])]
