"""`stoker classify`: train a classifier for texts or images. Its flags are here, and need no torch."""

from dataclasses import dataclass
from typing import Literal

from stoker.options import Settings, option
from stoker.settings import (
    EvaluationSettings,
    PredictionSettings,
    TextFileSettings,
    TrainingSettings,
    ValidationSettings,
    training_data,
)

SHAPE_SETTINGS = ("n_layer", "n_head", "n_embd", "patch_size")
IMAGE_SETTINGS = (
    *SHAPE_SETTINGS,
    "image_field",
    "input_size",
    "from_scratch",
    "crop",
    "flip",
    "mixup",
    "cutmix",
    "ema",
)
TEXT_SETTINGS = ("text_field", "regression", "max_length", "windows", "frozen_layers", "token_dropout")


@dataclass(frozen=True, kw_only=True)
class ImageTableSettings(Settings):
    """Reading a table of images."""

    heading = "For images"

    image_field: str | None = option(None, "A table's column of images, paths or ids; found by itself if unset.")


@dataclass(frozen=True, kw_only=True)
class LabelSettings(ImageTableSettings):
    """Reading a table of labels."""

    heading = "Classifying"

    label_field: str | None = option(
        None, "A table's column of labels, or its one-hot columns as a,b,c. For folders, their level: 1, 2, ..."
    )
    label_separator: str | None = option(
        None, "What stands between several labels in one cell, such as ';'. '' if each cell is one label."
    )


@dataclass(frozen=True, kw_only=True)
class ClassifierEvaluationSettings(LabelSettings, EvaluationSettings):
    """Scoring a classifier."""

    heading = "For images"

    skip_bad_files: bool = option(False, "Leave out images that cannot be read.")


@dataclass(frozen=True, kw_only=True)
class ClassifierPredictionSettings(ImageTableSettings, PredictionSettings):
    """Classifying texts or images."""

    heading = "For images"
    main_flags = ("text_field", "min_probability", "batch_size")

    text_field: str | None = option(None, "A classifier's column of text, or several as a,b; the model's own if unset.")
    min_probability: float | None = option(
        None, "Leave a classifier's prediction empty where its probability is below this.", at_least=0, at_most=1
    )
    skip_bad_files: bool = option(False, "End with status 0 even if some images can't be read.")


@dataclass(frozen=True, kw_only=True)
class TextClassifierSettings(Settings):
    """Training on texts."""

    heading = "For texts"

    regression: bool | None = option(
        None, "The label of a text is a number, not a class; told from the labels if unset."
    )
    max_length: int | None = option(
        None, "Tokens that a text encoder reads at once; its own, or more for long texts.", at_least=8
    )
    windows: int | None = option(
        None, "Read a longer text in up to so many pieces; 64 if many texts are long, else 1.", at_least=1, at_most=1e4
    )
    frozen_layers: int | None = option(
        None, "Tune only the layers above so many; half are frozen if there is much text for a CPU.", at_least=0
    )
    token_dropout: float | None = option(
        None, "Share of a text's tokens to leave out in training; 0.1 for one class a text.", at_least=0, at_most=0.9
    )


@dataclass(frozen=True, kw_only=True)
class ImageClassifierSettings(Settings):
    """Training on images."""

    heading = "For images"

    skip_bad_files: bool = option(False, "Leave out images that can't be read, instead of stopping.", may_change=True)
    input_size: int | None = option(
        None,
        "Edge of the square that the model sees; the model's own, or picked for the data.",
        at_least=8,
        at_most=2048,
    )
    from_scratch: bool = option(
        True,
        "Train a convnet from scratch on any data. --no-from-scratch takes a pretrained backbone, or gpt2's blocks.",
    )
    crop: bool = option(True, "Train on random crops, unless a test on the data shows that they change the classes.")
    flip: bool = option(
        True, "Train on mirror images too, unless a test on the data shows that they change the classes."
    )
    mixup: float = option(0.0, "Alpha of mixup, such as 0.8; 0 is off.", at_least=0)
    cutmix: float = option(0.0, "Alpha of cutmix, such as 1; 0 is off.", at_least=0)
    ema: bool = option(False, "Evaluate and save an exponential moving average of the weights.")
    ema_decay: float = option(0.999, "The average's decay per update, once warmed up.", at_least=0, at_most=1)
    n_layer: int | None = option(None, "Blocks of gpt2: 4 from scratch, else all that are stored.", at_least=1)
    n_head: int | None = option(None, "Attention heads of a new gpt2; 4 if unset.", at_least=1)
    n_embd: int | None = option(None, "Width of a new gpt2, or of a new convnet's last stage.", at_least=1)
    patch_size: int | None = option(None, "Edge of gpt2's patches; an eighth of the input if unset.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ClassifySettings(
    TextClassifierSettings,
    ImageClassifierSettings,
    LabelSettings,
    TextFileSettings,
    ValidationSettings,
    TrainingSettings,
):
    """Train a classifier for texts or images. For texts, the label may also be a number."""

    evaluation = ClassifierEvaluationSettings
    prediction = ClassifierPredictionSettings
    ways_to_save_memory = ("a smaller --input-size for images", "a smaller --max-length for texts")
    checks_its_data = True
    example = "tickets.csv --output-dir runs/tickets"
    heading = "Classifying"
    main_flags = ("text_field", "label_field", "model", "freeze_backbone", "val_file", *TrainingSettings.main_flags)

    data_path: tuple[str, ...] = training_data(
        "Tables of texts and labels. For images, folders or archives of class folders, or tables of their labels."
    )
    inputs: Literal["images", "texts"] | None = option(None, "What the data holds.", flag=False, before="images")
    separate_splits: bool = option(
        True,
        "Never validate on the test split, and never train on a copy of a held-out image.",
        flag=False,
        before=False,
    )
    balance: bool | None = option(
        None, "Make up for class imbalance; if unset, where the classes are uneven.", before=False
    )
    random_labels: float = option(0.0, "Share of the training labels to replace at random.", at_least=0, at_most=1)
    model: str = option(
        "convnet",
        "A Hugging Face name, model folder or run to fine-tune; for images also convnet or gpt2. "
        "If unset, texts get an encoder for their language, few or large images a pretrained backbone, and other "
        "images the default.",
        metavar="MODEL",
        names_model=True,
    )
    freeze_backbone: bool = option(False, "Train only the head; for gpt2, only the layers around the blocks.")
    head_first: bool = option(False, "Fit the head before tuning; best/ stays that model until validation gains.")
    solves_head: bool = option(False, "The head is solved for, and no update changes it.", flag=False)
    layer_decay: float = option(
        1.0, "Factor on the learning rate for each block below the head.", at_least=0, at_most=1
    )
    smoothing: float = option(0.1, "Label smoothing of the training loss.", at_least=0, at_most=0.99)
    later_wins_ties: bool = option(False, "Of equal scores, best/ is the later and not the lower loss.", flag=False)

    @property
    def augments(self) -> bool:
        """Whether an image looks different each time that it is trained on."""
        return self.crop or self.flip or self.mixup > 0 or self.cutmix > 0
