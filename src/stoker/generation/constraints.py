"""Constrained decoding: a `Constraint` becomes a grammar, from which llguidance says which tokens may come next."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from stoker.data.chat.replies import NAME, CallForm
from stoker.data.tokenizer import Tokenizer
from stoker.generation.options import Constraint
from stoker.runtime.errors import InputError

# They replace any that a schema brings, with which it could have its keywords ignored.
_JSON_OPTIONS = {
    "lenient": False,
    "coerce_one_of": False,
    "whitespace_pattern": r"[ ]|\n[ \t]{0,20}",  # Bounded, since a model that may go on adding space sometimes does.
    "json_allowed_escapes": 'bfnrt"\\',  # With "u", a property's name in another spelling would escape its schema.
}
# llguidance recurses over them, and enough of them would overflow the stack and end the process.
_MOST_PARTS = 2000
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DAY = r"((0[13-9]|1[0-2])-\d\d|02-([01]\d|2[0-8]))"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_REAL_DATE = rf"^(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
# pydantic gives these to strings of any content, and llguidance refuses a format that it does not know.
_FREE_FORMATS = ("path", "password", "binary")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Matcher:
    """Follows one answer through its grammar."""

    def __init__(self, matcher: LLMatcher, end_ids: frozenset[int]) -> None:
        self._matcher, self._end_ids = matcher, end_ids

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._end_ids)

    def forbidden(self) -> Tensor:
        """For each token, whether it cannot come next."""
        return torch.from_numpy(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0)

    def consume(self, token: int) -> bool:
        """Tell whether the answer is whole with this token, and can have no more."""
        matcher = self._matcher
        # At a dead end, llguidance stops, or offers the end token, as it does after a whole answer.
        was_whole = token in self._end_ids and matcher.is_accepting()
        if matcher.consume_token(token) and (was_whole or matcher.is_accepting() or not matcher.is_stopped()):
            return matcher.is_stopped()
        cause = _cause(matcher.get_error() or "no answer that begins like this one fits it")
        raise InputError(f"The constraint cannot be enforced: {cause} Simplify it.")


class Grammars:
    """Compiles constraints for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        self._end_ids = end_ids
        try:
            self._vocabulary = LLTokenizer(
                json.dumps(_with_known_decoder(tokenizer.definition)), tokenizer.vocab_size, sorted(end_ids)
            )
        except ValueError as error:
            raise InputError(f"Answers cannot be constrained with this tokenizer: {_cause(str(error))}") from error
        added = tokenizer.definition["added_tokens"]
        self._special = {each["content"]: each["id"] for each in added if self._vocabulary.is_special_token(each["id"])}

    def matcher(self, constraint: Constraint, opening: Sequence[int] = ()) -> Matcher:
        """`opening` is the markup with which a template begins an answer that is no call."""
        answers, rules = [], []
        if constraint.schema is not None:
            answers.append(_json_rule(constraint.schema))
        answers += [_quoted(choice) for choice in constraint.choices]
        # Many tokenizers begin a word with a space. It is taken off the answer's text.
        ways = [f'{_tokens(opening)} " "? ({" | ".join(answers)})'] if answers else []
        if (form := constraint.call_form) and constraint.allows_text:
            rules += self._rules_of_free_text(form, constraint)
            ways.append("free")
        elif form:
            rules += self._call_rules(form, form.head, constraint)
            ways.append(f"{_tokens(opening) if form.follows_opening else ''} calls")
        grammar = "\n".join([f"start: {' | '.join(ways)}", *rules])
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some schemas that nothing fits show only here.
        if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            what = "choices" if constraint.choices else "schema"
            raise InputError(f"The {what} cannot be enforced: {_cause(problem)} Change or remove that part.")
        return Matcher(matcher, self._end_ids)

    def _rules_of_free_text(self, form: CallForm, constraint: Constraint) -> list[str]:
        """Any text and markup, until the model begins a call. From there on it must be a call of one of the tools."""
        head = form.head.lstrip()
        trigger = re.split(rf"\s|{NAME}", self._parts(head)[0])[0]
        others = [token for text, token in self._special.items() if text != trigger and token not in self._end_ids]
        rules = ["ANY: /(?s:.*)/", f"TEXT: /(?s:.+)/ & ~(ANY {_quoted(trigger)} ANY)"]
        markup = f"(TEXT? <[{','.join(map(str, others))}]>)*" if others else ""
        if not constraint.tools:
            return [*rules, f"free: {markup} TEXT?"]
        is_token = trigger in self._special
        rules.append(f"begun: TEXT? {self._literal(trigger)}" if is_token else f"begun[lazy]: ANY {_quoted(trigger)}")
        rules += self._call_rules(form, head.removeprefix(trigger), constraint)
        return [*rules, f"free: {markup} (TEXT? | begun calls)"]

    def _call_rules(self, form: CallForm, first_head: str, constraint: Constraint) -> list[str]:
        if form.argument is not None:
            raise InputError("This model's template does not write arguments as JSON, so they cannot be constrained.")
        functions = [tool["function"] for tool in constraint.tools]

        def any_call(head: str) -> str:
            heads = (self._literal(head, function["name"]) for function in functions)
            return " | ".join(f"{own} arguments_{number}" for number, own in enumerate(heads))

        more = f"({any_call(form.next_head)})*" if form.next_head and constraint.allows_several_calls else ""
        rules = [f"calls: ({any_call(first_head)}) {more} {self._literal(form.tail)}"]
        for number, function in enumerate(functions):
            schema = _required_first(function.get("parameters") or _NO_PARAMETERS)
            if not isinstance(schema, dict) or schema.setdefault("type", "object") != "object":
                raise InputError(f'The parameters of {function["name"]} must be a JSON schema of the type "object".')
            rules.append(f"arguments_{number}: {_json_rule(schema)}")
        return rules

    def _literal(self, markup: str, name: str = "") -> str:
        """Special tokens are named by their ids, since no text matches them."""
        return " ".join(
            _tokens([self._special[part]]) if part in self._special else _quoted(part.replace(NAME, name))
            for part in self._parts(markup)
        )

    def _parts(self, markup: str) -> list[str]:
        """The special tokens in a text, and what lies between them."""
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        return list(filter(None, re.split(f"({spellings})", markup) if spellings else [markup]))


def _json_rule(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise InputError(f"A JSON schema must be an object, not {schema!r:.60}.")
    try:
        if _count_parts(schema) > _MOST_PARTS:
            raise InputError(f"The schema cannot be enforced: it has over {_MOST_PARTS:,} parts. Simplify it.")
        return "%json " + json.dumps(_without_gaps(schema) | {"x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"The schema is not valid JSON: {error}.") from error


def _count_parts(value: Any, key: str = "") -> int:
    """The keys and items of a JSON value. The plain values of an `enum` are not nested, and so are free."""
    if isinstance(value, dict):
        return sum(1 + _count_parts(item, name) for name, item in value.items())
    items = value if isinstance(value, list) else ()
    return sum(1 + _count_parts(item) for item in items if key != "enum" or isinstance(item, dict | list))


def _without_gaps(schema: Any) -> Any:
    """Where llguidance would let a wrong answer through, the schema is narrowed or refused."""
    if not isinstance(schema, dict):
        return list(map(_without_gaps, schema)) if isinstance(schema, list) else schema
    least, required = schema.get("minProperties"), schema.get("required")
    has_free_names = schema.get("additionalProperties") is not False or "patternProperties" in schema
    if (
        has_free_names
        and isinstance(least, int | float)
        and least > 1 + len(required if type(required) is list else ())
    ):
        raise InputError("The schema cannot be enforced: one name could be repeated to reach minProperties. Remove it.")
    narrowed: dict[str, Any] = {"pattern": _REAL_DATE} if schema.get("format") in ("date", "date-time") else {}
    for key, part in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(part, dict):
            narrowed[key] = {name: _without_gaps(each) for name, each in part.items()}
        elif key != "format" or part not in _FREE_FORMATS:
            narrowed[key] = part if key in ("const", "enum", "default", "examples") else _without_gaps(part)
    return narrowed


def _required_first(schema: Any) -> Any:
    """Properties come in the order of their schema, and training puts the required arguments of a call first."""
    if not isinstance(schema, dict):
        return schema
    ordered = schema | {key: _required_first(schema[key]) for key in ("items",) if key in schema}
    if isinstance(properties := schema.get("properties"), dict) and isinstance(schema.get("required", []), list):
        names = sorted(properties, key=lambda name: name not in schema.get("required", ()))
        ordered["properties"] = {name: _required_first(properties[name]) for name in names}
    return ordered


def _with_known_decoder(definition: dict[str, Any]) -> dict[str, Any]:
    """llguidance knows byte-level tokens and Llama's. Characters, and SentencePiece's other form, are as the latter."""
    decoder = definition["decoder"] or {}
    if decoder.get("type") not in ("Fuse", "Metaspace"):
        return definition
    space = {"type": "Replace", "pattern": {"String": decoder.get("replacement", " ")}, "content": " "}
    return definition | {"decoder": {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}}


def _tokens(ids: Sequence[int]) -> str:
    return " ".join(f"<[{token}]>" for token in ids)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _cause(message: str) -> str:
    """llguidance's own sentence. The rest of its message shows the grammar, which the user never wrote."""
    lines = message.strip().splitlines()
    line = next((f"in a pattern, {line[7:]}" for line in lines if line.startswith("error: ")), lines[0])
    line = re.sub(r"are not supported\. Enable 'coerce_one_of'.*", "must not overlap; those of anyOf may", line)
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)
    return f"{line.rstrip('.'):.300}."
