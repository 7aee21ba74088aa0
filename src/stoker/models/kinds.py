"""Tells from its config.json what a model folder holds. Imports no torch."""

import re
from pathlib import Path
from typing import Literal

from stoker.runtime.adapter_folder import is_adapter
from stoker.runtime.files import read_json
from stoker.runtime.run_folder import CONFIG

_CLASSIFIER = re.compile(r"stoker-convnet|stoker-patch-gpt2|\w+ForImageClassification\w*")
_LANGUAGE_MODEL = re.compile(r"\w+(ForCausalLM|LMHeadModel)")


def kind_of(folder: Path) -> Literal["classifier", "language"] | None:
    """None for all else: a backbone without a head, a model for another task, the bare weights of a `Trainer`."""
    if is_adapter(folder):
        return "language"
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    names = [str(name) for name in (config.get("model_type"), *(config.get("architectures") or ()))]
    if any(map(_CLASSIFIER.fullmatch, names)):
        return "classifier"
    return "language" if any(map(_LANGUAGE_MODEL.fullmatch, names)) else None
