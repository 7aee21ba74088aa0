"""Reward functions in TRL's form: the rows that they judge answers to, and how they are loaded and called."""

import ast
import asyncio
import copy
import inspect
import math
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Number
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, cast

from stoker.data.chat.columns import Columns, FieldMap
from stoker.data.chat.messages import (
    ASSISTANT,
    SYSTEM,
    Conversation,
    as_context,
    holds_turns,
    row_from_json,
    row_to_json,
    sides,
    turn,
)
from stoker.data.chat.parsing import RowParser
from stoker.data.chat.parts import MEDIA
from stoker.data.readers import ReadOptions, Record
from stoker.engine.batches import fingerprint
from stoker.run.identity import code_of
from stoker.runtime.console import counted
from stoker.runtime.errors import InputError, TrainingError, did_you_mean
from stoker.tasks.finetune import BUILT_IN_REWARDS, FunctionName, RewardSettings
from stoker.tasks.finetune.judging import chrf_metric, json_in

_PROMPT_KEYS = ("prompt", "messages")
_OF_ANSWERS = ("prompts", "completions", "completion_ids")
_OF_TRAINER = ("trainer_state", "log_metric", "log_extra")


class RewardError(InputError, TrainingError):
    """A reward function failed on an answer, or tells no answers apart."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RewardRow(Conversation):
    """A prompt, and all else that its row holds. Its last turn is the row's own answer, or empty, and is no target."""

    has_turns: bool
    """Whether the row gives its prompt as turns. Functions then get turns, and otherwise strings."""
    columns: dict[str, Any]

    @property
    def conversation(self) -> Conversation:
        """All that the model sees."""
        return self.before(-1)

    @property
    def question(self) -> str:
        return self.messages[-2]["content"]

    @property
    def expected(self) -> str | None:
        return self.messages[-1]["content"] or None

    def to_json(self) -> dict[str, Any]:
        return row_to_json(self) | {"has_turns": self.has_turns, "columns": self.columns}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RewardRow":
        [row] = sides(row_from_json(stored))
        return cls(row.messages, row.tools, row.place, has_turns=stored["has_turns"], columns=stored["columns"])


class Answered(NamedTuple):
    row: RewardRow
    text: str
    ids: Sequence[int]
    """As TRL gives them: with the end token, if the answer has ended."""


@dataclass
class Judgement:
    """What the functions made of some answers. None stands where one, or all, did not apply."""

    totals: list[float | None]
    parts: dict[str, list[float | None]]
    """Each function's rewards, by its name."""
    logged: dict[str, list[float]] = field(default_factory=dict)
    """What they gave to `log_metric`."""


class RewardParser(RowParser):
    """Makes a `RewardRow` of a prompt alone, of a conversation, or of a row with an answer."""

    def _new_field_map(self, record: Record, sample: Sequence[Record]) -> tuple[FieldMap, list[str]]:
        named = self._columns
        if named.prompt is None and (key := next((key for key in _PROMPT_KEYS if key in record.fields), None)):
            self._columns = replace(named, prompt=key, is_whole_prompt=False)  # Other prose is then for the reward.
        try:
            field_map, used = super()._new_field_map(record, sample)
        finally:
            self._columns = named
        if named.prompt is None:
            field_map = replace(field_map, media=tuple(key for key in record.fields if MEDIA.fullmatch(key.lower())))
        self._unused = {key: None for key in self._unused if key not in record.fields}
        self._field_maps[tuple(record.fields)] = field_map, used
        return field_map, used

    def _parse(self, fields: dict[Any, Any], field_map: FieldMap, place: str) -> RewardRow:
        row = sides(super()._parse(fields, field_map, place))[0]
        turns = list(row.messages)
        answer = turns[-1]["content"] if turns[-1]["role"] == ASSISTANT else ""
        while turns and turns[-1]["role"] == ASSISTANT:
            turns.pop()
        if all(said["role"] == SYSTEM for said in turns):
            raise InputError("the row has no turn to answer. Give it a user's turn.")
        has_turns = not field_map.prompt or field_map.turns is not None or holds_turns(fields[field_map.prompt[0]])
        messages = tuple(as_context([*turns, turn(ASSISTANT, answer)]))
        columns = ({"answer": answer} if answer else {}) | fields
        return RewardRow(messages, row.tools, place, has_turns=has_turns, columns=columns)


def reward_rows(
    records: Iterable[Record], columns: Columns, read_options: ReadOptions, *, answers_needed: bool = False
) -> list[RewardRow]:
    return cast("list[RewardRow]", RewardParser(columns, read_options, answers_needed=answers_needed).rows(records))


class Reward:
    """The sum of the functions that `--reward` names. Making one runs their files."""

    def __init__(self, settings: RewardSettings) -> None:
        settings.require_named_reward()
        self._modules: dict[Path, ModuleType] = {}
        self._given = [spec.function for spec in settings.reward if isinstance(spec, FunctionName)]
        self.functions: dict[str, Callable[..., Any]] = {}
        for spec in settings.reward:
            name = reward_name(spec)
            count = sum(other.partition("#")[0] == name for other in self.functions)
            self.functions[f"{name}#{count + 1}" if count else name] = self._load(spec)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the functions' names and code. Neither comments nor the place of a file count."""
        sources = [ast.unparse(ast.parse(path.read_bytes())) for path in self._modules]
        found = {"reward": fingerprint(list(self.functions))} | (
            {"reward file": fingerprint(sources)} if sources else {}
        )
        if self._given:  # Another Python compiles the same source to other instructions.
            code = [
                [code_of(each), code_of(type(each).__call__), getattr(each, "keywords", ())] for each in self._given
            ]
            found[f"reward code ({sys.implementation.cache_tag})"] = fingerprint(code)
        return found

    def check(self, rows: Sequence[RewardRow]) -> None:
        """Refuse, before any answer is generated, a function that could not be called for these rows."""
        columns = list(_column_names(rows))
        for name, function in self.functions.items():
            if isinstance(function, _BuiltIn):
                if function.needs_answer and all(row.expected is None for row in rows):
                    raise InputError(f"The reward {name} compares with each row's answer, and these rows have none.")
                continue
            required, taken = _keywords_of(function)
            if taken is not None and taken.isdisjoint(_OF_ANSWERS[1:]):
                raise InputError(
                    f"The reward {name!r} takes no `completions`. Have it take (prompts, completions, **columns), "
                    "which are all lists, and return a list of numbers."
                )
            if missing := [key for key in required if key not in (*_OF_ANSWERS, *_OF_TRAINER, *columns)]:
                raise InputError(
                    f'The reward {name!r} takes "{missing[0]}", and the rows have no such column, only '
                    f"{', '.join(columns)}.{did_you_mean(missing[0], columns)}"
                )

    def __call__(
        self, answers: Sequence[Answered], *, columns: Sequence[str] = (), step: int = 0, max_steps: int = 0
    ) -> Judgement:
        """Judge some answers. Of `columns`, those that a row lacks are None."""
        logged: dict[str, list[float]] = defaultdict(list)
        extras = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=max_steps),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        parts = {name: self._rewards(name, answers, columns, extras) if answers else [] for name in self.functions}
        applied = ([value for value in values if value is not None] for values in zip(*parts.values(), strict=True))
        return Judgement([sum(values) if values else None for values in applied], parts, dict(logged))

    def _rewards(
        self, name: str, answers: Sequence[Answered], columns: Sequence[str], extras: dict[str, Any]
    ) -> list[float | None]:
        function = self.functions[name]
        if isinstance(function, _BuiltIn):
            return [function(answer) for answer in answers]
        required, taken = _keywords_of(function)
        names = [*required, *columns, *_column_names(answer.row for answer in answers)]

        def call(some: Sequence[Answered]) -> Any:
            keywords = _keywords(some, names) | extras
            # A function may change what it is given, as by sorting a list.
            wanted = {key: value for key, value in keywords.items() if taken is None or key in taken}
            result = function(**copy.deepcopy(wanted))
            result = self._awaited(result) if inspect.isawaitable(result) else result
            return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result

        try:
            result = call(answers)
        except (Exception, SystemExit) as error:
            culprit = next((answer for answer in answers if _fails_alike(call, answer, error)), answers[0])
            problem = f"raised {_described(error)}"
            if isinstance(error, TypeError | AttributeError):
                form = "lists of turns" if culprit.row.has_turns else "strings"
                problem += f". Prompts and completions are {form} here, as the rows' prompts are"
            raise _failure(name, problem, culprit) from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            what = counted(len(values), "value") if isinstance(values, list | tuple) else f"{values!r:.60}"
            problem = f"returned {what} for {counted(len(answers), 'answer')}, not a list with a number for each"
            raise _failure(name, problem, answers[0], "The first")
        return [_as_number(name, value, answer) for value, answer in zip(values, answers, strict=True)]

    def _awaited(self, result: Awaitable[Any]) -> Any:
        """In another thread, since a notebook's own loop is running in this one."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._loop.run_until_complete, result).result()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, since a client stays bound to the loop in which it was first used."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop

    def _load(self, spec: str) -> Callable[..., Any]:
        if isinstance(spec, FunctionName):
            return spec.function
        if spec in BUILT_IN_REWARDS:
            return _BUILT_IN[spec]
        file, _, name = spec.rpartition(":")
        if not (file.endswith(".py") and name):
            raise InputError(
                f"--reward takes FILE.py:FUNCTION or one of {', '.join(BUILT_IN_REWARDS)}, not {spec!r}."
                + did_you_mean(spec, BUILT_IN_REWARDS)
            )
        path = Path(file).expanduser().resolve()
        if path not in self._modules:
            self._modules[path] = _run_file(path)
        found = vars(self._modules[path])
        if not callable(found.get(name)):
            functions = [key for key, value in found.items() if callable(value)]
            raise InputError(f"{file} has no function {name}.{did_you_mean(name, functions)}")
        return found[name]


def reward_name(spec: str) -> str:
    """Without the file, so that it is the same however the function is given."""
    return spec.rpartition(":")[2].strip("<>")


def needs_answers(settings: RewardSettings) -> bool:
    """Whether a built-in reward compares with each row's own answer."""
    return any(spec in _BUILT_IN and _BUILT_IN[spec].needs_answer for spec in settings.reward)


@dataclass(frozen=True)
class _BuiltIn:
    """A reward from 0 to 1, of an answer and the expected one."""

    score: Callable[[str, str], float]
    needs_answer: bool = True

    def __call__(self, answer: Answered) -> float | None:
        if self.needs_answer and answer.row.expected is None:
            return None
        return float(self.score(answer.text.strip(), (answer.row.expected or "").strip()))


_BUILT_IN = {
    "exact_match": _BuiltIn(str.__eq__),
    "chrf": _BuiltIn(lambda text, expected: chrf_metric().sentence_score(text, [expected]).score / 100),
    "valid_json": _BuiltIn(lambda text, _: json_in(text) is not None, needs_answer=False),
}


def _run_file(path: Path) -> ModuleType:
    """From its source, since Python's cache can miss an edit. It may import the files beside it."""
    if not path.is_file():
        raise InputError(f"The reward's file {path} does not exist. Check the path.")
    module = ModuleType(f"stoker_reward_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"The reward's file {path} cannot be run: {_described(error)}. Mend it.") from error
    return module


def _keywords_of(function: Callable[..., Any]) -> tuple[list[str], set[str] | None]:
    """The keywords that a function must be given, and all that it takes, or None if it takes any."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    required = [each.name for each in named if each.default is each.empty]
    return required, None if takes_any else {each.name for each in named}


def _column_names(rows: Iterable[RewardRow]) -> dict[str, None]:
    return {name: None for row in rows for name in row.columns}


def _keywords(answers: Sequence[Answered], columns: Iterable[str]) -> dict[str, list[Any]]:
    def prompt(row: RewardRow) -> Any:
        turns = [{key: said[key] for key in said if key != "weight"} for said in row.conversation.messages]
        return turns if row.has_turns else row.question

    return {name: [answer.row.columns.get(name) for answer in answers] for name in columns} | {
        "prompts": [prompt(answer.row) for answer in answers],
        "completions": [_completion(answer) for answer in answers],
        "completion_ids": [list(answer.ids) for answer in answers],
    }


def _completion(answer: Answered) -> Any:
    return [turn(ASSISTANT, answer.text)] if answer.row.has_turns else answer.text


def _fails_alike(call: Callable[[Sequence[Answered]], Any], answer: Answered, error: BaseException) -> bool:
    try:
        call([answer])
    except (Exception, SystemExit) as own:
        return type(own) is type(error)
    return False


def _as_number(name: str, value: Any, answer: Answered) -> float | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    value = value[0] if isinstance(value, list) and len(value) == 1 else value  # A reward model's (answers, 1).
    if value is None:
        return None
    if not isinstance(value, Number) or isinstance(value, complex) or not math.isfinite(value):  # type: ignore[arg-type]
        raise _failure(name, f"returned {value!r:.60}, not a finite number or, where it does not apply, None", answer)
    return float(value)  # type: ignore[arg-type]


def _described(error: BaseException) -> str:
    """With the line of the user's own code that it came from."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:300]}{where}"


def _failure(name: str, problem: str, answer: Answered, which: str = "The") -> RewardError:
    """The answer is shown as the function got it, since one written for turns fails on strings, and the reverse."""
    return RewardError(
        f"The reward {name!r} {problem}. Mend the function.\n"
        f"  {which} row: {answer.row.place}: {answer.row.question!r:.200}\n"
        f"  {which} answer: {_completion(answer)!r:.500}"
    )
