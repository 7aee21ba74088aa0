"""Builds a command's flags from its settings class, and reads flags and a config file into settings."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from stoker.config_file import read_config
from stoker.options import OTHER_FLAGS, Option, Settings, flag_of, without_none
from stoker.runtime.errors import InputError, did_you_mean, naming

_UNFLAGGED = "unflagged_"
_ADDED_UP = ("reward", "choices")
"""Any other flag that is given twice takes its last values."""


class Parser(argparse.ArgumentParser):
    """A parser that reports only what was typed, and raises rather than exits."""

    def __init__(self, command: str, settings: type[Settings]) -> None:
        options = settings.options()
        example = f"\n  e.g. %(prog)s {settings.example}" if settings.example else ""
        super().__init__(
            prog=f"stoker {command}",
            usage=f"%(prog)s {usage_of(settings)}{example}",
            description=settings.__doc__,
            add_help=False,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        # argparse takes only plain numbers for values, and "-20°C" or "-$5" for flags. It has no public way to say so.
        self._negative_number_matcher = re.compile(r"-[^-a-zA-Z]")
        self.settings = settings
        self.flags: list[str] = []
        self._section = cache(self.add_argument_group)
        types = get_type_hints(settings)
        for name, about in options.items():
            if about.positional:
                count = "*" if get_origin(types[name]) is tuple else "?"
                self.add_argument(_UNFLAGGED + name, metavar=about.positional, nargs=count, help=about.help)
        headings = dict.fromkeys(main_flags(settings), "Main flags")
        headings |= {name: heading for name, heading in settings.headings().items() if name not in headings}
        for name, heading in headings.items():
            if options[name].flag and not options[name].positional:
                self._add_option(name, without_none(types[name]), options[name], heading)
        for name, about in options.items():
            if about.flag and about.positional:
                self._add_option(name, types[name], replace(about, help=f"Another way to give {about.positional}."))
        self._add_flag("config", metavar="FILE", help="Settings in TOML, YAML or JSON. Flags win over it.")
        if "precision" in options:
            for precision in ("fp16", "bf16"):
                self._add_flag(precision, action=argparse.BooleanOptionalAction, help=f"Sets --precision {precision}.")
        self._section(OTHER_FLAGS).add_argument("-h", "--help", action="help", help="Show this text.")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def read(self, arguments: Sequence[str]) -> Settings:
        """The settings that the flags and their config file ask for."""
        flags = self._read_flags(arguments)
        file = self._read_file(flags.pop("config")) if "config" in flags else {}
        self._expand_precision(flags, file)
        try:
            settings = self.settings.from_values(flags, file)
            if name := settings.missing_to_start():
                about = settings.options()[name]
                self.error(f"{about.positional or flag_of(name)} is required")
        except InputError as error:
            raise InputError(f"{error}{self._what_a_flag_may_have_taken(str(error), flags, file)}") from None
        return settings

    def _what_a_flag_may_have_taken(self, complaint: str, flags: dict[str, Any], file: dict[str, Any]) -> str:
        """In `--val-file a b`, b may be meant as DATA. A guess could train on validation data, so this only asks."""
        options = self.settings.options()
        lacking = [about.positional for name, about in options.items() if about.positional and name not in flags | file]
        types = get_type_hints(self.settings)
        for name, values in flags.items():
            took_several = ... in get_args(types[name]) and len(values) > 1 and not options[name].positional
            if lacking and took_several and complaint.startswith((flag_of(name), *lacking)):
                return (
                    f"\n{flag_of(name)} takes every word up to the next flag, so it took {values[-1]!r} too. "
                    f"Put {' and '.join(lacking)} before the flags."
                )
        return ""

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

    def _add_option(self, name: str, kind: Any, about: Option, heading: str = OTHER_FLAGS) -> None:
        many = get_origin(kind) is tuple
        member = get_args(kind)[0] if many else kind
        text = about.help.replace("%", "%%")
        is_picked = name in self.settings.picked
        if is_picked:
            text += " Usually picked for you."
        if about.default not in (None, "", (), False):
            default = " ".join(map(str, about.default)) if many else about.default
            text += f" {'Otherwise' if is_picked else 'Default'}: {default}."
        if kind is bool:
            self._add_flag(name, about.aliases, heading, action=argparse.BooleanOptionalAction, help=text)
            return
        text_kind = "DURATION" if about.is_duration else "COLUMN" if name.endswith("_field") else "TEXT"
        is_choice = get_origin(member) is Literal
        metavar = "|".join(get_args(member)) if is_choice else {int: "N", float: "X"}.get(member, text_kind)
        count = None if not many else "*" if get_args(kind)[-1] is ... else len(get_args(kind))
        action = "extend" if name in _ADDED_UP else "store"
        metavar = about.positional or about.metavar or metavar
        self._add_flag(name, about.aliases, heading, action=action, nargs=count, metavar=metavar, help=text)

    def _add_flag(self, name: str, aliases: Sequence[str] = (), heading: str = OTHER_FLAGS, **details: Any) -> None:
        spellings = map(flag_of, (name, *aliases))
        self.flags += self._section(heading).add_argument(*spellings, dest=name, **details).option_strings


def main_flags(settings: type[Settings]) -> list[str]:
    """The flags that are required, and those that most runs need. A command that names none has only a few."""
    options = {name: about for name, about in settings.options().items() if about.flag and not about.positional}
    required = [name for name, about in options.items() if about.required]
    return [*required, *settings.main_flags] if settings.main_flags else list(options)


def usage_of(settings: type[Settings]) -> str:
    required = {name: about for name, about in settings.options().items() if about.required}
    arguments = [about.positional for about in required.values() if about.positional]
    flags = [f"{flag_of(name)} {about.metavar}" for name, about in required.items() if not about.positional]
    return " ".join([*arguments, *flags, "[flags]"])


def _with_hyphens(argument: str) -> str:
    return re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: flag[0].replace("_", "-"), argument)
