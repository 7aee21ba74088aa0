"""Writing with a model: one from a folder, or the one in training, whose samples are kept for the report."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Self

from stoker.callbacks.base import Callback, Logs, TrainerView
from stoker.data.chat.chat_format import ChatFormat
from stoker.data.text.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.generation.characters import BROKEN
from stoker.generation.context_settings import ContextSettings
from stoker.generation.generator import Completion, Generator, Prompt
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.options import DecodingOptions
from stoker.models.language import end_ids, load_language_model
from stoker.runtime import console
from stoker.runtime.modes import uncompiled
from stoker.tasks.text.model import check_tokenizer_fits
from stoker.trainer import Trainer

# Prompt and sample together fit the smallest preset's context, and take a few hundredths of its run.
PROMPT_TOKENS = 12
NEW_TOKENS = 48
PROMPTS = 2


def load_generator(folder: Path) -> Generator:
    """Load a model folder's model, tokenizer, prompt format and end tokens."""
    model = load_language_model(folder)
    tokenizer = Tokenizer.load(folder)
    check_tokenizer_fits(tokenizer, model, folder)
    return Generator(
        model,
        tokenizer,
        PromptFormat.load(folder),
        other_end_ids=frozenset(end_ids(model)),
        context_settings=ContextSettings.load(folder),
    )


def load_chat(folder: Path, system: str | None) -> tuple[Generator, ChatFormat]:
    """Load a model folder's writer, which stops at the end of a turn, and its chat format."""
    chat = ChatFormat.load(folder, system=system)
    for note in chat.notes:
        console.say(note)
    generator = load_generator(folder)
    generator.prompt_format = None
    generator.other_end_ids |= chat.end_ids
    return generator, chat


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
    """Write with the model being trained. Every rank writes the same text, so sharded weights are gathered in step."""
    generator = Generator(trainer.unwrap_model(), tokenizer, prompt_format)
    with uncompiled(), trainer.backend.autocast():
        return list(generator.generate(prompts, options))
