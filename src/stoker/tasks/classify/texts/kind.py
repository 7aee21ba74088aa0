"""A text classifier: it labels the rows of a table, and loads in sentence-transformers and as ONNX."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.data.readers import (
    VAL,
    ReadOptions,
    Record,
    TextField,
    find_field,
    find_held_out,
    peek_rows,
    read_records,
    shown_path,
)
from stoker.data.rows import MOST_CHARACTERS
from stoker.exporting.card import names_section, usage_section
from stoker.exporting.onnx import write_encoder_onnx
from stoker.model_kind import Evaluation, ModelKind, refuse_to_overwrite
from stoker.models.encoder.folder import ENCODER_FILES, MODULES, finish_encoder_copy, load_encoder
from stoker.models.encoder.tokens import Tokens
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.tasks.classify.answers import answers_of, in_cells
from stoker.tasks.classify.scores import evaluation_of, score_logits
from stoker.tasks.classify.texts.cosine import COSINE_FILE, CosineEncoder
from stoker.tasks.classify.texts.data import of_classes
from stoker.tasks.classify.texts.model import TextClassifier, note_on_length
from stoker.tasks.classify.texts.table import find_columns, looking_for_texts, open_tables, read_rows, with_numbers

_ROWS_AT_ONCE = 4096
_PROBES = (("Where is my new card?", "It has not come."), ("Thank you!", "That helped a lot."))
_PROGRAM = """\
import json
from pathlib import Path

from sentence_transformers import SentenceTransformer

logits = SentenceTransformer(".").encode([{example}], convert_to_tensor=True)
names = json.loads(Path("config.json").read_bytes())["id2label"]
for index, value in enumerate(logits[0]{activation}.tolist()):
    print(names[str(index)], round(value, 4))"""

_COSINE_PROGRAM = """\
import json
from pathlib import Path

from sentence_transformers import SentenceTransformer

first, second = SentenceTransformer(".").encode({example})
line = json.loads(Path("cosine_head.json").read_bytes())
print(line["slope"] * (first @ second) + line["intercept"])"""


class TextClassifierKind(ModelKind):
    noun = "a text classifier"
    own_files = (*ENCODER_FILES, COSINE_FILE)
    runs_in_int8 = True
    pipeline_tag = "text-classification"

    @classmethod
    def claims(cls, folder: Path, settings: Any) -> bool:
        has_head = (folder / MODULES).is_file() and b'_Head"' in (folder / MODULES).read_bytes()
        return has_head or (folder / COSINE_FILE).is_file()

    @cached_property
    def classifier(self) -> TextClassifier:
        classifier = TextClassifier.load(self.folder)
        if self.is_in_int8:
            classifier.encoder.requires_grad_(False).multiply_in_8_bits(self.dtype)
        return classifier

    def load(self) -> nn.Module:
        return self.classifier.encoder

    def classify(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """A "label" for each text, and for classes its "probability". A blank text gets None, as in `predict`."""
        answers = self._answers(self._logits(self.classifier.tokenize([(text,) for text in texts])))
        return [answer if text.strip() else dict.fromkeys(answer) for text, answer in zip(texts, answers, strict=True)]

    def predict(self) -> Iterator[dict[str, Any]]:
        """The files are read twice, so that a bad row stops the command before it has printed any."""
        settings, classifier = self.settings, self.classifier
        added = ("prediction",) if classifier.is_regression else ("prediction", "probability")
        if classifier.is_regression and settings.min_probability is not None:
            raise self._unable("predicts a number, and has no probability. Leave out --min-probability.")
        read_options = replace(self._read_options(), include=["*"])  # Every row is answered, whatever its split.
        files = find_held_out(settings.inputs, read_options)
        sample, records = peek_rows(read_records(files, read_options))
        if not sample:
            raise InputError(f"{shown_path(settings.inputs[0])} has no rows. Give some below its header.")
        texts = TextField(self._with_text_field(read_options, sample[0]).quietly())
        columns: dict[str, Any] = {}
        count = 0
        for record in texts.looking_ahead(records):
            texts.read_parts(record)
            columns |= record.fields
            count += 1
        refuse_to_overwrite(columns, sample[0].path, added)

        blank = dict.fromkeys([*columns, *added])
        cut = unsure = 0
        with console.progress("Predicting", count) as advance:
            for chunk in _chunks(texts.looking_ahead(read_records(files, read_options.quietly())), texts):
                tokens = classifier.tokenize([parts for _, parts in chunk if parts])
                cut += int((tokens.dropped > 0).sum())
                answers = iter(self._answers(self._logits(tokens, advance), settings.min_probability))
                for record, parts in chunk:
                    cells = in_cells(next(answers), classifier.config.label_separator) if parts else ()
                    unsure += not all(cells[:1])
                    yield blank | record.fields | dict(zip(added, cells, strict=False))
        if cut:
            console.say(f"{cut:,} of {count:,} texts were longer than the model reads, and were cut.")
        if settings.min_probability:
            console.say(f"{unsure:,} of {count:,} rows are below --min-probability, and have an empty prediction.")

    def evaluate(self) -> Evaluation:
        """Score the model on the data's test split, else on its validation split, else on all of it."""
        settings, classifier = self.settings, self.classifier
        config = classifier.config
        read_options = self._read_options()
        if not (tables := open_tables(find_held_out(settings.data, read_options), read_options)):
            raise InputError(f"{shown_path(settings.data[0])} has no rows. Give some below its header.")
        records = tables[0][1]
        read_options = self._with_text_field(read_options, records[0])
        label_field = settings.label_field or (config.label_field if _has(records[0], config.label_field) else None)
        separator = config.label_separator if settings.label_separator is None else settings.label_separator
        columns = find_columns(records, read_options, label_field, separator)
        rows = read_rows(tables, columns, VAL, read_options)
        if classifier.is_regression:
            rows = with_numbers(rows, read_options)
        else:
            rows = of_classes(rows, classifier.classes, classifier.multi_label, "the model", read_options)
        read_options.report.say()
        if not rows:
            raise InputError(
                f"No row of {shown_path(settings.data[0])} has both a text and a label. Check its columns."
            )

        texts = classifier.text_set(rows)
        for note in note_on_length(texts.tokens, classifier.encoder):
            console.say(note)
        with console.progress("Scoring", len(texts)) as advance:
            evaluation = evaluation_of(score_logits(self._logits(texts.tokens, advance), texts, classifier.loss), texts)
        fields = {record.place: record.fields for _, own in tables for record in own}
        return evaluation._replace(
            rows=(_beside(fields[row["source"]], row, separator) for row in evaluation.rows or ())
        )

    def probe(self) -> Tensor:
        return self.classifier.encoder.encode(self.classifier.tokenize(_PROBES))

    def card_sections(self) -> list[str]:
        classifier = self.classifier
        example = json.dumps(_PROBES[0] if classifier.config.reads_pairs else _PROBES[0][0])
        activation = {"softmax": ".softmax(0)", "sigmoid": ".sigmoid()", "none": ""}[self._activation]
        names = names_section("Predicts" if classifier.is_regression else "Classes", classifier.classes)
        program = _COSINE_PROGRAM if classifier.takes_cosine else _PROGRAM
        return [
            *names,
            *usage_section(program.format(example=example, activation=activation)),
            *classifier.use_elsewhere,
        ]

    def finish_export(self, folder: Path) -> None:
        finish_encoder_copy(self.folder, folder)

    def export_file(self, target: Path) -> float:
        if target.suffix.lower() != ".onnx":
            raise self._unable("llama.cpp does not run. Export a FILE.onnx.")
        classifier = self.classifier
        metadata = {"classes": json.dumps(classifier.classes, ensure_ascii=False), "activation": self._activation}
        if isinstance(classifier.encoder, CosineEncoder):
            metadata |= {name: repr(value) for name, value in classifier.encoder.line().items()}
            return write_encoder_onnx(load_encoder(self.folder), metadata, target, self.settings.dtype)
        pairs = classifier.config.reads_pairs
        return write_encoder_onnx(classifier.encoder, metadata, target, self.settings.dtype, pairs=pairs)

    @property
    def _activation(self) -> str:
        return "none" if self.classifier.is_regression else "sigmoid" if self.classifier.multi_label else "softmax"

    def _read_options(self) -> ReadOptions:
        """With the model's columns among those that a header is known by."""
        read_options = looking_for_texts(ReadOptions.from_settings(self.settings))
        return replace(read_options, columns=[*read_options.columns, *self.classifier.config.text_field.split(",")])

    def _with_text_field(self, read_options: ReadOptions, first: Record) -> ReadOptions:
        """The model's own columns. One that is missing may go by another name, but none of several is done without."""
        own = self.classifier.config.text_field
        is_needed = "," in own and len(first.fields) > 1
        if read_options.text_field or not (is_needed or _has(first, own)):
            return read_options
        return replace(read_options, text_field=own)

    def _logits(self, tokens: Tokens, advance: Callable[[float], Any] | None = None) -> Tensor:
        with torch.inference_mode(), self.autocast():
            return self.classifier.encoder.to(self.device).encode(tokens, on_batch=advance)

    def _answers(self, logits: Tensor, min_probability: float | None = None) -> list[dict[str, Any]]:
        classifier = self.classifier
        if classifier.is_regression:
            return [{"label": float(f"{number:.6g}")} for number in logits[:, 0].tolist()]
        return answers_of(logits, classifier.classes, classifier.multi_label, min_probability)


def _has(record: Record, field: str) -> bool:
    """Whether the row has this column, or each of several."""
    return bool(find_field(record, field)) or all(find_field(record, name.strip()) for name in field.split(","))


def _chunks(records: Iterable[Record], texts: TextField) -> Iterator[list[tuple[Record, tuple[str, ...] | None]]]:
    """Some thousand rows at a time, or fewer long ones, each with its texts. A blank row has none."""
    chunk: list[tuple[Record, tuple[str, ...] | None]] = []
    size = 0
    for record in records:
        parts = tuple(part[:MOST_CHARACTERS] for part in texts.read_parts(record) or ())
        chunk.append((record, parts if any(map(str.strip, parts)) else None))
        size += sum(map(len, parts))
        if len(chunk) == _ROWS_AT_ONCE or size > MOST_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _beside(fields: dict[str, Any], row: Mapping[str, Any], separator: str | None) -> dict[str, Any]:
    """The user's own columns, then the prediction and its scores."""
    if isinstance(row["prediction"], list):
        row = {**row, "prediction": (separator or ";").join(row["prediction"])}
    return fields | {name: value for name, value in row.items() if name not in ("source", "text", "label")}
