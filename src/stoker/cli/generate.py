"""`stoker generate` and `stoker chat`: text on standard output, as it comes."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stoker import registry
from stoker.options import option
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.settings import ModelUseSettings
from stoker.tasks.text import DecodingSettings, GenerateSettings, SystemTurnSettings, ToolSettings

if TYPE_CHECKING:
    from stoker.generation.generator import Completion, Generator, Prompt
    from stoker.generation.options import DecodingOptions


@dataclass(frozen=True, kw_only=True)
class ChatSettings(ToolSettings, SystemTurnSettings, DecodingSettings, ModelUseSettings):
    """Talk with a model, a line for each turn. /reset starts a new conversation, and /exit or Ctrl-D leaves."""

    example = "runs/support"
    main_flags = ("system", "tools", "max_new_tokens", "temperature")

    chat: bool = option(True, "Every line is a user's turn.", flag=False)
    require_keywords: bool = option(False, "A chat has no keywords.", flag=False)


def generate(settings: GenerateSettings) -> None:
    """A single completion is streamed. Several are printed one by one, each after its prompt."""
    streamed = []

    def stream(text: str) -> None:
        streamed.append(text)
        _show(text)

    completions: list[Completion] = []
    for completion in registry.open_model(settings).generate(on_text=None if settings.json else stream):
        console.status("")
        if settings.json:
            _show(json.dumps(_as_json(completion, len(completions) // settings.num_samples), ensure_ascii=False))
        elif not streamed:
            prompt = completion.prompt
            _show(
                ("\n" if completions else "")
                + (f"> {prompt.text}\n" if prompt.tokens else settings.before_answer(prompt.text))
                + completion.text
            )
        _show("\n")
        if not settings.json:
            _report_keywords(completion)
        completions.append(completion)
    _summarize_keywords(completions, settings)


def _as_json(completion: Completion, number: int) -> dict[str, object]:
    prompt = completion.prompt
    row = {"index": number, "prompt": prompt.text, "text": completion.text, "ended": completion.ended}
    return row | ({"keywords": prompt.keywords, "missing": completion.missing} if prompt.keywords else {})


def _report_keywords(completion: Completion) -> None:
    if keywords := completion.prompt.keywords:
        missing = completion.missing
        used = ", ".join(keyword for keyword in keywords if keyword not in missing) or "none"
        console.say(f"Keywords used: {used}." + (f" Missing: {', '.join(missing)}." if missing else ""))


def _summarize_keywords(completions: Sequence[Completion], settings: GenerateSettings) -> None:
    wanted = sum(len(completion.prompt.keywords) for completion in completions)
    missing = sum(len(completion.missing) for completion in completions)
    if wanted and len(completions) > 1:
        console.say(f"{wanted - missing} of {wanted} keywords appear in the {len(completions)} outputs.")
    if missing and settings.require_keywords:
        raise InputError(f"{missing} of the required keywords could not be placed. Raise --max-new-tokens.")
    if missing:
        console.say("--require-keywords guarantees them all.")


def _show(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def chat(settings: ChatSettings) -> None:
    """Answer each line of standard input on standard output."""
    from stoker.data.chat.messages import ASSISTANT, USER, turn
    from stoker.models.language import context_length

    model: Any = registry.open_model(settings)
    if not hasattr(model, "prompt_of_turns"):
        raise InputError(f"{settings.model} is {model.noun}, which cannot chat. Use `stoker predict`.")
    generator = model.generator
    generator.keeps_cache = True
    options = settings.decoding(None, is_chat=True)
    context = context_length(generator.model)
    room = context - min(options.max_new_tokens, context // 4)

    messages: list[Any] = []
    for number, line in enumerate(_lines()):
        if line == "/reset":
            messages.clear()
            console.say("A new conversation begins.")
        elif re.fullmatch(r"/\w+", line):
            console.say("The commands are /reset, for a new conversation, and /exit.")
        else:
            messages.append(turn(USER, line))
            prompt = _prompt_within(room, model, messages)
            with model.autocast():
                # Each turn has its own seed, so that a question asked again may get another answer.
                messages.append(
                    turn(ASSISTANT, _answer(generator, prompt, replace(options, seed=options.seed + number)))
                )


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):  # Importing it gives `input` editing and history. Windows has its own.
            import readline  # noqa: F401
        console.say("Type a message. /reset starts over, Ctrl-C cuts an answer short, and /exit leaves.")
    with suppress(EOFError):
        while (line := input("\n> " if is_typed else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line.encode(errors="replace").decode()


def _prompt_within(room: int, model: Any, messages: list[Any]) -> Prompt:
    """Drops the oldest exchanges from `messages` until the rest leaves room for an answer."""
    count = len(messages)
    while len((prompt := model.prompt_of_turns(messages)).tokens) > room and len(messages) > 1:
        del messages[:2]
    if len(messages) < count:
        console.warn("the conversation has outgrown the model's context, so its oldest turns are forgotten.")
    return prompt


def _answer(generator: Generator, prompt: Prompt, options: DecodingOptions) -> str:
    pieces = []

    def show(text: str) -> None:
        pieces.append(text)
        print(text, end="", flush=True)

    try:
        [completion] = generator.generate([prompt], options, on_text=show)
    except KeyboardInterrupt:
        print()
    else:
        print(flush=True)
        if not completion.ended and not options.constraint:  # The generator itself tells of those.
            console.say(f"(Cut off at {options.max_new_tokens} tokens. --max-new-tokens allows more.)")
    return "".join(pieces)
