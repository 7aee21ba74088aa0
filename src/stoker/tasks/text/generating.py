"""Generating with the model in training, whose samples are kept for the report."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Self

from stoker.callbacks.base import Callback, Logs, TrainerView
from stoker.data.text.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.generation.characters import BROKEN
from stoker.generation.generator import Completion, Generator, Prompt
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.options import DecodingOptions
from stoker.runtime.modes import uncompiled
from stoker.trainer import Trainer

# Prompt and sample together fit the smallest preset's context, and take a few hundredths of its run.
PROMPT_TOKENS = 12
NEW_TOKENS = 48
PROMPTS = 2


class SampleLogger(Callback):
    """Adds a "sample" event for each prompt. The seed is always the same, so samples differ only as the model does."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        options: DecodingOptions,
        prompt_format: PromptFormat | None = None,
        expected: Sequence[str] = (),
    ) -> None:
        self.expected = expected
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.options = options
        self.prompt_format = prompt_format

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
        outputs = generate_in_training(self.trainer, self.tokenizer, self.prompts, self.options, self.prompt_format)
        for output, expected in zip_longest(outputs, self.expected):
            prompt = ", ".join(output.prompt.keywords) or output.prompt.text
            self.trainer.run_log.event(
                "sample", prompt=prompt, text=output.text, expected=expected, continues=not output.prompt.keywords
            )


def generate_in_training(
    trainer: Trainer | TrainerView,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    options: DecodingOptions,
    prompt_format: PromptFormat | None = None,
) -> list[Completion]:
    """Every rank generates the same text, so sharded weights are gathered in step."""
    generator = Generator(trainer.unwrap_model(), tokenizer, prompt_format)
    with uncompiled(), trainer.backend.autocast():
        return list(generator.generate(prompts, options))
