"""The classification task: labelled images, their augmentation, and a classifier for them."""

import base64
import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor, nn

from stoker.backends.base import checkpoint_weights
from stoker.callbacks.averaging import WeightAveraging
from stoker.callbacks.base import Callback, Logs
from stoker.data.loader import BatchDataset, BatchIndices, SeekableLoader
from stoker.data.readers import some_of
from stoker.model_kind import ModelKind
from stoker.models.vision.batch_norm import allow_any_layout, allow_single_images
from stoker.models.vision.convnet import ConvNet
from stoker.run.writers import TensorboardWriter
from stoker.runner.task import Example, MonitoredMetric, Task, Workspace, fingerprint_with_heads
from stoker.runtime import console
from stoker.runtime.device import choose_precision
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file, without_nan
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.data import load_data
from stoker.tasks.classify.features import FeatureExamples, Features, FrozenModel, drop_unfinished, fit_head
from stoker.tasks.classify.images.batches import Augmentation, EvaluationExamples, TrainingExamples
from stoker.tasks.classify.images.dataset import ImageSet, Splits
from stoker.tasks.classify.images.files import BrokenImageError, decode_image, read_bytes
from stoker.tasks.classify.model import keep_origin
from stoker.tasks.classify.recipe import with_recipe
from stoker.tasks.classify.scores import (
    ClassLoss,
    MultiLabelScores,
    Scores,
    accuracy,
    baseline_line,
    details_of,
    score_examples,
)
from stoker.trainer import Trainer

CLASSIFICATION_FILE = "classification.json"
CLASSIFICATION_FORMAT = 1

_THUMBNAIL_EDGE = 224
_LOSSLESS_EDGE = 64  # JPEG's blocks would show where so few pixels are enlarged.
_STEM_PIXELS = 500 * 32 * 32  # Enough to estimate how the pixels of a patch vary together.
_LARGEST_CLOSING_BATCH = 32  # A batch that was picked for features would take gigabytes as pixels.
_MOST_EPOCHS_TO_TUNE = 15
_MOST_EPOCHS = 100
_SWITCHES = ("freeze_backbone", "head_first", "crop", "flip")


class ClassifyTask(Task[ClassifySettings]):
    """An image classifier, from scratch or on a pretrained backbone."""

    count = "examples"
    unit = "images"

    def __init__(self, settings: ClassifySettings, workspace: Workspace) -> None:
        settings, classifier, self.data = load_data(settings, workspace)
        train, self.val, self.test = splits = self.data.splits
        self.workspace = workspace
        self.classifier = classifier
        self.settings = settings = with_recipe(settings, classifier, splits, workspace.ranks)
        self.images = images = train.with_random_labels(settings.random_labels, settings.seed)
        self.loss = self.class_loss = ClassLoss.for_training(images, balance=bool(settings.balance))

        augmentation = Augmentation(settings.crop, settings.flip, settings.mixup, settings.cutmix, settings.smoothing)
        # Evenly spread smoothing would give a rare class more weight than its own images do, and more so if balanced.
        shares = images.class_sizes() / len(images) if settings.balance else None
        self.training = TrainingExamples(images, classifier.preprocessing, augmentation, shares)
        self.metrics = None if augmentation.mixes or classifier.multi_label else {"acc1": accuracy}
        self._features: list[Features] = []
        self._frozen, self._head_to_fit = self._ready_model()
        self.loader = SeekableLoader(self._batches(self.training), settings.batch_size, shuffle=True)

        if self.val:
            self._val_batches = self._batches(EvaluationExamples(self.val, classifier.preprocessing))
            self.validation_size = len(self.val)
        self._last_evaluation: tuple[int, Scores | MultiLabelScores] | None = None
        metric = "f1" if classifier.multi_label else "balanced_acc" if settings.balance else "acc1"
        self.monitored = MonitoredMetric(metric, "max", settings.later_wins_ties)

        self.run_folder = Path(settings.output_dir).expanduser()
        averaging = WeightAveraging(settings.ema_decay) if settings.ema else None
        curves = EpochCurves(self.run_folder, settings.logging_steps) if "tensorboard" in settings.log_to else None
        self.callbacks = [callback for callback in (KeepData(self._keep_data), averaging, curves) if callback]

        self.fingerprints = self.data.fingerprints()
        self.description = (
            f"{len(images):,} training and {len(self.val or ()):,} validation images "
            f"in {len(images.classes):,} classes ({some_of(images.classes)})"
        )
        switches = [name for name in _SWITCHES if settings.is_picked(name)]
        self.announced = ("n_layer", "n_head", "n_embd", "model", "input_size", *switches, "weight_decay")
        if classifier.loaded:
            self.initial_weights = "fitted" if settings.head_first else "pretrained"
        self.max_useful_epochs = (
            _MOST_EPOCHS_TO_TUNE if classifier.loaded and not settings.freeze_backbone else _MOST_EPOCHS
        )

    def build_model(self) -> nn.Module:
        """Features are computed here, once the runner has accepted the settings."""
        model = self.classifier.model
        if self._frozen:
            if self.workspace.origin:  # A fork may freeze a backbone that its parent has tuned.
                model.load_state_dict(checkpoint_weights(self.workspace.origin))
            self._frozen.accept_features()
            self._compute_features()
        elif self._head_to_fit:
            examples = self._with_features(self._head_to_fit, replace(self.training, augmentation=Augmentation()))
            self._compute_features()
            fit_head(self._head_to_fit.head, examples, self.class_loss)
        self._lr_scale = self.classifier.lr_scale(self.settings.layer_decay)
        return model.train()

    def save_config(self, model: nn.Module, folder: Path) -> None:
        self.classifier.describe(folder)

    def model_fingerprint(self, model: nn.Module) -> str:
        return fingerprint_with_heads(model, self.settings.n_head)

    def lr_scale(self, parameter_name: str) -> float:
        return self._lr_scale(parameter_name)

    @property
    def mixes_examples(self) -> bool:
        return self.training.augmentation.mixes

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        assert self.val
        scores = score_examples(trainer, self._val_batches, self.val, self._eval_batch_size)
        self._last_evaluation = trainer.steps_done, scores
        return scores.means(len(self.val.classes))

    def evaluate_saved(self, saved: ModelKind) -> dict[str, float]:
        return self._score_saved(saved, self.val)

    def evaluate_test(self, saved: ModelKind) -> dict[str, float]:
        return self._score_saved(saved, self.test)

    def on_new_best(self) -> None:
        """Keep the figures of each class and the worst mistakes, for the report."""
        if not self.val or not self._last_evaluation:
            return
        step, scores = self._last_evaluation
        details = {"format_version": CLASSIFICATION_FORMAT, "step": step, **details_of(scores, self.val)}
        thumbnails = _thumbnails(self.val, [mistake.example for mistake in scores.mistakes])
        for described, mistake in zip(details["mistakes"], scores.mistakes, strict=True):
            described["thumbnail"] = thumbnails[mistake.example]
            if (path := Path(described["source"])).is_absolute():  # Reports are passed on.
                described["source"] = f"{path.parent.name}/{path.name}"
        with atomic_file(self.run_folder / CLASSIFICATION_FILE) as temporary:
            temporary.write_text(json.dumps(without_nan(details)), encoding="utf-8")

    def notes(self, examples_trained_on: int) -> list[str]:
        return [*self.data.notes, *_notes_on_classes(self.settings, self.data.splits)]

    def show(self, batch: BatchIndices) -> list[Example]:
        return [Example(", ".join(self.images.label_names(index)), self.images.names[index]) for index in batch.indices]

    @property
    def _eval_batch_size(self) -> int:
        return self.settings.eval_batch_size or self.settings.batch_size

    def _ready_model(self) -> tuple[FrozenModel | None, FrozenModel | None]:
        """Returns the model if it trains on features throughout, and the model if only its first head does."""
        settings, classifier, model = self.settings, self.classifier, self.classifier.model
        plain = EvaluationExamples(self.images, classifier.preprocessing)
        allow_single_images(model)
        allow_any_layout(model)
        if isinstance(model, ConvNet) and not classifier.loaded:
            model.fit_stem(_sample(plain, max(_STEM_PIXELS // classifier.preprocessing.size**2, 16)))
        if settings.head_first and not self.workspace.origin:
            head_to_fit = FrozenModel.under_new_head(model, classifier.new_weights, _sample(plain, 2))
            if head_to_fit is None or settings.freeze_backbone:
                raise InputError(
                    "--head-first is for tuning a pretrained model whose only new part is a linear head. Leave it out."
                )
            return None, head_to_fit
        if settings.freeze_backbone:
            classifier.freeze_backbone()
            return None if settings.augments else FrozenModel.of(model, _sample(plain, 2)), None
        return None, None

    def _batches(self, examples: TrainingExamples | EvaluationExamples) -> BatchDataset:
        """Features stand in for pixels where that changes nothing."""
        return self._with_features(self._frozen, examples) if self._frozen else examples

    def _with_features(self, frozen: FrozenModel, examples: TrainingExamples | EvaluationExamples) -> FeatureExamples:
        plain = EvaluationExamples(examples.images, examples.preprocessing)
        precision = choose_precision(self.settings.precision, self.workspace.device)
        self._features.append(Features(frozen, plain, (plain.preprocessing, plain.images.fingerprint()), precision))
        return FeatureExamples(self._features[-1], examples.targets)

    def _compute_features(self) -> None:
        self.classifier.model.to(self.workspace.device)
        if self.settings.dry_run:
            seconds = sum(features.sample() for features in self._features)
            console.say(
                f"Before the first update, the backbone sees each image once: about {console.duration(seconds)}."
            )
            return
        if not self.workspace.origin:  # This takes long, so wrong classes should show before it.
            console.say(f"Computing features for {self.description}.")
        for features in self._features:
            features.load(self.workspace.data)
        drop_unfinished(self.workspace.data)

    def _score_saved(self, saved: ModelKind, images: ImageSet | None) -> dict[str, float]:
        """From the pixels, also where training took features."""
        if not images:
            return {}
        trainer = saved.trainer(saved.load(), self.loss, self.count)
        examples = EvaluationExamples(images, self.classifier.preprocessing)
        scores = score_examples(trainer, examples, images, min(self._eval_batch_size, _LARGEST_CLOSING_BATCH))
        return scores.means(len(images.classes)) | {"count": len(images)}

    def _keep_data(self) -> None:
        if not self.data.is_stored:
            self.data.save(self.workspace.data)
            keep_origin(self.classifier, self.workspace.data)


class KeepData(Callback):
    """Stores what the run needs to go on without the user's files and its base model, once it has really begun."""

    def __init__(self, keep: Callable[[], None]) -> None:
        self.keep = keep

    def on_train_begin(self, logs: Logs) -> None:
        self.trainer.world.on_main(self.keep)


class EpochCurves(Callback):
    """Writes `loss` and `lr` against thousandths of an epoch, so that curves line up across batch sizes."""

    def __init__(self, run_folder: Path, logging_steps: int) -> None:
        self.folder = run_folder / "logs" / "by_epoch"  # TensorBoard follows one growing file in each folder.
        self.logging_steps = logging_steps

    def on_train_begin(self, logs: Logs) -> None:
        writer = TensorboardWriter(self.folder, series="epochs")
        self.writer = self.trainer.fit_recorder.add(writer, position=self._place, in_run_folder=True)

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        step = self.trainer.steps_done
        is_new_place = self._place(step) > self._place(step - self.logging_steps)
        is_due = (step % self.logging_steps == 0 and is_new_place) or step == self.trainer.total_steps
        if is_due:
            self.writer.write_events([(tag, logs[tag], self._place(step)) for tag in ("loss", "lr") if tag in logs])

    def _place(self, step: int) -> int:
        return 1000 * step // (self.trainer.steps_per_epoch or 1)


def _notes_on_classes(settings: ClassifySettings, splits: Splits) -> list[str]:
    notes = []
    if settings.balance:
        sizes = sorted(zip(splits.train.class_sizes().tolist(), splits.train.classes, strict=True))
        score = "F1" if splits.train.multi_label else "balanced accuracy"
        notes.append(
            f"Classes have from {sizes[0][0]:,} ({sizes[0][1]}) to {sizes[-1][0]:,} ({sizes[-1][1]}) training images. "
            f"Training makes up for that, and {score} picks the best model; --no-balance turns it off."
        )
    if splits.val and not splits.val.multi_label:
        notes.append(baseline_line(splits.val))
    return notes


def _sample(examples: EvaluationExamples, count: int) -> Tensor:
    count = min(len(examples), count)
    indices = np.arange(count) * len(examples) // count
    return examples.fetch(BatchIndices(indices, indices))[0]


def _thumbnails(images: ImageSet, indices: Sequence[int]) -> dict[int, str]:
    """From the files where they are at hand, since a small model's copies are too small to judge."""
    thumbnails = {}
    for index in sorted(indices, key=lambda index: images.rows[index]):  # An archive is quick only in its own order.
        image = Image.fromarray(images.pixels(index))
        if max(image.size) < _THUMBNAIL_EDGE and (file := images.originals.get(images.rows[index])):
            with suppress(BrokenImageError):
                image = decode_image(read_bytes(file), _THUMBNAIL_EDGE)
        image.thumbnail((_THUMBNAIL_EDGE, _THUMBNAIL_EDGE))
        image.info = {}
        encoded = io.BytesIO()
        image.save(encoded, "PNG" if max(image.size) <= _LOSSLESS_EDGE else "JPEG", quality=80)
        thumbnails[index] = base64.b64encode(encoded.getvalue()).decode()
    return thumbnails
