"""Follows the answers to one request, and writes them in OpenAI's form: whole, or as a stream of chunks."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from stoker.data.chat.replies import Reply
from stoker.data.tokenizer import Tokenizer
from stoker.generation.characters import BROKEN, Continuation
from stoker.generation.generator import Completion, TextRequest
from stoker.serving.prompts import Question
from stoker.serving.protocol import ApiError, GenerationBody, json_response
from stoker.serving.worker import Report, Worker

Json = dict[str, Any]


@dataclass
class Choice:
    """One answer, and how much of it the client has been sent."""

    index: int
    request: TextRequest
    parse: Callable[..., Reply] | None
    tokenizer: Tokenizer | None
    """Set if log-probabilities are asked for. They are sent whole, at the end."""
    text: str = ""
    sent: Reply = field(default_factory=lambda: Reply("", "", []))
    completion: Completion | None = None

    def update(self, key: str) -> Json | None:
        """What is new since the last call, in a chat under `key`. None if nothing is."""
        done = self.completion
        text = done.text if done else self.text
        tokens = getattr(self.request.search, "tokens", ())
        reply = self.parse(text, tokens, done is not None) if self.parse else Reply("", text, [])
        content, reasoning = reply.content[len(self.sent.content) :], reply.reasoning[len(self.sent.reasoning) :]
        self.sent = reply
        if not (done or content or reasoning):
            return None
        reason = done and ("tool_calls" if reply.calls and done.ended else done.finish_reason)
        choice = {"index": self.index, "logprobs": self._logprobs(), "finish_reason": reason}
        if not self.parse:
            return choice | {"text": content}
        calls = [_call(call) | ({"index": n} if key == "delta" else {}) for n, call in enumerate(reply.calls)]
        parts = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
        empty = {"role": "assistant", "content": None if calls else ""} if key == "message" else {}
        return choice | {key: empty | {name: part for name, part in parts.items() if part}}

    def _logprobs(self) -> Json | None:
        """Without the token that ends the turn. One that holds only part of a character has no bytes."""
        if not (self.completion and self.tokenizer):
            return None
        ids, content = self.completion.token_ids, []
        for place, (token, logprob) in enumerate(zip(ids, self.completion.logprobs, strict=True)):
            if token not in self.request.search.rules.end_ids:
                text = Continuation(self.tokenizer, ids[max(place - 1, 0) : place]).text([token])
                own = None if BROKEN in text else list(text.encode())
                content.append({"token": text, "logprob": max(logprob, -9999), "bytes": own, "top_logprobs": []})
        return {"content": content}


class Answers:
    """An ASGI response. Making it checks the request, and calling it generates, until the client hangs up."""

    def __init__(
        self,
        worker: Worker,
        model_name: str,
        body: GenerationBody,
        questions: Sequence[Question],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._worker, self._body, self._loop = worker, body, loop
        self._events: asyncio.Queue[tuple[int, str | Completion | ApiError]] = asyncio.Queue()
        self._choices: list[Choice] = []
        for number, question in enumerate(questions):
            indices = range(number * body.n, (number + 1) * body.n)
            listeners = list(map(self._report, indices)) if body.stream else None
            requests = question.generator.requests(question.prompt, question.options, number, listeners=listeners)
            tokenizer = question.generator.tokenizer if getattr(body, "logprobs", False) else None
            self._choices += map(partial(Choice, parse=question.parse, tokenizer=tokenizer), indices, requests)
        self._is_chat = questions[0].parse is not None
        self._head = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(12),
            "object": "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Nothing may be sent for a long time, so a failure to send would not show that the client has gone.
        hang_up = asyncio.ensure_future(receive())
        hang_up.add_done_callback(lambda _: self._events.put_nowait((0, ApiError(499, "The client has hung up."))))
        try:
            for choice in self._choices:
                self._worker.start(choice.request, self._report(choice.index))
            if self._body.stream:
                headers = {"Cache-Control": "no-cache"}
                await StreamingResponse(self._stream(), 200, headers, "text/event-stream").stream_response(send)
            else:
                async for _ in self._changed_choices():
                    pass
                choices = [choice.update("message") for choice in self._choices]
                await json_response(self._head | {"choices": choices, "usage": self._usage()})(scope, receive, send)
        finally:
            hang_up.cancel()
            self._worker.cancel([choice.request for choice in self._choices])
            self._choices.clear()  # Their listeners refer back to this, and the collector of cycles runs seldom.

    def _report(self, index: int) -> Report:
        def report(event: Any) -> None:
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

        return report

    async def _changed_choices(self) -> AsyncIterator[Choice]:
        while not all(choice.completion for choice in self._choices):
            index, event = await self._events.get()
            if isinstance(event, ApiError):
                raise event
            choice = self._choices[index]
            if isinstance(event, Completion):
                choice.completion = event
            else:
                choice.text += event
            yield choice

    async def _stream(self) -> AsyncIterator[str]:
        has_usage = self._body.stream_options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})
        for choice in self._choices if self._is_chat else ():
            opening = {"index": choice.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield _event(head | {"choices": [opening]})
        try:
            async for choice in self._changed_choices():
                if update := choice.update("delta"):
                    if update["finish_reason"] and update.get("delta"):  # Some clients read no delta at the end.
                        yield _event(head | {"choices": [update | {"finish_reason": None}]})
                        update |= {"delta": {}, "logprobs": None}
                    yield _event(head | {"choices": [update]})
        except ApiError as error:
            yield _event(error.body)
            return
        if has_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it gets."""
        completions = [choice.completion for choice in self._choices if choice.completion]
        read = sum(completion.prompt_tokens for completion in completions[:: self._body.n])
        generated = sum(len(completion.token_ids) for completion in completions)
        return {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}


def _call(call: Json) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    # Mistral's templates want nine letters or digits, when the call comes back in the next request.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
