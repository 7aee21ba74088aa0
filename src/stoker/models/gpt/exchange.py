"""Moved."""

from stoker.models.gpt.config import to_transformers as to_transformers
