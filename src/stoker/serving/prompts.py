"""From the body of a request to what the generator takes: prompts, options and constraints."""

import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock
from typing import Any

from stoker.data.chat.chat_format import ChatFormat, is_finetuned
from stoker.data.chat.extensions import extend
from stoker.data.chat.messages import ASSISTANT, SYSTEM, TOOL, USER, Conversation, link_calls, parse_tools, turn
from stoker.data.chat.replies import Reply, Tools
from stoker.data.chat.round_trip import RoundTrip
from stoker.data.chat.template import THINK
from stoker.generation.chat import ChatPrompter
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import Constraint, DecodingOptions
from stoker.runtime.errors import InputError
from stoker.serving.protocol import MOST_ANSWERS, ApiError, ChatBody, CompletionBody, GenerationBody, Message, Tool


@dataclass(frozen=True)
class Question:
    """One prompt of a request."""

    generator: Generator
    prompt: Prompt
    options: DecodingOptions
    parse: Callable[..., Reply] | None = None
    """In a chat: takes an answer's text and its tokens apart."""


class Prompter:
    """Reads requests for a language model. Any thread may call it."""

    def __init__(self, model: Any) -> None:
        settings = model.settings
        self._generator: Generator = model.generator
        self._default_tokens: int = settings.max_new_tokens
        self._lock = Lock()
        self._prompters: dict[tuple[str, bool], tuple[ChatPrompter, RoundTrip]] = {}
        self._chat = None
        if is_finetuned(model.folder) or self._generator.tokenizer.config.get("chat_template"):
            self._chat = ChatFormat.load(model.folder, system=settings.system, tools_file=settings.tools)
            ends = self._generator.other_end_ids | self._chat.end_ids
            self._chat_generator = replace(self._generator, other_end_ids=ends)
            self._prompter(self._chat)
        elif settings.system is not None or settings.tools is not None:
            raise InputError(f"{settings.model} has no chat template, so it takes no --system or --tools.")

    def of_completion(self, body: CompletionBody) -> list[Question]:
        if len(body.prompt) * body.n > MOST_ANSWERS:
            raise ApiError(400, f"A request can have {MOST_ANSWERS} answers. Send fewer prompts.", param="prompt")
        options = _options(body, _constraint(body), is_greedy=False)
        prompts = map(Prompt, body.prompt)
        return [Question(self._generator, each, self._fitted(options, each, body.max_tokens)) for each in prompts]

    def of_chat(self, body: ChatBody) -> list[Question]:
        if self._chat is None:
            raise ApiError(404, "This model has no chat template. Use /v1/completions, or `stoker finetune` it first.")
        messages = [_turn(number, message) for number, message in enumerate(body.messages)]
        link_calls(messages)
        for number, message in enumerate(messages):
            if message["role"] == TOOL and not any("tool_calls" in earlier for earlier in messages[:number]):
                problem = f"messages.{number} is a tool's result. Put the assistant's turn with its call before it."
                raise ApiError(400, problem, param=f"messages.{number}.role")
        # `strict` is for the server, and training shows the model a schema without it.
        given = parse_tools([tool.function.model_dump(exclude_unset=True, exclude={"strict"}) for tool in body.tools])
        chat = replace(self._chat, tools=()) if body.tool_choice == "none" else self._chat
        conversation = chat.with_defaults(Conversation(tuple(messages), () if body.tool_choice == "none" else given))
        with self._lock:
            prompter = self._prompter_for(chat, conversation)
            prompt = prompter.prompt(conversation)
            chat = prompter.chat
            constraint = _chat_constraint(body, chat, conversation.tools)
            parse = partial(_parse, chat, conversation.tools, prompt)
        options = _options(body, constraint, is_greedy=body.n == 1 and body.top_p is None and not body.top_k)
        options = self._fitted(options, prompt, body.max_completion_tokens or body.max_tokens)
        return [Question(self._chat_generator, prompt, options, parse)]

    def _prompter_for(self, chat: ChatFormat, conversation: Conversation) -> ChatPrompter:
        """With the template extended, as for training, if it would lose part of the conversation."""
        with suppress(InputError):
            return self._checked(chat, conversation)
        return self._checked(replace(chat, template=extend(chat.template, [conversation])[0]), conversation)

    def _checked(self, chat: ChatFormat, conversation: Conversation) -> ChatPrompter:
        prompter, round_trip = self._prompter(chat)
        round_trip.check_question(prompter.chat.prepared(conversation))
        return prompter

    def _prompter(self, chat: ChatFormat) -> tuple[ChatPrompter, RoundTrip]:
        if (key := (chat.template.source, bool(chat.tools))) not in self._prompters:
            self._prompters[key] = ChatPrompter(chat), RoundTrip(chat.template)
        return self._prompters[key]

    def _fitted(self, options: DecodingOptions, prompt: Prompt, limit: int | None) -> DecodingOptions:
        """An answer ends where the context does, so that the model never loses sight of the prompt's beginning."""
        length, context = len(self._generator.window(prompt).tokens), self._generator.context
        if length >= context:
            message = f"The prompt has {length:,} tokens, and the model's context is {context:,}. Shorten it."
            raise ApiError(400, message, "context_length_exceeded")
        return replace(options, max_new_tokens=min(limit or self._default_tokens, context - length))


def _turn(number: int, message: Message) -> dict[str, Any]:
    role = SYSTEM if message.role == "developer" else message.role
    own = {ASSISTANT: {"reasoning_content", "tool_calls"}, TOOL: {"tool_call_id"}}.get(role, set()) | {"name"}
    fields = {name: value for name, value in message if name in own and value}
    if role in (USER, TOOL) and "content" not in message.model_fields_set:
        raise ApiError(400, f"messages.{number} has no content.", param=f"messages.{number}.content")
    if message.tool_calls and role != ASSISTANT:
        raise ApiError(400, "Only the assistant makes tool_calls.", param=f"messages.{number}.tool_calls")
    if message.tool_calls:
        fields["tool_calls"] = [
            {
                "type": "function",
                "function": {"name": call.function.name, "arguments": _object(call.function.arguments)},
            }
            | ({"id": call.id} if call.id else {})
            for call in message.tool_calls
        ]
    return turn(role, message.content) | fields


def _object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments or "{}") if isinstance(arguments, str) else arguments, dict):
            json.dumps(parsed, ensure_ascii=False).encode()  # Half of a character would fail in the tokenizer.
            return parsed
    raise ApiError(400, f"The arguments of a call must be a JSON object, not {arguments!r:.60}.", param="messages")


def _options(body: GenerationBody, constraint: Constraint | None, *, is_greedy: bool) -> DecodingOptions:
    """The default temperature is that of `stoker generate`."""
    default = 0 if is_greedy else DecodingOptions.temperature
    return DecodingOptions(
        temperature=default if body.temperature is None else body.temperature,
        top_p=1 if body.top_p is None else max(body.top_p, 1e-9),
        top_k=body.top_k,
        frequency_penalty=body.frequency_penalty,
        num_samples=body.n,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        stop=tuple(body.stop),
        constraint=constraint,
    )


def _constraint(body: GenerationBody) -> Constraint | None:
    kind, given = body.response_format.type, body.response_format.json_schema
    if (kind == "json_schema") != (given is not None):
        raise ApiError(400, 'A json_schema and the type "json_schema" go together.', param="response_format")
    return None if kind == "text" else Constraint(schema=given.schema_ if given else {"type": "object"})


def _chat_constraint(body: ChatBody, chat: ChatFormat, tools: Tools) -> Constraint | None:
    answer, choice, form = _constraint(body), body.tool_choice, chat.call_form
    if choice == "none":  # A model that was tuned on calls makes them even when it is shown no tools.
        return answer or (Constraint(call_form=form, allows_text=True) if form else None)
    if tools and not (form and chat.replies.form):
        raise ApiError(400, "This model's template writes calls in a form that cannot be parsed.", param="tools")
    if isinstance(choice, Tool):
        tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
    if choice != "auto" and not tools:
        wanted = f"the tool {choice.function.name!r:.60}" if isinstance(choice, Tool) else "a call"
        raise ApiError(400, f"tool_choice asks for {wanted}, which is not among the tools.", param="tool_choice")
    calls = Constraint(
        tools=tuple(tools),
        call_form=form,
        allows_several_calls=body.parallel_tool_calls and not isinstance(choice, Tool),
    )
    if choice != "auto":
        return calls
    if answer:
        return replace(calls, schema=answer.schema) if body.tools else answer
    if tools and (any(tool.function.strict for tool in body.tools) or not body.parallel_tool_calls):
        return replace(calls, allows_text=True)
    if not (tools and form and form.argument is None):
        return None
    # An app cannot run a tool that the model made up. Only `strict` holds the arguments to their schema too.
    named = ({"function": {"name": tool["function"]["name"], "parameters": {"type": "object"}}} for tool in tools)
    return replace(calls, tools=tuple(named), allows_text=True)


def _parse(chat: ChatFormat, tools: Tools, prompt: Prompt, text: str, tokens: Sequence[int], is_whole: bool) -> Reply:
    """Some templates open the reasoning themselves. If the model closes it at once, the text does not show that."""
    is_opened = chat.tokenizer.decode(prompt.tokens[-8:], show_special=True).rstrip().endswith(THINK)
    is_closed = bool(prompt.opening) and tuple(tokens[: len(prompt.opening)]) == prompt.opening
    return chat.replies.parse(text, tools, is_thinking=is_opened and not is_closed, is_whole=is_whole)
