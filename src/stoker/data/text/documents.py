"""Documents as a stream of pieces of bounded size, cut where tokenizers begin a new token anyway."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from stoker.data.readers import DataFile, ReadOptions, TextField, peek_rows
from stoker.data.readers.csv_rows import is_saved_sheet
from stoker.data.readers.read_options import BLANK, shown_path
from stoker.data.readers.streams import read_text
from stoker.data.readers.tables import read_file

PIECE_CHARACTERS = 2**16
CONTEXT_CHARACTERS = 128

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


class Documents:
    """The documents of some files: each record of a table or of JSON, and each plain text file as a whole."""

    def __init__(
        self, files: Sequence[DataFile], read_options: ReadOptions, markers: re.Pattern[str] | None = None
    ) -> None:
        """`markers` matches the text that is to become special tokens, which no cut divides."""
        self.files = files
        self.markers = markers
        self._read_options = read_options

    def path(self, piece: Piece) -> str:
        """The file that a piece is from, for a message."""
        return shown_path(self.files[piece.file].source.path)

    def pieces(self) -> Iterator[Piece]:
        """Read the files. Documents with no text are counted and left out."""
        pieces = self._read()
        for piece in pieces:
            if piece.last:  # Of the first document. Whether it is alone shows in the next piece.
                following = list(islice(pieces, 1))
                piece.alone = not following
                yield from chain([piece], following, pieces)
                return
            yield piece

    def _read(self) -> Iterator[Piece]:
        for number, file in enumerate(self.files):
            if file.format == "text" and not (
                self._read_options.text_field and is_saved_sheet(file.source, self._read_options)
            ):
                pieces = _pieces(read_text(file.source, self._read_options), number, 1, self.markers, plain=True)
                first = next(pieces)
                if first.last and not first.text.strip():
                    self._read_options.report.leave_out(BLANK, str(file.source.path))
                else:
                    yield first
                    yield from pieces
            else:
                yield from self._records(file, number)

    def _records(self, file: DataFile, number: int) -> Iterator[Piece]:
        field = TextField(self._read_options, besides=file.rows_with[:1] if file.rows_with else ())
        if file.format in ("parquet", "arrow"):  # Once the text's columns are known, the others need not be read.
            sample = peek_rows(read_file(file, self._read_options.quietly()))[0]
            records = read_file(file, self._read_options, field.choose(sample))
        else:
            sample, records = peek_rows(read_file(file, self._read_options))
            field.choose(sample)
        for record in records:
            text = field.read(record)
            if text is None:
                continue
            if not text or text.isspace():
                self._read_options.report.leave_out(BLANK, record.place)
            elif len(text) <= PIECE_CHARACTERS:
                yield Piece(text, "", number, record.line, plain=False, last=True)
            else:
                yield from _pieces([text], number, record.line, self.markers, plain=False)


def _pieces(
    blocks: Iterable[str], file: int, line: int, markers: re.Pattern[str] | None, *, plain: bool
) -> Iterator[Piece]:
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
