"""The marks with which a row or a turn says that its answer is a bad one, and not to be trained on."""

import re
from functools import lru_cache
from typing import Any

from stoker.data.readers import is_missing

_BAD = {"bad", "wrong", "incorrect", "undesirable", "unhelpful", "not_helpful", "rejected", "thumbs_down", "dislike"}
_GOOD = {"good", "correct", "desirable", "helpful", "approved", "thumbs_up", "like"}
_YES = {"true", "yes", "y", "1", "x"}
_NO = {"false", "no", "n", "0", "-1"}
# The names of fields, each with the values that are bad there. A rating of 0 or 1 may be one of a scale.
_BAD_VALUES = {
    **dict.fromkeys((*_GOOD - {"like"}, "label", "kto_tag", "weight", "reward", "train", "keep"), _NO | _BAD),
    **dict.fromkeys((*_BAD - {"dislike"}, "flagged", "masked", "exclude", "ignore", "skip"), _YES),
    **dict.fromkeys(
        ("rating", "feedback", "vote", "thumbs", "verdict", "quality", "review_status"),
        _BAD | {"false", "-1", "down", "negative", "poor", "fail", "👎"},
    ),
}
_FILLER = re.compile(r"^((is|was|user|human|answer|response)_)+|\?$")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=\w)[ -]")


def may_hold_feedback(name: str) -> bool:
    """Whether a field of this name can mark an answer as bad."""
    return bool(_bad_values(name))


def marks_as_bad(name: str, value: Any) -> bool:
    """Whether a field with this value does."""
    return may_hold_feedback(name) and _word(value) in _bad_values(name)


def is_feedback(value: Any) -> bool:
    """Whether a value is blank or says good or bad, as a `label` that names a class does not."""
    return is_missing(value) or _word(value) in _YES | _NO | _GOOD | _BAD | {""}


@lru_cache(maxsize=1024)
def _bad_values(name: str) -> set[str]:
    return _BAD_VALUES.get(_FILLER.sub("", _word(name)), set())


def _word(value: Any) -> str:
    return _WORD_START.sub("_", str(value).strip()[:40]).casefold().removesuffix(".0")
