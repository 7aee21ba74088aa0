"""An encoder with a head, and what its config.json says of its inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.data.readers import join_texts
from stoker.models.encoder.folder import describe_encoder, load_encoder
from stoker.models.encoder.model import Encoder
from stoker.models.encoder.tokens import Tokens
from stoker.models.vision.classifier import MULTI_LABEL
from stoker.tasks.classify.labels import LabelledText, label_array
from stoker.tasks.classify.scores import ClassLoss, Loss, NumberLoss
from stoker.tasks.classify.texts.cosine import COSINE_FILE, CosineEncoder, PairTokens
from stoker.tasks.classify.texts.data import TextSet

# transformers' other values of `problem_type`.
SINGLE_LABEL = "single_label_classification"
REGRESSION = "regression"


@dataclass(frozen=True)
class TextClassifier:
    """The keys of the encoder's config that it reads are those that `describe` sets."""

    encoder: Encoder

    @classmethod
    def load(cls, folder: Path) -> Self:
        encoder = load_encoder(folder)
        return cls(CosineEncoder(encoder).load_line(folder) if (folder / COSINE_FILE).exists() else encoder)

    def save_config(self, folder: Path) -> None:
        describe_encoder(self.encoder, folder)
        if isinstance(self.encoder, CosineEncoder):
            self.encoder.save_line(folder)

    def describe(
        self,
        classes: Sequence[str],
        problem_type: str,
        *,
        text_field: str | None,
        label_field: str | None,
        label_separator: str | None,
        reads_pairs: bool,
        label_scale: float,
    ) -> None:
        self.config.id2label = dict(enumerate(classes))
        self.config.label2id = {name: number for number, name in enumerate(classes)}
        self.config.update({"problem_type": problem_type, "text_field": text_field, "label_field": label_field})
        self.config.update({"label_separator": label_separator, "reads_pairs": reads_pairs, "label_scale": label_scale})

    @property
    def config(self) -> Any:
        return self.encoder.config

    @property
    def classes(self) -> tuple[str, ...]:
        """For a regression, the name of its column."""
        return tuple(self.config.id2label[number] for number in range(len(self.config.id2label)))

    @property
    def multi_label(self) -> bool:
        return self.config.problem_type == MULTI_LABEL

    @property
    def is_regression(self) -> bool:
        return self.config.problem_type == REGRESSION

    @property
    def takes_cosine(self) -> bool:
        return isinstance(self.encoder, CosineEncoder)

    @property
    def use_elsewhere(self) -> list[str]:
        """How to get this model's answer outside stoker, where `encode` alone does not give it."""
        if self.takes_cosine:
            return [
                "In sentence-transformers and ONNX, embed each text of a pair alone: the number is "
                f"slope * cosine + intercept, with those two from {COSINE_FILE} or the ONNX metadata."
            ]
        if (reader := self.encoder.reader).windows > 1:
            return [
                f"sentence-transformers and ONNX read only a text's first {reader.max_length:,} tokens. For longer "
                "texts use `stoker predict` or `stoker serve`, or train with --windows 1 to get the same in all."
            ]
        return []

    @property
    def loss(self) -> Loss:
        return NumberLoss(self.config.label_scale) if self.is_regression else ClassLoss(self.multi_label)

    def tokenize(self, rows: Sequence[Sequence[str]]) -> Tokens:
        """Each row is the text of each of its columns. A pair that comes as one text has a blank line in it."""
        reader = self.encoder.reader
        if not self.config.reads_pairs:
            return reader.tokenize(list(map(join_texts, rows)))
        pairs = [(row[0], row[1]) if len(row) == 2 else join_texts(row).partition("\n\n")[::2] for row in rows]
        return PairTokens.of(reader, pairs) if self.takes_cosine else reader.tokenize_pairs(pairs)

    def labels_of(self, rows: Sequence[LabelledText]) -> NDArray[Any]:
        if self.is_regression:
            return np.array([float(row.labels[0]) for row in rows])
        return label_array([row.labels for row in rows], self.classes, self.multi_label)

    def text_set(self, rows: Sequence[LabelledText]) -> TextSet:
        names = [row.place for row in rows]
        tokens = self.tokenize([row.parts for row in rows])
        return TextSet(names=names, labels=self.labels_of(rows), classes=self.classes, rows=rows, tokens=tokens)


def note_on_length(tokens: Tokens, encoder: Encoder, remedy: str = "") -> list[str]:
    """What was too long to be read, if anything was."""
    if not (cut := np.count_nonzero(tokens.dropped)):
        return []
    share = tokens.dropped.sum() / (tokens.dropped.sum() + tokens.lengths.sum())
    length = encoder.reader.max_length * encoder.reader.windows
    return [
        f"{cut:,} of {len(tokens):,} texts are cut at {length:,} tokens, which loses {share:.1%} of all tokens.{remedy}"
    ]
