"""Documents as a stream of pieces of bounded size, cut where tokenizers begin a new token anyway."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from stoker.data.readers import DataFile, ReadOptions, TextField, peek_rows
from stoker.data.readers.csv_rows import is_saved_sheet
from stoker.data.readers.read_options import BLANK
from stoker.data.readers.streams import read_text
from stoker.data.readers.tables import read_file

PIECE_CHARACTERS = 2**16
CONTEXT_CHARACTERS = 128

Markers = re.Pattern[str] | None
"""Matches the text that is to become special tokens, which no cut divides."""

# Each matches up to the last place of its kind, and the safer kinds come first.
_CUTS = [
    re.compile(f".*{place}", re.DOTALL)
    for place in (r"\S(?= \S)", r'[^\W_](?=[\n，。、；：！？,.;:!?"()\[\]{}<>])', r"\S(?=[ \t\n])")
]


@dataclass(slots=True)
class Piece:
    """A document, or a stretch of a long one."""

    text: str
    before: str
    """The text just before it in the same document; empty for a document's first piece."""
    file: int
    line: int
    plain: bool
    """Whether line breaks in the text are line breaks in the file."""
    last: bool = False
    """Whether the document ends here."""
    alone: bool = False
    """Whether it ends the only document that there is."""


def read_pieces(files: Sequence[DataFile], read_options: ReadOptions, markers: Markers) -> Iterator[Piece]:
    """Each record of a table or of JSON, and each plain text file as a whole. Blank ones are counted and left out."""
    pieces = chain.from_iterable(_of_file(file, number, read_options, markers) for number, file in enumerate(files))
    for piece in pieces:
        if piece.last:  # Of the first document. Whether it is alone shows in the next piece.
            following = list(islice(pieces, 1))
            piece.alone = not following
            yield from chain([piece], following, pieces)
            return
        yield piece


def _of_file(file: DataFile, number: int, read_options: ReadOptions, markers: Markers) -> Iterator[Piece]:
    if file.format == "text" and not (read_options.text_field and is_saved_sheet(file.source, read_options)):
        for piece in _pieces(read_text(file.source, read_options), number, 1, markers, plain=True):
            if piece.last and not piece.before and not piece.text.strip():
                read_options.report.leave_out(BLANK, str(file.source.path))
            else:
                yield piece
        return
    field = TextField(read_options, besides=file.rows_with[:1] if file.rows_with else ())
    if file.format in ("parquet", "arrow"):  # Once the text's columns are known, the others need not be read.
        sample = peek_rows(read_file(file, read_options.quietly()))[0]
        records = read_file(file, read_options, field.choose(sample))
    else:
        sample, records = peek_rows(read_file(file, read_options))
        field.choose(sample)
    for record in records:
        text = field.read(record)
        if text is None:
            continue
        if not text or text.isspace():
            read_options.report.leave_out(BLANK, record.place)
        elif len(text) <= PIECE_CHARACTERS:
            yield Piece(text, "", number, record.line, plain=False, last=True)
        else:
            yield from _pieces([text], number, record.line, markers, plain=False)


def _pieces(blocks: Iterable[str], file: int, line: int, markers: Markers, *, plain: bool) -> Iterator[Piece]:
    """Where the cuts fall depends on the text alone, not on how it was divided into blocks."""
    rest = before = ""
    lookahead = CONTEXT_CHARACTERS if markers else 0
    for block in blocks:
        rest += block
        start = 0
        while len(rest) - start > PIECE_CHARACTERS + lookahead:
            cut = _best_cut(rest, start, start + PIECE_CHARACTERS)
            nearby = markers.finditer(rest, max(cut - lookahead, start), cut + lookahead) if markers else ()
            text = rest[start : next((found.end() for found in nearby if found.start() < cut < found.end()), cut)]
            yield Piece(text, before, file, line, plain)
            before = (before + text[-CONTEXT_CHARACTERS:])[-CONTEXT_CHARACTERS:]
            start += len(text)
            line += text.count("\n") if plain else 0
        rest = rest[start:]
    yield Piece(rest, before, file, line, plain, last=True)


def _best_cut(text: str, start: int, stop: int) -> int:
    matches = (pattern.match(text, start, stop) for pattern in _CUTS)
    return next((match.end() for match in matches if match), stop)
