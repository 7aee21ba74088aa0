"""A language model that continues plain text, and its loss, perplexity and bits per byte on such text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.data.loader import SeekableLoader
from stoker.data.text.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.generation.context_settings import ContextSettings
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.huggingface.scoring import score_from_logits
from stoker.models.language import context_length, vocabulary_size
from stoker.runtime.errors import InputError
from stoker.runtime.files import scratch_folder
from stoker.runtime.run_folder import DATA
from stoker.settings import EvaluationSettings
from stoker.tasks.pretrain.corpus import TextOptions, tokenize_for_evaluation
from stoker.tasks.pretrain.windows import TokenWindows
from stoker.tasks.text.kind import LanguageKind
from stoker.tasks.text.model import check_tokens_fit, perplexity
from stoker.trainer import Trainer

LONGEST_DEFAULT_WINDOW = 2048


class LanguageScores:
    """Scores every token but the first, in windows of `block_size` that do not overlap."""

    def __init__(self, file: TokenFile, block_size: int, batch_size: int, start_token: bool) -> None:
        windows = TokenWindows(file, block_size, for_training=False, start_token=start_token)
        self.loader = SeekableLoader(windows, batch_size)
        self.count, self.text_bytes = windows.totals()

    def __call__(self, trainer: Trainer) -> dict[str, float]:
        loss = trainer.evaluate(self.loader)["loss"]
        scores = {"loss": loss, "perplexity": perplexity(loss)}
        if self.text_bytes:
            scores["bits_per_byte"] = loss * self.count / math.log(2) / self.text_bytes
        return scores


class PlainTextKind(LanguageKind):
    @classmethod
    def claims(cls, folder: Path, settings: Any) -> bool:
        """All that no other kind takes, since loading it tells best what is wrong with it."""
        return True

    def unused_flag(self, flag: str) -> InputError:
        if not isinstance(self.settings, EvaluationSettings):
            return super().unused_flag(flag)
        return InputError(
            f"This data is scored by its likelihood, and nothing is generated, so {flag} has no effect. Leave it out; "
            "or, to have rows answered, name their column of prompts with --prompt-field."
        )

    def evaluate_on_own_data(self) -> Evaluation:
        settings = self.settings
        if settings.predictions:
            raise self.unused_flag("--predictions")
        context_settings = ContextSettings.load(self.folder)
        with scratch_folder() as scratch:
            options = replace(TextOptions.from_settings(settings), start_token=context_settings.start_token)
            file = tokenize_for_evaluation(settings.data, Tokenizer.load(self.folder), options, scratch / "data")
            if len(file) < 2:
                raise InputError(f"{', '.join(settings.data)} has under two tokens, so there is nothing to predict.")
            trainer = scoring_trainer_for(self)
            check_tokens_fit(file, vocabulary_size(trainer.module))
            context = context_length(trainer.module)
            of_run = _block_size_of_data(settings.data) or context_settings.block_size
            block_size = settings.block_size or min(context, of_run or LONGEST_DEFAULT_WINDOW)
            if block_size > context:
                raise InputError(
                    f"--block-size {block_size} is longer than the model's context of {context}. Lower it."
                )
            batch_size = settings.batch_size or max(2048 // block_size, 1)
            scores = LanguageScores(file, block_size, batch_size, context_settings.start_token)
            return Evaluation(scores(trainer) | {"count": scores.count, "block_size": block_size})


KINDS = (PlainTextKind,)


def scoring_trainer_for(saved: ModelKind) -> Trainer:
    model = saved.load_for_inference()
    score_from_logits(model)
    return saved.trainer(model)


def _block_size_of_data(names: Sequence[str]) -> int | None:
    """On a run's own tokens, any model is scored as that run scored its own."""
    path = Path(names[0]).expanduser().absolute()
    folders = (folder for folder in (path, *path.parents[:2]) if folder.name == DATA)
    return next(filter(None, (ContextSettings.load(folder).block_size for folder in folders)), None)
