"""Corpus BLEU through sacrebleu, against every reference of each keyword set."""

from collections.abc import Sequence
from itertools import zip_longest

from stoker.generation.keywords.matching import is_unspaced


def corpus_bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[float, str]:
    """Return the score, from 0 to 100, and sacrebleu's signature of how it was computed."""
    from sacrebleu.metrics import BLEU

    unspaced = is_unspaced(text for group in references for text in group)
    metric = BLEU(tokenize="zh" if unspaced else "13a", force=True)
    # A set with fewer references is filled with None. An empty text would count as a very short reference.
    score = metric.corpus_score(texts, [list(stream) for stream in zip_longest(*references)])
    return score.score, str(metric.get_signature())
