"""After each evaluation, the model continues a few pieces of the validation text, for the report."""

from stoker.callbacks.base import Callback, Logs
from stoker.data.text.token_file import TokenFile
from stoker.generation.characters import BROKEN
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.runtime.modes import uncompiled

# Prompt and sample together fit the smallest preset's context, and take a few hundredths of its run.
PROMPT_TOKENS = 12
NEW_TOKENS = 48
PROMPTS = 2


class SampleLogger(Callback):
    """Adds a "sample" event for each prompt. The seed is always the same, so samples differ only as the model does."""

    def __init__(self, file: TokenFile) -> None:
        starts = [number * len(file) // PROMPTS for number in range(PROMPTS)]
        pieces = [file.tokenizer.decode(file.tokens[start : start + PROMPT_TOKENS]) for start in starts]
        self.prompts = [Prompt(piece.strip(BROKEN)) for piece in pieces]
        self.tokenizer = file.tokenizer

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        """Every rank generates the same text, so sharded weights are gathered in step."""
        generator = Generator(self.trainer.unwrap_model(), self.tokenizer)
        with uncompiled(), self.trainer.backend.autocast():
            completions = list(generator.generate(self.prompts, DecodingOptions(max_new_tokens=NEW_TOKENS)))
        for each in completions:
            self.trainer.run_log.event("sample", prompt=each.prompt.text, text=each.text, continues=True)
