"""The embedding task: an encoder learns to put each query nearer to its document than to the others of its batch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.data.rows import RowStore, SplitRows
from stoker.engine.batches import fingerprint
from stoker.model_kind import Evaluation
from stoker.models.encoder.defaults import default_encoder
from stoker.models.encoder.folder import describe_encoder, load_encoder
from stoker.models.encoder.model import Encoder
from stoker.reporting.intervals import INTERVALS, joined, mean_scores
from stoker.run.model_folder import model_folder
from stoker.run.tables import Table
from stoker.runner.task import Example, MonitoredMetric, Task, Workspace
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json, write_json
from stoker.runtime.run_folder import RunFolder
from stoker.runtime.weights import count_parameters
from stoker.tasks.embed import EmbedSettings
from stoker.tasks.embed.batches import GroupingLoader, Pairs
from stoker.tasks.embed.columns import USUAL_NAMES
from stoker.tasks.embed.pairs import PairReader, Row, distinct, documents_of, read_splits
from stoker.tasks.embed.scores import NDCG, Search, bm25_scores, search
from stoker.trainer import Trainer

GAIN = "gain@10"
_FIRST_SEARCH = "first_search.json"
_FORMAT_VERSION = 1
_FEW_DOCUMENTS = 30
_LEAST_DISTINCT = 0.7
_STANDARD_ERRORS = 1.28
"""Chance gives a gain of so many in one case of ten."""
_PAIRS_WORTH_SEEING = 2000
"""Fewer are repeated, for up to four epochs."""


class EmbedTask(Task[EmbedSettings]):
    """Contrastive learning with in-batch negatives."""

    count = "whole_batch"
    unit = "pairs"
    initial_weights = "fitted"  # So the start is best/ until it is beaten.
    monitored = MonitoredMetric(NDCG, "max")
    max_useful_epochs = 5

    def __init__(self, settings: EmbedSettings, workspace: Workspace) -> None:
        if settings.dropout:
            raise InputError("Text encoders are tuned without dropout. Leave out --dropout.")
        reader = PairReader(settings, ReadOptions.from_settings(settings, columns=USUAL_NAMES))
        store = RowStore(workspace.data, vars, lambda line: Row(*map(line.__getitem__, Row.__dataclass_fields__)))
        self.rows = rows = store.rows_for_run(
            lambda: read_splits(settings, reader), is_reopened=workspace.is_reopened, is_resumed=False
        )
        texts = [text for row in rows.train for text in (row.query, row.documents[0])]
        settings = settings.suggest(model=default_encoder(texts, workspace.device, "search"))
        self.encoder = encoder = _load(settings, workspace)
        if reader.columns:
            encoder.config.pair_columns = {"query": reader.columns.query, "document": reader.columns.document}
        self.pairs = pairs = Pairs(rows.train, encoder.reader, settings.max_negatives)
        self.settings = settings = _with_recipe(settings, pairs, encoder, workspace)
        store.write(rows)

        self.loss = pairs.loss
        self.loader = SeekableLoader(pairs, settings.batch_size, shuffle=True)
        if settings.mine_negatives:
            words = encoder.backbone.get_input_embeddings().weight
            self.loader = GroupingLoader(pairs, words, settings.batch_size)
        self.example_lengths = pairs.lengths()
        self.validation_size = len(rows.val)
        self.has_test_split = bool(rows.test)
        self.fingerprints = {"train": _fingerprint(rows.train), "val": _fingerprint(rows.val)}
        self.description = _description(rows, pairs)
        self.announced = ("model", "num_epochs" if settings.max_steps == -1 else "max_steps", "mine_negatives")
        self._notes = reader.read_options.report.lines()
        self._first_search = workspace.data / _FIRST_SEARCH
        self._has_gained = True

    def build_model(self) -> nn.Module:
        return self.encoder.train()

    def save_config(self, model: nn.Module, folder: Path) -> None:
        describe_encoder(self.encoder, folder)

    def evaluate(self, trainer: Trainer) -> dict[str, Any]:
        """In fp32, as `stoker evaluate` scores, so that no gain or loss is one of rounding."""
        found = _search(trainer, self.rows.val)
        if not trainer.steps_done:
            first = {
                "format_version": _FORMAT_VERSION,
                NDCG: found.by_query[NDCG].tolist(),
                "first_hits": found.first_hits,
            }
            trainer.world.on_main(lambda: write_json(self._first_search, first))
        elif before := self._read_first_search():
            gains = found.by_query[NDCG] - before[NDCG]
            self._has_gained = bool(gains.mean() > _STANDARD_ERRORS * gains.std() / math.sqrt(len(gains)))
        return {name: value for name, value in found.scores().items() if name != "documents"}

    def may_be_best(self) -> bool:
        """A tuned model must beat the start by more than chance would."""
        return self._has_gained

    def evaluate_saved(self, trainer: Trainer) -> Evaluation:
        rows = self.rows.val
        found = _search(trainer, rows)
        baseline = bm25_scores(rows, documents_of(rows))
        scores = joined(found.scores(), baseline)
        first = self._read_first_search()
        is_start = RunFolder(Path(self.settings.output_dir).expanduser()).summary()["best_evaluation"]["step"] == 0
        notes = []
        if is_start:
            notes.append(
                "Tuning did not help beyond chance, so best/ is the model that it began with. final/ is tuned."
            )
        elif first:
            # Under the name of a percentage, its interval would be cut off at 0.
            gain = mean_scores({"change": found.by_query[NDCG] - first[NDCG]})
            intervals = {GAIN: gain[INTERVALS]["change"]} if INTERVALS in gain else {}
            scores = joined(scores, {GAIN: gain["change"], INTERVALS: intervals})
            is_clear = bool(intervals) and intervals[GAIN][0] > 0
            notes.append("Tuning helped." if is_clear else "Tuning probably helped. More held-out queries would tell.")
        if found.documents < _FEW_DOCUMENTS:
            notes.append(f"The search is among only {found.documents} documents. Among more, all scores are lower.")
            if len(rows) > 2 * found.documents and not self.settings.val_file:
                notes.append("If the documents are fixed and only the queries will be new, give some as --val-file.")
        self.score_notes = notes
        names = [name for name in baseline if name != INTERVALS]
        return Evaluation(
            scores,
            tables=_tables(rows, found, None if is_start else first, " ".join(notes)),
            unfit=names,
            baselines={"BM25": {name.removeprefix("bm25_"): baseline[name] for name in names}},
        )

    def evaluate_test(self, trainer: Trainer) -> dict[str, Any]:
        rows = self.rows.test
        return joined(_search(trainer, rows).scores(), bm25_scores(rows, documents_of(rows)))

    def notes(self, examples_trained_on: int) -> list[str]:
        notes = list(self._notes)
        reader = self.encoder.reader
        if reader.prompt("query") or reader.prompt("document"):
            notes.append(
                f"Prefixes: {reader.prompt('query')!r} for queries, {reader.prompt('document')!r} for documents."
            )
        if cut := np.count_nonzero(self.pairs.tokens.dropped):
            more = (
                f" --block-size takes up to {reader.position_limit:,}."
                if reader.max_length < reader.position_limit
                else ""
            )
            notes.append(
                f"{cut:,} of {len(self.pairs.tokens):,} texts are cut off at {reader.max_length:,} tokens.{more} "
                "Long documents are found better as passages."
            )
        return notes

    def show(self, batch: BatchIndices) -> list[Example]:
        shown = []
        for numbers in self.pairs.text_numbers(batch):
            roles = ["query", "document", *["negative"] * self.pairs.width]
            lines = [
                f"{role}: {self.pairs.texts[number]}"
                for role, number in zip(roles, numbers, strict=True)
                if number >= 0
            ]
            shown.append(Example("\n".join(lines), self.rows.train[numbers[0]].place))
        return shown

    def _read_first_search(self) -> dict[str, Any] | None:
        """What the model found before training. A fork has none."""
        if not self._first_search.exists():
            return None
        first = read_json(self._first_search)
        check_format_version(first.get("format_version"), _FORMAT_VERSION, self._first_search)
        return first


def _load(settings: EmbedSettings, workspace: Workspace) -> Encoder:
    """A run that goes on needs only its checkpoint."""
    encoder = load_encoder(model_folder(workspace.origin or str(settings.model)))
    encoder.normalize()
    encoder.freeze_word_embeddings()
    reader = encoder.reader
    if (settings.block_size or 0) > reader.position_limit:
        raise InputError(f"{settings.model} reads up to {reader.position_limit:,} tokens. Lower --block-size.")
    encoder.reader = replace(reader, max_length=settings.block_size or reader.max_length, windows=1)
    return encoder


def _with_recipe(settings: EmbedSettings, pairs: Pairs, encoder: Encoder, workspace: Workspace) -> EmbedSettings:
    """A GPU takes larger batches where they leave enough updates. A larger model takes smaller steps."""
    on_gpu = workspace.device.type == "cuda"
    trained = count_parameters(weight for weight in encoder.parameters() if weight.requires_grad)
    epochs = min(max(round(_PAIRS_WORTH_SEEING / len(pairs)), 2 if on_gpu else 1), 4)
    settings = settings.suggest(
        num_epochs=epochs,
        batch_size=128 if on_gpu and len(pairs) >= 10_000 else 32,
        learning_rate=1e-4 if trained < 15e6 else 5e-5 if trained < 50e6 else 3e-5 if trained < 200e6 else 1e-5,
        scheduler="warmuplinear",
        # Similar pairs that share a text are no negatives, so grouping them would leave fewer.
        mine_negatives=min(len(pairs.rows), len(np.unique(pairs.pairs[:, 1]))) > _LEAST_DISTINCT * len(pairs),
    )
    per_update = settings.batch_plan(workspace.ranks).examples_per_update
    if len(pairs) < 10_000:  # Once an epoch.
        settings = settings.suggest(eval_steps=math.ceil(len(pairs) / per_update))
    if per_update < 2 and not pairs.width:
        raise InputError(
            "An update of one pair has no negatives to learn from. Give a --global-batch-size of 16 or more."
        )
    return settings


def _search(trainer: Trainer, rows: Sequence[Row]) -> Search:
    """Each rank searches all of them."""
    encoder: Any = trainer.unwrap_model()
    return search(encoder, rows, documents_of(rows))


def _fingerprint(rows: Sequence[Row]) -> str:
    return fingerprint([repr((row.query, row.documents, row.negatives)) for row in rows])


def _description(rows: SplitRows[Row], pairs: Pairs) -> str:
    documents = len(pairs.texts) - len(rows.train)
    training = f"{len(pairs):,} training pairs of {len(rows.train):,} queries and {documents:,} documents"
    if not rows.val:
        return training
    return f"{training}; validation searches {len(distinct(documents_of(rows.val))):,} for {len(rows.val):,} queries"


def _tables(rows: Sequence[Row], found: Search, first: dict[str, Any] | None, note: str) -> list[Table]:
    """The queries that gained most, those that lost most, and those that the model still misses."""
    after = found.by_query[NDCG]

    def lines(changes: np.ndarray, heading: str, hits: Sequence[str]) -> list[dict[str, Any]]:
        """The queries whose change is above 0, the largest first."""
        return [
            {"query": rows[number].query, "its document": rows[number].documents[0]}
            | ({"before": first[NDCG][number]} if first else {})
            | {"after": float(after[number]), heading: hits[number]}
            for number in (-changes).argsort(kind="stable")[: np.count_nonzero(changes > 0)]
        ]

    missed = lines(100 - after, "found first", found.first_hits)
    tables = [Table("Queries that score lowest", missed, f"nDCG@10 with the best model. {note}".strip())]
    if first:
        gained = lines(after - first[NDCG], "found first before", first["first_hits"])
        lost = lines(first[NDCG] - after, "found first", found.first_hits)
        tables[:0] = [
            Table(f"Queries that {what}", own, f"{len(own):,} of {len(rows):,} validation queries, by nDCG@10.")
            for what, own in (("gained", gained), ("lost", lost))
        ]
    return tables
