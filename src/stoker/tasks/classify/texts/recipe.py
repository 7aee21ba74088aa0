"""What is picked for texts where no flag says: how much of each is read, whether to tune, and how."""

import math

import numpy as np

from stoker.data.readers import LoadReport
from stoker.data.rows import are_few
from stoker.models.encoder.model import Encoder
from stoker.options import flag_of
from stoker.runner.task import Workspace
from stoker.runtime.errors import InputError
from stoker.runtime.weights import count_parameters
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.texts.data import Rows, TextSet
from stoker.tasks.classify.texts.model import TextClassifier
from stoker.tasks.classify.texts.openings import telling_opening

HEAD_BOOST = 50
"""The head's learning rate over the encoder's. Its inputs have length 1, so its weights are large."""

_SAMPLED_ROWS = 500
_PROBED_ROWS = 2000
_MANY_LONG = 0.25
_WINDOWS = 64
_FEWEST_TO_TUNE = 200
_FEWEST_PER_CLASS = 20
_COST_OF_TUNING = 8  # In forward-only epochs: the features, two epochs, and the evaluations. One alone can lose.
_UNEVEN = 5  # The commonest class over the middle one. Below it, plain accuracy and probabilities count for more.
_SLOW_EPOCH = 2e12  # FLOPs of its forward pass: 100,000 tokens through MiniLM.
_ROWS_FOR_LARGE_BATCH = 6000
_FEWEST_UPDATES = 250
_FEWEST_UPDATES_OF_LABELS = 500
_MOST_EPOCHS = 10
_EVALUATIONS = 3
_SHORT_RUN = 1000
_ASKS_FOR_UPDATES = ("max_steps", "num_epochs", "learning_rate", "optimizer", "patience")
_OF_TUNING = ("head_first", "frozen_layers", "token_dropout")


def with_reading(
    settings: ClassifySettings, workspace: Workspace, classifier: TextClassifier, rows: Rows, report: LoadReport
) -> tuple[ClassifySettings, float]:
    """Set how much of a text the encoder reads, by a sample. Also returns how many tokens that is on average."""
    reader = classifier.encoder.reader
    sample = classifier.tokenize([row.parts for row in rows.train[:: math.ceil(len(rows.train) / _SAMPLED_ROWS)]])
    lengths = sample.lengths + sample.dropped
    length = settings.max_length or reader.max_length
    if not settings.max_length and not are_few(int((lengths > length).sum()), len(lengths)):
        length = reader.position_limit
    if length > reader.position_limit:
        raise InputError(
            f"{settings.model} reads at most {reader.position_limit:,} tokens at once. Lower --max-length, "
            "and give --windows to read longer texts in pieces."
        )
    are_long = (lengths > length).mean() > _MANY_LONG and not (settings.max_length or classifier.config.reads_pairs)
    windows = settings.windows or (_WINDOWS if are_long else 1)
    if windows > 1 and classifier.config.reads_pairs:
        raise InputError("A pair of texts is read in one piece. Leave out --windows.")
    reader.max_length = length
    reader.windows = windows
    if windows > 1 and not settings.windows and (opening := _opening_to_tune_on(settings, workspace, classifier, rows)):
        reader.max_length, reader.windows = length, windows = opening, 1
        report.note(f"The first {length} tokens of a text tell its label as well as all of it, so only those are read.")
    elif windows > 1:
        report.note(f"Long texts are read whole, in windows of {length:,} tokens whose features are averaged.")
    return settings.suggest(max_length=length, windows=windows), float(np.minimum(lengths, length * windows).mean())


def _opening_to_tune_on(
    settings: ClassifySettings, workspace: Workspace, classifier: TextClassifier, rows: Rows
) -> int | None:
    """A CPU has no time to tune on whole long texts, and tuning on their openings can gain more than the rest tells."""
    if workspace.device.type != "cpu" or settings.freeze_backbone or _are_too_few(classifier, rows):
        return None
    sample = rows.train[:: math.ceil(len(rows.train) / _PROBED_ROWS)]
    labels = classifier.labels_of(sample)
    if not (classifier.multi_label or classifier.is_regression):
        labels = labels[:, None] == np.unique(labels)
    tokens = classifier.tokenize([row.parts for row in sample])
    return telling_opening(tokens, labels.reshape(len(sample), -1).astype(float), classifier.encoder.reader.max_length)


def _are_too_few(classifier: TextClassifier, rows: Rows) -> bool:
    is_few = len(rows.train) < max(_FEWEST_TO_TUNE, _FEWEST_PER_CLASS * len(classifier.classes))
    return is_few and len(rows.val) < _FEWEST_TO_TUNE


def with_plan(
    settings: ClassifySettings,
    workspace: Workspace,
    classifier: TextClassifier,
    rows: Rows,
    mean_tokens: float,
    report: LoadReport,
) -> ClassifySettings:
    """Fit the head and then tune, unless the rows or the time are too few for tuning to gain."""
    if settings.is_given("solves_head"):
        return settings
    for name in _OF_TUNING:
        if settings.freeze_backbone and getattr(settings, name):
            raise InputError(f"{flag_of(name)} is for tuning, and --freeze-backbone tunes nothing. Leave one out.")
    asks_for_updates = any(map(settings.is_given, _ASKS_FOR_UPDATES))
    is_decided = asks_for_updates or any(map(settings.is_given, ("freeze_backbone", *_OF_TUNING)))
    if not is_decided and (reason := _why_not_to_tune(settings, workspace, classifier, rows, mean_tokens)):
        report.note(f"Only the head is fitted, since {reason}. --no-freeze-backbone tunes the encoder too.")
        settings = settings.suggest(freeze_backbone=True)
    return settings.suggest(
        head_first=not settings.freeze_backbone, solves_head=settings.freeze_backbone and not asks_for_updates
    )


def with_recipe(
    settings: ClassifySettings, classifier: TextClassifier, train: TextSet, workspace: Workspace
) -> ClassifySettings:
    """The settings, with what was not given picked for this encoder and these rows."""
    is_plain = not (train.multi_label or train.is_regression)
    if settings.balance and train.is_regression:
        raise InputError("--balance is for classes, and the label is a number. Leave it out.")
    sizes = np.sort(train.class_sizes()) if is_plain else np.ones(1)
    settings = settings.suggest(
        balance=bool(sizes[-1] >= _UNEVEN * sizes[(len(sizes) - 1) // 2]),
        smoothing=0.1 if is_plain and not settings.freeze_backbone else 0.0,
        from_scratch=False,
        crop=False,
        flip=False,
    )
    if settings.solves_head:  # The runner still takes one step, which changes nothing.
        plan = ("0:1:0",) if settings.time_budget else ()
        return settings.suggest(max_steps=1, learning_rate=0.0, warmup_steps=0, eval_steps=0, plan_changes=plan)

    config = classifier.encoder.config
    settings = settings.suggest(frozen_layers=_layers_to_freeze(settings, classifier, train, workspace))
    if (tuned_layers := config.num_hidden_layers - (settings.frozen_layers or 0)) < 1:
        raise InputError(
            f"--frozen-layers leaves none of the encoder's {config.num_hidden_layers} to tune. "
            "Lower it, or give --freeze-backbone instead."
        )
    is_one_piece = settings.windows == 1 and not classifier.config.reads_pairs
    if settings.token_dropout and not is_one_piece:
        raise InputError("--token-dropout is for texts that are read in one piece, not pairs or windows. Leave it out.")
    # Small encoders take 2e-4, and those of BERT's size 5e-5.
    learning_rate = min(0.46 / (config.hidden_size * tuned_layers), 1e-3)
    if classifier.takes_cosine:  # It starts close to what it is to learn.
        learning_rate /= 4
    settings = settings.suggest(
        batch_size=64 if len(train) > _ROWS_FOR_LARGE_BATCH else 32,
        learning_rate=1e-2 if settings.freeze_backbone else float(f"{learning_rate:.1g}"),
        token_dropout=0.1 if is_plain and is_one_piece and not settings.freeze_backbone else 0.0,
        scheduler="warmuplinear",
        betas=(0.9, 0.999),
    )
    per_epoch = math.ceil(len(train) / settings.batch_plan(workspace.ranks).examples_per_update)
    usual = 3 if len(train) < 50_000 else 2 if len(train) < 200_000 else 1
    fewest = _FEWEST_UPDATES_OF_LABELS if train.multi_label else _FEWEST_UPDATES
    settings = settings.suggest(num_epochs=min(max(usual, math.ceil(fewest / per_epoch)), _MOST_EPOCHS))
    updates = settings.num_epochs * per_epoch if settings.max_steps == -1 else settings.max_steps
    # Each evaluation is a chance for a worse model to win by luck, and a short run of few epochs ends on its best.
    evaluations = _EVALUATIONS if updates > min(usual * per_epoch, _SHORT_RUN) else 1
    return settings.suggest(warmup_steps=updates // 10, eval_steps=math.ceil(updates / evaluations))


def _layers_to_freeze(
    settings: ClassifySettings, classifier: TextClassifier, train: TextSet, workspace: Workspace
) -> int:
    """The upper half learns about as well as the whole, in half of the time. Comparing a pair may take every layer."""
    encoder = classifier.encoder
    is_slow = workspace.device.type == "cpu" and _forward_flops(encoder, train.tokens.lengths.sum()) > _SLOW_EPOCH
    if is_slow and encoder.unpadded and not (settings.freeze_backbone or classifier.config.reads_pairs):
        return encoder.config.num_hidden_layers // 2
    return 0


def _forward_flops(encoder: Encoder, tokens: float) -> float:
    return 2.0 * tokens * count_parameters(weight for weight in encoder.parameters() if weight.requires_grad)


def _why_not_to_tune(
    settings: ClassifySettings, workspace: Workspace, classifier: TextClassifier, rows: Rows, mean_tokens: float
) -> str | None:
    encoder = classifier.encoder
    forward = _forward_flops(encoder, mean_tokens * len(rows.train))
    if workspace.budget and workspace.budget.flops() < _COST_OF_TUNING * forward:
        return "--time-budget is too short for tuning to gain"
    if classifier.config.reads_pairs and not classifier.takes_cosine:  # It has yet to learn to compare them.
        return None
    if settings.val_fraction == 0:
        return "without validation nothing would tell whether tuning gains"
    if _are_too_few(classifier, rows):
        return "the rows are too few to tune on some and check the gain on others"
    if encoder.reader.windows > 1 and workspace.device.type == "cpu" and not workspace.budget:
        return "tuning on such long texts is slow on a CPU"
    return None
