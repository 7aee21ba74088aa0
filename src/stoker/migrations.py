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
