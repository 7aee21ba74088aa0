"""From prompts to text: chooses a search for each prompt and runs the searches in batches."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn

from stoker.data.tokenizer import Tokenizer
from stoker.generation.beams import BeamSearch
from stoker.generation.characters import BROKEN, CharacterStream, Continuation
from stoker.generation.context import Context, Window
from stoker.generation.context_settings import ContextSettings
from stoker.generation.fast_paths import fast_paths_of
from stoker.generation.keywords.matching import missing_keywords
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.keywords.requirements import Requirements
from stoker.generation.options import DecodingOptions
from stoker.generation.prefix_cache import PrefixCache
from stoker.generation.sampling import Sampling
from stoker.generation.search import Rules, Search
from stoker.models.language import context_length, vocabulary_size
from stoker.runtime.device import varying_shapes
from stoker.runtime.errors import InputError, StokerError, naming
from stoker.runtime.modes import evaluating
from stoker.runtime.signals import stop_point


@dataclass(frozen=True)
class Prompt:
    """What to write from. With keywords, `text` is the beginning of the passage."""

    text: str = ""
    keywords: tuple[str, ...] = ()
    place: str = ""
    """Where it came from, for messages."""
    tokens: tuple[int, ...] = ()
    """What the model reads in place of `text`, such as a whole conversation in its template."""
    lead: str = ""
    """What the model writes first, and is no part of its text."""


@dataclass(frozen=True)
class Completion:
    """One piece of writing."""

    prompt: Prompt
    text: str
    """The new text only."""
    ended: bool
    """Whether the model ended it, and not the limit on tokens."""

    @property
    def missing(self) -> list[str]:
        """The keywords that are in neither the prompt's text nor the new text."""
        return missing_keywords(self.prompt.keywords, self.prompt.text + self.text)


@dataclass(frozen=True)
class _Task:
    prompt: Prompt
    window: Window
    search: Search


@dataclass
class Generator:
    """A model and its tokenizer, ready to write. It leaves the model's mode and the global random state alone."""

    model: nn.Module
    tokenizer: Tokenizer
    prompt_format: PromptFormat | None = None
    """How to show keywords to the model. Without one it never sees them, though they can still be required."""
    rows: int = 32
    """How many texts, counting each beam, go through the model at once."""
    other_end_ids: frozenset[int] = field(default_factory=frozenset)
    """Tokens besides the tokenizer's end token that end a text, such as a chat model's end of turn."""
    prefix_cache: PrefixCache | None = None
    """Keeps what one call has read for the next, as a chat's earlier turns. The weights must not change meanwhile."""
    context_settings: ContextSettings = field(default_factory=ContextSettings)

    @property
    def context(self) -> int:
        """The most tokens that the model reads at once."""
        trained = self.context_settings.block_size if self.context_settings.from_scratch else None
        return trained or context_length(self.model)

    def generate(
        self,
        prompts: Sequence[Prompt],
        options: DecodingOptions,
        *,
        require_keywords: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Iterator[Completion]:
        """Yield `num_samples` outputs for each prompt, in order. Every prompt is checked before any is written.

        `on_text` is given the text as it becomes certain, and outputs are then written one at a time.
        """
        tasks = []
        for number, prompt in enumerate(prompts):
            with naming(prompt.place):
                tasks += self._tasks(prompt, number, options, require_keywords, on_text)
        return self._outputs(tasks, on_text)

    def window(self, prompt: Prompt) -> Window:
        """Return the tokens that a prompt becomes."""
        if prompt.tokens:
            return Window(prompt.tokens)
        if self.prompt_format is None:
            opening = self.tokenizer.opening_ids if self.context_settings.start_token else ()
            return Window((*opening, *self.tokenizer.encode(prompt.text)) or (self.tokenizer.end_id,), len(opening))
        keywords = self.prompt_format.prompt_ids(self.tokenizer, prompt.keywords)
        return Window((*keywords, *self.prompt_format.passage_ids(self.tokenizer, prompt.text)), len(keywords))

    def _tasks(
        self,
        prompt: Prompt,
        number: int,
        options: DecodingOptions,
        require_keywords: bool,
        on_text: Callable[[str], None] | None,
    ) -> list[_Task]:
        window = self.window(prompt)
        if (largest := max(window.tokens)) >= vocabulary_size(self.model):
            raise InputError(
                f"The model has no embedding for {self.tokenizer.tokens[largest]}. Take it out of the prompt."
            )
        is_word = cache(lambda token: any(map(str.isalnum, self.tokenizer.decode([token]))))
        rules = Rules(options, self.other_end_ids | {self.tokenizer.end_id}, window.tokens[window.pinned :], is_word)
        generators = [_generator(options.seed, number, sample) for sample in range(options.num_samples)]
        required = None
        if require_keywords and prompt.keywords:
            required = Requirements(prompt.keywords, self.tokenizer, window.tokens, prompt.text)
        searches: list[Search]
        if options.num_beams == 1 and not required:
            searches = [Sampling(rules, source, self._relay(prompt, window, on_text)) for source in generators]
        elif options.temperature:
            searches = [BeamSearch(rules, source, required) for source in generators]
        else:
            searches = [BeamSearch(rules, generators[0], required, count=options.num_samples)]
        return [_Task(prompt, window, search) for search in searches]

    def _relay(
        self, prompt: Prompt, window: Window, on_text: Callable[[str], None] | None
    ) -> Callable[[int], None] | None:
        """Return what turns a search's tokens into calls of `on_text`."""
        if on_text is None:
            return None
        stream, lead = CharacterStream(self.tokenizer, window.tokens), self._lead(prompt)

        def on_token(token: int) -> None:
            nonlocal lead
            if text := stream.add(token):
                on_text(text.removeprefix(lead))
                lead = ""

        return on_token

    def _lead(self, prompt: Prompt) -> str:
        """Return what the format puts before a passage, which is no part of the text."""
        return self.prompt_format.space if self.prompt_format and not prompt.text else prompt.lead

    def _outputs(self, tasks: list[_Task], on_text: Callable[[str], None] | None) -> Iterator[Completion]:
        prefix_cache = self.prefix_cache or (PrefixCache(self.model) if len(tasks) > 1 else None)
        for batch in _batches(tasks, self.rows if fast_paths_of(self.model).padding and not on_text else 1):
            with evaluating(self.model), varying_shapes():
                self._search(batch, prefix_cache)
            for task in batch:
                continuation = Continuation(self.tokenizer, task.window.tokens)
                for tokens, ended in task.search.results():
                    text = continuation.text(tokens).rstrip(BROKEN).removeprefix(self._lead(task.prompt))
                    if on_text and not isinstance(task.search, Sampling):
                        on_text(text)
                    yield Completion(task.prompt, text, ended)

    def _search(self, tasks: list[_Task], prefix_cache: PrefixCache | None) -> None:
        context = Context(
            self.model, [task.window for task in tasks], self.context, fast_paths_of(self.model), prefix_cache
        )
        running = [(task.search, 1) for task in tasks]
        while running:
            stop_point()
            # A model may have more rows in its head than the tokenizer has tokens.
            logits = context.next_logits()[:, : self.tokenizer.vocab_size]
            if not logits.amax(-1).isfinite().all():
                raise StokerError("The model's scores are not finite. Try --precision fp32, or an earlier checkpoint.")
            steps, going_on, first = [], [], 0
            for search, rows in running:
                if own := search.step(logits[first : first + rows]):
                    steps += [(first + row, token) for row, token in own]
                    going_on.append((search, len(own)))
                first += rows
            if running := going_on:
                context.advance(steps)


def generate_text(
    model: nn.Module, tokenizer: Tokenizer, prompts: Sequence[str], options: DecodingOptions | None = None
) -> list[str]:
    """Return the text that a language model adds to each prompt, `num_samples` times over."""
    outputs = Generator(model, tokenizer).generate([Prompt(text) for text in prompts], options or DecodingOptions())
    return [output.text for output in outputs]


def _generator(seed: int, prompt_number: int, sample: int) -> torch.Generator:
    # Through a hash, so that no two of these streams are the same one shifted.
    return torch.Generator().manual_seed(random.Random(f"{seed} {prompt_number} {sample}").getrandbits(63))


def _batches(tasks: list[_Task], rows: int) -> Iterator[list[_Task]]:
    batch: list[_Task] = []
    for task in tasks:
        if batch and sum(member.search.width for member in batch) + task.search.width > rows:
            yield batch
            batch = []
        batch.append(task)
    if batch:
        yield batch
