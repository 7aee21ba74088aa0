"""Moved."""

from stoker.models.gpt.model import Block as Block
