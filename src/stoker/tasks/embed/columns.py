"""Which columns of a table hold queries, documents, negatives and scores, and the texts in their cells."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from warnings import catch_warnings

from stoker.data.readers import Record, check_characters, content_fields, find_field, is_missing, json_in_cell
from stoker.data.readers.read_options import quoted
from stoker.data.rows import check_length
from stoker.runtime.errors import InputError, did_you_mean, naming
from stoker.tasks.embed import PairSettings

# These match a name in lower case, with underscores between its words.
QUERY = re.compile(
    r"(.*_)?(quer(y|ies)|questions?|anchor|prompt|frage|pregunta|问题)(_text)?|q|(sentence|text|question)_?1"
)
DOCUMENT = re.compile(
    r"(.*_)?(doc|document|passage|answer|context|response|antwort|respuesta|答案)s?(_text)?|pos(itives?)?(_(?!id|score).*)?"
    r"|a|text|body|contents?|code|(sentence|text|question)_?2"
)
ID = re.compile(r"_?(id|(doc|document|corpus|passage|query|question)_?id|[pq]_?id)")
_NEGATIVE = re.compile(r"(hard_?)?neg(ative)?s?(\d*|_(?!.*(id|score)).*)|(wrong|incorrect|irrelevant)_.*")
_QUERY_ID = re.compile(r"(query|question)_?id|q_?id")
_DOCUMENT_ID = re.compile(r"(doc|document|corpus|passage|pos|positive)_?ids?|p_?id")
_SCORE = re.compile(
    r"(.*_)?(scores?|labels?|relevance|relevant|similar(ity)?|duplicate|paraphrase|correct|match|selected|judge?ment)"
    r"|rel|sim|same|related(ness)?|gold|target|y"
)
_VERDICTS = {
    **dict.fromkeys(("true", "yes", "relevant", "positive", "entailment", "exact"), 1.0),
    **dict.fromkeys(("false", "no", "irrelevant", "not relevant", "negative", "contradiction", "neutral"), 0.0),
}
_SHORT_ANSWER = 40
"""In characters. Beside answers as short as a quiz has, a column of prose may be the document."""
_BETWEEN_WORDS = re.compile(r"[ .-]+|(?<=[a-z])(?=[A-Z])")
_PASSAGE_TEXTS = ("text", "passage", "content", "contents", "body")
_ABOUT_PASSAGE = re.compile(r".*(id|score|start|url)|title|source|meta(data)?")
USUAL_NAMES = ("query", "question", "anchor", "document", "passage", "answer", "positive", "negative", "title", "score")
"""By these the readers know a table's header."""


@dataclass(frozen=True)
class Columns:
    """Several columns of a query or of a document are read as one text."""

    query: list[str]
    document: list[str]
    negatives: list[str]
    score: str | None

    @property
    def has_query_ids(self) -> bool:
        return bool(matching(_QUERY_ID, self.query))

    @property
    def has_document_ids(self) -> bool:
        return bool(matching(_DOCUMENT_ID, self.document))

    def __str__(self) -> str:
        parts = {"Queries": self.query, "documents": self.document, "negatives": self.negatives}
        return "; ".join(f"{role}: {quoted(keys)}" for role, keys in parts.items() if keys) + "."


def find_columns(sample: Sequence[Record], settings: PairSettings, remembered: dict[str, list[str]]) -> Columns:
    """The columns that flags name, or that a model was trained on, or else the only ones that could be meant."""
    keys = keys_in(sample)
    query = named(sample, settings.query_field, "--query-field")
    document = named(sample, settings.document_field, "--document-field")
    if not (query or document) and remembered and set(keys).issuperset(remembered["query"] + remembered["document"]):
        query, document = remembered["query"], remembered["document"]
    negatives = named(sample, settings.negative_field, "--negative-field")
    negatives = negatives or [key for key in matching(_NEGATIVE, keys) if key not in query + document]
    free = [key for key in keys if key not in query + document + negatives]
    scores = [key for key in matching(_SCORE, free) if _holds_scores(sample, key)]
    if not (query and document):
        query, document = _guess(sample, [key for key in free if key not in scores], query, document)
    if query == document:
        raise InputError(f"The queries and the documents are both {quoted(query)}. Name two different columns.")
    return Columns(query, document, negatives, next(iter(scores), None))


def _guess(
    sample: Sequence[Record], free: list[str], query: list[str], document: list[str]
) -> tuple[list[str], list[str]]:
    prose = content_fields(sample)
    is_guessed = not document
    query = query or matching(QUERY, [key for key in free if not matching(re.compile(r".*2"), [key])])[:1]
    query = query or matching(_QUERY_ID, free)[:1]
    document = document or matching(DOCUMENT, [key for key in free if key not in query])[:1]
    document = document or matching(_DOCUMENT_ID, free)[:1]
    rest = [key for key in free if key not in query + document]
    texts = [key for key in rest if key in prose]
    if query and document and _characters(sample, document[0]) >= _SHORT_ANSWER * len(sample):
        texts = matching(QUERY, texts) + matching(DOCUMENT, texts)  # Other prose is notes, or the answer as HTML.
    if len(texts) < (not query) + (not document):  # Keywords and titles are no prose, but may be all that there is.
        texts = [key for key in rest if not matching(ID, [key]) and _characters(sample, key)]
    if len(texts) != (not query) + (not document):
        found = query + document + texts
        cause = f"the fields {quoted(found)} could each hold a query or a document"
        if len(found) < 2:
            cause = f"a row needs a query and its document, and the fields are {quoted(keys_in(sample))}"
        raise InputError(f"{sample[0].place}: {cause}. Name the two with --query-field and --document-field.")
    texts.sort(key=lambda key: _characters(sample, key))
    query, document = query or texts[:1], document or texts[-1:]
    if is_guessed and not matching(_DOCUMENT_ID, document):
        document = with_title(document, [key for key in free if key not in query])
    return query, document


def _holds_scores(sample: Sequence[Record], key: str) -> bool:
    """A column called `label` may hold topics instead, and one called `target` the documents."""
    cells = [cell for record in sample for cell in _items(record, key)]
    return 2 * sum(score_in(cell) is not None for cell in cells) >= len(cells)


def find_verdicts(records: Sequence[Record], columns: Columns) -> str | None:
    """A column of any name that tells right documents from wrong ones: most queries have both 0 and 1 in it."""
    for key in keys_in(records):
        if all(score_in(cell) in (0, 1) for record in records for cell in _items(record, key)):
            by_query = defaultdict(set)
            for record in records:
                by_query[str([*map(record.fields.get, columns.query)])].add(score_in(record.fields.get(key)))
            if 2 * sum(own >= {0, 1} for own in by_query.values()) > len(by_query):
                return key
    return None


def one_for_each_score(record: Record, columns: Columns) -> list[Record]:
    """A row that lists documents and their scores, as a row for each of them."""
    if not columns.score or not isinstance(scores := _cell(record, columns.score), list):
        return [record]
    if len(documents := _items(record, key := columns.document[-1])) != len(scores):
        raise InputError(f"{record.place}: {columns.score!r} must have one score for each text in {key!r}.")
    cells = ({key: document, columns.score: score} for document, score in zip(documents, scores, strict=True))
    return [replace(record, fields=record.fields | own) for own in cells]


def _cell(record: Record, key: str) -> Any:
    """With a list of texts or of numbers as a list, also in a CSV file."""
    value = _listed(record.fields.get(key))
    return json_in_cell(value) if isinstance(value, str) and value.startswith("[") else value


def _items(record: Record, key: str) -> list[Any]:
    value = _cell(record, key)
    return value if isinstance(value, list) else [] if is_missing(value) or value == "" else [value]


def score_in(cell: Any) -> float | None:
    if is_missing(cell):
        return None
    try:
        return float(cell)
    except (ValueError, TypeError):
        return _VERDICTS.get(str(cell).strip().lower())


def likely_text_columns(sample: Sequence[Record], *patterns: re.Pattern[str]) -> list[str]:
    """Those with the first of these kinds of name that any has, or else those with prose, or else all but ids."""
    keys = keys_in(sample)
    by_name = next(filter(None, (matching(pattern, keys) for pattern in patterns)), None)
    return by_name or content_fields(sample) or [key for key in keys if not matching(ID, [key])]


def with_title(document: list[str], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.strip().lower() == "title" and key not in document] + document


def keys_in(sample: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(key for record in sample for key in record.fields))


def matching(pattern: re.Pattern[str], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if pattern.fullmatch(_BETWEEN_WORDS.sub("_", key.strip()).lower())]


def named(sample: Sequence[Record], names: str | None, flag: str) -> list[str]:
    """The keys of the columns that a flag names."""
    keys = keys_in(sample)
    found = []
    for name in [] if not names else [names] if names in keys else names.split(","):
        if not (key := next(filter(None, (find_field(record, name) for record in sample)), None)):
            raise InputError(
                f"{sample[0].place}: there is no field {name!r}; the fields are {quoted(keys)}."
                f"{did_you_mean(name, keys)} Name another with {flag}."
            )
        found.append(key)
    return found


def texts_in(record: Record, keys: Sequence[str]) -> list[str]:
    """The texts that one column lists, or the one text that several columns make. Blank ones are left out."""
    cells = []
    for key in keys:
        check_characters(record, value := record.fields.get(key))
        with naming(record.place):
            cells.append(_texts(_listed(value), key))
    if len(cells) == 1:
        return cells[0]
    return [" ".join(text for cell in cells for text in cell)] if any(cells) else []


def _listed(value: Any) -> Any:
    """In a CSV file a list is text: JSON, or Python's spelling where pandas wrote it."""
    if not (isinstance(value, str) and value.startswith("[") and value.endswith("]")):
        return value
    if (items := json_in_cell(value)) is value:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), catch_warnings(action="ignore"):
            items = ast.literal_eval(value)
    is_list = isinstance(items, list) and all(isinstance(item, str) or _is_passage(item) for item in items)
    return items if is_list else value


def _texts(value: Any, key: str) -> list[str]:
    """An object that is no passage, such as a product's record, is read as its JSON."""
    if is_missing(value):
        return []
    if isinstance(value, list):
        return [text for item in value for text in _texts(item, key)]
    if _is_passage(value):
        value = " ".join(_texts([value.get(name) for name in ("title", *_PASSAGE_TEXTS)], key))
    elif isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False, default=str) if value else ""
    if not isinstance(value, str | int | float):
        raise InputError(f"the field {key!r} holds {value!r:.60}, which is not text. Mend the row.")
    check_length(text := str(value))
    return [text] if text.strip() else []


def _is_passage(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys().isdisjoint(_PASSAGE_TEXTS):
        return False
    return all(name in _PASSAGE_TEXTS or _ABOUT_PASSAGE.fullmatch(str(name)) for name in value)


def _characters(sample: Sequence[Record], key: str) -> int:
    """Of the words in a column."""
    values = [record.fields.get(key) for record in sample]
    return sum(len(str(value)) for value in values if not is_missing(value) and any(map(str.isalpha, str(value))))
