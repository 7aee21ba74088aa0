"""The one thread that runs the model. Others hand it work, which it takes up between the steps of its batch."""

import asyncio
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from stoker.generation.batch import Batch, Request
from stoker.generation.generator import TextRequest
from stoker.runtime import console
from stoker.runtime.device import varying_shapes
from stoker.runtime.errors import InputError
from stoker.runtime.modes import evaluating
from stoker.serving.protocol import ApiError

T = TypeVar("T")
Report = Callable[[Any], object]
"""Is given a result, or an `ApiError`. It is called on the worker's thread."""

_PROMPT_CHUNK = 256
_STOPPING = "The server is stopping."
# On Windows, Ctrl-C does not end a wait.
_SECONDS_IN_A_WAIT = 0.2


class Worker:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.generator = model.generator if hasattr(type(model), "generator") else None
        self.batch: Batch | None = None
        if self.generator:
            self.generator.rows = model.settings.batch_size
            with model.autocast():
                self.batch = self.generator.new_batch(_PROMPT_CHUNK)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._reports: dict[Any, Report] = {}
        """For all work that has been handed in and is not over."""
        self._is_stopped = False

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function of the model, such as a classifier's."""
        results: asyncio.Queue[T | ApiError] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        self._expect(function, lambda result: loop.call_soon_threadsafe(results.put_nowait, result))
        self._inbox.put(lambda: self._finish(function, function))
        if isinstance(result := await results.get(), ApiError):
            raise result
        return result

    def start(self, request: TextRequest, report: Report) -> None:
        """Have a request generated. Its completion is reported."""
        assert self.batch is not None
        self._expect(request, report)
        self._inbox.put(partial(self.batch.add, request))

    def cancel(self, requests: Sequence[Request]) -> None:
        assert self.batch is not None
        if unfinished := {request for request in requests if self._reports.pop(request, None)}:
            self._inbox.put(partial(self.batch.drop, unfinished.__contains__))

    def stop(self) -> None:
        self._is_stopped = True

    def run(self) -> None:
        """Work until `stop` or Ctrl-C. What is not over by then is told so."""
        try:
            with ExitStack() as contexts:
                if self.generator:
                    for context in (self._model.autocast(), evaluating(self.generator.model), varying_shapes()):
                        contexts.enter_context(context)
                while not self._is_stopped:
                    with suppress(Empty):
                        self._inbox.get(block=not self.batch, timeout=_SECONDS_IN_A_WAIT)()
                    for _ in range(self._inbox.qsize()):
                        self._inbox.get()()
                    if self.batch:
                        self._step(self.batch)
        finally:
            self._is_stopped = True
            for work in list(self._reports):
                self._report(work, ApiError(503, _STOPPING))

    def _step(self, batch: Batch) -> None:
        try:
            finished: list[Any] = batch.step()
        except Exception as error:  # Such as a lack of memory for one long prompt.
            failure = as_api_error(error)
            for request in batch.drop_failing():
                self._report(request, failure)
        else:
            for request in finished:
                self._finish(request, lambda request=request: request.completions()[0])  # type: ignore[misc]

    def _expect(self, work: Any, report: Report) -> None:
        self._reports[work] = report
        if self._is_stopped:
            self._report(work, ApiError(503, _STOPPING))

    def _finish(self, work: Any, result_of: Callable[[], Any]) -> None:
        try:
            result = result_of()
        except Exception as error:
            result = as_api_error(error)
        self._report(work, result)

    def _report(self, work: Any, result: Any) -> None:
        if report := self._reports.pop(work, None):
            report(result)


def as_api_error(error: Exception) -> ApiError:
    """The cause of an unforeseen error goes to the console, since it may name the server's files."""
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    console.say("A request failed:\n" + "".join(traceback.format_exception(error)).rstrip())
    return ApiError(500, "The model failed on this request. The server's console has the cause.")
