"""Classifying images: labelled images, their augmentation, and a classifier for them."""

import base64
import io
from collections.abc import Sequence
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
from stoker.models.vision.batch_norm import allow_any_layout, allow_single_images
from stoker.models.vision.convnet import ConvNet
from stoker.run.writers import TensorboardWriter
from stoker.runner.task import Example, Workspace, fingerprint_with_heads
from stoker.runtime.errors import InputError
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.base import ClassificationTask
from stoker.tasks.classify.features import FeatureExamples, FrozenModel
from stoker.tasks.classify.head import HeadSolver
from stoker.tasks.classify.images.batches import Augmentation, EvaluationExamples, TrainingExamples
from stoker.tasks.classify.images.data import load_data
from stoker.tasks.classify.images.dataset import ImageSet
from stoker.tasks.classify.images.files import BrokenImageError, decode_image, read_bytes
from stoker.tasks.classify.images.model import keep_origin
from stoker.tasks.classify.images.recipe import with_recipe
from stoker.tasks.classify.scores import (
    AnyScores,
    score_examples,
)
from stoker.trainer import Trainer

_THUMBNAIL_EDGE = 224
_LOSSLESS_EDGE = 64  # JPEG's blocks would show where so few pixels are enlarged.
_STEM_PIXELS = 500 * 32 * 32  # Enough to estimate how the pixels of a patch vary together.
_LARGEST_CLOSING_BATCH = 32  # A batch that was picked for features would take gigabytes as pixels.
_MOST_EPOCHS_TO_TUNE = 15
_MOST_EPOCHS = 100
_SWITCHES = ("freeze_backbone", "head_first", "crop", "flip")


class ImageTask(ClassificationTask[ImageSet]):
    """An image classifier, from scratch or on a pretrained backbone."""

    unit = "images"

    def __init__(self, settings: ClassifySettings, workspace: Workspace) -> None:
        settings, classifier, self.data = load_data(settings, workspace)
        splits = self.data.splits
        self.classifier = classifier
        settings = with_recipe(settings, classifier, splits, workspace.ranks)
        super().__init__(settings, workspace, *splits)
        self.images = images = self.train

        augmentation = Augmentation(settings.crop, settings.flip, settings.mixup, settings.cutmix, settings.smoothing)
        self.training = TrainingExamples(images, classifier.preprocessing, augmentation, self.smoothing_shares)
        if augmentation.mixes:
            self.metrics = None
        self._frozen, self._head_to_fit = self._ready_model()
        self.loader = SeekableLoader(self._batches(self.training), settings.batch_size, shuffle=True)

        if self.val:
            self._val_batches = self._batches(EvaluationExamples(self.val, classifier.preprocessing))

        averaging = WeightAveraging(settings.ema_decay) if settings.ema else None
        curves = EpochCurves(self.run_folder, settings.logging_steps) if "tensorboard" in settings.log_to else None
        self.callbacks = [*self.callbacks, *filter(None, (averaging, curves))]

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
            self.compute_features(model)
        elif self._head_to_fit:
            examples = self._with_features(self._head_to_fit, replace(self.training, augmentation=Augmentation()))
            self.compute_features(model)
            head = self._head_to_fit.head
            features, targets = (part.to(head.weight.device) for part in examples.whole())
            head.load_state_dict(HeadSolver(features, self.head_loss, head.out_features).fit(targets).weights())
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

    def notes(self, examples_trained_on: int) -> list[str]:
        return [*self.data.notes, *super().notes(examples_trained_on)]

    def score(self, trainer: Trainer) -> AnyScores:
        assert self.val
        return score_examples(trainer, self._val_batches, self.val, self._eval_batch_size)

    def score_saved(self, trainer: Trainer, labelled: ImageSet) -> AnyScores:
        """From the pixels, also where training took features."""
        examples = EvaluationExamples(labelled, self.classifier.preprocessing)
        return score_examples(trainer, examples, labelled, min(self._eval_batch_size, _LARGEST_CLOSING_BATCH))

    def illustrate(self, indices: Sequence[int]) -> list[dict[str, str]]:
        assert self.val
        thumbnails = _thumbnails(self.val, indices)
        return [{"thumbnail": thumbnails[index]} for index in indices]

    def keep_data(self) -> None:
        if not self.data.is_stored:
            self.data.save(self.workspace.data)
            keep_origin(self.classifier, self.workspace.data)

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
        features = self.add_features(frozen, plain, (plain.preprocessing, plain.images.fingerprint()))
        return FeatureExamples(features, examples.targets)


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
