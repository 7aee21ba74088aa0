"""Reads `--config FILE`."""

import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.migrations import RETIRED_SETTINGS
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import settings_in

MAX_CONFIG_BYTES = 2**20


def read_config(name: str) -> dict[str, Any]:
    """The settings in a TOML, YAML or JSON file. A run's own config.json will do."""
    path = Path(name)
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"{path}: a config file's name must end in .toml, .yaml, .yml or .json.")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise ValueError("it is over 1 MB, far more than settings take")
        content = parse(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the config file {path}: {error}. Mend it and try again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings. It should map their names to values, as in max_steps: 100.")
    return {name: value for name, value in settings_in(content).items() if name not in RETIRED_SETTINGS}


def _parse_yaml(text: str) -> Any:
    import yaml

    class AsTyped(yaml.SafeLoader):
        """Leaves it to each setting's type what a value is. YAML would make numbers of 2026_12_25 and 1.10."""

    for kind in ("int", "float", "bool", "timestamp"):
        AsTyped.add_constructor(f"tag:yaml.org,2002:{kind}", lambda loader, node: node.value)
    try:
        # Aliases let a few lines expand without bound, and flat settings have no use for them.
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise ValueError("YAML aliases are not supported; write the values out")
        return yaml.load(text, AsTyped)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": json.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
