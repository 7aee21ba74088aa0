"""Settings are frozen dataclasses. Each field is at once a flag, a key in a config file and a line of `--help`."""

import inspect
import math
import os
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints

from stoker.runtime import clock
from stoker.runtime.errors import InputError, did_you_mean, naming

LARGEST_WHOLE_NUMBER = 9e18
"""What 64 bits hold."""

OTHER_FLAGS = "Other flags"

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
"""As YAML spells them."""


class Layer(IntEnum):
    """Where a value comes from. Each layer wins over those before it."""

    DEFAULT = 0
    RECIPE = 1  # A preset, or what a task picks for the data and the device.
    STORED = 2  # The config.json of the run that is resumed or forked.
    FILE = 3
    FLAG = 4


@dataclass(frozen=True)
class Option:
    """All that the command line and the runner need to know about a setting."""

    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    positional: str | None = None
    """The name under which the value is given without a flag. With `flag`, both ways work."""
    flag: bool = True
    metavar: str | None = None
    """What `--help` calls the value, such as FILE, where its type does not say enough."""
    required: bool = False
    at_least: float | None = None
    at_most: float | None = None
    is_duration: bool = False
    """Whether it is a number with s, m or h. It is kept as text, in one spelling for each length."""

    may_change: bool = False
    """Whether it may change when a run resumes, because the weights do not depend on it."""
    inherited: bool = True
    """Whether a run that resumes or forks takes it over, or it belongs to one launch."""
    before: Any = ...
    """The value in effect in runs from before the setting existed, where that is not the default."""
    names_model: bool = False
    """Whether it chooses the model, which a fork cannot change."""
    is_path: bool = False
    """Whether it is stored as an absolute path, for a fork or `inspect` that is run from another folder."""


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a field. Its type is bool, int, float, str, a Literal or a tuple of one of these, perhaps `| None`."""
    return field(default=default, metadata={"option": Option(default, help, **details)})


def argument(default: Any, name: str, help: str) -> Any:
    """Declare a required value that is given without a flag."""
    return option(default, help, positional=name, flag=False, required=True)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """Values as they would be typed on the command line."""
    arguments = []
    for name, value in values.items():
        flag = flag_of(name)
        if isinstance(value, bool):
            arguments.append(flag if value else flag.replace("--", "--no-"))
        elif isinstance(value, str) and value.startswith("-"):
            arguments.append(f"{flag}={value}")
        elif value is not None:
            arguments += [flag, *map(str, value if isinstance(value, tuple) else [value])]
    return arguments


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every command's settings. A subclass's docstring is its help text."""

    example: ClassVar[str] = ""
    """Typical arguments of the command, for `--help`."""
    main_flags: ClassVar[tuple[str, ...]] = ()
    """The few settings that `--help` shows first, in this order."""
    heading: ClassVar[str] = OTHER_FLAGS
    """Where `--help` lists the rest of those that this very class declares. Subclasses do not inherit it."""
    picked: ClassVar[tuple[str, ...]] = ()
    """Settings whose default a recipe usually replaces, so that showing only that would mislead."""

    layers: Mapping[str, Layer] = field(default_factory=dict)
    """The layer of each value that is not a default."""

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {item.name: item.metadata["option"] for item in fields(cls) if "option" in item.metadata}

    @classmethod
    def headings(cls) -> dict[str, str]:
        """The heading of each setting, which is that of the base that declares it. The most particular come first."""
        options = cls.options()
        declared = [(name, base) for base in cls.__mro__ for name in inspect.get_annotations(base) if name in options]
        return {name: vars(base).get("heading", OTHER_FLAGS) for name, base in declared}

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values from flags or a file, checked and converted to each field's name and type."""
        options = cls.options()
        names = {alias: name for name, about in options.items() for alias in (name, *about.aliases)}
        types_of = get_type_hints(cls)
        parsed = {}
        for key, value in values.items():
            name = names.get(str(key).replace("-", "_"))
            if name is None:
                raise InputError(f"Unknown setting {key}.{did_you_mean(str(key), names)}")
            parsed[name] = _convert(value, types_of[name], name, options[name])
        return parsed

    @classmethod
    def from_values(cls, values: Mapping[str, Any], file: Mapping[str, Any] | None = None) -> Self:
        """The settings that these values give as flags, over the parsed ones of a config file."""
        return cls().with_layer(Layer.FLAG, cls.parse(values)).with_layer(Layer.FILE, file or {})

    def with_layer(self, layer: Layer, values: Mapping[str, Any]) -> Self:
        """These settings with `values`, wherever no higher layer has spoken. Add the highest layer first."""
        overruled = self.overruled(layer, values)
        taken = {name: values[name] for name in values if self.layer_of(name) <= layer and name not in overruled}
        return replace(self, layers={**self.layers, **dict.fromkeys(taken, layer)}, **taken)

    def overruled(self, layer: Layer, values: Mapping[str, Any]) -> set[str]:
        """The names in a layer that must give way, because a higher one decides the same thing by another name."""
        return set()

    def suggest(self, **values: Any) -> Self:
        """These settings with a recipe's values. A later suggestion wins."""
        return self.with_layer(Layer.RECIPE, values)

    def layer_of(self, name: str) -> Layer:
        return self.layers.get(name, Layer.DEFAULT)

    def is_given(self, name: str) -> bool:
        """Whether the value was chosen for this run, now or at its start, so that no recipe changes it."""
        return self.layer_of(name) > Layer.RECIPE

    def is_passed(self, name: str) -> bool:
        """Whether this very command or call gave the value, and not the run that it resumes or forks."""
        return self.layer_of(name) > Layer.STORED

    def asked_for(self, names: Iterable[str]) -> list[str]:
        """Those that were passed with a value other than their default. A run's config.json passes every setting."""
        options = self.options()
        return [name for name in names if self.is_passed(name) and getattr(self, name) != options[name].default]

    def is_picked(self, name: str) -> bool:
        """Whether a recipe chose the value."""
        return self.layer_of(name) is Layer.RECIPE

    def is_inherited(self, name: str) -> bool:
        """Whether the value is that of the run that is resumed or forked."""
        return self.layer_of(name) is Layer.STORED

    def missing(self) -> list[str]:
        """The required settings that have no value."""
        return [name for name, about in self.options().items() if about.required and not getattr(self, name)]

    def missing_to_start(self) -> str | None:
        """The first of those that the command cannot begin without."""
        return next(iter(self.missing()), None)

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
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        if str(value).lower() not in choices:
            raise InputError(f"{flag_of(name)} cannot be {value!r}. Choose from: {', '.join(choices)}.")
        return str(value).lower()
    if about.is_duration:
        with naming(flag_of(name)):
            return clock.spelt(clock.seconds_in(str(value)))
    if kind in (int, float):
        return _number(value, kind, name, about)
    if kind is bool and isinstance(value, str):
        value = _TRUTHS.get(value.lower(), value)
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
    if kind is int and abs(number) > LARGEST_WHOLE_NUMBER:
        raise InputError(f"{flag_of(name)} must be at most {LARGEST_WHOLE_NUMBER:g}, not {value}.")
    return int(number) if kind is int else number
