"""Constrained decoding: a `Constraint` becomes a grammar, from which llguidance says which tokens may come next."""

import json
import re
from collections.abc import Iterable, Sequence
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
# Space is bounded, since a model that may go on adding it sometimes does.
_JSON_OPTIONS = {"lenient": False, "coerce_one_of": False, "whitespace_pattern": r"[ ]|\n[ \t]{0,20}"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Matcher:
    """Follows one answer through its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def forbidden(self) -> Tensor:
        """For each token, whether it cannot come next."""
        return torch.from_numpy(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0)

    def consume(self, token: int) -> bool:
        """Tell whether the answer is whole with this token, and can have no more."""
        if not self._matcher.consume_token(token):
            raise InputError(f"The constraint cannot be enforced: {_cause(self._matcher.get_error())} Simplify it.")
        return self._matcher.is_stopped()


class Grammars:
    """Compiles constraints for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Iterable[int]) -> None:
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
        if form := constraint.call_form:
            rules += self._call_rules(form, constraint)
            ways.append("calls")
            if constraint.allows_text:
                triggers = " | ".join(map(_quoted, form.triggers(constraint.tools)))
                rules += ["ANY: /(?s:.*)/", f"TEXT: ANY & ~(ANY ({triggers}) ANY)"]
                ways.append(f"{_tokens(opening)} TEXT")
        grammar = "\n".join([f"start: {' | '.join(ways)}", *rules])
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some schemas that nothing fits show only here.
        if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            what = "choices" if constraint.choices else "schema"
            raise InputError(f"The {what} cannot be enforced: {_cause(problem)} Change or remove that part.")
        return Matcher(matcher)

    def _call_rules(self, form: CallForm, constraint: Constraint) -> list[str]:
        if form.argument is not None:
            raise InputError("This model's template does not write arguments as JSON, so they cannot be constrained.")
        functions = [tool["function"] for tool in constraint.tools]

        def any_call(head: str) -> str:
            heads = (self._literal(head, function["name"]) for function in functions)
            return " | ".join(f"{own} arguments_{number}" for number, own in enumerate(heads))

        more = f"({any_call(form.next_head)})*" if form.next_head and constraint.allows_several_calls else ""
        rules = [f"calls: ({any_call(form.head)}) {more} {self._literal(form.tail)}"]
        for number, function in enumerate(functions):
            schema = _required_first(function.get("parameters") or _NO_PARAMETERS)
            if not isinstance(schema, dict) or schema.setdefault("type", "object") != "object":
                raise InputError(f'The parameters of {function["name"]} must be a JSON schema of the type "object".')
            rules.append(f"arguments_{number}: {_json_rule(schema)}")
        return rules

    def _literal(self, markup: str, name: str = "") -> str:
        """Special tokens are named by their ids, since no text matches them."""
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        parts = re.split(f"({spellings})", markup) if spellings else [markup]
        return " ".join(
            _tokens([self._special[part]]) if part in self._special else _quoted(part.replace(NAME, name))
            for part in filter(None, parts)
        )


def _json_rule(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise InputError(f"A JSON schema must be an object, not {schema!r:.60}.")
    try:
        return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The schema is not valid JSON: {error}.") from error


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
    """llguidance's first line. The rest shows the grammar, which the user never wrote."""
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message.strip().partition("\n")[0])
    return f"{line.rstrip('.'):.300}."
