"""Loss, perplexity and bits per byte of a language model, in training and for `stoker evaluate`."""

import math
import tempfile
from pathlib import Path
from typing import Any

from stoker.data.corpus import TextOptions, tokenize_for_evaluation
from stoker.data.loader import SeekableLoader
from stoker.data.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.data.windows import TokenWindows
from stoker.jobs.pretrain import LanguageEvaluationSettings
from stoker.jobs.runner.plan import scoring_trainer
from stoker.jobs.text.model import perplexity
from stoker.models.language import context_length, load_language_model
from stoker.models.published.scoring import score_from_logits
from stoker.runtime.device import choose_device, choose_precision
from stoker.runtime.errors import InputError
from stoker.trainer import Trainer

LONGEST_DEFAULT_WINDOW = 2048
_CHUNK_TOKENS = 2**22


class LanguageScores:
    """Scores every token but the first, in windows of `block_size` that do not overlap."""

    def __init__(self, file: TokenFile, block_size: int, batch_size: int) -> None:
        self.loader = SeekableLoader(TokenWindows(file, block_size, for_training=False), batch_size)
        self.count = len(file) - 1
        chunks = (file.tokens[start : start + _CHUNK_TOKENS] for start in range(1, len(file), _CHUNK_TOKENS))
        self.text_bytes = sum(map(file.tokenizer.count_bytes, chunks))

    def __call__(self, trainer: Trainer) -> dict[str, float]:
        loss = trainer.evaluate(self.loader)["loss"]
        scores = {"loss": loss, "perplexity": perplexity(loss)}
        if self.text_bytes:
            scores["bits_per_byte"] = loss * self.count / math.log(2) / self.text_bytes
        return scores


def evaluate(folder: Path, settings: LanguageEvaluationSettings) -> dict[str, Any]:
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    with tempfile.TemporaryDirectory() as scratch:
        options = TextOptions.from_settings(settings)
        file = tokenize_for_evaluation(settings.data, Tokenizer.load(folder), options, Path(scratch, "data"))
        if len(file) < 2:
            raise InputError(f"{', '.join(settings.data)} has under two tokens, so there is nothing to predict.")
        model = load_language_model(folder).to(device)
        score_from_logits(model)
        context = context_length(model)
        block_size = settings.block_size or min(context, LONGEST_DEFAULT_WINDOW)
        if block_size > context:
            raise InputError(f"--block-size {block_size} is longer than the model's context of {context}. Lower it.")
        scores = LanguageScores(file, block_size, settings.batch_size or max(2048 // block_size, 1))
        return scores(scoring_trainer(model, precision)) | {"count": scores.count}
