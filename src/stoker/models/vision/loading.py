"""`load_classifier`, for the exporter."""

from stoker.models.vision.classifier import load_classifier

__all__ = ["load_classifier"]
