"""Makes the final/ of a transformers or PEFT model a folder that the stock `from_pretrained` loads."""

import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from stoker.runtime import console


def describe_stock_model(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Add what the model's own library needs beside `weights`. Other models get nothing."""
    try:
        if _is_instance(model, "peft", "PeftModel") or getattr(model, "_hf_peft_config_loaded", False):
            model.save_pretrained(folder, state_dict=dict(weights), is_main_process=True)
        elif _is_instance(model, "transformers", "PreTrainedModel"):
            _write_configs(model, folder)
    except (ValueError, TypeError, RuntimeError) as error:  # The weights must be kept whatever the library says.
        console.warn(f"final/ holds the weights, but from_pretrained may not load it: {error}")


def _is_instance(model: Any, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def _write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses settings that generate merely warns of.
        model.generation_config.to_json_file(folder / "generation_config.json")
