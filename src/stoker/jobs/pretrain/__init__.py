"""`stoker pretrain`: next-token prediction on a corpus. Its flags are here, and need no torch."""

from dataclasses import dataclass

from stoker.jobs.options import option
from stoker.jobs.settings import EvaluationSettings
from stoker.jobs.text import TextJobSettings


@dataclass(frozen=True, kw_only=True)
class LanguageEvaluationSettings(EvaluationSettings):
    """Scoring a language model."""

    block_size: int | None = option(None, "Tokens per window; the model's context, up to 2,048, if unset.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TextJobSettings):
    """Train a language model on text files, a prepared folder or a .bin of token ids.

    Without a preset or a model, the model and the recipe are picked for the data and the device.
    """

    evaluation = LanguageEvaluationSettings
