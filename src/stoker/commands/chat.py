"""`stoker chat`: talk with a model."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from stoker.options import option
from stoker.runtime import console
from stoker.settings import ModelUseSettings
from stoker.tasks.text import DecodingSettings, SystemTurnSettings

if TYPE_CHECKING:
    from stoker.data.chat.chat_format import ChatFormat
    from stoker.data.chat.messages import Message
    from stoker.generation.generator import Generator, Prompt
    from stoker.generation.options import DecodingOptions


@dataclass(frozen=True, kw_only=True)
class ChatSettings(SystemTurnSettings, DecodingSettings, ModelUseSettings):
    """Talk with a model, a line for each turn. /reset starts a new conversation, and /exit or Ctrl-D leaves."""

    require_keywords: bool = option(False, "A chat has no keywords.", flag=False)


def run(settings: ChatSettings) -> None:
    """Answer each line of standard input on standard output."""
    from stoker.data.chat.messages import ASSISTANT, USER, turn
    from stoker.generation.prefix_cache import PrefixCache
    from stoker.models.language import context_length, prepare_for_decoding
    from stoker.run.model_folder import model_folder
    from stoker.runtime.device import autocast, choose_device, choose_precision
    from stoker.tasks.text.generating import load_chat

    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    generator, chat = load_chat(model_folder(settings.model), settings.system)
    prepare_for_decoding(generator.model, device, precision)
    generator.prefix_cache = PrefixCache(generator.model)
    options = settings.decoding(None, is_chat=True)
    context = context_length(generator.model)
    room = context - min(options.max_new_tokens, context // 4)

    messages: list[Message] = []
    for number, line in enumerate(_lines()):
        if line == "/reset":
            messages.clear()
            console.say("A new conversation begins.")
            continue
        if re.fullmatch(r"/\w+", line):
            console.say("The commands are /reset, for a new conversation, and /exit.")
            continue
        messages.append(turn(USER, line))
        prompt = _prompt_within(room, chat, messages)
        with autocast(device, precision):
            # Each turn has its own seed, so that a question asked again may get another answer.
            answer = _answer(generator, prompt, replace(options, seed=options.seed + number))
        messages.append(turn(ASSISTANT, answer))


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


def _prompt_within(room: int, chat: ChatFormat, messages: list[Message]) -> Prompt:
    """Drops the oldest exchanges from `messages` until the rest leaves room for an answer."""
    from stoker.data.chat.messages import Conversation
    from stoker.tasks.finetune.scores import chat_prompt

    count = len(messages)
    while len((prompt := chat_prompt(chat, Conversation(tuple(messages)))).tokens) > room and len(messages) > 1:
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
        [output] = generator.generate([prompt], options, on_text=show)
    except KeyboardInterrupt:
        print()
    else:
        print(flush=True)
        if not output.ended:
            console.say(f"(Cut off at {options.max_new_tokens} tokens. --max-new-tokens allows more.)")
    return "".join(pieces)
