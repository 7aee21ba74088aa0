"""The real llama-server and Ollama build the prompts of a tool loop as in training, and parse the model's calls."""

import gzip
import json
from importlib.resources import files
from itertools import product
from pathlib import Path

import pytest
import tokenizers
import torch
from chat_samples import assistant, stock_tokenizer, system, user, write_model

from stoker.data.chat import extensions
from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import Conversation

pytest.importorskip("gguf")

TEXT = {"type": "string"}
# Ollama and llama.cpp each drop or move some of this.
BOOK = {
    "description": 'Book <a> "table", & say: 好',
    "name": "book",
    "parameters": {
        "type": "object",
        "properties": {
            "when": TEXT | {"format": "date"},
            "seats": {"type": "integer", "minimum": 1, "default": None},
            "diet": {"description": "Any", "type": "array", "items": {"type": "string", "enum": ["vegan"]}},
        },
        "required": ["seats"],
    },
    "strict": True,
}
STOCK = {"name": "stock", "parameters": {"type": "object", "properties": {"shelf": TEXT}}}
UNKNOWN = {
    "name": "weather",
    "description": "Sun, or: rain",
    "parameters": {
        "type": "object",
        "properties": {"city": TEXT | {"description": "A {name}"}, "unit": TEXT | {"enum": ["C", "F"]}},
        "required": [],
    },
}
TRAINED, OTHERS = ([{"type": "function", "function": each} for each in pair] for pair in ([BOOK, STOCK], [UNKNOWN]))


def calling(*calls, text=""):
    made = [{"type": "function", "id": f"call0000{place}", "function": call} for place, call in enumerate(calls)]
    return assistant(text, tool_calls=made)


def result(text, place=0):
    return {"role": "tool", "content": text, "tool_call_id": f"call0000{place}"}


BOOKING = {"name": "book", "arguments": {"seats": 2, "when": 'a<b, "c": \\u003c\n好', "diet": []}}
LOOKING = {"name": "stock", "arguments": {"shelf": "2"}}
LOOP = [
    *(user("A table?"), calling(BOOKING), result('{"ok": true}'), assistant("Booked.")),
    *(user("Shelf 2?"), calling(LOOKING), result("full"), calling(LOOKING), result("empty")),
]
PARALLEL = [user("Both?"), calling(BOOKING, LOOKING, text="Wait."), result("done"), result("full", 1)]


def real_template(name):
    """As the model's makers published it."""
    pytest.importorskip("trl")
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def as_openai(messages):
    """Its API has arguments as text."""

    def spelt(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [
        each | {"tool_calls": [*map(spelt, each["tool_calls"])]} if "tool_calls" in each else each for each in messages
    ]


def requests_in(*conversations):
    """The turns before each answer."""
    for messages in conversations:
        ends = [end for end, message in enumerate([*messages, assistant("")]) if message["role"] == "assistant"]
        yield from (messages[:end] for end in ends)


def assert_same_prompts(folder, file, llama_server, ollama, requests):
    """Against stock transformers, on the folder that training saved."""
    stock = stock_tokenizer(folder)
    ask_ollama = ollama(file.with_suffix(".Modelfile"))
    with llama_server(file) as ask_llama_cpp:
        for messages, tools in requests:
            expected = stock.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True)
            expected = expected.removeprefix(stock.decode(stock("")["input_ids"]))  # Both servers add that themselves.
            given = {"tools": tools} if tools else {}
            assert ask_llama_cpp("/apply-template", messages=as_openai(messages), **given)["prompt"] == expected
            reply = ask_ollama("/api/chat", messages=messages, _debug_render_only=True, **given)
            assert reply["_debug_info"]["rendered_template"] == expected


def base_with(folder, template, family="chatml"):
    """A random model, with a tokenizer that llama.cpp follows."""
    write_model(folder, family, context=4096)
    definition = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    definition["pre_tokenizer"] = definition["pre_tokenizer"]["pretokenizers"][1] | {"use_regex": True}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "family", "conversations"),
    [
        ("smollm2", "chatml", [LOOP, PARALLEL]),
        ("qwen2_5", "chatml", [LOOP, PARALLEL]),
        pytest.param("qwen3", "qwen3", [LOOP, PARALLEL], marks=pytest.mark.sweep),
        pytest.param("llama3_1", "llama", [LOOP], marks=pytest.mark.sweep),
    ],
)
def test_both_servers_build_the_prompts_of_a_tool_loop(
    cli, llama_server, ollama, tmp_path, template, family, conversations
):
    folder = base_with(tmp_path / "model", real_template(template), family)
    rows = [Conversation((*messages, assistant("Yes.")), tuple(TRAINED)) for messages in conversations]
    ChatFormat.load(folder).extended_for(rows).remembering(rows * 2, keep_system=True).save(folder)
    cli("export", folder, tmp_path / "mine.gguf")
    requests = [(messages, TRAINED) for messages in requests_in(*conversations)]
    requests += [([system("Be brief."), *LOOP], TRAINED), (LOOP[:1], OTHERS), (LOOP[:3], None)]
    assert_same_prompts(folder, tmp_path / "mine.gguf", llama_server, ollama, requests)


LATER_SYSTEM = [
    system("Be brief."),
    user("A?"),
    assistant("B."),
    system("Be kind."),
    user("C?"),
    system("Now."),
    user("D?"),
]
THOUGHT = [user("A?"), assistant("B.", reasoning_content="Hm.", thinking="Hm."), user("C?")]
TAGGED = [user("A?"), assistant("<think>\nHm.\n</think>\n\nB."), user("C?")]
PLAIN = "{% for m in messages %}[{{ m.role }}|{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("extension", "template", "messages"),
    [
        (extensions._LATER_SYSTEM, PLAIN, LATER_SYSTEM),
        (extensions._SYSTEM, PLAIN, LATER_SYSTEM[:2]),
        (extensions._FROM_TAGS, PLAIN, TAGGED),
        (extensions._reasoning_in("reasoning"), PLAIN, [*THOUGHT, *TAGGED[1:]]),
        (extensions._THINKING_ON, PLAIN + "{{ '<think>' if add_generation_prompt and enable_thinking }}", THOUGHT),
        (extensions.PARTS, PLAIN.replace("m.content", "m.content[0].text"), THOUGHT),
    ],
)
def test_llama_cpp_runs_each_extension_of_a_template(cli, llama_server, tmp_path, extension, template, messages):
    folder = base_with(tmp_path / "model", extension.source + template)
    cli("export", folder, tmp_path / "mine.gguf")
    expected = stock_tokenizer(folder).apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with llama_server(tmp_path / "mine.gguf") as post:
        assert post("/apply-template", messages=messages)["prompt"] == expected


@pytest.mark.slow
def test_a_model_that_0_2_0_tuned_on_tools_and_reasoning(cli, llama_server, ollama, tmp_path):
    run = tmp_path / "run"
    preamble = Path(__file__).with_name("extensions_of_0_2_0.jinja").read_text()
    folder = base_with(run / "best", preamble + real_template("smollm2"))
    (folder / "chat.json").write_text('{"format_version": 1, "system": null}')
    (run / "config.json").write_text('{"format_version": 1, "job": "finetune", "versions": {"stoker": "0.2.0"}}')
    (run / "data").mkdir()
    backwards = BOOKING | {"arguments": dict(reversed(BOOKING["arguments"].items()))}
    row = {"part": "train", "sides": [{"messages": [user("A table?"), calling(backwards)], "tools": TRAINED}]}
    (run / "data" / "rows.jsonl.gz").write_bytes(gzip.compress(f'{{"format_version": 1}}\n{json.dumps(row)}'.encode()))

    assert "Fine-tune it again" in cli("export", run, tmp_path / "mine.gguf").err
    thought = {"reasoning_content": "Look.", "thinking": "Look."}
    thinking = [LOOP[4], LOOP[5] | thought, LOOP[6], assistant("Full.", **thought), user("Sure?")]
    requests = [(messages, TRAINED) for messages in requests_in(LOOP, PARALLEL, thinking)]
    assert_same_prompts(folder, tmp_path / "mine.gguf", llama_server, ollama, requests)


def learner(folder, template, texts):
    """A random model whose tokenizer has the words of these texts, which keeps its prompts short."""
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    source = real_template(template)
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator([*texts, source], min_frequency=1, special_tokens=special, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=source)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape, eos_token_id=1)).save_pretrained(folder)
    return folder


def calls_in(message):
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return [
        (call["name"], json.loads(given) if isinstance(given := call["arguments"], str) else given) for call in calls
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3"])
def test_a_tuned_model_calls_tools_in_both_servers(
    cli, shared_data, write_rows, llama_server, ollama, tmp_path, template
):
    """A tiny model learns two real rows by heart, and what to say of each result."""
    lines = (shared_data / "assistant_calls_train.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines[:2]]  # Neither has its arguments in the order of their schema.
    for row, (outcome, answer) in zip(rows, [("added", "It is in."), ("no such list", "I failed.")], strict=True):
        row["messages"] += [{"role": "tool", "tool_call_id": "c1", "content": outcome}, assistant(answer)]
    base = learner(tmp_path / "base", template, [json.dumps(row, ensure_ascii=False) for row in rows])
    recipe = ["--lora-rank", 0, "--max-steps", 200, "--lr", 0.005, "--batch-size", 2, "--precision", "fp32"]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    cli("finetune", data, "--model", base, *recipe, "--val-fraction", 0, "--output-dir", tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "mine.gguf")

    chat = ChatFormat.load(tmp_path / "run" / "best")
    ask_ollama = ollama(tmp_path / "mine.Modelfile")
    with llama_server(tmp_path / "mine.gguf", context=2048) as ask_llama_cpp:

        def from_llama_cpp(**request):
            reply = ask_llama_cpp("/v1/chat/completions", max_tokens=200, **request)
            return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"]

        def from_ollama(**request):
            reply = ask_ollama("/api/chat", **request)
            return reply["message"], reply["prompt_eval_count"]

        for ask, row in product((from_llama_cpp, from_ollama), rows):
            question, call, outcome, answer = row["messages"]
            called, length = ask(messages=[question], tools=row["tools"])
            assert (calls_in(called), called["content"] or "") == (calls_in(call), "")
            assert length == len(chat.prompt_ids(Conversation((question,), tuple(row["tools"]))))
            outcome = outcome | {"tool_call_id": called["tool_calls"][0]["id"]}
            answered, _ = ask(messages=[question, called, outcome], tools=row["tools"])
            assert (calls_in(answered), answered["content"]) == ([], answer["content"])
