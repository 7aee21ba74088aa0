"""What is picked for the data where no flag says: the model, and how it is trained."""

import math
from collections.abc import Sequence
from typing import Any

from stoker.data.readers import TRAIN
from stoker.models.vision.classifier import Classifier
from stoker.models.vision.convnet import ConvNet
from stoker.runner.device import Budget
from stoker.runner.task import Workspace
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.hub import local_folder
from stoker.tasks.classify import SHAPE_SETTINGS, ClassifySettings
from stoker.tasks.classify.images.files import LabelledFile
from stoker.tasks.classify.images.stored import ImageSets

BACKBONE = "facebook/dinov2-small"
_BACKBONE_WEIGHTS = 22e6
_PATCH = 14
_SIZES = (224, 168, 112)  # Even thumbnails score far better when enlarged to the first.
_LARGEST_ON_CPU = 168

_TINY_EDGE = 64
_MANY_PER_CLASS = 200
_MANY_IMAGES = 20_000
_UNEVEN = 2  # The commonest class over the rarest.

_FEWEST_UPDATES_FROM_SCRATCH = 500
_FEWEST_UPDATES_TO_TUNE = 100
_FEWEST_UPDATES_OF_HEAD = 300
_MOST_EPOCHS = 60
_PASSES_WORTH_TUNING = 12  # Forward passes over the data: the features, three epochs, and the evaluations.


def with_model(
    settings: ClassifySettings, workspace: Workspace, files: Sequence[LabelledFile], edge: int | None
) -> ClassifySettings:
    """A pretrained backbone for few or large images, and convnet for many tiny ones, unless a flag decides."""
    is_asked_for = settings.freeze_backbone or not settings.from_scratch
    has_shape = any(getattr(settings, name) for name in SHAPE_SETTINGS) or (settings.input_size and not is_asked_for)
    if settings.is_given("model") or has_shape or (settings.from_scratch and settings.is_given("from_scratch")):
        return settings
    labels = [item.labels for item in files if item.split == TRAIN]
    is_tiny = edge is not None and edge <= _TINY_EDGE
    is_many = len(labels) >= min(_MANY_PER_CLASS * len(set().union(*labels)), _MANY_IMAGES)
    if is_tiny and is_many and not is_asked_for:
        console.say(
            f"The images are many and tiny, so convnet learns from scratch. --no-from-scratch takes {BACKBONE}."
        )
        return settings

    largest = _LARGEST_ON_CPU if workspace.device.type == "cpu" else _SIZES[0]
    sizes = [settings.input_size] if settings.input_size else [size for size in _SIZES if size <= largest]
    budget = workspace.budget
    # One rank computes the features, while the others wait.
    affordable = [size for size in sizes if not budget or _passes(budget, size, len(files)) >= workspace.ranks]
    if not affordable and not is_asked_for:
        console.say(f"--time-budget is too short for {BACKBONE} to see every image, so convnet learns from scratch.")
        return settings
    size = affordable[0] if affordable else sizes[-1]
    try:
        local_folder(BACKBONE)
    except InputError as error:
        if is_asked_for:
            raise
        console.warn(f"{error} Training convnet from scratch instead, which does far worse on few or large photos.")
        return settings

    has_time = budget is not None and _passes(budget, size, len(files)) >= _PASSES_WORTH_TUNING
    tunes = has_time and settings.val_fraction != 0  # Without validation, nothing would tell whether it gains.
    settings = settings.suggest(model=BACKBONE, input_size=size, freeze_backbone=not (tunes or settings.head_first))
    if settings.freeze_backbone:
        settings = settings.suggest(crop=False, flip=False)
        plan = "the backbone stays as it is"
    else:
        settings = settings.suggest(head_first=tunes)
        plan = "then all is tuned, and kept if validation gains" if settings.head_first else "all is tuned with it"
    console.say(f"A new head learns on the pretrained {BACKBONE}; {plan}. --from-scratch trains convnet instead.")
    return settings


def with_recipe(settings: ClassifySettings, classifier: Classifier, sets: ImageSets, ranks: int) -> ClassifySettings:
    """The settings, with what was not given picked for this kind of model and these images."""
    images = len(sets.train)
    recipe, fewest_updates = _recipe(settings, classifier, images)
    if classifier.multi_label:
        recipe["smoothing"] = 0.0
    settings = settings.suggest(**recipe, input_size=classifier.preprocessing.size, from_scratch=not classifier.loaded)
    settings = settings.suggest(balance=_is_uneven(sets))
    per_epoch = math.ceil(images / settings.batch_plan(ranks).examples_per_update)
    enough_epochs = min(math.ceil(fewest_updates / per_epoch), _MOST_EPOCHS)
    settings = settings.suggest(num_epochs=max(settings.num_epochs, enough_epochs))
    epochs = settings.num_epochs if settings.max_steps == -1 else math.ceil(settings.max_steps / per_epoch)
    # Over many short epochs, scoring after each would take a good part of the time.
    between_evaluations = 1 if epochs <= 10 or settings.patience else math.ceil(epochs / 6)
    return settings.suggest(eval_steps=between_evaluations * per_epoch)


def _recipe(settings: ClassifySettings, classifier: Classifier, images: int) -> tuple[dict[str, Any], int]:
    """Defaults, and the number of updates below which the epochs are raised."""
    is_convnet = isinstance(classifier.model, ConvNet)
    if settings.is_picked("model") and settings.freeze_backbone and not settings.augments:
        return _head_recipe(settings, images), _FEWEST_UPDATES_OF_HEAD
    if classifier.loaded:
        recipe = {"batch_size": 32, "num_epochs": 3, "weight_decay": 0.05, "betas": (0.9, 0.999)}
        if settings.freeze_backbone or is_convnet:
            return recipe | {"learning_rate": 2e-3}, _FEWEST_UPDATES_TO_TUNE
        return recipe | {"learning_rate": 1e-4, "layer_decay": 0.75}, _FEWEST_UPDATES_TO_TUNE
    batch_size = min(max(images // 20, 16), 100)
    recipe = {"batch_size": batch_size, "num_epochs": 20, "optimizer": "muon"}
    rates = {"muon": 3e-3, "adamw": 1e-3, "sgd": 0.05}
    if is_convnet:
        recipe |= {"scheduler": "warmuplinear", "betas": (0.7, 0.95), "smoothing": 0.2}
        rates |= {"muon": 0.03, "adamw": 5e-3}
    optimizer = settings.suggest(**recipe).optimizer
    recipe["learning_rate"] = float(f"{rates[optimizer] * math.sqrt(batch_size / 100):.2g}")
    recipe["weight_decay"] = 5e-4 if optimizer == "sgd" else 0.3 if is_convnet else 0.05
    return recipe, _FEWEST_UPDATES_FROM_SCRATCH


def _head_recipe(settings: ClassifySettings, images: int) -> dict[str, Any]:
    """A head has more weights than few images can fix, so they decay the more, the fewer there are."""
    updates_per_epoch = max(math.ceil(images / 256), min(images // 16, 5))
    has_own_rate = settings.is_given("learning_rate") or settings.is_given("optimizer")
    return {
        "batch_size": math.ceil(images / updates_per_epoch),
        "num_epochs": 10,
        "learning_rate": 2e-3,
        "betas": (0.9, 0.999),
        "weight_decay": 0.05 if has_own_rate else round(min(8000 / images, 40.0), 2),
        "smoothing": 0.0,
    }


def _is_uneven(sets: ImageSets) -> bool:
    sizes = (images.class_sizes() for images in (sets.train, sets.val) if images)
    return any(each.max() >= _UNEVEN * each[each > 0].min() for each in sizes if each.any())


def _passes(budget: Budget, size: int, images: int) -> float:
    """How often the backbone could see all the images in the time that is left."""
    return budget.flops() / (2 * _BACKBONE_WEIGHTS * ((size // _PATCH) ** 2 + 1) * images)
