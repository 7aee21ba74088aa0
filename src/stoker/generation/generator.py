"""From prompts to text: chooses a search for each prompt and runs the searches in a `Batch`."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Literal

import torch
from torch import nn

from stoker.data.tokenizer import Tokenizer
from stoker.generation.batch import Batch, Request
from stoker.generation.beams import BeamSearch
from stoker.generation.characters import BROKEN, CharacterStream, Continuation, DecodedStream, TextStream
from stoker.generation.constraints import Grammars
from stoker.generation.context import ContextWindow
from stoker.generation.context_settings import ContextSettings
from stoker.generation.keywords.matching import missing_keywords
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.keywords.requirements import Requirements
from stoker.generation.options import DecodingOptions
from stoker.generation.search import Rules, Sampling
from stoker.models.language import context_length, vocabulary_size
from stoker.runtime import console
from stoker.runtime.device import varying_shapes
from stoker.runtime.errors import InputError, naming
from stoker.runtime.modes import evaluating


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
        opening: The tokens of that markup before the text, with which a constrained answer begins.
        seed: Decides its samples together with the options' seed. If unset, its number among the prompts does.

    Example:
        >>> Prompt("A dog", keywords=("frisbee", "catch"))
    """

    text: str = ""
    keywords: tuple[str, ...] = ()
    place: str = ""
    tokens: tuple[int, ...] = ()
    decode: Callable[[Sequence[int]], str] | None = field(default=None, compare=False, repr=False)
    opening: tuple[int, ...] = ()
    seed: int | None = None


@dataclass(frozen=True)
class Completion:
    """What a model generated after one prompt.

    Attributes:
        prompt: The prompt.
        text: The new text only.
        token_ids: The new tokens, with the end token if the model chose one.
        logprobs: The model's own log-probability of each, before any temperature, penalty, top-k or top-p.
        prompt_tokens: How many tokens the prompt has.
        finish_reason: "length" if `max_new_tokens` ended the text, and else "stop".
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


@dataclass(frozen=True, eq=False)
class TextRequest(Request):
    """A request, with what turns its tokens into text."""

    prompt: Prompt
    decode: Callable[[Sequence[int]], str]
    stream: TextStream | None

    def completions(self) -> list[Completion]:
        """Call it once, when the batch is done with the request. It raises what went wrong with this one."""
        rules, completions = self.search.rules, []
        for token_ids, logprobs in self.search.results():
            has_end_token = not rules.end_ids.isdisjoint(token_ids[-1:])
            text = self.decode(token_ids[:-1] if has_end_token else token_ids)
            text = text[: min((text.index(stop) for stop in rules.options.stop if stop in text), default=None)]
            if self.stream:
                self.stream.finish(text)
            reason: Literal["stop", "length"] = "stop" if has_end_token or self.search.has_stopped else "length"
            completions.append(Completion(self.prompt, text, token_ids, logprobs, len(self.window.tokens), reason))
        return completions


@dataclass
class Generator:
    """Generates text in batches. It leaves the model's mode and the global random state alone.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer.
        prompt_format: How to show keywords to the model. Without one it never sees them, but they can be required.
        rows: How many texts, counting each beam, go through the model at once.
        other_end_ids: Tokens besides the tokenizer's end token that end a text, such as a chat model's end of turn.
        keeps_cache: Whether what one call has computed is kept for the next, such as a chat's earlier turns. The
            weights must then not change.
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
    keeps_cache: bool = False
    context_settings: ContextSettings = field(default_factory=ContextSettings)
    _kept: Batch | None = field(default=None, init=False, repr=False)

    @property
    def context(self) -> int:
        """The most tokens that the model reads at once."""
        trained = self.context_settings.block_size if self.context_settings.from_scratch else None
        return trained or context_length(self.model)

    @property
    def _end_ids(self) -> frozenset[int]:
        return self.other_end_ids | {self.tokenizer.end_id}

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self._end_ids)

    def generate(
        self,
        prompts: Sequence[Prompt],
        options: DecodingOptions,
        *,
        require_keywords: bool = False,
        on_text: Callable[[str], None] | None = None,
        progress: str = "",
    ) -> Iterator[Completion]:
        """Yield `options.num_samples` completions for each prompt, in order. Every prompt is checked first.

        Args:
            prompts: What to generate from.
            options: How to choose tokens. A sample depends on the seed, its own number and its prompt's.
            require_keywords: Whether to search for a text that has all of its prompt's keywords.
            on_text: Is given the text as it becomes certain. Completions are then generated one at a time.
            progress: The description of a progress bar. Without one, none is shown.
        """
        requests = []
        for number, prompt in enumerate(prompts):
            with naming(prompt.place):
                listeners = None if on_text is None else [on_text] * options.num_samples
                requests += self.requests(prompt, options, number, require_keywords, listeners)
        return self._completions(requests, options, 1 if on_text else self.rows, progress)

    def new_batch(self, prompt_chunk: int | None = None) -> Batch:
        """An empty batch, for a caller that adds `requests` as they come and runs its steps."""
        return Batch(self.model, self.tokenizer.vocab_size, self.context, self.rows, prompt_chunk)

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

    def requests(
        self,
        prompt: Prompt,
        options: DecodingOptions,
        number: int = 0,
        require_keywords: bool = False,
        listeners: Sequence[Callable[[str], object]] | None = None,
    ) -> list[TextRequest]:
        """Check a prompt, and return the searches for its samples. Each listener is given one sample's text."""
        window = self.window(prompt)
        if (largest := max(window.tokens)) >= vocabulary_size(self.model):
            raise InputError(
                f"The model has no embedding for {self.tokenizer.tokens[largest]}. Take it out of the prompt."
            )
        is_word = cache(lambda token: any(map(str.isalnum, self.tokenizer.decode([token]))))
        rules = Rules(options, self._end_ids, window.tokens[window.pinned :], is_word)
        required = None
        if require_keywords and prompt.keywords:
            required = Requirements(prompt.keywords, self.tokenizer, window.tokens, prompt.text)
        has_beams = options.num_beams > 1 or required
        if has_beams and options.constraint:
            raise InputError("Beam search cannot keep to a schema or to choices. Give --num-beams 1.")
        matcher = self._grammars.matcher(options.constraint, prompt.opening) if options.constraint else None
        # What a format puts before a passage, or a tokenizer before a constrained answer, is no part of the text.
        lead = " " if matcher else self.prompt_format.space if self.prompt_format and not prompt.text else ""
        decode = partial(_text, prompt.decode or Continuation(self.tokenizer, window.tokens).text, lead)

        requests = []
        are_best_beams = has_beams and not options.temperature
        for index in range(1 if are_best_beams else options.num_samples):
            stream = None
            if listeners or options.stop:
                pieces = (
                    DecodedStream(prompt.decode) if prompt.decode else CharacterStream(self.tokenizer, window.tokens)
                )
                stream = TextStream(pieces, lead, options.stop, listeners[index] if listeners else lambda text: None)
            noise = _random_stream(options.seed, number if prompt.seed is None else prompt.seed, index)
            search: Sampling | BeamSearch
            if has_beams:
                search = BeamSearch(rules, noise, required, count=options.num_samples if are_best_beams else 1)
            else:
                search = Sampling(rules, noise, matcher.copy() if matcher else None, stream.add if stream else None)
            requests.append(TextRequest(window, search, prompt, decode, stream))
        return requests

    def _completions(
        self, requests: list[TextRequest], options: DecodingOptions, rows: int, progress: str
    ) -> Iterator[Completion]:
        batch = self.new_batch() if self._kept is None else self._kept
        self._kept = batch if self.keeps_cache else None
        batch.rows = rows
        batch.drop()  # What an interrupted call has left.
        finished: set[Request] = set()
        cut = 0
        for request in requests:
            batch.add(request)
        # A group at a time, since the model's mode is restored before each yield. Later ones go on in the batch.
        with console.progress(progress, len(requests), quiet=not progress) as advance:
            for start in range(0, len(requests), rows):
                group, before = requests[start : start + rows], len(finished)
                with evaluating(self.model), varying_shapes():
                    while not finished.issuperset(group):
                        finished.update(batch.step())
                advance(len(finished) - before)  # All at once, or the first would seem to have taken the time of all.
                for completion in [completion for request in group for completion in request.completions()]:
                    cut += not completion.ended
                    yield completion
        if cut and options.constraint:
            console.warn(
                f"{cut:,} of {len(requests):,} constrained answers were cut off at {options.max_new_tokens} tokens, "
                "and may not be whole. Raise --max-new-tokens."
            )


def _text(decode: Callable[[Sequence[int]], str], lead: str, tokens: Sequence[int]) -> str:
    return decode(tokens).rstrip(BROKEN).removeprefix(lead)


def _random_stream(seed: int, prompt_number: int, sample_number: int) -> torch.Generator:
    # Through a hash, so that no two of these streams are the same one shifted.
    return torch.Generator().manual_seed(random.Random(f"{seed} {prompt_number} {sample_number}").getrandbits(63))
