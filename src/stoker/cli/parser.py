"""Builds a command's flags from its settings class, and reads flags and a config file into settings."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from stoker.config_file import read_config
from stoker.options import Option, Settings, flag_of, without_none
from stoker.runtime.errors import InputError, did_you_mean, naming

_UNFLAGGED = "unflagged_"
_ADDED_UP = ("reward", "choices")
"""Any other flag that is given twice takes its last values."""


class Parser(argparse.ArgumentParser):
    """A parser that reports only what was typed, and raises rather than exits."""

    def __init__(self, command: str, settings: type[Settings]) -> None:
        positionals = [about.positional for about in settings.options().values() if about.positional]
        super().__init__(
            prog=f"stoker {command}",
            usage=" ".join(["%(prog)s", *positionals, "[flags]"]),
            description=settings.__doc__,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        # argparse takes only plain numbers for values, and "-20°C" or "-$5" for flags. It has no public way to say so.
        self._negative_number_matcher = re.compile(r"-[^-a-zA-Z]")
        self.settings = settings
        self.flags: list[str] = []
        self._other_flags = self.add_argument_group("other options") if settings.main_flags else self
        types = get_type_hints(settings)
        for name, about in settings.options().items():
            self._add_option(name, without_none(types[name]), about)
        self._add_flag("config", metavar="FILE", help="Settings in TOML, YAML or JSON. Flags win over it.")
        if "precision" in settings.options():
            for precision in ("fp16", "bf16"):
                self._add_flag(precision, action=argparse.BooleanOptionalAction, help=f"Sets --precision {precision}.")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def read(self, arguments: Sequence[str]) -> Settings:
        """The settings that the flags and their config file ask for."""
        flags = self._read_flags(arguments)
        file = self._read_file(flags.pop("config")) if "config" in flags else {}
        self._expand_precision(flags, file)
        settings = self.settings.from_values(flags, file)
        if name := settings.missing_to_start():
            about = settings.options()[name]
            self.error(f"{flag_of(name) if about.flag else about.positional} is required")
        return settings

    def _read_flags(self, arguments: Sequence[str]) -> dict[str, Any]:
        namespace, unknown = self.parse_known_intermixed_args([_with_hyphens(argument) for argument in arguments])
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0]).split("=")[0]
            kind = "flag" if word.startswith("-") else "argument"
            raise InputError(f"Unknown {kind} {word}.{did_you_mean(word, self.flags)} See `{self.prog} --help`.")
        flags = vars(namespace)
        for key in [key for key in flags if key.startswith(_UNFLAGGED)]:
            name = key.removeprefix(_UNFLAGGED)
            if (value := flags.pop(key)) and flags.setdefault(name, value) != value:
                self.error(f"The data is given twice, as an argument and with {flag_of(name)}")
        return flags

    def _read_file(self, path: str) -> dict[str, Any]:
        content = read_config(path)
        with naming(path):
            return self.settings.parse(content)

    def _expand_precision(self, flags: dict[str, Any], file: dict[str, Any]) -> None:
        for precision in ("fp16", "bf16"):
            wanted = flags.pop(precision, None)
            if wanted and flags.setdefault("precision", precision) != precision:
                self.error(f"--{precision} contradicts the precision {flags['precision']}; give only one")
            if wanted is False and file.get("precision", "auto") in ("auto", precision):
                file["precision"] = "fp32"

    def _add_option(self, name: str, kind: Any, about: Option) -> None:
        many = get_origin(kind) is tuple
        member = get_args(kind)[0] if many else kind
        text = about.help.replace("%", "%%")
        if about.positional:
            self.add_argument(_UNFLAGGED + name, metavar=about.positional, nargs="*" if many else "?", help=text)
        if not about.flag:
            return
        is_picked = name in self.settings.picked
        if is_picked:
            text += " Usually picked for the model and the data."
        if about.default not in (None, "", (), False):
            default = " ".join(map(str, about.default)) if many else about.default
            text += f" {'Otherwise' if is_picked else 'Default'}: {default}."
        if kind is bool:
            self._add_flag(name, about.aliases, action=argparse.BooleanOptionalAction, help=text)
            return
        text_kind = "DURATION" if about.is_duration else "TEXT"
        is_choice = get_origin(member) is Literal
        metavar = "|".join(get_args(member)) if is_choice else {int: "N", float: "X"}.get(member, text_kind)
        count = None if not many else "*" if get_args(kind)[-1] is ... else len(get_args(kind))
        action = "extend" if name in _ADDED_UP else "store"
        self._add_flag(name, about.aliases, action=action, nargs=count, metavar=about.positional or metavar, help=text)

    def _add_flag(self, name: str, aliases: Sequence[str] = (), **details: Any) -> None:
        section = self if name in self.settings.main_flags else self._other_flags
        self.flags += section.add_argument(*map(flag_of, (name, *aliases)), dest=name, **details).option_strings


def _with_hyphens(argument: str) -> str:
    return re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: flag[0].replace("_", "-"), argument)
