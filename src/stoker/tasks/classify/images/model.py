"""From `--model` and the data to a classifier."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stoker.data.readers import some_of
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.models.language import load_language_model
from stoker.models.vision.classifier import Classifier, is_own_classifier, load_own_classifier
from stoker.models.vision.convnet import ConvNet, ConvNetConfig
from stoker.models.vision.patch_gpt import PatchGPT
from stoker.models.vision.preprocessing import Preprocessing
from stoker.options import flag_of
from stoker.run.model_folder import model_folder
from stoker.runner.task import Workspace
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, write_json
from stoker.runtime.randomness import forked_random
from stoker.runtime.run_folder import DATA
from stoker.tasks.classify import SHAPE_SETTINGS, ClassifySettings
from stoker.tasks.classify.images.batches import SMALL_IMAGE

_SMALLEST_SIZE = 16
_PHOTO_SIZE = 64
_ORIGIN_FILE = "new_weights.json"


def classifier_for(
    settings: ClassifySettings,
    workspace: Workspace,
    classes: tuple[str, ...],
    image_edge: int | None,
    multi_label: bool,
) -> Classifier:
    """The model to train. `image_edge` is the usual shorter edge of the images, which sets a new model's input size."""
    with forked_random(settings.seed):
        try:
            classifier = _build(settings, classes, image_edge)
        except InputError as error:
            classifier = _from_checkpoint(settings, workspace, error)
    return replace(classifier, classes=classes, multi_label=multi_label, label_separator=settings.label_separator)


def keep_origin(classifier: Classifier, folder: Path) -> None:
    """Note which weights were new, which sets their learning rates and which no checkpoint tells."""
    if classifier.loaded:
        write_json(folder / _ORIGIN_FILE, {"format_version": 1, "new": classifier.new_weights})


def _from_checkpoint(settings: ClassifySettings, workspace: Workspace, failure: InputError) -> Classifier:
    """For a run whose base model has gone."""
    if workspace.origin is None:
        raise failure
    new = None
    with suppress(InputError):
        new = read_json(workspace.origin.parent / DATA / _ORIGIN_FILE).get("new")
    if not isinstance(new, list):
        raise failure
    folder = model_folder(workspace.origin)
    if is_own_classifier(folder):
        classifier = load_own_classifier(folder)
    else:
        from stoker.models.vision.pretrained import load_for_training

        classifier = load_for_training(folder, None, None, settings.dropout)
    if settings.input_size != classifier.preprocessing.size:
        raise failure
    loaded = frozenset(classifier.model.state_dict().keys() - set(new))
    return replace(classifier, loaded=loaded, preprocessing=Preprocessing.load(folder))


def _build(settings: ClassifySettings, classes: tuple[str, ...], image_edge: int | None) -> Classifier:
    preprocessing = _new_preprocessing(settings.input_size, image_edge)
    if settings.model == "convnet":
        return Classifier(_new_convnet(settings, preprocessing.size, len(classes)), classes, preprocessing)
    if settings.model == "gpt2" and settings.from_scratch:
        shape = GPTConfig(n_layer=4, n_head=settings.n_head or 4, n_embd=settings.n_embd or 128)
        return Classifier(_patch_gpt(settings, shape, preprocessing.size, len(classes)), classes, preprocessing)
    if settings.from_scratch and settings.is_given("from_scratch"):
        raise InputError(f"--from-scratch is for convnet and gpt2. {settings.model} is fine-tuned; leave the flag out.")

    folder = model_folder(settings.model)
    if read_json(folder / "config.json").get("model_type") == "gpt2":
        classifier = _from_language_model(settings, folder, classes, preprocessing)
    else:
        _refuse_shape(settings, SHAPE_SETTINGS)
        classifier = _from_image_model(settings, folder, classes, image_edge)
    new = classifier.new_weights
    count = len(classifier.model.state_dict())
    console.say(f"Loaded {count - len(new)} of {count} weights from {settings.model}. New: {some_of(new) or 'none'}.")
    return classifier


def _new_preprocessing(size: int | None, image_edge: int | None) -> Preprocessing:
    size = size or min(max((image_edge or _PHOTO_SIZE) // 8 * 8, _SMALLEST_SIZE), _PHOTO_SIZE)
    has_margin = size > SMALL_IMAGE and (image_edge or 0) > size
    return Preprocessing(size, size * 8 // 7 if has_margin else size, mean=(0.47,) * 3, std=(0.25,) * 3)


def _new_convnet(settings: ClassifySettings, size: int, classes: int) -> ConvNet:
    _refuse_shape(settings, ("n_layer", "n_head", "patch_size"))
    if settings.freeze_backbone or not settings.from_scratch:
        raise InputError(
            "convnet has no published weights to start from or to freeze. "
            "Give a trained run or a Hugging Face name as --model, such as facebook/dinov2-small."
        )
    return ConvNet(ConvNetConfig.for_input(size, settings.n_embd or 128, settings.flip, settings.dropout or 0), classes)


def _patch_gpt(settings: ClassifySettings, shape: GPTConfig, size: int, classes: int) -> PatchGPT:
    patch_size = settings.patch_size or size // 8
    if patch_size > size or (settings.patch_size and size % patch_size):
        raise InputError(f"--patch-size {patch_size} does not divide the input size of {size}. Change either.")
    layers = settings.n_layer or shape.n_layer
    config = replace(shape, n_layer=layers, block_size=(size // patch_size) ** 2, dropout=settings.dropout or 0)
    return PatchGPT(config, patch_size, classes)


def _from_language_model(
    settings: ClassifySettings, folder: Path, classes: tuple[str, ...], preprocessing: Preprocessing
) -> Classifier:
    _refuse_shape(settings, ("n_head", "n_embd"))
    source = load_language_model(folder)
    if not isinstance(source, GPT):
        raise InputError(
            f"{settings.model} is a variant of GPT-2 whose blocks differ from ours. Use the published gpt2."
        )
    if (settings.n_layer or 0) > source.config.n_layer:
        raise InputError(f"{settings.model} has {source.config.n_layer} blocks. Give that --n-layer or a lower one.")
    model = _patch_gpt(settings, source.config, preprocessing.size, len(classes))
    missing = model.load_state_dict(source.get_submodule("transformer").state_dict(), strict=False).missing_keys
    return Classifier(model, classes, preprocessing, frozenset(model.state_dict().keys() - set(missing)))


def _from_image_model(
    settings: ClassifySettings, folder: Path, classes: tuple[str, ...], image_edge: int | None
) -> Classifier:
    if is_own_classifier(folder):
        classifier = load_own_classifier(folder, classes, settings.dropout)
        if settings.input_size not in (None, size := classifier.preprocessing.size):
            raise InputError(f"{settings.model} was built for {size} pixels. Leave out --input-size.")
        if isinstance(classifier.model, ConvNet):
            classifier.model.config = replace(classifier.model.config, mirror=settings.flip)
        return classifier
    from stoker.models.vision.pretrained import load_for_training

    classifier = load_for_training(folder, classes, settings.input_size, settings.dropout)
    if image_edge and image_edge <= (size := classifier.preprocessing.size):  # Thumbnails have no margin to spare.
        return replace(classifier, preprocessing=replace(classifier.preprocessing, edge=size))
    return classifier


def _refuse_shape(settings: ClassifySettings, names: Sequence[str]) -> None:
    for name in names:
        if getattr(settings, name) is not None:
            raise InputError(f"{flag_of(name)} does not apply to --model {settings.model}. Leave it out.")
