"""Open any model folder as a classifier, importing transformers only for models that are its."""

from pathlib import Path

from stoker.models.vision.classifier import Classifier, is_own_classifier, load_own_classifier


def load_classifier(folder: Path) -> Classifier:
    """The trained classifier in `folder`, on the CPU and in evaluation mode."""
    if is_own_classifier(folder):
        return load_own_classifier(folder)
    from stoker.models.vision.pretrained import load_pretrained

    return load_pretrained(folder)
