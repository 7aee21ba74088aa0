"""The classification task: labelled images, their augmentation, and a classifier for them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from stoker.backends.base import checkpoint_weights
from stoker.callbacks.averaging import WeightAveraging
from stoker.callbacks.base import Callback, Logs
from stoker.data.loader import BatchDataset, BatchIndices, SeekableLoader
from stoker.data.readers import some_of
from stoker.model_kind import ModelKind
from stoker.models.vision.batch_norm import allow_any_layout, allow_single_images
from stoker.models.vision.classifier import Classifier
from stoker.models.vision.convnet import ConvNet
from stoker.models.vision.frozen import FrozenModel
from stoker.run.writers import TensorboardWriter
from stoker.runner.task import Example, MonitoredMetric, Task, Workspace, fingerprint_with_heads
from stoker.runtime import console
from stoker.runtime.device import choose_precision
from stoker.runtime.errors import InputError
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.data import fingerprints, prepare
from stoker.tasks.classify.evaluation import Validator, baseline_line
from stoker.tasks.classify.features import FeatureExamples, Features, fit_head
from stoker.tasks.classify.images.augmentation import Augmentation
from stoker.tasks.classify.images.examples import EvaluationExamples, TrainingExamples
from stoker.tasks.classify.images.stored import ImageSets
from stoker.tasks.classify.losses import ClassLoss, accuracy
from stoker.tasks.classify.recipe import with_recipe
from stoker.tasks.classify.scores import score_images
from stoker.trainer import Trainer

_STEM_PIXELS = 500 * 32 * 32  # Enough to estimate how the pixels of a patch vary together.
_MOST_EPOCHS_TO_TUNE = 15
_MOST_EPOCHS = 100
_SWITCHES = ("freeze_backbone", "head_first", "crop", "flip")


class ClassifyTask(Task[ClassifySettings]):
    """An image classifier, from scratch or on a pretrained backbone."""

    count = "examples"
    unit = "images"

    def __init__(self, settings: ClassifySettings, workspace: Workspace) -> None:
        prepared = prepare(settings, workspace)
        self.classifier = classifier = prepared.classifier
        self.sets = sets = prepared.sets
        self.settings = settings = with_recipe(prepared.settings, classifier, sets, workspace.ranks)
        self.images = images = sets.train.with_random_labels(settings.random_labels, settings.seed)
        self.loss = self.class_loss = ClassLoss.for_training(images, balance=bool(settings.balance))

        augmentation = Augmentation(settings.crop, settings.flip, settings.mixup, settings.cutmix, settings.smoothing)
        # Evenly spread smoothing would give a rare class more weight than its own images do, and more so if balanced.
        shares = images.class_sizes() / len(images) if settings.balance else None
        training = TrainingExamples(images, classifier.preprocessing, augmentation, shares)
        self.feeding = _Feeding(settings, workspace, classifier, training)
        self.loader = SeekableLoader(self.feeding.batches_of(training), settings.batch_size, shuffle=True)
        self.metrics = None if augmentation.mixes or classifier.multi_label else {"acc1": accuracy}

        run_folder = Path(settings.output_dir).expanduser()
        if sets.val:
            held_out = self.feeding.batches_of(EvaluationExamples(sets.val, classifier.preprocessing))
            self.validator = Validator(held_out, sets.val, settings.eval_batch_size or settings.batch_size, run_folder)
            self.validation_size = len(sets.val)
        metric = "f1" if classifier.multi_label else "balanced_acc" if settings.balance else "acc1"
        self.monitored = MonitoredMetric(metric, "max")

        averaging = WeightAveraging(settings.ema_decay) if settings.ema else None
        curves = EpochCurves(run_folder, settings.logging_steps) if "tensorboard" in settings.log_to else None
        keeping = KeepData(partial(prepared.keep, workspace.data))
        self.callbacks = [callback for callback in (keeping, averaging, curves) if callback]

        self.fingerprints = fingerprints(sets)
        self.description = (
            f"{len(images):,} training and {len(sets.val or ()):,} validation images "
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
        model = self.feeding.build_model(self.class_loss)
        self._lr_scale = self.classifier.rate_scale(self.settings.layer_decay)
        return model

    def save_config(self, model: nn.Module, folder: Path) -> None:
        self.classifier.describe(folder)

    def model_fingerprint(self, model: nn.Module) -> str:
        return fingerprint_with_heads(model, self.settings.n_head)

    def lr_scale(self, parameter_name: str) -> float:
        return self._lr_scale(parameter_name)

    @property
    def mixes_examples(self) -> bool:
        return self.settings.mixup > 0 or self.settings.cutmix > 0

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        return self.validator.evaluate(trainer)

    def evaluate_saved(self, saved: ModelKind) -> dict[str, float]:
        """From the pixels, also where training took cached features."""
        images = self.validator.images
        trainer = saved.trainer(saved.load(), self.loss, self.count)
        examples = EvaluationExamples(images, self.classifier.preprocessing)
        scores = score_images(trainer, examples, images, self.validator.batch_size)
        return scores.means(len(images.classes)) | {"count": len(images)}

    def on_new_best(self) -> None:
        self.validator.write_details()

    def notes(self, examples_trained_on: int) -> list[str]:
        return [*self.sets.notes, *_notes_on_classes(self.settings, self.sets)]

    def show(self, batch: BatchIndices) -> list[Example]:
        return [Example(", ".join(self.images.label_names(index)), self.images.names[index]) for index in batch.indices]


class _Feeding:
    """Readies the model, and gives it features in place of pixels where that changes nothing."""

    def __init__(
        self, settings: ClassifySettings, workspace: Workspace, classifier: Classifier, training: TrainingExamples
    ) -> None:
        self.settings = settings
        self.workspace = workspace
        self.model = classifier.model
        self.training = training
        self._features: list[Features] = []
        self._frozen = None
        plain = EvaluationExamples(training.images, training.preprocessing)
        allow_single_images(self.model)
        allow_any_layout(self.model)
        if isinstance(self.model, ConvNet) and not classifier.loaded:
            self.model.fit_stem(_sample(plain, max(_STEM_PIXELS // training.preprocessing.size**2, 16)))
        if settings.freeze_backbone:
            classifier.freeze_backbone()
            self._frozen = None if settings.augments else FrozenModel.of(self.model, _sample(plain, 2))
        self._first_head = (
            self._head_to_fit(classifier, plain) if settings.head_first and not workspace.origin else None
        )

    def batches_of(self, examples: TrainingExamples | EvaluationExamples) -> BatchDataset:
        return self._with_features(self._frozen, examples) if self._frozen else examples

    def build_model(self, loss: ClassLoss) -> nn.Module:
        """The backbone's work is done here, when the run is past being refused."""
        if self._frozen:
            if self.workspace.origin:  # A fork may freeze a backbone that its parent has tuned.
                self.model.load_state_dict(checkpoint_weights(self.workspace.origin))
            self._frozen.accept_features()
            self._compute_features()
        elif frozen := self._first_head:
            plain = replace(self.training, augmentation=Augmentation())
            examples = self._with_features(frozen, plain)
            self._compute_features()
            fit_head(frozen.head, examples, loss)
        return self.model.train()

    def _head_to_fit(self, classifier: Classifier, plain: EvaluationExamples) -> FrozenModel:
        frozen = FrozenModel.under_new_head(classifier, _sample(plain, 2))
        if frozen is None or self.settings.freeze_backbone:
            raise InputError(
                "--head-first is for tuning a pretrained model whose only new part is a linear head. Leave it out."
            )
        return frozen

    def _with_features(self, frozen: FrozenModel, examples: TrainingExamples | EvaluationExamples) -> FeatureExamples:
        precision = choose_precision(self.settings.precision, self.workspace.device)
        self._features.append(Features(frozen, EvaluationExamples(examples.images, examples.preprocessing), precision))
        return FeatureExamples(examples, self._features[-1])

    def _compute_features(self) -> None:
        self.model.to(self.workspace.device)
        if self.settings.dry_run:
            seconds = sum(features.sample() for features in self._features)
            console.say(
                f"Before the first update, the backbone sees each image once: about {console.duration(seconds)}."
            )
            return
        for features in self._features:
            features.load(self.workspace.data)


class KeepData(Callback):
    """Stores the run's data once the run has really begun."""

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


def _notes_on_classes(settings: ClassifySettings, sets: ImageSets) -> list[str]:
    notes = []
    if settings.balance:
        sizes = sorted(zip(sets.train.class_sizes().tolist(), sets.train.classes, strict=True))
        score = "F1" if sets.train.multi_label else "balanced accuracy"
        notes.append(
            f"Classes have from {sizes[0][0]:,} ({sizes[0][1]}) to {sizes[-1][0]:,} ({sizes[-1][1]}) training images. "
            f"Training makes up for that, and {score} picks the best model; --no-balance turns it off."
        )
    if sets.val and not sets.val.multi_label:
        notes.append(baseline_line(sets.val))
    return notes


def _sample(examples: EvaluationExamples, count: int) -> Tensor:
    count = min(len(examples), count)
    indices = np.arange(count) * len(examples) // count
    return examples.fetch(BatchIndices(indices, indices))[0]
