"""Text from fixed prompts at each evaluation, kept in the run's events for its report."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch
from torch import nn

from stoker.callbacks.base import Callback, Logs
from stoker.data.keywords.prompt_format import PromptFormat
from stoker.data.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.models.decoding.characters import BROKEN
from stoker.models.decoding.options import DecodingOptions
from stoker.models.decoding.writing import Output, Prompt, Writer
from stoker.trainer import Trainer

# Prompt and sample together fit the smallest preset's context, and take a few hundredths of its run.
PROMPT_TOKENS, NEW_TOKENS, PROMPTS = 12, 48, 2


class Samples(Callback):
    """Adds a "sample" event for each prompt. The seed is always the same, so samples differ only as the model does."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        options: DecodingOptions,
        prompt_format: PromptFormat | None = None,
    ) -> None:
        super().__init__()
        self.tokenizer, self.prompts, self.options, self.prompt_format = tokenizer, prompts, options, prompt_format

    @classmethod
    def of_text(cls, file: TokenFile) -> Self:
        """Continue a few evenly spaced pieces of a token file."""
        starts = [number * len(file) // PROMPTS for number in range(PROMPTS)]
        pieces = [file.tokenizer.decode(file.tokens[start : start + PROMPT_TOKENS]) for start in starts]
        prompts = [Prompt(piece.strip(BROKEN)) for piece in pieces]
        return cls(file.tokenizer, prompts, DecodingOptions(max_new_tokens=NEW_TOKENS))

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        if self.trainer.run_log is None:
            return
        for output in write_in_training(self.trainer, self.tokenizer, self.prompts, self.options, self.prompt_format):
            prompt = ", ".join(output.prompt.keywords) or output.prompt.text
            self.trainer.run_log.event("sample", prompt=prompt, text=output.text)


def write_in_training(
    trainer: Trainer,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    options: DecodingOptions,
    prompt_format: PromptFormat | None = None,
) -> list[Output]:
    """Write with the model being trained. Every rank writes the same text, so sharded weights are gathered in step."""
    writer = Writer(trainer.unwrap_model(), tokenizer, prompt_format)
    # A compiled model would be compiled again for every new length.
    with _uncompiled(writer.model), trainer.backend.autocast():
        return list(writer.write(prompts, options))


def _uncompiled(model: nn.Module) -> AbstractContextManager[object]:
    is_compiled = getattr(model, "_compiled_call_impl", None) is not None
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
