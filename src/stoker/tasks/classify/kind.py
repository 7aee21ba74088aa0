"""The models that `stoker classify` makes."""

from stoker.tasks.classify.images.kind import ImageClassifierKind
from stoker.tasks.classify.texts.kind import TextClassifierKind

KINDS = (ImageClassifierKind, TextClassifierKind)
