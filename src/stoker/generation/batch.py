"""The one decoding loop. Requests join and leave a batch between its steps, each with options of its own."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stoker.generation.beams import BeamSearch
from stoker.generation.context import ContextWindow, PaddedDecoder, decoder_for
from stoker.generation.search import Sampling, Steps, sample
from stoker.runtime.device import to_device
from stoker.runtime.signals import stop_point


@dataclass(frozen=True, eq=False)
class Request:
    """One search after one prompt. It holds all of its own state, so any requests can share a batch."""

    window: ContextWindow
    search: Sampling | BeamSearch


class Batch:
    """Call it in evaluation mode. The weights must not change while it lives, as it keeps what it has computed.

    Args:
        model: A causal language model.
        vocab_size: The tokenizer's. A model may have more rows in its head.
        context: The most tokens that the model reads at once.
        rows: How many texts, counting each beam, go through the model at once. Further requests wait.
        prompt_chunk: A prompt is read so many tokens in a step, so that a long one does not hold up the other rows.
    """

    def __init__(self, model: nn.Module, vocab_size: int, context: int, rows: int, prompt_chunk: int | None) -> None:
        self.rows = rows
        self._vocab_size, self._context = vocab_size, context
        self._decoder = decoder_for(model, context)
        self._chunk = context if prompt_chunk is None or isinstance(self._decoder, PaddedDecoder) else prompt_chunk
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, list[ContextWindow]] = {}
        self._reading: dict[Request, int] = {}
        """For those whose prompt is still being read: how far."""

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def drop(self, is_unwanted: Callable[[Request], bool] = lambda request: True) -> None:
        """Take requests out before their end."""
        self._waiting = deque(request for request in self._waiting if not is_unwanted(request))
        self._running = {request: own for request, own in self._running.items() if not is_unwanted(request)}

    def drop_failing(self) -> list[Request]:
        """After a step has raised: take out and return the requests that fail alone, or else the latest."""
        failing = []
        for request, windows in self._running.items():
            try:
                self._decoder.next_logits([windows[0].tokens])
            except Exception:
                failing.append(request)
        failing = failing or list(self._running)[-1:]
        self.drop(failing.__contains__)
        return failing

    def step(self) -> list[Request]:
        """Add a token to each running request, and return those that are over. The host waits for the device once."""
        stop_point()
        self._admit()
        reading = ((request, end + self._chunk) for request, end in self._reading.items())
        self._reading = {request: end for request, end in reading if end < self._length_of(request)}
        ready = {request: windows for request, windows in self._running.items() if request not in self._reading}
        rows = [window.tokens for windows in ready.values() for window in windows]
        beginnings = [self._running[request][0].tokens[:end] for request, end in self._reading.items()]
        places = {row: place for place, row in enumerate(dict.fromkeys(rows + beginnings))}
        logits = self._decoder.next_logits(list(places))[:, : self._vocab_size]
        if not ready:
            return []
        if list(places) != rows:
            logits = logits[to_device(torch.tensor([places[row] for row in rows]), logits.device)]
        finished = []
        for (request, windows), steps in zip(ready.items(), _choose(ready, logits), strict=True):
            self._running[request] = [windows[parent].grown(token, self._context) for parent, token in steps]
            if not steps:
                del self._running[request]
                finished.append(request)
        return finished

    def _length_of(self, request: Request) -> int:
        """0 for one that has been dropped."""
        return len(self._running[request][0].tokens) if request in self._running else 0

    def _admit(self) -> None:
        room = self.rows - sum(request.search.width for request in self._running)
        # Padded rows that begin at different steps take a forward pass each, so they wait to begin together.
        if isinstance(self._decoder, PaddedDecoder) and 2 * room < self.rows:
            return
        while self._waiting and (self._waiting[0].search.width <= room or not self._running):
            request = self._waiting.popleft()
            self._running[request] = [request.window.last(self._context)]
            self._reading[request] = 0
            room -= request.search.width


def _choose(ready: dict[Request, list[ContextWindow]], logits: Tensor) -> list[Steps]:
    samplings = [request.search for request in ready if isinstance(request.search, Sampling)]
    if len(samplings) == len(ready):
        return sample(samplings, logits)
    parts = logits.cpu().split(list(map(len, ready.values())))
    return [request.search.step(own) for request, own in zip(ready, parts, strict=True)]
