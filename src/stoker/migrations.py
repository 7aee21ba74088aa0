"""All that exists only to open what earlier releases stored. Each entry says which release, and what it lacked.

A setting that a stored run lacks needs no entry: its option says `before=`, the value that was then in effect.
"""

from pathlib import Path
from typing import Any

from stoker.runtime.run_folder import RunFolder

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
