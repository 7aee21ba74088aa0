"""`stoker generate`: write text with a model."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stoker.generation.options import DecodingOptions
from stoker.options import option
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.settings import ModelUseSettings
from stoker.tasks.text import DecodingSettings, SystemTurnSettings

if TYPE_CHECKING:
    from stoker.data.chat.chat_format import ChatFormat
    from stoker.generation.generator import Completion, Generator, Prompt


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(SystemTurnSettings, DecodingSettings, ModelUseSettings):
    """Write text with a model: after a prompt, from keywords, or for every row of a file."""

    main_flags = ("prompt", "keywords", "require_keywords", "input", "max_new_tokens", "temperature")

    prompt: str = option("", "The text to continue, or the user's turn. With keywords, how the passage begins.")
    keywords: tuple[str, ...] = option((), "Words, or phrases in quotes, to write about.")
    input: str | None = option(None, "A JSONL file or a table with prompt, messages or keywords in each row.")
    chat: bool | None = option(None, "Read prompts as user turns; if unset, for a model that finetune made.")
    encoding: str | None = option(None, "Encoding of --input, if it is not UTF-8 or UTF-16.")
    num_samples: int = option(1, "Outputs for each prompt: independent samples, or the best beams.", at_least=1)
    batch_size: int = option(32, "Texts, counting each beam, that go through the model at once.", at_least=1)
    json: bool = option(False, "Print one JSON object for each output.")


def run(settings: GenerateSettings) -> None:
    """Print what the model writes for each prompt."""
    from stoker.data.chat.chat_format import is_finetuned
    from stoker.models.language import prepare_for_decoding
    from stoker.run.model_folder import model_folder
    from stoker.runtime.device import autocast, choose_device, choose_precision
    from stoker.tasks.text.generating import load_chat, load_generator

    if settings.input is not None and (settings.prompt or settings.keywords):
        raise InputError("--input brings its own prompts and keywords. Leave out --prompt and --keywords, or --input.")
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    folder = model_folder(settings.model)
    is_chat = is_finetuned(folder) if settings.chat is None else settings.chat
    if is_chat:
        generator, chat = load_chat(folder, settings.system)
        prompts = _chat_prompts(settings, chat)
    else:
        prompts = _prompts(settings)
        generator = load_generator(folder)
    prepare_for_decoding(generator.model, device, precision)
    generator.rows = settings.batch_size
    options = settings.decoding(generator.prompt_format, is_chat=is_chat)
    _check(prompts, generator, options, settings)
    with autocast(device, precision):
        if settings.json or len(prompts) * options.num_samples > 1:
            outputs = generator.generate(prompts, options, require_keywords=settings.require_keywords)
            _summarize(_print_all(outputs, len(prompts) * options.num_samples, settings), settings)
        else:
            _stream(prompts[0], generator, options, settings)


def _prompts(settings: GenerateSettings) -> list[Prompt]:
    from stoker.data.records import find_field, read_records
    from stoker.generation.generator import Prompt
    from stoker.tasks.keywords.rows import keywords_of, split_keywords

    if settings.system is not None:
        raise InputError("--system is a turn of a conversation. Add --chat, or leave it out.")
    if settings.input is None:
        keywords = [keyword for typed in settings.keywords for keyword in split_keywords(typed)]
        return [Prompt(settings.prompt, split_keywords(keywords))]
    prompts = []
    for row in read_records([settings.input], settings.encoding, "prompt"):
        key = find_field(row, "prompt")
        row_keywords = keywords_of(row)
        if key is None and row_keywords is None:
            remedy = "Add --chat to answer conversations." if "messages" in row.fields else "Add one."
            raise InputError(f'{row.place}: the row has no "prompt" or "keywords", only {list(row.fields)}. {remedy}')
        text = None if key is None else row.fields[key]
        if not isinstance(text, str | None):
            raise InputError(f'{row.place}: "prompt" must be text, not {text!r:.60}. Put it in quotes.')
        prompts.append(Prompt(text or "", row_keywords or (), row.place))
    if not prompts:
        raise InputError(f'{settings.input} has no rows. Give one on each line, such as {{"prompt": "Once"}}.')
    return prompts


def _chat_prompts(settings: GenerateSettings, chat: ChatFormat) -> list[Prompt]:
    from stoker.data.chat.dataset import read_questions
    from stoker.data.chat.messages import USER, Conversation, turn
    from stoker.data.readers import ReadOptions
    from stoker.tasks.finetune.scores import chat_prompt

    if settings.keywords:
        raise InputError("A chat takes no --keywords. Ask for them in --prompt, or add --no-chat.")
    if settings.input is None:
        if not settings.prompt.strip():
            raise InputError("A chat model needs something to answer. Give --prompt or --input, or add --no-chat.")
        return [chat_prompt(chat, Conversation((turn(USER, settings.prompt),)))]
    read_options = ReadOptions.from_settings(settings)
    questions = read_questions(settings.input, read_options, chat.columns)
    if not questions:
        raise InputError(f'{settings.input} has no rows. Give one on each line, such as {{"prompt": "Why?"}}.')
    read_options.report.say()
    extended = chat.extended_for(questions)
    for note in extended.notes[len(chat.notes) :]:
        console.say(note)
    return [chat_prompt(extended, question) for question in questions]


def _check(
    prompts: Sequence[Prompt], generator: Generator, options: DecodingOptions, settings: GenerateSettings
) -> None:
    """Refuse flags that could have no effect, and warn of those that will not do what they seem to."""
    has_keywords = any(prompt.keywords for prompt in prompts)
    if settings.require_keywords and not has_keywords:
        raise InputError("--require-keywords has no keywords to require. Give --keywords, or an --input that has them.")
    if has_keywords and generator.prompt_format is None and not settings.require_keywords:
        raise InputError(
            f"{settings.model} was not trained on keywords, so it would ignore them. "
            "Train it with `stoker keywords`, or add --require-keywords to force them into its text."
        )
    if generator.prompt_format is not None and not has_keywords:
        console.warn("This model writes from keywords, and was given none. Add --keywords.")
    if options.num_samples > 1 and not options.temperature and options.num_beams == 1 and not settings.require_keywords:
        console.warn("At --temperature 0 every sample is the same. Raise it, or use --num-beams for different ones.")
    limit = generator.context
    if too_long := sum(len(generator.window(prompt).tokens) > limit for prompt in prompts):
        which = "The prompt is" if len(prompts) == 1 else f"{too_long} of {len(prompts)} prompts are"
        console.warn(f"{which} longer than the model's context of {limit} tokens. The model reads only the end.")


def _stream(prompt: Prompt, generator: Generator, options: DecodingOptions, settings: GenerateSettings) -> None:
    outputs = generator.generate([prompt], options, require_keywords=settings.require_keywords, on_text=_show)
    _show("" if prompt.tokens else prompt.text)
    [output] = outputs
    _show("\n")
    _report(output)
    _summarize([output], settings)


def _print_all(outputs: Iterable[Completion], total: int, settings: GenerateSettings) -> list[Completion]:
    printed: list[Completion] = []
    with console.progress("Writing", total) as advance:
        for output in outputs:
            console.status("")
            if settings.json:
                _show(json.dumps(_as_json(output, len(printed) // settings.num_samples), ensure_ascii=False) + "\n")
            else:
                opening = f"> {output.prompt.text}\n" if output.prompt.tokens else output.prompt.text
                _show(("\n" if printed else "") + opening + output.text + "\n")
                _report(output)
            printed.append(output)
            advance(1)
    return printed


def _as_json(output: Completion, number: int) -> dict[str, object]:
    row = {"index": number, "prompt": output.prompt.text, "text": output.text, "ended": output.ended}
    return row | ({"keywords": output.prompt.keywords, "missing": output.missing} if output.prompt.keywords else {})


def _report(output: Completion) -> None:
    if keywords := output.prompt.keywords:
        missing = output.missing
        used = ", ".join(keyword for keyword in keywords if keyword not in missing) or "none"
        console.say(f"Keywords used: {used}." + (f" Missing: {', '.join(missing)}." if missing else ""))


def _summarize(outputs: Sequence[Completion], settings: GenerateSettings) -> None:
    wanted = sum(len(output.prompt.keywords) for output in outputs)
    missing = sum(len(output.missing) for output in outputs)
    if wanted and len(outputs) > 1:
        console.say(f"{wanted - missing} of {wanted} keywords appear in the {len(outputs)} outputs.")
    if missing and settings.require_keywords:
        raise InputError(f"{missing} of the required keywords could not be placed. Raise --max-new-tokens.")
    if missing:
        console.say("--require-keywords guarantees them all.")


def _show(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
