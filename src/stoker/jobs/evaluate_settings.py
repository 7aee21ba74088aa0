"""The flags of `stoker evaluate`."""

from dataclasses import dataclass
from typing import Literal

from stoker.jobs.keywords_settings import KeywordEvaluationSettings
from stoker.jobs.options import argument, option
from stoker.jobs.settings import ModelUseSettings, TextFileSettings


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(KeywordEvaluationSettings, TextFileSettings, ModelUseSettings):
    """Score a language model on text, a keyword model on rows of keywords and text, or a classifier on images."""

    data: tuple[str, ...] = argument((), "DATA", "Whatever the model's training command reads.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "fp32", "Number format; auto takes the fastest, which can move a loss by a few tenths of a percent."
    )
    batch_size: int | None = option(None, "Examples per batch.", aliases=("eval_batch_size",), at_least=1)
    block_size: int | None = option(None, "Tokens per window; the model's context, up to 2,048, if unset.", at_least=1)
    skip_bad_files: bool = option(False, "Leave out images that cannot be read.")
    json: bool = option(False, "Print the scores as JSON.")
