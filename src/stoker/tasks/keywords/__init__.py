"""`stoker keywords`: a language model that generates a passage from keywords. Its flags are here, and need no torch."""

from dataclasses import dataclass

from stoker.options import Settings, option
from stoker.tasks.text import (
    GenerationEvaluationSettings,
    SpecialTokenSettings,
    TextJobSettings,
    TextPredictionSettings,
)


@dataclass(frozen=True, kw_only=True)
class KeywordFileSettings(Settings):
    """Reading keywords."""

    heading = "Data"

    keywords_field: str | None = option(None, "The field or column that holds the keywords; found by name if unset.")


@dataclass(frozen=True, kw_only=True)
class KeywordEvaluationSettings(KeywordFileSettings, SpecialTokenSettings, GenerationEvaluationSettings):
    """Scoring a keyword model."""


@dataclass(frozen=True, kw_only=True)
class KeywordsSettings(KeywordFileSettings, TextJobSettings):
    """Train a model that generates a passage from keywords. Passages that come without keywords get them extracted."""

    evaluation = KeywordEvaluationSettings
    prediction = TextPredictionSettings
    example = "rows.jsonl --output-dir runs/writer"
    heading = "Keywords"
    main_flags = ("pretrained_model", "keywords_field", "text_field", "val_file", *TextJobSettings.main_flags)

    extra_keywords: int = option(
        3, "Train each row with up to this many more keywords, of other rows, that its passage holds.", at_least=0
    )
    freeze_embeddings: bool | None = option(
        None,
        "Keep the token embedding and head as they are; if unset, when a pretrained model is tuned on spaced text.",
    )
