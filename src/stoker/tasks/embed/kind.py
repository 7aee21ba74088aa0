"""What an embedding model can do."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch import Tensor

from stoker.data.readers import ReadOptions, Record, find_held_out, peek_rows, read_records, shown_path
from stoker.data.readers.read_options import quoted
from stoker.exporting.card import usage_section
from stoker.model_kind import PREDICTION, Evaluation, ModelKind, refuse_to_overwrite
from stoker.models.encoder.folder import ENCODER_FILES, MODULES, finish_encoder_copy, lacks_its_prefixes, load_encoder
from stoker.models.encoder.model import Encoder
from stoker.models.encoder.tokens import Role
from stoker.reporting.intervals import joined
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json
from stoker.runtime.run_folder import CONFIG
from stoker.settings import ExportSettings, ModelUseSettings
from stoker.tasks.embed.columns import (
    DOCUMENT,
    ID,
    QUERY,
    USUAL_NAMES,
    keys_in,
    likely_text_columns,
    matching,
    named,
    texts_in,
    with_title,
)
from stoker.tasks.embed.pairs import Entry, PairReader, documents_of
from stoker.tasks.embed.scores import MOST_DOCUMENTS_FOR_BM25, bm25_scores, nearest, search

_PLAIN_ENCODER = re.compile(r"\w+((?<!LMHead)Model|ForMaskedLM|ForPreTraining)")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")
_ROWS_AT_ONCE = 4096
_FOUND = "found_"
_USAGE = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer(".")
queries = model.encode_query(["How do I get my money back?"])
documents = model.encode_document(["Refunds take three days.", "We ship to Spain."])
print(model.similarity(queries, documents))"""


class EmbeddingKind(ModelKind):
    """A sentence-transformers model, or a plain encoder with mean pooling."""

    noun = "an embedding model"
    own_files = ENCODER_FILES
    runs_in_int8 = True
    pipeline_tag = "sentence-similarity"

    @classmethod
    def claims(cls, folder: Path, settings: Any) -> bool:
        """A plain encoder is claimed to be run, or written as ONNX. Its folder is copied, unless it needs prefixes."""
        if (folder / MODULES).exists():
            return True
        if not ((folder / CONFIG).exists() and any((folder / name).exists() for name in _TOKENIZER_FILES)):
            return False
        architectures = read_json(folder / CONFIG).get("architectures") or ()
        if not any(_PLAIN_ENCODER.fullmatch(str(name)) for name in architectures):
            return False
        if isinstance(settings, ExportSettings):
            return settings.folder.lower().endswith(".onnx") or lacks_its_prefixes(folder)
        return isinstance(settings, ModelUseSettings)

    def load(self) -> Encoder:
        return load_encoder(self.folder)

    @cached_property
    def encoder(self) -> Encoder:
        encoder = self.load().to(self.device)
        if self.is_in_int8:
            encoder.requires_grad_(False).multiply_in_8_bits(self.dtype)
        return encoder

    def embed(self, texts: Sequence[str], kind: Role | None = None) -> tuple[Tensor, int]:
        """The vectors of some texts, and how many tokens were read. `kind` chooses the model's prefix."""
        tokens = self.encoder.reader.tokenize(texts, kind)
        # Unless asked otherwise in fp32, so that a server's vectors are those that `predict` has stored.
        with self.autocast() if self.settings.is_given("precision") else nullcontext():
            return self.encoder.encode(tokens), int(tokens.lengths.sum())

    def predict(self) -> Iterator[dict[str, Any]]:
        """Each row with its vector, or with what it finds in `--corpus`. A row with no text gets neither."""
        options = ReadOptions.from_settings(self.settings, columns=USUAL_NAMES, include=self.settings.include or ("*",))
        sample, records = peek_rows(read_records(find_held_out(self.settings.inputs, options), options))
        if self.settings.top_k is not None and not (self.settings.corpus and self.settings.top_k):
            raise InputError("--top-k is how many documents to find in --corpus. Give a corpus, and 1 or more.")
        if sample:
            yield from (
                self._hits(sample, list(records), options)
                if self.settings.corpus
                else self._vectors(sample, records, options)
            )
        options.report.say()

    def _hits(self, sample: Sequence[Record], records: list[Record], options: ReadOptions) -> Iterator[dict[str, Any]]:
        """Every row gives as many rows of hits. The queries are held in memory, and the corpus is not."""
        settings, keys = self.settings, keys_in(records)
        added = (PREDICTION, "similarity", *(["rank"] if settings.top_k else []))
        refuse_to_overwrite(keys, sample[0].path, added)
        columns = self._query_columns(sample)
        console.say(f"Searching for {quoted(columns)}.")
        queries = [" ".join(texts_in(record, columns)) for record in records]

        def corpus(options: ReadOptions) -> Iterator[Entry]:
            return PairReader(settings, options, self._columns).entries(settings.corpus, field=settings.document_field)

        with self.autocast():
            hits = nearest(self.encoder, queries, (entry.text for entry in corpus(options)), settings.top_k or 1)
        if hits.texts[0, 0] is None:
            raise InputError(f"{shown_path(settings.corpus[0])} has no document. Give --corpus a table of texts.")
        if blank := queries.count(""):
            options.report.note(f"Rows without text, and so without a prediction: {blank:,}.")

        found = _other_cells(corpus(options.quietly()), set(hits.texts.flat))
        names = list(dict.fromkeys(name for cells in found.values() for name in cells))
        refuse_to_overwrite(keys, sample[0].path, [_FOUND + name for name in names])
        if not settings.document_field and (questions := matching(QUERY, names)):
            options.report.note(f"To match the corpus's own questions instead, give --document-field {questions[0]}.")
        for record, query, texts, cosines in zip(records, queries, hits.texts, hits.cosines.tolist(), strict=True):
            for rank, (text, cosine) in enumerate(zip(filter(None, texts), cosines, strict=False), 1):
                hit = (text, round(cosine, 6), rank) if query else (None, None, rank)
                others = {_FOUND + name: found[text].get(name) if query else None for name in names}
                yield dict.fromkeys(keys) | record.fields | dict(zip(added, hit, strict=False)) | others

    def _vectors(
        self, sample: Sequence[Record], records: Iterator[Record], options: ReadOptions
    ) -> Iterator[dict[str, Any]]:
        keys = keys_in(sample)
        refuse_to_overwrite(keys, sample[0].path)
        role, columns = self._text_columns(sample)
        console.say(f"Embedding {quoted(columns)} as {'queries' if role == 'query' else 'documents'}.")
        blank = cut = 0
        with console.progress("Embedding rows") as advance:
            while chunk := list(islice(records, _ROWS_AT_ONCE)):
                texts = [" ".join(texts_in(record, columns)) for record in chunk]
                tokens = self.encoder.reader.tokenize(texts, role)
                with self.autocast():
                    vectors = self.encoder.encode(tokens, on_batch=advance)
                blank += texts.count("")
                cut += int((tokens.dropped > 0).sum())
                for record, text, vector in zip(chunk, texts, vectors, strict=True):
                    yield dict.fromkeys(keys) | record.fields | {PREDICTION: vector.tolist() if text else None}
        if blank:
            options.report.note(f"Rows without text, and so without a vector: {blank:,}.")
        if cut:
            options.report.note(f"Texts that were cut off at {self.encoder.reader.max_length:,} tokens: {cut:,}.")

    def evaluate(self) -> Evaluation:
        settings = self.settings
        reader = PairReader(settings, ReadOptions.from_settings(settings, columns=USUAL_NAMES), self._columns)
        rows = reader.read(find_held_out(settings.data, reader.read_options))
        reader.read_options.report.say()

        def documents() -> Iterator[str]:
            corpus = reader.entries(settings.corpus) if settings.corpus else ()
            return chain((entry.text for entry in corpus), documents_of(rows))

        with self.autocast():
            found = search(self.encoder, rows, documents())
        if found.documents < 2:
            raise InputError("There is only one distinct document, which any search finds. Give more, or --corpus.")
        baseline = bm25_scores(rows, documents()) if found.documents <= MOST_DOCUMENTS_FOR_BM25 else {}
        predictions = (
            {"query": row.query, "document": "\n".join(row.documents), PREDICTION: found.first_hits[number]}
            | {name: float(values[number]) for name, values in found.by_query.items()}
            for number, row in enumerate(rows)
        )
        return Evaluation(joined(found.scores(), baseline), rows=predictions)

    def probe(self) -> Tensor:
        encoder = self.load()
        tokens = encoder.reader.tokenize(["Is it the same?"], "query") + encoder.reader.tokenize(["Yes"], "document")
        return encoder.encode(tokens) * encoder.width**0.5

    def finish_export(self, folder: Path) -> None:
        finish_encoder_copy(self.folder, folder)

    def card_sections(self) -> list[str]:
        return usage_section(_USAGE)

    def export_file(self, target: Path) -> float | None:
        if target.suffix.lower() != ".onnx":
            return super().export_file(target)
        from stoker.exporting.onnx import write_encoder_onnx

        return write_encoder_onnx(self.load(), {}, target, self.settings.dtype)

    @cached_property
    def _columns(self) -> dict[str, list[str]]:
        """Those that it was trained on."""
        return read_json(self.folder / CONFIG).get("pair_columns") or {}

    def _query_columns(self, sample: Sequence[Record]) -> list[str]:
        keys, own = keys_in(sample), self._columns.get("query")
        if self.settings.query_field:
            return named(sample, self.settings.query_field, "--query-field")
        if own and set(own) <= set(keys) and not matching(ID, own):
            return own
        if len(found := likely_text_columns(sample, QUERY)) != 1:
            raise InputError(f"{sample[0].place}: the fields are {quoted(keys)}. Name the query with --query-field.")
        return found

    def _text_columns(self, sample: Sequence[Record]) -> tuple[Role, list[str]]:
        settings, keys = self.settings, keys_in(sample)
        if settings.query_field and settings.document_field:
            raise InputError("A row gets one vector. Give either --query-field or --document-field.")
        if settings.query_field:
            return "query", named(sample, settings.query_field, "--query-field")
        if settings.document_field:
            return "document", named(sample, settings.document_field, "--document-field")
        roles: tuple[Role, ...] = ("document", "query")
        for role in roles:
            if (own := self._columns.get(role)) and set(own) <= set(keys) and not matching(ID, own):
                return role, own
        found = likely_text_columns(sample, DOCUMENT, QUERY)
        if len(found) != 1:
            raise InputError(
                f"{sample[0].place}: the fields are {quoted(keys)}. "
                "Name the one to embed with --document-field, or with --query-field."
            )
        is_query = matching(QUERY, found) and found != ["prompt"]  # That is where `stoker.predict` puts bare strings.
        return ("query", found) if is_query else ("document", with_title(found, keys))


def _other_cells(corpus: Iterable[Entry], texts: Container[str]) -> dict[str, dict[str, Any]]:
    """The rest of the first row that has each text, without a stored vector."""
    found: dict[str, dict[str, Any]] = {}
    for entry in corpus:
        if entry.text in texts:
            found.setdefault(entry.text, {name: cell for name, cell in entry.others.items() if name != PREDICTION})
    return found


KINDS = (EmbeddingKind,)
