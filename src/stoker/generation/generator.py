"""From prompts to text: chooses a search for each prompt and runs the searches in batches."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn

from stoker.data.tokenizer import Tokenizer
from stoker.generation.beams import BeamSearch
from stoker.generation.characters import BROKEN, CharacterStream, Continuation, DecodedStream
from stoker.generation.context import Context, ContextWindow, fast_paths_of
from stoker.generation.context_settings import ContextSettings
from stoker.generation.keywords.matching import missing_keywords
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.keywords.requirements import Requirements
from stoker.generation.options import DecodingOptions
from stoker.generation.prefix_cache import PrefixCache
from stoker.generation.search import Output, Rules, Sampling, Steps, sample
from stoker.models.language import context_length, vocabulary_size
from stoker.runtime.device import varying_shapes
from stoker.runtime.errors import InputError, naming
from stoker.runtime.modes import evaluating
from stoker.runtime.signals import stop_point


@dataclass(frozen=True)
class Prompt:
    """What to generate from.

    Args:
        text: The text to continue. With keywords, the beginning of the passage.
        keywords: Words to show to a model that was trained on keywords, or to require in its text.
        place: Where the prompt came from, for messages.
        tokens: What the model reads in place of `text`, such as a whole conversation in its template.
        decode: Turns the new tokens into the completion's text, where a template wraps answers in markup. More tokens
            may only add to what it returns.

    Example:
        >>> Prompt("A dog", keywords=("frisbee", "catch"))
    """

    text: str = ""
    keywords: tuple[str, ...] = ()
    place: str = ""
    tokens: tuple[int, ...] = ()
    decode: Callable[[Sequence[int]], str] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Completion:
    """What a model generated after one prompt.

    Attributes:
        prompt: The prompt.
        text: The new text only.
        token_ids: The new tokens, with the end token if the model chose one.
        logprobs: The model's own log-probability of each, before any temperature, penalty, top-k or top-p.
        prompt_tokens: How many tokens the prompt has.
        finish_reason: "stop" if the model ended the text, and "length" if `max_new_tokens` did.
    """

    prompt: Prompt
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    prompt_tokens: int
    finish_reason: Literal["stop", "length"]

    @property
    def ended(self) -> bool:
        """Whether the model ended the text."""
        return self.finish_reason == "stop"

    @property
    def missing(self) -> list[str]:
        """The keywords that are in neither the prompt's text nor the new text."""
        return missing_keywords(self.prompt.keywords, self.prompt.text + self.text)


@dataclass(frozen=True)
class _Request:
    """One search after one prompt. It holds all of its own state, so any requests can share a batch."""

    prompt: Prompt
    window: ContextWindow
    search: Sampling | BeamSearch


@dataclass
class Generator:
    """Generates text in batches. It leaves the model's mode and the global random state alone.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer.
        prompt_format: How to show keywords to the model. Without one it never sees them, but they can be required.
        rows: How many texts, counting each beam, go through the model at once.
        other_end_ids: Tokens besides the tokenizer's end token that end a text, such as a chat model's end of turn.
        prefix_cache: Keeps what one call has read for the next, such as a chat's earlier turns. The weights must not
            change meanwhile.
        context_settings: How the model was shown its text in training.

    Example:
        >>> generator = Generator(load_language_model("gpt2"), Tokenizer.load("gpt2"))
        >>> [completion] = generator.generate([Prompt("The steam engine")], DecodingOptions(max_new_tokens=8))
        >>> len(completion.token_ids), completion.finish_reason
        (8, 'length')
    """

    model: nn.Module
    tokenizer: Tokenizer
    prompt_format: PromptFormat | None = None
    rows: int = 32
    other_end_ids: frozenset[int] = field(default_factory=frozenset)
    prefix_cache: PrefixCache | None = None
    context_settings: ContextSettings = field(default_factory=ContextSettings)

    @property
    def context(self) -> int:
        """The most tokens that the model reads at once."""
        trained = self.context_settings.block_size if self.context_settings.from_scratch else None
        return trained or context_length(self.model)

    @property
    def _end_ids(self) -> frozenset[int]:
        return self.other_end_ids | {self.tokenizer.end_id}

    def generate(
        self,
        prompts: Sequence[Prompt],
        options: DecodingOptions,
        *,
        require_keywords: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Iterator[Completion]:
        """Yield `options.num_samples` completions for each prompt, in order. Every prompt is checked first.

        Args:
            prompts: What to generate from.
            options: How to choose tokens. A sample depends on the seed, its own number and its prompt's number.
            require_keywords: Whether to search for a text that has all of its prompt's keywords.
            on_text: Is given the text as it becomes certain. Completions are then generated one at a time.
        """
        requests = []
        for number, prompt in enumerate(prompts):
            with naming(prompt.place):
                requests += self._requests(prompt, number, options, require_keywords, on_text)
        return self._completions(requests, on_text)

    def window(self, prompt: Prompt) -> ContextWindow:
        """Return the tokens that a prompt becomes."""
        if prompt.tokens:
            return ContextWindow(prompt.tokens)
        if self.prompt_format is None:
            opening = self.tokenizer.opening_ids if self.context_settings.start_token else ()
            return ContextWindow(
                (*opening, *self.tokenizer.encode(prompt.text)) or (self.tokenizer.end_id,), len(opening)
            )
        keywords = self.prompt_format.prompt_ids(self.tokenizer, prompt.keywords)
        return ContextWindow((*keywords, *self.prompt_format.passage_ids(self.tokenizer, prompt.text)), len(keywords))

    def _requests(
        self,
        prompt: Prompt,
        number: int,
        options: DecodingOptions,
        require_keywords: bool,
        on_text: Callable[[str], None] | None,
    ) -> list[_Request]:
        window = self.window(prompt)
        if (largest := max(window.tokens)) >= vocabulary_size(self.model):
            raise InputError(
                f"The model has no embedding for {self.tokenizer.tokens[largest]}. Take it out of the prompt."
            )
        is_word = cache(lambda token: any(map(str.isalnum, self.tokenizer.decode([token]))))
        rules = Rules(options, self._end_ids, window.tokens[window.pinned :], is_word)
        streams = [_random_stream(options.seed, number, index) for index in range(options.num_samples)]
        required = None
        if require_keywords and prompt.keywords:
            required = Requirements(prompt.keywords, self.tokenizer, window.tokens, prompt.text)
        searches: list[Sampling | BeamSearch]
        if options.num_beams == 1 and not required:
            searches = [Sampling(rules, stream, self._relay(prompt, window, on_text)) for stream in streams]
        elif options.temperature:
            searches = [BeamSearch(rules, stream, required) for stream in streams]
        else:
            searches = [BeamSearch(rules, streams[0], required, count=options.num_samples)]
        return [_Request(prompt, window, search) for search in searches]

    def _relay(
        self, prompt: Prompt, window: ContextWindow, on_text: Callable[[str], None] | None
    ) -> Callable[[int], None] | None:
        """Return what turns a search's tokens into calls of `on_text`."""
        if on_text is None:
            return None
        stream = DecodedStream(prompt.decode) if prompt.decode else CharacterStream(self.tokenizer, window.tokens)
        lead = self._lead(prompt)

        def on_token(token: int) -> None:
            nonlocal lead
            if text := stream.add(token):
                on_text(text.removeprefix(lead))
                lead = ""

        return on_token

    def _lead(self, prompt: Prompt) -> str:
        """Return what the format puts before a passage, which is no part of the text."""
        return self.prompt_format.space if self.prompt_format and not prompt.text else ""

    def _completions(self, requests: list[_Request], on_text: Callable[[str], None] | None) -> Iterator[Completion]:
        prefix_cache = self.prefix_cache or (PrefixCache(self.model) if len(requests) > 1 else None)
        for batch in _batches(requests, self.rows if fast_paths_of(self.model).padding and not on_text else 1):
            with evaluating(self.model), varying_shapes():
                self._decode(batch, prefix_cache)
            for request in batch:
                for output in request.search.results():
                    completion = self._completion(request, output)
                    if on_text and isinstance(request.search, BeamSearch):
                        on_text(completion.text)
                    yield completion

    def _completion(self, request: _Request, output: Output) -> Completion:
        prompt, prompt_ids = request.prompt, request.window.tokens
        token_ids, logprobs = output
        has_ended = not self._end_ids.isdisjoint(token_ids[-1:])
        decode = prompt.decode or Continuation(self.tokenizer, prompt_ids).text
        text = decode(token_ids[:-1] if has_ended else token_ids).rstrip(BROKEN).removeprefix(self._lead(prompt))
        return Completion(prompt, text, token_ids, logprobs, len(prompt_ids), "stop" if has_ended else "length")

    def _decode(self, requests: list[_Request], prefix_cache: PrefixCache | None) -> None:
        """Run a batch of searches to their ends, with one forward pass a step. One that is over leaves the batch."""
        windows = [request.window for request in requests]
        context = Context(self.model, windows, self.context, fast_paths_of(self.model), prefix_cache)
        row_counts = {request.search: 1 for request in requests}
        while row_counts:
            stop_point()
            # A model may have more rows in its head than the tokenizer has tokens.
            logits = context.next_logits()[:, : self.tokenizer.vocab_size]
            steps = dict(zip(row_counts, _step(row_counts, logits), strict=True))
            firsts = dict(zip(row_counts, accumulate(row_counts.values(), initial=0), strict=False))
            row_counts = {search: len(own) for search, own in steps.items() if own}
            if row_counts:
                context.advance([(firsts[search] + row, token) for search, own in steps.items() for row, token in own])


def _step(row_counts: dict[Sampling | BeamSearch, int], logits: Tensor) -> list[Steps]:
    """Give each search its rows of the logits. Either way, the host waits for the device only once."""
    samplings = [search for search in row_counts if isinstance(search, Sampling)]
    if len(samplings) == len(row_counts):
        return sample(samplings, logits)
    parts = logits.cpu().split(list(row_counts.values()))
    return [search.step(own) for search, own in zip(row_counts, parts, strict=True)]


def _random_stream(seed: int, prompt_number: int, sample_number: int) -> torch.Generator:
    # Through a hash, so that no two of these streams are the same one shifted.
    return torch.Generator().manual_seed(random.Random(f"{seed} {prompt_number} {sample_number}").getrandbits(63))


def _batches(requests: list[_Request], rows: int) -> Iterator[list[_Request]]:
    batch: list[_Request] = []
    for request in requests:
        if batch and sum(member.search.width for member in batch) + request.search.width > rows:
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch
