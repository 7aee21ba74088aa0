"""The flags of `stoker keywords`, and those that `stoker evaluate` takes for a keyword model."""

from dataclasses import dataclass

from stoker.jobs.generate_settings import DecodingSettings
from stoker.jobs.options import Settings, option
from stoker.jobs.settings import TextJobSettings


@dataclass(frozen=True, kw_only=True)
class KeywordFileSettings(Settings):
    """Reading keywords."""

    keywords_field: str | None = option(None, "The field or column that holds the keywords; found by name if unset.")


@dataclass(frozen=True, kw_only=True)
class KeywordsSettings(KeywordFileSettings, TextJobSettings):
    """Train a model that writes a passage from keywords. Passages that come without keywords get them extracted."""

    extra_keywords: int = option(
        3, "Train each row with up to this many more keywords, of other rows, that its passage holds.", at_least=0
    )
    freeze_embeddings: bool | None = option(
        None, "Keep the token embedding and head as they are; if unset, when a published model is tuned on spaced text."
    )


@dataclass(frozen=True, kw_only=True)
class KeywordEvaluationSettings(KeywordFileSettings, DecodingSettings):
    """Scoring a keyword model."""

    max_sets: int | None = option(None, "Score only this many keyword sets, spread evenly over the data.", at_least=1)
