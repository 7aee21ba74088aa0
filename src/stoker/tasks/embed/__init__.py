"""`stoker embed`: an encoder for search, tuned on queries and their documents. Its flags are here, without torch."""

from dataclasses import dataclass

from stoker.options import Settings, option
from stoker.settings import (
    DataSettings,
    EvaluationSettings,
    FileSettings,
    PredictionSettings,
    TrainingSettings,
    training_data,
)


@dataclass(frozen=True, kw_only=True)
class ColumnSettings(Settings):
    """Naming the columns for an embedding model."""

    heading = "Queries and documents"

    query_field: str | None = option(None, "The column that holds the query; found by name if unset.")
    document_field: str | None = option(
        None, "The column that holds the document, or several as title,text; found by name if unset."
    )


@dataclass(frozen=True, kw_only=True)
class PairSettings(ColumnSettings):
    """Reading queries with their documents."""

    heading = "Queries and documents"

    negative_field: str | None = option(
        None, "The column that holds wrong documents, or several as a,b; found by name if unset."
    )
    min_score: float | None = option(None, "Where rows have a score or label: below this, the document is a negative.")
    corpus: tuple[str, ...] = option(
        (),
        "A table of documents, which rows may name by id. `evaluate` searches it.",
        metavar="FILE",
        may_change=True,
        is_path=True,
    )
    queries: tuple[str, ...] = option(
        (), "A table of queries, which rows name by id.", metavar="FILE", may_change=True, is_path=True
    )


@dataclass(frozen=True, kw_only=True)
class SearchEvaluationSettings(PairSettings, EvaluationSettings):
    """Scoring an embedding model."""


@dataclass(frozen=True, kw_only=True)
class VectorSettings(ColumnSettings, FileSettings, PredictionSettings):
    """Embedding the rows of a table, or searching for them."""

    corpus: tuple[str, ...] = option(
        (), "Search this table's documents for each row, in place of giving its vector.", metavar="FILE"
    )
    top_k: int | None = option(
        None,
        "With --corpus: give this many documents for each row, with their rank. "
        "For a language model: sample among this many likeliest tokens; 0 is all.",
        at_least=0,
    )
    heading = "Queries and documents"

    output: str | None = option(None, "Write the rows to this new Parquet file, which suits vectors.", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(PairSettings, DataSettings, TrainingSettings):
    """Tune an embedding model for search, on pairs of a query and its document, or on triples with negatives.

    The model, the learning rate and the length are picked for the data and the device.
    """

    evaluation = SearchEvaluationSettings
    prediction = VectorSettings
    ways_to_save_memory = ("a smaller --block-size", "a smaller --max-negatives")
    example = "faq.csv --output-dir runs/search"
    heading = "Queries and documents"
    main_flags = ("model", "query_field", "document_field", "val_file", *TrainingSettings.main_flags)

    train_file: tuple[str, ...] = training_data("Tables with a query and its document in each row.")
    model: str | None = option(
        None,
        "Any text encoder: a Hugging Face name, a model folder or a run. Picked if unset.",
        metavar="MODEL",
        names_model=True,
    )
    block_size: int | None = option(
        None, "Texts are cut off at this many tokens; the model's own length if unset.", at_least=8
    )
    max_negatives: int = option(3, "How many of a row's negatives an update takes; they take turns.", at_least=0)
    mine_negatives: bool | None = option(
        None, "Put similar pairs in one update, as each other's hard negatives. If unset, where few texts repeat."
    )
