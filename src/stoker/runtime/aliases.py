"""Other names for one thing: views of attributes, and the one table of spellings for keyword arguments.

stoker's own spellings are those of torch4keras 0.0.9. Most of the others came with torch4keras 0.3.
"""

import functools
import inspect
import os
import re
from collections.abc import Callable, Collection
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar, cast

from stoker.runtime.errors import InputError, did_you_mean

Function = TypeVar("Function", bound=Callable[..., Any])

ALIASES = {
    "epoch_or_step": "method",
    "epsilon": "min_delta",
    "interval": "step_interval",
    "mail_receivers": "receivers",
    "mail_sender": "sender",
    "mail_subject": "subject",
    "min_max": "mode",
    "move_to_model_device": "to_model_device",
    "progbar_type": "bar",
    "step_interval": "interval",
    "step_params_path": "steps_params_path",
    "steps_params_path": "step_params_path",
}
# An extension starts with a letter, which leaves `epoch3_0.915` and `{loss:.3f}` as folder names.
FILE_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")


class KeywordError(InputError, TypeError):
    """A keyword that a function does not take. It is a TypeError too, as in Python itself."""


def view(path: str) -> Any:
    """A property that reads and writes the attribute at the dotted `path`."""
    holder, _, name = path.rpartition(".")
    return property(attrgetter(path), lambda self, value: setattr(attrgetter(holder)(self), name, value))


def accepts_aliases(function: Function) -> Function:
    """Let a method take the spellings in `ALIASES`, and answer an unknown keyword with the known ones."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    known = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    takes_any = len(known) < len(parameters)
    may_start_with_folder = known[:1] == ["model_path"] and "save_dir" in known

    @functools.wraps(function)
    def translated(self: object, *args: Any, **given: Any) -> Any:
        caller = type(self).__name__ if function.__name__ == "__init__" else function.__name__
        keywords: dict[str, Any] = {}
        for spelling, value in given.items():
            name = ALIASES[spelling] if spelling not in known and ALIASES.get(spelling) in known else spelling
            if name in keywords:
                raise KeywordError(f"{caller}() got {name!r} twice, under two spellings. Keep one.")
            if name not in known and not takes_any:
                raise KeywordError(
                    f"{caller}() has no argument {name!r}.{did_you_mean(name, known)} It takes: {', '.join(known)}."
                )
            keywords[name] = value
        if may_start_with_folder and is_lone_folder(args, keywords):
            return function(self, save_dir=args[0], **keywords)
        return function(self, *args, **keywords)

    return cast(Function, translated)


def is_lone_folder(args: tuple[Any, ...], keywords: Collection[str]) -> bool:
    """Whether the first argument is torch4keras 0.3's folder, which stands where 0.0.9 has the model's file."""
    if len(args) != 1 or not isinstance(args[0], str | os.PathLike) or Path(args[0]).is_file():
        return False
    if any(name in keywords for name in ("save_dir", "optimizer_path", "scheduler_path")):
        return False
    return Path(args[0]).is_dir() or not FILE_EXTENSION.search(os.fspath(args[0]))
