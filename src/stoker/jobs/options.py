"""Settings are frozen dataclasses. Each field is at once a flag, a key in a config file and a line of `--help`."""

import math
import types
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

from stoker.runtime.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Option:
    """What the command line needs to know about a field."""

    help: str
    aliases: tuple[str, ...] = ()
    positional: str | None = None
    """The name under which the value is given without a flag. With `flag`, both ways work."""
    flag: bool = True
    required: bool = False
    harmless: bool = False
    """Whether it may change when a run resumes, because the weights do not depend on it."""
    at_least: float | None = None
    at_most: float | None = None


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a field. Its type is bool, int, float, str, a Literal or a tuple of one of these, perhaps `| None`."""
    return field(default=default, metadata={"option": Option(help, **details)})


def argument(default: Any, name: str, help: str) -> Any:
    """Declare a required value that is given without a flag."""
    return option(default, help, positional=name, flag=False, required=True)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every command's settings. A subclass's docstring is its help text."""

    given: frozenset[str] = frozenset()
    """The fields that were chosen for this run, which no preset or automatic choice overrides."""

    @classmethod
    def options(cls) -> dict[str, tuple["Field[Any]", Option]]:
        return {item.name: (item, item.metadata["option"]) for item in fields(cls) if "option" in item.metadata}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Settings from flags or a config file, checked and converted to each field's type."""
        names = {alias: name for name, (_, about) in cls.options().items() for alias in (name, *about.aliases)}
        types_of, converted = get_type_hints(cls), {}
        for key, value in values.items():
            name = names.get(str(key).replace("-", "_"))
            if name is None:
                raise InputError(f"Unknown setting {key}.{did_you_mean(str(key), names)}")
            converted[name] = _convert(value, types_of[name], name, cls.options()[name][1])
        return cls(given=frozenset(converted), **converted)

    def suggest(self, **values: Any) -> Self:
        """These settings with new values for the fields that were not given. A later suggestion wins."""
        return replace(self, **{name: value for name, value in values.items() if name not in self.given})

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.options()}


def without_none(kind: Any) -> Any:
    """`int` for `int | None`; any other type as it is."""
    members = get_args(kind)
    is_union = isinstance(kind, types.UnionType) or (get_origin(kind) is not Literal and type(None) in members)
    return next(member for member in members if member is not type(None)) if is_union else kind


def _convert(value: Any, declared: Any, name: str, about: Option) -> Any:
    kind = without_none(declared)
    if value is None and kind is not declared:
        return None
    if get_origin(kind) is tuple:
        member, *rest = get_args(kind)
        items = value if isinstance(value, list | tuple) else [value]
        if rest != [...] and len(items) != len(rest) + 1:
            raise InputError(f"{flag_of(name)} takes {len(rest) + 1} values, not {len(items)}.")
        return tuple(_convert(item, member, name, about) for item in items)
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        if str(value).lower() not in choices:
            raise InputError(f"{flag_of(name)} cannot be {value!r}. Choose from: {', '.join(choices)}.")
        return str(value).lower()
    if kind in (int, float):
        return _number(value, kind, name, about)
    if isinstance(value, bool) != (kind is bool) or not isinstance(value, str | int | float):
        raise InputError(f"{flag_of(name)} takes {'true or false' if kind is bool else 'text'}, not {value!r}.")
    return kind(value)


def _number(value: Any, kind: type, name: str, about: Option) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise InputError(f"{flag_of(name)} takes a {'whole ' if kind is int else ''}number, not {value!r}.")
    if about.at_least is not None and number < about.at_least:
        raise InputError(f"{flag_of(name)} must be at least {about.at_least:g}, not {value}.")
    if about.at_most is not None and number > about.at_most:
        raise InputError(f"{flag_of(name)} must be at most {about.at_most:g}, not {value}.")
    return int(number) if kind is int else number
