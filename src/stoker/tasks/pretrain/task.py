"""The pretraining task: a corpus or a mixture of several, cut into windows, and a language model for it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from torch import nn

from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.readers import shown_path
from stoker.data.text.prepared import PreparedCorpus, is_prepared
from stoker.data.text.token_file import TokenFile
from stoker.generation.context_settings import ContextSettings
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.gpt.cooccurrence import enlarge_stream, start_from_text
from stoker.models.gpt.model import GPT
from stoker.runner.task import Example, Task, Workspace, fingerprint_with_heads
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import DATA, RunFolder
from stoker.tasks.pretrain import PretrainSettings
from stoker.tasks.pretrain.corpus import Corpus, TextOptions, holds_tokens, open_corpus
from stoker.tasks.pretrain.kind import LanguageScores, scoring_trainer_for
from stoker.tasks.pretrain.mixture import MixedWindows, Mixture, open_mixture
from stoker.tasks.pretrain.samples import SampleLogger
from stoker.tasks.pretrain.windows import TokenWindows
from stoker.tasks.text.model import TextModel, check_tokens_fit, describe, perplexity
from stoker.tasks.text.presets import CPU_FLOPS, MOST_EPOCHS_IN_A_BUDGET, largest_vocabulary
from stoker.tasks.text.pretrained import PretrainedModel, lora_learning_rate, refuse_lora_flags
from stoker.trainer import Trainer

# Of the learning rate for conversations: an update on plain text has fewer rows, and more to forget.
LORA_FACTOR = 0.5
STREAM_PER_LR_SCALE = 5
_SIZE_OF_RUN = ("preset", "model_size", "model_config", "n_layer", "n_embd", "max_steps", "num_epochs")


class PretrainTask(Task[PretrainSettings]):
    """Next-token prediction on windows of a corpus, or of a mixture of several."""

    def __init__(self, settings: PretrainSettings, workspace: Workspace) -> None:
        model = _choose_model(settings, workspace)
        largest = _largest_vocabulary(settings, workspace)
        self.data = data = _open_data(model, workspace, largest)
        self.corpora = (
            data.sources if isinstance(data, Mixture) else {", ".join(map(shown_path, settings.train_file)): data}
        )
        train_tokens = sum(len(corpus.train) for corpus in self.corpora.values())
        self.model = model = model.fitted_to(data.tokenizer, train_tokens, workspace)
        settings = model.settings
        self.size = model.size
        self.adapted = _with_adapter(model, workspace)
        if self.adapted:
            settings = self.adapted.settings
            self.size = self.adapted.size(self.adapted.meta_model())
            self.int8_passes = "both" if self.adapted.has_plain_base else None
        if data.tokenizer.vocab_size == largest:
            settings = settings.suggest(vocab_size=data.tokenizer.vocab_size)  # So that a replay learns the same.
        self.settings = settings

        windows = [_windows(name, corpus, settings) for name, corpus in self.corpora.items()]
        self.windows = MixedWindows(windows, data.shares) if isinstance(data, Mixture) else windows[0]
        # Each source of a mixture shuffles itself.
        self.loader = SeekableLoader(self.windows, settings.batch_size, shuffle=isinstance(data, Corpus))

        of_sources = [corpus.val for corpus in self.corpora.values() if settings.weights]
        held_out = [file for file in (data.val, *of_sources) if file and len(file) > 1]
        self.scores = {file: self._scorer(file) for file in held_out}
        for file in [*(corpus.train for corpus in self.corpora.values()), *held_out]:
            check_tokens_fit(file, model.embeddings)

        self.fingerprints = {**data.fingerprints, **(self.adapted.fingerprints if self.adapted else {})}
        self.description = (
            f"{train_tokens:,} training and {sum(map(len, held_out)):,} validation tokens, "
            f"from a vocabulary of {data.tokenizer.vocab_size:,}"
        )
        self.announced = model.announced if model.pretrained else (*model.announced, "init", "betas", "momentum")
        self.initial_weights = "pretrained" if model.pretrained else "random"
        self.max_useful_epochs = 4 if model.pretrained else MOST_EPOCHS_IN_A_BUDGET
        self.example_lengths = settings.block_size
        self.validation_size = sum(len(scores.loader.examples) for scores in self.scores.values())
        earlier = _earlier_validation(settings, data)
        self.earlier_scores = self._scorer(earlier) if earlier else None
        if earlier:
            self.score_notes = ['The "earlier" loss is on the validation text of the run that this one continues.']
        self.test_files = {name: own.test for name, own in self.corpora.items() if own.test and len(own.test) > 1}
        self.has_test_split = bool(self.test_files)
        self.callbacks = [SampleLogger(held_out[0])] if held_out else []

    def build_model(self) -> nn.Module:
        model = self.adapted.build_for_text() if self.adapted else self.model.build()
        if self.settings.init == "text" and not self.model.origin:
            if self.model.pretrained or not isinstance(model, GPT) or model.config.tied:
                raise InputError(
                    "--init text needs a new modern or llama model with an untied head. Give --init random."
                )
            start_from_text(model, [corpus.train.tokens for corpus in self.corpora.values()])
            if (scale := self.settings.embedding_lr_scale) > 1:
                enlarge_stream(model, STREAM_PER_LR_SCALE * scale)
        return model

    def save_config(self, model: nn.Module, folder: Path) -> None:
        describe(self.data.tokenizer, model, folder)
        if self.adapted:
            self.adapted.describe_adapter(model, folder)
        settings = self.settings
        ContextSettings(settings.block_size, settings.start_token, from_scratch=not self.model.pretrained).save(folder)

    def lr_scale(self, parameter_name: str) -> float:
        if parameter_name.endswith("embed_tokens.weight"):
            return self.settings.embedding_lr_scale
        return self.settings.head_lr_scale if parameter_name.endswith("lm_head.weight") else 1.0

    def model_fingerprint(self, model: nn.Module) -> str:
        return fingerprint_with_heads(model, self.settings.n_head)

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        """What the model forgets is measured at the start and for the saved model."""
        return self._own_scores(trainer) | ({} if trainer.steps_done else self._earlier_loss(trainer))

    def _earlier_loss(self, trainer: Trainer) -> dict[str, float]:
        return {"earlier_loss": self.earlier_scores(trainer)["loss"]} if self.earlier_scores else {}

    def _own_scores(self, trainer: Trainer) -> dict[str, float]:
        """A mixture also gets each source's loss. Its whole loss is that on --val-file, or else theirs by share."""
        whole = self.scores[self.data.val](trainer) if self.data.val in self.scores else None
        if isinstance(self.data, Corpus):
            return whole or {}
        sources = {name: corpus.val for name, corpus in self.corpora.items() if corpus.val in self.scores}
        losses = {name: self.scores[file](trainer)["loss"] for name, file in sources.items()}
        if whole is None:
            shares = [share for name, share in zip(self.corpora, self.data.shares, strict=True) if name in losses]
            loss = fmean(losses.values(), shares if any(shares) else None)
            whole = {"loss": loss, "perplexity": perplexity(loss)}
        return whole | {f"loss/{name}": loss for name, loss in losses.items()}

    def load_saved(self, saved: ModelKind) -> Trainer:
        return scoring_trainer_for(saved)

    def evaluate_saved(self, trainer: Trainer) -> Evaluation:
        count = sum(scores.count for scores in self.scores.values())
        scores = self._own_scores(trainer) | self._earlier_loss(trainer)
        return Evaluation(scores | {"count": count, "block_size": self.settings.block_size})

    def evaluate_test(self, trainer: Trainer) -> dict[str, float]:
        """For a mixture, each source's loss."""
        scores = {}
        for name, file in self.test_files.items():
            check_tokens_fit(file, self.model.embeddings)
            scores[name] = self._scorer(file)(trainer)
        if isinstance(self.data, Mixture):
            return {f"loss/{name}": own["loss"] for name, own in scores.items()}
        return scores.popitem()[1]

    def _scorer(self, file: TokenFile) -> LanguageScores:
        settings = self.settings
        batch_size = settings.eval_batch_size or settings.batch_size
        return LanguageScores(file, settings.block_size, batch_size, settings.start_token)

    def notes(self, examples_trained_on: int) -> Sequence[str]:
        if isinstance(self.windows, MixedWindows):
            return [*self.data.notes, *self.windows.describe(list(self.corpora), examples_trained_on)]
        return self.data.notes

    def show(self, batch: BatchIndices) -> list[Example]:
        if not isinstance(self.windows, MixedWindows):
            return _show(self.windows, batch)
        shown: dict[int, Example] = {}
        for windows, part, rows in self.windows.parts(batch):
            shown.update(zip(rows.tolist(), _show(windows, part), strict=True))
        return [shown[row] for row in sorted(shown)]


def _choose_model(settings: PretrainSettings, workspace: Workspace) -> TextModel[PretrainSettings]:
    model = TextModel.choose(settings, workspace.origin)
    if model.pretrained and settings.is_passed("init") and settings.init != "random":
        raise InputError("--init is for a new model, and this one is pretrained. Leave it out.")
    if not settings.lora_rank:
        refuse_lora_flags(settings)
    elif not model.pretrained:
        raise InputError("--lora-rank adapts a model that is already trained. Name one with --pretrained-model.")
    _tell_of_dropped_weights(settings, workspace)
    inputs = [[name] for name in settings.train_file] if settings.weights else [settings.train_file]
    if not settings.is_given("tokenizer") and not workspace.is_reopened and any(map(holds_tokens, inputs)):
        return replace(model, settings=replace(model.settings, tokenizer=None))  # Tokens come with their own.
    return model


def _with_adapter(model: TextModel[PretrainSettings], workspace: Workspace) -> PretrainedModel | None:
    settings = model.settings
    if not settings.lora_rank:
        return None
    name = settings.pretrained_model or str(settings.model_size)
    adapted = PretrainedModel.named(name, settings, workspace.device, workspace.origin)
    if settings.optimizer != "adamw":
        return adapted
    learning_rate = float(f"{LORA_FACTOR * lora_learning_rate(adapted.meta_model()):.1e}")
    return replace(adapted, settings=adapted.settings.suggest(learning_rate=learning_rate, weight_decay=0.0))


def _earlier_validation(settings: PretrainSettings, data: Corpus | Mixture) -> TokenFile | None:
    """The validation tokens that the run of --pretrained-model has kept, if they are not this run's too."""
    path = Path(settings.pretrained_model or "").expanduser()
    kept = (folder / DATA for folder in (path, path.resolve().parent) if RunFolder(folder).exists())
    if not (settings.pretrained_model and path.is_dir() and (folder := next(filter(is_prepared, kept), None))):
        return None
    earlier = Corpus.of(PreparedCorpus(folder))
    own = data.fingerprints
    is_other = earlier.fingerprints["val"] != own["val"] and earlier.tokenizer.fingerprint == own["tokenizer"]
    return earlier.val if is_other and earlier.val and len(earlier.val) > 1 else None


def _largest_vocabulary(settings: PretrainSettings, workspace: Workspace) -> int | None:
    """What the run can afford, where its arithmetic is known before its data."""
    if workspace.budget:
        return largest_vocabulary(workspace.budget.flops())
    is_all_picked = not any(map(settings.is_given, _SIZE_OF_RUN))
    return largest_vocabulary(CPU_FLOPS) if is_all_picked and workspace.device.type == "cpu" else None


def _tell_of_dropped_weights(settings: PretrainSettings, workspace: Workspace) -> None:
    if not workspace.origin or settings.weights or len(settings.train_file) < 2:
        return
    parent = RunFolder(workspace.origin.parent)
    if parent.exists() and (weights := parent.config().get("weights")):
        console.say(
            f"The parent mixed its inputs by --weights {' '.join(f'{weight:g}' for weight in weights)}, but this fork "
            "names its own, and reads them as one corpus. Give --weights again for a mixture."
        )


def _open_data(model: TextModel[PretrainSettings], workspace: Workspace, largest: int | None) -> Corpus | Mixture:
    settings = model.settings
    train = settings.train_file
    options = replace(TextOptions.from_settings(settings), tokenizer=model.tokenizer_name, largest_vocabulary=largest)
    if settings.weights:
        return open_mixture(
            train, settings.weights, settings.val_file, options, workspace.data, as_kept=workspace.is_reopened
        )
    if workspace.is_reopened and is_prepared(workspace.data):
        kept = open_corpus([str(workspace.data)], (), TextOptions(), workspace.data)
        if kept.val or workspace.fingerprints.get("val", "none") == "none":  # Else it validates on others' tokens.
            return kept
    return open_corpus(train, settings.val_file, options, workspace.data)


def _windows(name: str, corpus: Corpus, settings: PretrainSettings) -> TokenWindows:
    windows = TokenWindows(corpus.train, settings.block_size, for_training=True, start_token=settings.start_token)
    if not len(windows):
        raise InputError(
            f"{name} gives {len(corpus.train):,} training tokens, too short for one block of "
            f"{settings.block_size} and the token after it. Give more text, or a smaller --block-size."
        )
    return windows


def _show(windows: TokenWindows, batch: BatchIndices) -> list[Example]:
    file = windows.file
    length = windows.stride + 1
    return [
        Example(
            file.tokenizer.decode(windows.tokens_at(start), show_special=True),
            ", ".join(file.sources(start, start + length)),
        )
        for start in windows.starts(batch).tolist()
    ]
