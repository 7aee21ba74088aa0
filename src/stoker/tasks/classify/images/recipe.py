"""What is picked for the data where no flag says: the model, the augmentation, and how it is trained."""

import math
from collections.abc import Sequence
from typing import Any

from stoker.data.readers import TRAIN, LoadReport
from stoker.models.vision.classifier import Classifier
from stoker.models.vision.convnet import ConvNet
from stoker.runner.device import Budget, training_flops
from stoker.runner.task import Workspace
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.hub import local_folder
from stoker.tasks.classify import SHAPE_SETTINGS, ClassifySettings
from stoker.tasks.classify.images.dataset import Splits
from stoker.tasks.classify.images.invariance import InvarianceTest
from stoker.tasks.classify.labels import LabelledFile

BACKBONE = "facebook/dinov2-small"
_BACKBONE_WEIGHTS = 22e6
_PATCH = 14
_SIZES = (224, 168, 112)  # Even thumbnails score far better when enlarged to the first.
_LARGEST_ON_CPU = 168

_TINY_EDGE = 64
_MANY_PER_CLASS = 200
_MANY_IMAGES = 20_000
_PLAIN_SHAPES = 0.8  # Where the quick classifier scores this, convnet needs few images.
_UNEVEN = 2  # The commonest class over the rarest.

_FEWEST_UPDATES_FROM_SCRATCH = 500
_FEWEST_UPDATES_TO_TUNE = 100
_FEWEST_UPDATES_OF_HEAD = 300
_MOST_EPOCHS = 60
_SECONDS_TO_TUNE_ON_GPU = 600  # What tuning may take where no --time-budget says.
_COST_OF_TUNING = 12  # In forward-only epochs: the features, three epochs, and the evaluations.


def with_model(
    settings: ClassifySettings,
    workspace: Workspace,
    files: Sequence[LabelledFile],
    edge: int | None,
    invariance: InvarianceTest,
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

    # The backbone was trained to give an image and its mirror image the same features.
    has_sides = not settings.freeze_backbone and invariance.mirror_harms
    if has_sides and invariance.accuracy >= _PLAIN_SHAPES and not (is_asked_for or settings.head_first):
        console.say(
            f"The classes are plain shapes that a mirror changes, which {BACKBONE} tells apart badly, so convnet "
            "learns from scratch. --no-from-scratch takes the backbone."
        )
        return settings

    largest = _LARGEST_ON_CPU if workspace.device.type == "cpu" else _SIZES[0]
    sizes = [settings.input_size] if settings.input_size else [size for size in _SIZES if size <= largest]
    budget = workspace.budget
    # One rank computes the features, while the others wait.
    affordable = [size for size in sizes if not budget or _forward_epochs(budget, size, len(files)) >= workspace.ranks]
    if not affordable and not is_asked_for:
        console.say(f"--time-budget is too short for {BACKBONE} to see every image, so convnet learns from scratch.")
        return settings
    size = affordable[0] if affordable else sizes[-1]
    try:
        local_folder(BACKBONE)
    except InputError as error:
        remedy = "Or add --from-scratch to train convnet, which does far worse on few or large photos."
        raise InputError(f"{error} {remedy}") from error

    tunes = has_sides
    if flops := training_flops(settings):
        budget = budget or Budget(_SECONDS_TO_TUNE_ON_GPU, 0, workspace.ranks * flops)
    if budget and not settings.freeze_backbone:  # Without validation, nothing would tell whether tuning gains.
        has_time = _forward_epochs(budget, size, len(files)) >= _COST_OF_TUNING
        tunes = (has_time or (has_sides and not workspace.budget)) and (has_sides or settings.val_fraction != 0)
    settings = settings.suggest(model=BACKBONE, input_size=size, freeze_backbone=not (tunes or settings.head_first))
    if settings.freeze_backbone:
        settings = settings.suggest(crop=False, flip=False)
        plan = "the backbone stays as it is"
    else:
        settings = settings.suggest(head_first=tunes)
        plan = "then all is tuned, and kept if validation gains" if settings.head_first else "all is tuned with it"
    console.say(f"A new head learns on the pretrained {BACKBONE}; {plan}. --from-scratch trains convnet instead.")
    return settings


def with_flip(settings: ClassifySettings, invariance: InvarianceTest, report: LoadReport) -> ClassifySettings:
    """Mirror images only where they are seen to keep their class: they gain a few points, and can lose half."""
    if not settings.flip or settings.is_given("flip") or (invariance.is_conclusive and not invariance.mirror_harms):
        return settings
    reason = "they look like other classes" if invariance.mirror_harms else "too few images show that they are safe"
    report.note(f"Training takes no mirror images, since {reason}. --flip turns them on.")
    return settings.suggest(flip=False)


def with_crop(
    settings: ClassifySettings, invariance: InvarianceTest, size: int, report: LoadReport
) -> ClassifySettings:
    """Random crops unless they are seen to change the classes."""
    if not settings.crop or settings.is_given("crop") or not invariance.crop_harms(size):
        return settings
    report.note("Training takes no random crops, since they blur the classes. --crop turns them on.")
    return settings.suggest(crop=False)


def with_recipe(settings: ClassifySettings, classifier: Classifier, splits: Splits, ranks: int) -> ClassifySettings:
    """The settings, with what was not given picked for this kind of model and these images."""
    images = len(splits.train)
    recipe, fewest_updates = _recipe(settings, classifier, images)
    if classifier.multi_label:
        recipe["smoothing"] = 0.0
    settings = settings.suggest(**recipe, input_size=classifier.preprocessing.size, from_scratch=not classifier.loaded)
    # Label smoothing raises the validation loss as a model converges, so the lowest would be the least trained.
    later_wins_ties = settings.smoothing > 0 and not settings.head_first
    settings = settings.suggest(balance=_is_uneven(splits), later_wins_ties=later_wins_ties)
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
    learning_rates = {"muon": 3e-3, "adamw": 1e-3, "sgd": 0.05}
    if is_convnet:
        recipe |= {"scheduler": "warmuplinear", "betas": (0.7, 0.95), "smoothing": 0.2}
        learning_rates |= {"muon": 0.03, "adamw": 5e-3}
    optimizer = settings.suggest(**recipe).optimizer
    recipe["learning_rate"] = float(f"{learning_rates[optimizer] * math.sqrt(batch_size / 100):.2g}")
    recipe["weight_decay"] = 5e-4 if optimizer == "sgd" else 0.3 if is_convnet else 0.05
    return recipe, _FEWEST_UPDATES_FROM_SCRATCH


def _head_recipe(settings: ClassifySettings, images: int) -> dict[str, Any]:
    """A head has more weights than few images can fix, so they decay the more, the fewer there are."""
    updates_per_epoch = max(math.ceil(images / 256), min(images // 16, 5))
    has_own_learning_rate = settings.is_given("learning_rate") or settings.is_given("optimizer")
    return {
        "batch_size": math.ceil(images / updates_per_epoch),
        "num_epochs": 10,
        "learning_rate": 2e-3,
        "betas": (0.9, 0.999),
        "weight_decay": 0.05 if has_own_learning_rate else round(min(8000 / images, 40.0), 2),
        "smoothing": 0.0,
    }


def _is_uneven(splits: Splits) -> bool:
    sizes = (images.class_sizes() for images in (splits.train, splits.val) if images)
    return any(each.max() >= _UNEVEN * each[each > 0].min() for each in sizes if each.any())


def _forward_epochs(budget: Budget, size: int, images: int) -> float:
    """How often the backbone could see all the images in the time that is left."""
    return budget.flops() / (2 * _BACKBONE_WEIGHTS * ((size // _PATCH) ** 2 + 1) * images)
