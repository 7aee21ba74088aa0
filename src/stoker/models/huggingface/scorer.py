"""Moved."""

from stoker.models.huggingface.scoring import RowScores as RowScores
