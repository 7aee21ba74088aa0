"""Scores generated answers in the way that fits the expected ones: as tool calls, JSON, labels or free text."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from stoker.data.chat.replies import STRICT_JSON
from stoker.model_kind import PREDICTION
from stoker.reporting.intervals import joined, mean_scores
from stoker.run.tables import Table
from stoker.runtime.run_folder import Criterion

Call = Mapping[str, Any]
"""A tool's "name", and its "arguments"."""

_MAIN_SCORES = {"calls": "argument_f1", "json": "field_f1", "labels": "exact_match", "text": "chrf"}
_ORDER = ("exact_match", "call_acc", "tool_acc", "argument_f1", "no_call_acc", "valid_json", "field_f1", "ended")
_EXAMPLES = 3
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Turn:
    """An assistant's turn, as text and in its parts."""

    text: str
    content: str
    """The text without reasoning and calls."""
    calls: Sequence[Call] = ()
    may_be_fenced: bool = True
    """Whether JSON also counts in a Markdown code block. In a generated turn, only if the expected one is in one."""

    @property
    def is_fenced(self) -> bool:
        return _FENCED.fullmatch(self.content) is not None

    @cached_property
    def data(self) -> Any:
        fenced = _FENCED.fullmatch(self.content) if self.may_be_fenced else None
        return json_in(fenced[1] if fenced else self.content)

    @property
    def shown(self) -> str:
        """With keys in one order, so that only the differences that count are marked."""
        if self.calls:
            return "\n".join(f"{call['name']} {_canonical(call['arguments'])}" for call in self.calls)
        return self.content or self.text if self.data is None else _canonical(self.data)


@dataclass(frozen=True)
class Answer:
    """What a model generated for a turn of a row, beside what the row has there."""

    prompt: str
    """The turn that was answered."""
    expected: Turn | None
    generated: Turn
    ended: bool = True
    place: str = ""
    token_ids: Sequence[int] = ()
    may_call: bool = False
    """Whether it has tools, and answers the user. To answer a tool's result in words is no achievement."""
    is_last: bool = True
    """False for a call that comes before the row's last answer. It counts in the scores of calls alone."""


@dataclass
class JudgedAnswers:
    """Answers with their scores, which are in percent."""

    answers: Sequence[Answer]
    rewards: Sequence[Mapping[str, float]] = field(default_factory=list)
    """What the user's own functions gave each answer."""

    @cached_property
    def form(self) -> Literal["calls", "json", "labels", "text"]:
        expected = [answer.expected for answer in self.answers if answer.expected]
        if any(turn.calls for turn in expected):
            return "calls"
        if 2 * sum(turn.data is not None for turn in expected) > len(expected):
            return "json"
        return "labels" if are_labels([turn.content for turn in expected]) else "text"

    @property
    def unfit(self) -> tuple[str, ...]:
        """A wrong call, object or label has most of its characters in common with the right one.

        The words after a tool's result can match exactly though the call was wrong.
        """
        return {"text": (), "calls": ("chrf", "exact_match")}.get(self.form, ("chrf",))

    @cached_property
    def by_answer(self) -> list[dict[str, float]]:
        rewards = self.rewards or [{}] * len(self.answers)
        return [{**own, **self._scores_of(answer)} for answer, own in zip(self.answers, rewards, strict=True)]

    def scores(self) -> dict[str, Any]:
        """Each is over the answers that it applies to."""
        names = dict.fromkeys([*(name for own in self.rewards for name in own), *_ORDER])
        means = mean_scores({name: [own[name] for own in self.by_answer if name in own] for name in names})
        last = [(answer.generated, answer.expected) for answer in self.answers if answer.expected and answer.is_last]
        if not last:
            return means
        chrf = (
            chrf_metric().corpus_score([own.text for own, _ in last], [[expected.text for _, expected in last]]).score
        )
        return joined(means, self._balanced_accuracy(), {"chrf": chrf})

    @property
    def criterion(self) -> Criterion:
        """Scores of text compare across tokenizers and templates, wherever the same rows were answered."""
        rows = json.dumps([(answer.prompt, answer.expected.shown) for answer in self.answers if answer.expected])
        return Criterion(_MAIN_SCORES[self.form], "max", hashlib.sha256(rows.encode()).hexdigest()[:16])

    def results(self) -> dict[str, dict[str, Any]]:
        """What `--predictions` adds to each row, by the row's place."""
        results: dict[str, dict[str, Any]] = defaultdict(dict)
        for answer, scores in zip(self.answers, self._with_chrf, strict=True):
            own = results[answer.place]
            if answer.is_last:
                own[PREDICTION] = answer.generated.text
            if self.form == "calls":
                own["predicted_calls"] = list(answer.generated.calls)
            own |= scores
        return results

    def tables(self) -> list[Table]:
        """The worst answers, and which labels are taken for which."""
        name = _MAIN_SCORES[self.form]
        scored = [
            (score, answer)
            for answer, scores in zip(self.answers, self._with_chrf, strict=True)
            if (score := scores.get(name, scores.get("no_call_acc", scores.get("exact_match")))) is not None
            and scores.get("exact_match", scores.get("call_acc")) != 100
        ]
        rows = [
            {
                "prompt": answer.prompt,
                "expected": answer.expected.shown,
                PREDICTION: answer.generated.shown,
                name: score,
            }
            for score, answer in sorted(scored, key=lambda each: each[0])
            if answer.expected
        ]
        note = f"{len(rows):,} of {len(self.answers):,} answers are not as expected."
        return [*self._confusions(), Table("Worst answers", rows, note, ("expected", PREDICTION))]

    def _scores_of(self, answer: Answer) -> dict[str, float]:
        expected, own = answer.expected, answer.generated
        scores = {}
        if expected and answer.is_last:
            scores["exact_match"] = _percent(_meaning(own) == _meaning(expected))
        if expected and expected.calls:
            scores["call_acc"] = _percent(_meaning(own) == _meaning(expected))
            scores["tool_acc"] = _percent(_names(own.calls) == _names(expected.calls))
            scores["argument_f1"] = _f1(_arguments(own.calls), _arguments(expected.calls))
        elif expected and self.form == "calls" and answer.may_call:
            scores["no_call_acc"] = _percent(not own.calls)
        elif expected and self.form == "json" and expected.data is not None:
            scores["valid_json"] = _percent(own.data is not None)
            scores["field_f1"] = 0.0 if own.data is None else _f1(_fields(own.data), _fields(expected.data))
        return scores | ({"ended": _percent(answer.ended)} if answer.is_last else {})

    @cached_property
    def _with_chrf(self) -> list[dict[str, float]]:
        """The whole set's chrF is no mean of these, so they are only for finding the worst rows."""
        if self.form != "text":
            return self.by_answer
        chrf = chrf_metric()
        return [
            scores | {"chrf": chrf.sentence_score(answer.generated.text, [answer.expected.text]).score}
            if answer.expected
            else scores
            for answer, scores in zip(self.answers, self.by_answer, strict=True)
        ]

    @cached_property
    def _by_label(self) -> dict[str, list[Answer]]:
        groups = defaultdict(list)
        for answer in self.answers:
            if answer.expected and self.form == "labels":
                groups[answer.expected.content].append(answer)
        return groups

    def _balanced_accuracy(self) -> dict[str, float]:
        recalls = [fmean(each.generated.content == label for each in own) for label, own in self._by_label.items()]
        return {"balanced_acc": 100 * fmean(recalls)} if recalls else {}

    def _confusions(self) -> list[Table]:
        if not self._by_label:
            return []
        prompts = defaultdict(list)
        for label, answers in self._by_label.items():
            for answer in answers:
                if answer.generated.content != label:
                    prompts[label, answer.generated.content].append(answer.prompt)
        rows = [
            {"expected": label, PREDICTION: given, "rows": len(own), "examples": own[:_EXAMPLES]}
            for (label, given), own in sorted(prompts.items(), key=lambda item: -len(item[1]))
        ]
        commonest, its_rows = max(self._by_label.items(), key=lambda item: len(item[1]))
        note = f"Always answering {commonest!r:.60} would score {len(its_rows) / len(self.answers):.1%}."
        return [Table("Most common confusions", rows, note)]


def json_in(text: str) -> dict[str, Any] | list[Any] | None:
    """The JSON object or array that a text is, or None. A bare number or string would pass for JSON by chance."""
    try:
        value = STRICT_JSON.decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def are_labels(answers: Sequence[str]) -> bool:
    """Whether answers come from a small set, as in classification."""
    return bool(answers) and all(answers) and len(set(answers)) <= len(answers) / 4


def _meaning(turn: Turn) -> Any:
    """What two turns share if they match exactly. Reasoning, and the order of keys and of calls, do not count."""
    calls = sorted((call["name"], _canonical(call["arguments"])) for call in turn.calls)
    return calls or (turn.content if turn.data is None else _canonical(turn.data))


def _names(calls: Sequence[Call]) -> list[str]:
    return sorted(call["name"] for call in calls)


def _arguments(calls: Sequence[Call]) -> Iterator[tuple[str, ...]]:
    """An argument is right only in a call of the right tool."""
    for call in calls:
        yield from _fields(call["arguments"], (call["name"],))


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Each value after the keys that lead to it. An array's items count one by one, and in any order."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    elif isinstance(value, list) and value:
        yield from ((*path, f"[{_canonical(item)}]") for item in value)
    else:
        yield *path, _canonical(value)


def _canonical(value: Any) -> str:
    """The same text for equal JSON values, such as 2 and 2.0."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(
        json.loads(json.dumps(value, default=str), parse_float=number), sort_keys=True, ensure_ascii=False
    )


def _f1(given: Iterator[Any], expected: Iterator[Any]) -> float:
    own, wanted = Counter(given), Counter(expected)
    return 200 * (own & wanted).total() / (own.total() + wanted.total())


def _percent(is_right: bool) -> float:
    return 100.0 * is_right


def chrf_metric() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
