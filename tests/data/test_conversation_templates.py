"""With real chat templates, each piece of a row is in its tokens once, and its targets decode to its answer."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from chat_samples import assistant, call, stock_ids, system, user, write_tokenizer
from tokenizers import Tokenizer

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.messages import Conversation, parse_messages
from stoker.generation.chat import ChatPrompter

if (TRL := find_spec("trl")) is None:
    pytest.skip("TRL ships the templates", allow_module_level=True)

TEMPLATES = sorted(Path(TRL.submodule_search_locations[0], "chat_templates").glob("*.jinja"))
REPRESENTATIVE = ("gptoss", "qwen3_5_nothink", "smolvlm")
MARKER = re.compile(r"<[|｜][^<>\s'+{}]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = ({"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY}},)


def result(content):
    return {"role": "tool", "content": content}


CONVERSATIONS = {
    "turns": [system("Sell lamps."), user("Any bulbs?"), assistant("Plenty."), user("Shades?"), assistant("Sold out.")],
    "system turns": [
        *(system("Sell lamps."), system("Speak French."), user("Any bulbs?"), assistant("Beaucoup.")),
        *(system("Closing soon."), user("Shades?"), assistant("Demain.")),
    ],
    "reasoning": [
        *(user("Is 51 prime?"), assistant("Composite.", reasoning_content="Thrice seventeen.")),
        *(user("And 53?"), assistant("Indeed.", reasoning_content="Nothing divides it.")),
    ],
    "reasoning in tags": [user("Is 51 prime?"), assistant("<think>\nThrice seventeen.\n</think>\n\nComposite.")],
    "tools": [
        *(system("Sell coats."), user("Rain tonight?"), assistant("", tool_calls=[call("Oslo")]), result("sleet")),
        *(assistant("Soaking."), user("Southwards?"), assistant("", tool_calls=[call("Rome")])),
    ],
    "two calls after text": [
        *(user("Rain tonight?"), assistant("One moment.", tool_calls=[call("Oslo"), call("Rome")])),
        *(result("sleet"), result("drizzle"), assistant("Soaking.")),
    ],
    "both": [
        *(user("Rain tonight?"), assistant("", reasoning_content="Better look.", tool_calls=[call("Oslo")])),
        *(
            result("sleet"),
            assistant("Soaking.", reasoning_content="That is damp."),
            user("Thanks!"),
            assistant("Bye!"),
        ),
    ],
}


def write_real_template(folder, path):
    """With a tokenizer in which the template's markers are special tokens."""
    source = path.read_text(encoding="utf-8")
    write_tokenizer(folder, "llama", source)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(sorted(set(MARKER.findall(source))))
    backend.save(str(folder / "tokenizer.json"))
    return folder


def pieces_of(message):
    """Its reasoning, and the rest."""
    *inline, text = message["content"].removeprefix("<think>").split("</think>")
    cities = [item["function"]["arguments"]["city"] for item in message.get("tool_calls", ())]
    thoughts = [*inline, message.get("reasoning_content", "")]
    return [[piece.strip() for piece in pieces if piece.strip()] for pieces in (thoughts, [text, *cities])]


def prompts_and_answers(example):
    for ids, targets in example:
        for start, stop in np.flatnonzero(np.diff(targets, append=False)).reshape(-1, 2) + 1:
            yield ids[:start].tolist(), ids[start:stop].tolist()


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.sweep] * (path.stem not in REPRESENTATIVE))
        for path in TEMPLATES
    ],
)
def test_the_round_trip_holds(tmp_path, path):
    from transformers import PreTrainedTokenizerFast

    plain = ChatFormat.load(write_real_template(tmp_path, path))
    stock = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for name, turns in CONVERSATIONS.items():
        tools = TOOLS if "tool_calls" in json.dumps(turns) else ()
        row = Conversation(tuple(parse_messages(turns, "messages")), tools, name)
        chat = plain.extended_for([row])
        [example] = ChatDataset([row], chat, 2**20)
        for position, (prompt, answer) in zip(row.answers(), prompts_and_answers(example), strict=True):
            options = {
                "tools": list(tools) or None,
                "chat_template": chat.saved_template,
                "add_generation_prompt": True,
            }
            assert prompt == stock_ids(stock, row.messages[:position], **options), name
            asked, answered = stock.decode(prompt), stock.decode(answer)
            assert asked.count("Forecasts.") == len(tools), name
            for earlier in turns[:position]:
                thoughts, said = pieces_of(earlier)
                for piece in thoughts + said:
                    may_go = piece in thoughts or (piece == earlier["content"] and "tool_calls" in earlier)
                    assert asked.count(piece) in ((0, 1) if may_go else (1,)), (name, piece)
                    assert piece not in answered, (name, piece)
            thoughts, said = pieces_of(turns[position])
            assert all((asked.count(piece), answered.count(piece)) == (0, 1) for piece in thoughts + said), name
            assert answer[-1] in chat.end_ids, name
            assert chat.end_ids.isdisjoint(answer[:-1]), name
            if "tool_calls" not in turns[position]:
                text = ChatPrompter(chat).answer_text(tuple(prompt), answer[:-1])
                assert re.sub(r"</?\w*(think|reason)\w*>", " ", text).split() == " ".join(thoughts + said).split(), name
