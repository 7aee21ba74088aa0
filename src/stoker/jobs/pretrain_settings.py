"""The flags of `stoker pretrain`."""

from dataclasses import dataclass

from stoker.jobs.settings import TextJobSettings


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TextJobSettings):
    """Train a language model on text files, a prepared folder or a .bin of token ids.

    Without a preset or a model, the model and the recipe are picked for the data and the device.
    """
