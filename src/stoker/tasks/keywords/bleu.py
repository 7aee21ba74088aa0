"""Moved to scores.py."""

from stoker.tasks.keywords.scores import corpus_bleu

__all__ = ["corpus_bleu"]
