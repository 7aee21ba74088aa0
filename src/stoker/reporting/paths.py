"""Takes the paths of this machine out of what is made to be shared: reports and model cards."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

_PART = r"""[^\s/\\'"`<>|,;:()\[\]]+"""
_ANY_PATH = rf"(?:file://|~)?(?:/{_PART}){{2,}}|[A-Za-z]:(?:[/\\]{{1,2}}{_PART})+|\\(?:\\{_PART}){{2,}}"
_START = r"(?:(?<![\w./\\<+])|(?<=loss/))"  # A metric's name may end in a path.
_WHOLE_PATH = re.compile(r"(/|~/|[A-Za-z]:[/\\]|\\\\)[^\n]+")
_IN_MEMORY = re.compile(r"[/\\]stoker-\w{8}[/\\](val_)?data\.\w+$")
_OF_A_RUN = re.compile(r"best|final|checkpoint-\d+")
_NOT_TEXT = {"thumbnail"}
_LINK = re.compile(r"(https?://)(?:[^\s/]+@)?([^\s?]+)(?:\?\S+)?")


class PathRemover:
    """Replaces absolute paths by their last parts.

    Only the paths among `settings`, and the folders above them, can be told from the text around them if they have
    spaces. Those also keep as many parts as tell them apart.
    """

    def __init__(self, settings: Any) -> None:
        paths = {text: _parsed(text) for text in _strings(settings) if _WHOLE_PATH.fullmatch(text)}
        self._names = {text: "data in memory" for text in paths if _IN_MEMORY.search(text)}
        alike = defaultdict(list)
        for text in paths.keys() - self._names.keys():
            alike[paths[text].name].append(text)
        for texts in alike.values():
            self._names.update(zip(texts, short_names([paths[text] for text in texts]), strict=True))
        folders = (str(folder) for path in (*paths.values(), Path.home() / "any") for folder in path.parents[:-1])
        known = "|".join(map(re.escape, sorted({*paths, *folders}, key=len, reverse=True))) or "(?!)"
        known = rf"(?:{known})(?![\w-]|\.\w)(?:[/\\]{_PART})*"
        self._known = re.compile(rf"{_START}(?:{known})")
        self._any = re.compile(rf"{_START}(?:{known}|{_ANY_PATH})")

    def clean(self, value: Any, *, only_known: bool = False) -> Any:
        """A copy of JSON data without paths. Links lose their passwords and queries, which may hold keys."""
        if isinstance(value, dict):
            return {
                self.clean(key): item if key in _NOT_TEXT else self.clean(item, only_known=only_known)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.clean(item, only_known=only_known) for item in value]
        if not isinstance(value, str):
            return value
        if only_known:
            return self._known.sub(self._name, value)
        return self._any.sub(self._name, _LINK.sub(r"\1\2", value))

    def _name(self, found: re.Match[str]) -> str:
        path = _parsed(found[0])
        name = self._names.get(found[0]) or path.name
        return f"{path.parent.name}/{name}" if _OF_A_RUN.fullmatch(name) else name


def short_names(paths: Sequence[PurePath]) -> list[str]:
    """The fewest last parts of absolute paths that tell them apart."""
    parts = [path.parts[1:] for path in paths]
    longest = max(map(len, parts))
    length = next((n for n in range(1, longest) if len({each[-n:] for each in parts}) == len(set(parts))), longest)
    return ["/".join(each[-length:]) for each in parts]


def _parsed(path: str) -> PurePath:
    """The run may have been made on either kind of system."""
    return PurePosixPath(path) if path.startswith(("/", "~/")) else PureWindowsPath(path)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value
