"""Classifying texts: a head is solved for on the frozen encoder, then all is tuned, and the better model is kept."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.data.loader import BatchDataset, BatchIndices, Integers, SeekableLoader
from stoker.data.readers import ReadOptions, some_of
from stoker.model_kind import Evaluation
from stoker.models.encoder.defaults import default_encoder
from stoker.models.encoder.folder import MODULES, load_encoder
from stoker.models.encoder.model import layer_of
from stoker.models.encoder.tokens import without_tokens
from stoker.models.vision.classifier import MULTI_LABEL
from stoker.run.model_folder import model_folder
from stoker.runner.task import Example, ModelSize, Workspace
from stoker.runtime.errors import InputError
from stoker.runtime.files import remove
from stoker.runtime.weights import count_parameters, read_weights, write_weights
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.base import ClassificationTask
from stoker.tasks.classify.features import FeatureExamples, Features, FrozenModel
from stoker.tasks.classify.head import FittedHead, cross_validate, fit_temperature
from stoker.tasks.classify.labels import LabelledSet
from stoker.tasks.classify.scores import AnyScores, for_each_batch, score_logits
from stoker.tasks.classify.suspects import SUSPECTS_FILE, store_suspects, suspects_in
from stoker.tasks.classify.texts.cosine import CosineEncoder
from stoker.tasks.classify.texts.data import (
    Rows,
    TextSet,
    classes_of,
    has_several_labels,
    read_data,
    row_store,
    seen_by,
    with_validation,
)
from stoker.tasks.classify.texts.model import REGRESSION, SINGLE_LABEL, TextClassifier, note_on_length
from stoker.tasks.classify.texts.recipe import HEAD_BOOST, with_plan, with_reading, with_recipe
from stoker.tasks.classify.texts.table import is_pair
from stoker.trainer import Trainer

_TOKENS_AT_ONCE = 2048
_MOST_EPOCHS = 5


class TextTask(ClassificationTask[TextSet]):
    """Where only the head is solved for, no rows are held out: it is fitted to all, and scored by cross-validation."""

    unit = "rows"

    def __init__(self, settings: ClassifySettings, workspace: Workspace) -> None:
        if settings.solves_head and workspace.origin and not workspace.fingerprints:
            raise InputError(
                "That run only fitted a head, so it cannot be forked. To tune, start anew with --no-freeze-backbone."
            )
        read_options = ReadOptions.from_settings(settings)
        self.report = report = read_options.report
        stored = row_store(workspace.data).read() if workspace.is_reopened else None
        settings, rows = (settings, stored) if stored else read_data(settings, read_options)
        settings, classifier = _classifier_for(settings, workspace, rows)
        self.classifier = classifier
        self.encoder = encoder = classifier.encoder
        encoder.freeze_word_embeddings()

        settings, mean_tokens = with_reading(settings, workspace, classifier, rows, report)
        settings = with_plan(settings, workspace, classifier, rows, mean_tokens, report)
        if not (stored or rows.val or settings.val_fraction == 0):
            seen = seen_by(settings.model)
            if seen or settings.val_fraction or not settings.solves_head:
                labelled = LabelledSet(names=[], labels=classifier.labels_of(rows.train), classes=classifier.classes)
                rows = with_validation(rows, labelled.strata(), settings, seen, report)
                settings = settings if rows.val else settings.suggest(val_fraction=0.0)
        self.rows = rows
        train = classifier.text_set(rows.train)
        val, test = (classifier.text_set(part) if part else None for part in (rows.val, rows.test))
        self.is_cross_validated = settings.solves_head and not val and settings.val_fraction != 0
        settings = with_recipe(settings, classifier, train, workspace)
        super().__init__(settings, workspace, train, train if self.is_cross_validated else val, test)
        if train.is_regression:
            self.loss = classifier.loss

        assert encoder.head
        self.head = encoder.head
        self._frozen = FrozenModel(encoder, self.head.linear)
        self._texts_at_once = max(round(_TOKENS_AT_ONCE / mean_tokens), 1)
        self._train_features = self._features_of(train)
        self._val_features = val and self._features_of(val)
        batches: BatchDataset = _TrainingRows(train, self._targets, settings.token_dropout or 0.0)
        if settings.freeze_backbone:
            encoder.requires_grad_(False)
            self.head.requires_grad_(True)
            batches = FeatureExamples(self._train_features, self._targets)
        else:
            self.example_lengths = train.tokens.lengths
            encoder.freeze_layers(settings.frozen_layers or 0)
            trained = count_parameters(weight for weight in encoder.parameters() if weight.requires_grad)
            self.size = ModelSize(trained, 4 * (count_parameters(encoder.parameters()) - trained))
            if (
                settings.frozen_layers
                and encoder.unpadded
                and not (settings.is_sharded or settings.activation_checkpointing)
            ):
                self.int8_passes = "both"
        self.loader = SeekableLoader(batches, settings.batch_size, shuffle=True)

        classes = hashlib.sha256(ascii(train.classes).encode()).hexdigest()[:16]
        self.fingerprints = {"train": train.fingerprint, "class list": classes}
        if self.val:
            self.fingerprints |= {"val": self.val.fingerprint}
        counts = f"{len(train):,} training and {len(val):,} validation rows" if val else f"{len(train):,} rows"
        labels = f"in {len(train.classes):,} classes ({some_of(train.classes)})"
        self.description = (
            f"{counts} of {settings.text_field!r} {'with a number each' if train.is_regression else labels}"
        )
        self.announced = ("model", "freeze_backbone" if settings.freeze_backbone else "num_epochs")
        if settings.frozen_layers:
            self.announced += ("frozen_layers",)
        if self._fits_head and not settings.solves_head:
            self.initial_weights = "fitted"
        self.max_useful_epochs = max(settings.num_epochs, _MOST_EPOCHS)

    def build_model(self) -> nn.Module:
        """The head is fitted here, once the runner has accepted the settings."""
        if self.settings.freeze_backbone or (self._fits_head and not self.workspace.origin):
            self.compute_features(self.encoder)
        if self._fits_head and not (self.workspace.origin or self.settings.dry_run):
            self.head.linear.load_state_dict({"weight": self._fitted.weight, "bias": self._fitted.bias})
            self.head.temperature.copy_(self._fitted.temperature)
        if self.settings.freeze_backbone:
            self._frozen.accept_features(self.head)
        return self.encoder.train()

    def save_config(self, model: nn.Module, folder: Path) -> None:
        self.classifier.save_config(folder)

    def lr_scale(self, parameter_name: str) -> float:
        if "_Head." in parameter_name:
            return self.classifier.config.label_scale * (1 if self.settings.freeze_backbone else HEAD_BOOST)
        return self.settings.layer_decay ** max(self.encoder.config.num_hidden_layers - layer_of(parameter_name), 0)

    def multiply_in_8_bits(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.encoder.multiply_in_8_bits(dtype)

    def score(self, trainer: Trainer) -> AnyScores:
        """This also calibrates the head, so that whatever is saved next has the temperature that suits it."""
        assert self.val
        if self.is_cross_validated:
            return score_logits(self._fitted.out_of_fold, self.val, self.classifier.loss)
        examples: BatchDataset = self.val
        if self.settings.freeze_backbone and self._val_features:
            examples = FeatureExamples(self._val_features, self.val.targets)
        logits = self._logits(trainer, examples)
        # The solved head has its temperature from all the training rows, which are more.
        if trainer.steps_done and not self.settings.solves_head:
            logits *= self.head.temperature.cpu()
            temperature = fit_temperature(logits, torch.from_numpy(self.val.labels), self.classifier.loss)
            self.head.temperature.fill_(temperature)
            logits /= temperature
        return score_logits(logits, self.val, self.classifier.loss)

    def score_saved(self, trainer: Trainer, labelled: TextSet) -> AnyScores:
        if self.is_cross_validated and labelled is self.val:
            return self.score(trainer)
        return score_logits(self._logits(trainer, labelled), labelled, self.classifier.loss)

    def evaluate_saved(self, trainer: Trainer) -> Evaluation:
        evaluation = super().evaluate_saved(trainer)
        notes = list(self.score_notes)
        if self.is_cross_validated:
            notes.insert(0, "Each row was scored by a head that had not seen it. The saved one is fitted to all.")
        if (suspects := self.run_folder / SUSPECTS_FILE).exists():
            notes.append(f"Any rows whose label is probably wrong are listed in {suspects}.")
        self.score_notes = notes
        return evaluation

    def keep_data(self) -> None:
        store = row_store(self.workspace.data)
        if not self.workspace.fingerprints:
            remove(store.path)  # An attempt that saved nothing may have left other rows.
        store.write(self.rows)
        if self._fits_head and not self.workspace.origin:
            self._list_suspects()

    def notes(self, examples_trained_on: int) -> list[str]:
        notes = self.report.lines()
        if self.classifier.config.reads_pairs:
            how = "compared by the cosine of their embeddings" if self.classifier.takes_cosine else "read as a pair"
            notes.append(f"The two texts of a row are {how}.")
        notes += self.classifier.use_elsewhere
        if self.is_cross_validated:
            notes.append("The head is fitted to all rows, and scored by cross-validation.")
        elif not self.settings.freeze_backbone and not self.val and not self.train.is_regression:
            notes.append("Without validation rows, the tuned model's probabilities cannot be calibrated.")
        remedy = "" if self.classifier.config.reads_pairs else " More --windows read them whole."
        return [*notes, *note_on_length(self.train.tokens, self.encoder, remedy), *super().notes(examples_trained_on)]

    def show(self, batch: BatchIndices) -> list[Example]:
        return [
            Example(
                f"{self.train.rows[index].text}\n[[{', '.join(self.train.label_names(index))}]]",
                self.train.names[index],
            )
            for index in batch.indices
        ]

    @property
    def _fits_head(self) -> bool:
        return self.settings.head_first or self.settings.freeze_backbone

    def _targets(self, indices: Integers) -> NDArray[np.float32]:
        return self.train.smoothed(indices, self.settings.smoothing, self.smoothing_shares)

    def _features_of(self, texts: TextSet) -> Features:
        identity = (
            texts.fingerprint,
            self.settings.max_length,
            self.settings.windows,
            self.classifier.config.reads_pairs,
        )
        return self.add_features(
            self._frozen, texts, identity, lambda factor: texts.tokens.by_length(factor * _TOKENS_AT_ONCE)
        )

    @cached_property
    def _fitted(self) -> FittedHead:
        """It is kept with the features, so that all ranks and a resumed run have the same."""
        train = self.train
        described = (self._frozen.fingerprint(), self._train_features.identity, self.settings.balance)
        digest = hashlib.sha256(ascii(described).encode() + train.labels.tobytes()).hexdigest()[:16]
        path = self.workspace.data / f"head-{digest}.safetensors"
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                indices = np.arange(len(train))
                features = self._train_features[indices].to(self.encoder.device)
                arrays = train.smoothed(indices, 0, None), train.targets(indices), train.folds()
                targets, labels, folds = (torch.from_numpy(array).to(features.device) for array in arrays)
                fitted = cross_validate(features, targets, labels, folds, self.head_loss, len(train.classes))
                write_weights({name: value.cpu().contiguous() for name, value in vars(fitted).items()}, path)
        return FittedHead(**{name: value.clone() for name, value in read_weights(path).items()})

    def _logits(self, trainer: Trainer, examples: BatchDataset) -> Tensor:
        """Those of all the examples, on every rank."""
        own: list[tuple[list[int], Tensor]] = []
        batch_size = self.settings.eval_batch_size or self._texts_at_once
        for_each_batch(trainer, examples, batch_size, lambda indices, logits, _: own.append((indices, logits)))
        whole = torch.empty(len(examples), len(self.train.classes))
        for part in trainer.world.gather(own):
            for indices, logits in part:
                whole[indices] = logits
        return whole

    def _list_suspects(self) -> None:
        """Rows that were held out of the user's training file are judged too, by the head on the others."""
        fitted = self._fitted
        judged = [(self.train, fitted.out_of_fold)]
        if self.val and self._val_features and self.val.rows[0].split == self.train.rows[0].split:
            features = self._val_features[np.arange(len(self.val))]
            judged.append((self.val, (features @ fitted.weight.T + fitted.bias) / fitted.temperature))
        # A balanced head would doubt the labels of the common classes.
        offsets = getattr(self.head_loss, "offsets", None)
        shift = 0 if offsets is None else offsets / fitted.temperature
        separator = self.settings.label_separator
        found = [suspect for texts, logits in judged for suspect in suspects_in(texts, logits + shift, separator)]
        store_suspects(self.run_folder, found)


@dataclass(frozen=True)
class _TrainingRows:
    texts: TextSet
    targets: Callable[[Integers], NDArray[np.float32]]
    token_dropout: float

    def __len__(self) -> int:
        return len(self.texts)

    def fetch(self, batch: BatchIndices) -> tuple[Tensor, Tensor]:
        ids = self.texts.tokens.batch(batch.indices)
        if self.token_dropout:
            ids = without_tokens(ids, torch.from_numpy(batch.uniform(ids.shape[1]) < self.token_dropout))
        return ids, torch.from_numpy(self.targets(batch.indices))


def _classifier_for(
    settings: ClassifySettings, workspace: Workspace, rows: Rows
) -> tuple[ClassifySettings, TextClassifier]:
    """A run that resumes or forks takes its model from the checkpoint, so it needs no base model."""
    if not settings.is_given("model"):
        settings = settings.suggest(
            model=default_encoder([row.text for row in rows.train], workspace.device, "classify")
        )
    elif settings.model == "convnet":
        raise InputError("convnet is for images, and the data is read as texts. Leave out --model, or name an encoder.")
    if settings.dropout:
        raise InputError("Text encoders are tuned without dropout. Leave out --dropout, or give --token-dropout.")
    folder = model_folder(workspace.origin or settings.model)
    labelled = [*rows.train, *rows.val]
    is_regression = bool(settings.regression)
    classes = (settings.label_field or "",) if is_regression else classes_of(rows.train)
    if workspace.origin:
        classifier = TextClassifier.load(folder)
        if classes != classifier.classes and not is_regression:
            raise InputError(
                f"The data gives the classes {some_of(classes)}, and the run began with others. To branch off from its "
                f"weights under a new head, give --model {workspace.origin} and a new --output-dir."
            )
        return settings, classifier

    columns = (settings.text_field or "").split(",") if len(labelled[0].parts) > 1 else ()
    reads_pairs = is_pair(columns, labelled, is_regression=is_regression)
    encoder = load_encoder(folder)
    if reads_pairs and is_regression and (folder / MODULES).exists():
        encoder = CosineEncoder(encoder)
    else:
        encoder.add_head(len(classes))
    classifier = TextClassifier(encoder)
    classifier.describe(
        classes,
        REGRESSION if is_regression else MULTI_LABEL if has_several_labels(labelled) else SINGLE_LABEL,
        text_field=settings.text_field,
        label_field=settings.label_field,
        label_separator=settings.label_separator,
        reads_pairs=reads_pairs,
        label_scale=float(np.std([float(row.labels[0]) for row in labelled])) if is_regression else 1.0,
    )
    return settings, classifier
