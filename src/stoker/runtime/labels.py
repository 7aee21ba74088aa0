"""The convention for labels that data, models and the engine share with torch and transformers."""

IGNORED = -100
"""The label that marks a position as having no target."""
