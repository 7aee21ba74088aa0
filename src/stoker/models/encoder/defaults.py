"""Picks an encoder for the language of the texts and for the device."""

import re
from collections.abc import Sequence
from typing import Literal

import torch

SMALL_ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"

# By purpose, then for English and for other languages: on a CPU, and on a GPU.
_ENCODERS = {
    "classify": (
        (SMALL_ENGLISH, "sentence-transformers/all-mpnet-base-v2"),
        (
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            "sentence-transformers/paraphrase-multilingual-mpnet-base-v2",
        ),
    ),
    "search": (
        (SMALL_ENGLISH, "sentence-transformers/all-mpnet-base-v2"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "intfloat/multilingual-e5-base"),
    ),
}
_SAMPLED_TEXTS = 2000
_SAMPLED_CHARACTERS = 1000
_WORD = re.compile(r"[^\W\d_]+")
# Frequent words of other languages in Latin script that are rare in English, in code and in names.
_FOREIGN = frozenset(
    """
    que de la el los las una por para con es del se le les des est une et du pas je pour dans qui il der und ist nicht
    das ich ein eine mit zu auf sie che di non per sono della um uma com muito mais een het niet ik dat voor zijn yang
    dan ini itu tidak saya dengan untuk nya och att det som inte og ikke jeg er ja ei olen että nie się jest na je bir
    ve bu ang ng mga sa kwa ya wa katika este nu az egy nem
    """.split()  # noqa: SIM905
)
_MOST_FOREIGN_TEXTS = 0.15


def default_encoder(texts: Sequence[str], device: torch.device, purpose: Literal["classify", "search"]) -> str:
    """The Hugging Face name of an encoder that reads these texts and trains in good time on the device."""
    return _ENCODERS[purpose][not is_english(texts)][device.type == "cuda"]


def is_english(texts: Sequence[str]) -> bool:
    """Whether few texts show signs of another language. Code, product names and keywords count as English."""
    sample = texts[:: max(len(texts) // _SAMPLED_TEXTS, 1)]
    return sum(map(_is_foreign, sample)) <= _MOST_FOREIGN_TEXTS * len(sample)


def _is_foreign(text: str) -> bool:
    words = _WORD.findall(text[:_SAMPLED_CHARACTERS].lower())
    # Scripts without spaces have few words, so those count by their letters.
    signs = sum(word in _FOREIGN or sum(not letter.isascii() for letter in word) for word in words)
    return signs > 0.06 * len(words)
