"""All that exists only to open what earlier releases stored. Each entry says which release, and what it lacked.

A setting that a stored run lacks needs no entry: its option says `before=`, the value that was then in effect.
"""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.runtime.run_folder import RunFolder

RETIRED_SETTINGS = ("word_rules",)
"""What a run's config.json may hold, and `--config` passes over. 0.2.0 stored the version of its rules for words."""

KEYWORD_FORMAT_OF_0_1_0 = {"start_token": False, "frequency_penalty": 0.0}
"""What its keywords.json leaves out."""


def context_settings_from_run(folder: Path) -> dict[str, Any]:
    """0.1.0 wrote no framing.json, so its models go by the pretraining run around them, if there is one."""
    run = RunFolder(folder.resolve().parent)
    config = run.config() if run.exists() else {}
    if config.get("job") != "pretrain":
        return {}
    return {"start_token": False} | {
        name: config[name] for name in ("block_size", "start_token", "from_scratch") if name in config
    }


def keyword_rows_of_0_2_0(folder: Path) -> Iterator[dict[str, Any]] | None:
    """0.2.0 kept a keywords run's rows as two lists in one JSON value. These are the lines of today's form."""
    if not (path := folder / "rows.json.gz").exists():
        return None
    train, val = json.loads(gzip.decompress(path.read_bytes()))
    rows = (
        {"part": part, "keywords": keywords, "text": text, "place": place}
        for part, members in (("train", train), ("val", val))
        for keywords, text, place in members
    )
    return iter([{"format_version": 1}, *rows])


def template_for_llama_cpp(source: str) -> str:
    """0.2.0 extended chat templates with `map` and `dict`, which llama.cpp's Jinja lacks. This writes the same text."""
    replacements = {
        "+ tools | map('tojson') | join('\\n')\n        + '\\n</tools>": (
            "%}\n    {%- for tool in tools %}"
            "{%- set stoker.text = stoker.text + tool | tojson + '\\n' %}{%- endfor %}\n"
            "    {%- set stoker.text = stoker.text + '</tools>"
        ),
        "dict(plain, reasoning_content=message.reasoning_content, thinking=message.reasoning_content)": (
            "{'role': plain.role, 'content': plain.content, 'reasoning_content': message.reasoning_content, "
            "'thinking': message.reasoning_content}"
        ),
        "dict(message, content=thought + (message.content or ''))": (
            "({'role': message.role, 'content': thought + (message.content or ''), 'tool_calls': message.tool_calls} "
            "if message.tool_calls else {'role': message.role, 'content': thought + (message.content or '')})"
        ),
    }
    for old, new in replacements.items():
        source = source.replace(old, new)
    return source


def tools_from_run(folder: Path) -> tuple[tuple[dict[str, Any], ...], bool]:
    """0.2.0 kept a model's tools only in the rows of its run, and trained on arguments in whatever order they came.

    Returns the first 64 of the tools, and whether any call has its arguments in another order than their schema.
    """
    run = RunFolder(folder.resolve().parent)
    rows = run.path / "data" / "rows.jsonl.gz"
    if not (run.exists() and rows.exists() and run.config().get("versions", {}).get("stoker") == "0.2.0"):
        return (), False
    tools: dict[str, dict[str, Any]] = {}
    is_out_of_order = False
    with gzip.open(rows) as file:
        for side in (side for line in file for side in json.loads(line).get("sides", ())):
            tools |= {json.dumps(tool): tool for tool in side["tools"] if len(tools) < 64}
            schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in side["tools"]}
            for call in (call["function"] for turn in side["messages"] for call in turn.get("tool_calls", ())):
                schema = schemas.get(call["name"], {})
                order = sorted(
                    schema.get("properties") or (), key=lambda name: name not in (schema.get("required") or ())
                )
                given = [name for name in call["arguments"] if name in order]
                is_out_of_order |= given != sorted(given, key=order.index)
    return tuple(tools.values()), is_out_of_order
