"""Reads queries with their documents, and splits them so that no text lies on both sides."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from stoker.data.readers import (
    DataFile,
    ReadOptions,
    Record,
    find_data,
    find_held_out,
    peek_rows,
    read_records,
    some_of,
)
from stoker.data.readers.read_options import quoted
from stoker.data.rows import SplitRows, hold_out, read_test_split, without_shared
from stoker.runtime.console import counted
from stoker.runtime.errors import InputError
from stoker.tasks.embed import EmbedSettings, PairSettings
from stoker.tasks.embed.columns import (
    DOCUMENT,
    ID,
    QUERY,
    Columns,
    find_columns,
    find_verdicts,
    keys_in,
    likely_text_columns,
    matching,
    named,
    one_for_each_score,
    score_in,
    texts_in,
    with_title,
)

_MOST_HELD_OUT = 500
_FEW_HELD_OUT = 60


@dataclass(frozen=True)
class Row:
    """A query, with every document that answers it and those that are known not to."""

    query: str
    documents: Sequence[str]
    negatives: Sequence[str]
    place: str


class Entry(NamedTuple):
    """A row of a table of documents, or of queries."""

    id: str | None
    text: str
    untitled: str
    others: dict[str, Any]
    """Its other cells."""


def key_of(text: str) -> int:
    """The same for repeats of a text, which may differ in case, spacing and the final punctuation."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(" .?!。")
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest(), signed=True)


def distinct(texts: Iterable[str]) -> dict[int, str]:
    """The first spelling of each text, by its key."""
    found: dict[int, str] = {}
    for text in texts:
        found.setdefault(key_of(text), text)
    return found


def documents_of(rows: Iterable[Row]) -> Iterator[str]:
    return (text for row in rows for text in (*row.documents, *row.negatives))


@dataclass
class PairReader:
    """Gives one `Row` for each distinct query of some files."""

    settings: PairSettings
    read_options: ReadOptions
    remembered: dict[str, list[str]] = field(default_factory=dict)
    """The columns that the model was trained on."""
    columns: Columns | None = None
    """Those of the first file."""

    def read(self, files: Sequence[DataFile]) -> list[Row]:
        rows: list[Row] = []
        for file in files:
            if records := list(read_records([file], self.read_options)):
                rows += self._rows_in(records)
        if not (merged := _merged(rows, self.read_options)):
            names = some_of([file.source.name for file in files])
            raise InputError(f"No row of {names} has both a query and a document that answers it. Check the columns.")
        return merged

    def entries(self, names: Sequence[str], *, of_queries: bool = False, field: str | None = None) -> Iterator[Entry]:
        """The rows of `--corpus` or `--queries`, as a stream. `field` names the columns of their text."""
        options = replace(self.read_options, include=("*",), exclude=())
        for _, of_file in groupby(read_records(find_held_out(names, options), options), lambda record: record.path):
            sample, records = peek_rows(of_file)
            keys = named(sample, field, "--document-field") or self._text_columns(sample, of_queries=of_queries)
            id_key = next(iter(matching(ID, keys_in(sample))), None)
            for record in records:
                try:
                    texts, untitled = texts_in(record, keys), texts_in(record, keys[-1:])
                except InputError as error:
                    options.bad_row(error)
                    continue
                if texts:
                    own_id = None if id_key is None else str(record.fields.get(id_key))
                    others = {key: cell for key, cell in record.fields.items() if [key] != keys}
                    yield Entry(own_id, " ".join(texts), " ".join(untitled), others)

    def _text_columns(self, sample: Sequence[Record], *, of_queries: bool) -> list[str]:
        keys = keys_in(sample)
        role = "query" if of_queries else "document"
        own = getattr(self.columns, role) if self.columns else self.remembered.get(role, [])
        if own and set(own) <= set(keys) and not matching(ID, own):
            return own if of_queries else with_title(own, keys)
        found = likely_text_columns(sample, QUERY, DOCUMENT) if of_queries else likely_text_columns(sample, DOCUMENT)
        if len(found) != 1:
            raise InputError(f"{sample[0].place}: of the fields {quoted(keys)}, call the one with the text 'text'.")
        return found if of_queries else with_title(found, keys)

    def _rows_in(self, records: list[Record]) -> list[Row]:
        report = self.read_options.report
        columns = find_columns(peek_rows(records)[0], self.settings, self.remembered)
        columns = replace(columns, score=columns.score or find_verdicts(records, columns))
        self.columns = self.columns or columns
        records = [each for record in records for each in one_for_each_score(record, columns)]
        verdicts = self._verdicts(records, columns)
        used = [*columns.query, *columns.document, *columns.negatives, columns.score if verdicts else None]
        report.note(str(columns))
        report.leave_out_fields(key for key in keys_in(records) if key not in used)
        rows = []
        for record, is_right in zip(records, verdicts or [True] * len(records), strict=True):
            try:
                queries, documents = texts_in(record, columns.query), texts_in(record, columns.document)
                negatives = [text for key in columns.negatives for text in texts_in(record, [key])]
            except InputError as error:
                self.read_options.bad_row(error)
                continue
            if not (queries and documents):
                report.leave_out("rows with an empty cell", record.place)
            elif is_right is None:
                report.leave_out(f"rows whose {columns.score!r} is no number, yes or no", record.place)
            elif is_right:
                rows += [Row(query, documents, negatives, record.place) for query in queries]
            else:
                rows += [Row(query, [], documents + negatives, record.place) for query in queries]
        return self._with_texts(rows, columns) if rows else []

    def _verdicts(self, records: list[Record], columns: Columns) -> list[bool | None]:
        """Whether each row's document answers its query. Empty without scores."""
        scores = [score_in(record.fields.get(columns.score)) for record in records] if columns.score else []
        given = {score for score in scores if score is not None}
        least = self.settings.min_score
        if not given:
            if least is not None:
                self.read_options.report.note("--min-score finds no score or label to go by in", records[0].path.name)
            return []
        if least is None:
            are_judgements = columns.has_document_ids and all(score.is_integer() for score in given)
            if not (given <= {-1, 0, 1} or are_judgements or len(given) == 1):
                raise InputError(
                    f"{records[0].place}: the field {columns.score!r} goes from {min(given):g} to {max(given):g}, so "
                    "some documents may not answer their query. Give --min-score, the least at which one does. "
                    f"--min-score {min(given):g} takes every row."
                )
            least = min((score for score in given if score > 0), default=1)
        verdicts = [None if score is None else score >= least for score in scores]
        if wrong := verdicts.count(False):
            self.read_options.report.note(
                f"In {counted(wrong, 'row')} {columns.score!r} is below {least:g}, which makes the document a negative."
            )
        return verdicts

    def _with_texts(self, rows: list[Row], columns: Columns) -> list[Row]:
        """Ids become the texts of `--queries` and `--corpus`, and so does a document that lacks its title there."""
        if columns.has_query_ids or self.settings.queries:
            ids = {row.query: row.place for row in rows}
            queries = self._look_up(ids, "--queries", self.settings.queries, are_ids=columns.has_query_ids)
            rows = [replace(row, query=queries[row.query]) for row in rows]
        if columns.has_document_ids or self.settings.corpus:
            ids = {text: row.place for row in rows for text in documents_of([row])}
            texts = self._look_up(ids, "--corpus", self.settings.corpus, are_ids=columns.has_document_ids).__getitem__
            rows = [
                Row(row.query, [*map(texts, row.documents)], [*map(texts, row.negatives)], row.place) for row in rows
            ]
        return rows

    def _look_up(self, places: dict[str, str], flag: str, names: Sequence[str], *, are_ids: bool) -> dict[str, str]:
        if not names:
            cell, place = next(iter(places.items()))
            raise InputError(f"{place}: {cell!r:.60} is an id. Give the table of ids and their texts as {flag}.")
        keys = {cell: key_of(cell) for cell in places}
        wanted = set(keys.values())
        by_id: dict[str, str] = {}
        by_key: dict[int, str] = {}
        for entry in self.entries(names, of_queries=flag == "--queries"):
            if entry.id in places:
                by_id[entry.id] = entry.text
            for key in () if are_ids else wanted.intersection(map(key_of, {entry.text, entry.untitled})):
                by_key.setdefault(key, entry.text)
        lacked = [cell for cell in places if cell not in by_id and keys[cell] not in by_key]
        if lacked and (are_ids or by_id):
            raise InputError(
                f"{places[lacked[0]]}: {flag} has no text for {len(lacked):,} of the ids, such as {lacked[0]!r:.60}. "
                "Add them, or remove their rows."
            )
        if lacked:
            self.read_options.report.note(f"{flag} lacks {len(lacked):,} of the rows' texts, which are added to it.")
        return {cell: by_id.get(cell) or by_key.get(keys[cell], cell) for cell in places}


def _merged(rows: list[Row], read_options: ReadOptions) -> list[Row]:
    by_query = defaultdict(list)
    for row in rows:
        by_query[key_of(row.query)].append(row)
    merged = []
    for repeats in by_query.values():
        right = distinct(text for row in repeats for text in row.documents)
        wrong = distinct(text for row in repeats for text in row.negatives)
        negatives = [text for key, text in wrong.items() if key not in right]
        if right:
            merged.append(Row(repeats[0].query, list(right.values()), negatives, repeats[0].place))
        else:
            read_options.report.leave_out("queries with only negatives", repeats[0].place)
    return merged


def read_splits(settings: EmbedSettings, reader: PairReader) -> SplitRows[Row]:
    options = reader.read_options
    data = find_data(settings.train_file, settings.val_file, options)
    train = reader.read(data.train)
    val = reader.read(data.val) if data.val else []
    test = read_test_split(lambda: reader.read(data.test), options) if data.test else []
    for held in filter(None, (val, test)):
        train = _apart_from(held, train, options) or train
    if not val and settings.val_fraction != 0:
        train, val = _split(train, settings.val_fraction, options)
    if len(distinct(documents_of(train))) < 2:
        raise InputError(
            "Training has only one distinct document, and the model learns by telling documents apart. "
            "Give more rows: a hundred are a start."
        )
    return SplitRows(train, val, test)


def _apart_from(held: list[Row], train: list[Row], options: ReadOptions) -> list[Row]:
    """The training rows without the texts of a validation or test file."""
    queries = {key_of(row.query) for row in held}
    train = without_shared(train, lambda row: key_of(row.query) in queries, "rows whose query is held out", options)
    answers = distinct(text for row in held for text in row.documents).keys()
    if 2 * len(answers & distinct(text for row in train for text in row.documents).keys()) > len(answers):
        options.report.note("Most held-out documents are trained on too, so the scores are for new queries about them.")
        return train
    kept = [_without(answers, row) for row in train]
    return without_shared(kept, lambda row: not row.documents, "rows whose document is held out", options)


def _split(rows: list[Row], fraction: float | None, options: ReadOptions) -> tuple[list[Row], list[Row]]:
    """Rows that share a text stay on one side."""
    count = min(max(len(rows) // 10, min(len(rows) // 5, _FEW_HELD_OUT)), _MOST_HELD_OUT)
    count = max(round(fraction * len(rows)), 1) if fraction else count
    train, val = hold_out(rows, _linked_groups(rows), count, at_most=2 * count)
    if len(distinct(text for row in val for text in row.documents)) < 2:
        options.report.note(
            "Too few documents can be held out to score a search, so best/ is the last model. "
            "Give --val-file with other queries to learn whether tuning helps."
        )
        return rows, []
    held = distinct(text for row in val for text in (row.query, *row.documents)).keys()
    train = [_without(held, row) for row in train]
    trained = distinct(text for row in train for text in row.documents).keys()
    val = [_without(trained, row) for row in val]
    held = distinct(documents_of(val)).keys()
    return [_without(held, row) for row in train], val


def _linked_groups(rows: list[Row]) -> list[int]:
    """For each row a digest, which it shares with those that have one of its texts, even by way of other rows."""
    parents: dict[int, int] = {}

    def root(key: int) -> int:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)  # A shorter path for the next time.
            key = parents[key]
        return key

    for row in rows:
        roots = {root(key_of(text)) for text in (row.query, *row.documents)}
        parents.update(dict.fromkeys(roots, min(roots)))
    # A root is the least key of its group, so without a new digest the largest groups would come first.
    return [key_of(str(root(key_of(row.query)))) for row in rows]


def _without(keys: Container[int], row: Row) -> Row:
    documents, negatives = (
        [text for text in texts if key_of(text) not in keys] for texts in (row.documents, row.negatives)
    )
    return replace(row, documents=documents, negatives=negatives)
