"""The rows of an Excel or OpenDocument workbook, with each cell as it is shown.

calamine gives the values. It has no number formats, so those come from a look at the workbook's XML.
"""

import html
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, islice
from string import ascii_uppercase
from typing import IO, Any
from xml.etree import ElementTree

from stoker.data.readers.fields import DoubtfulCell, Record
from stoker.data.readers.header import SAMPLE_ROWS, Row, find_header, no_header, note_title, records_below
from stoker.data.readers.number_formats import BUILT_IN, GENERAL, UnknownFormatError, as_shown, general
from stoker.data.readers.read_options import ReadOptions, plain_name
from stoker.data.readers.streams import READ_ERRORS, Source, check_expansion, open_seekable
from stoker.runtime.errors import InputError

Show = Callable[[Any, int, str], str]
"""Takes a number or a date with its row and its column's letters. Raises `UnknownFormatError` if it cannot tell."""

_ALWAYS_READ_CELLS = 2_000_000
_DIMENSION = re.compile(rb'dimension ref="\w+:([A-Z]+)(\d+)"')
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</)')
_ODS_NUMBER = re.compile(rb'office:value="([^"]+)"[^>]*>\s*(?:<text:p>([^<]*)</text:p>)?')
_ODS_GAP = re.compile(rb'number-rows-repeated="(\d{6,})"')


def read_workbook_records(source: Source, read_options: ReadOptions) -> Iterator[Record]:
    """The rows of the one visible sheet that has a column which the task looks for, or of the only one."""
    sheets = _read_sheets(source)
    samples = {name: sample for name, rows in sheets.items() if (sample := list(islice(rows, SAMPLE_ROWS)))}
    headers = {name: find_header(sample, read_options) for name, sample in samples.items()}

    def having(columns: set[str]) -> list[str]:
        return [name for name, header in headers.items() if header and columns & set(map(plain_name, header[1]))]

    candidates = having(read_options.named) or having(read_options.wanted) or list(samples)
    if len(candidates) > 1:
        raise InputError(
            f"{source.path} has several sheets that could hold the data: {candidates}. Save each that you want as a "
            "file of its own."
            + read_options.advice(f"Or name a column that only one of them has with {read_options.column_flag}.")
        )
    for name in candidates:
        header = headers[name]
        if header is None:
            raise no_header(source.path, samples[name], read_options)
        for other in samples:
            if other != name:
                read_options.report.note("Left out the other sheets", f'"{other}" in {source.name}')
        note_title(header, samples[name], source.path, read_options)
        yield from records_below(header, chain(samples[name], sheets[name]), source.path, read_options)
    read_options.advance(source.size)


def _read_sheets(source: Source) -> dict[str, Iterator[Row]]:
    """The rows of each visible sheet."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    with open_seekable(source) as file:
        try:
            shows = _formats(source, file)
            file.seek(0)
            workbook = CalamineWorkbook.from_filelike(file)
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            return {
                name: _rows(workbook.get_sheet_by_name(name, load_merged_cells=False), shows(name)) for name in names
            }
        except InputError:
            raise
        except (CalamineError, ElementTree.ParseError, KeyError, ValueError, *READ_ERRORS) as error:
            raise InputError(
                f"{source.path}: not readable as a workbook ({error}). Save it again, or as CSV."
            ) from error


def _rows(sheet: Any, show: Show) -> Iterator[Row]:
    """The rows that are not blank."""
    if sheet.start is None:
        return
    columns = [_letters(sheet.start[1] + place) for place in range(sheet.width)]
    for line, values in enumerate(sheet.iter_rows(preserve_errors=True), 1):
        cells = [
            value if type(value) is str and "\r" not in value else _text(value, line, column, show)
            for value, column in zip(values, columns, strict=False)
        ]
        if any(map(str.strip, cells)):
            yield line, cells


def _text(value: Any, line: int, column: str, show: Show) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if hasattr(value, "value"):  # An error, such as #N/A.
        return value.value
    try:
        return show(value, line, column)
    except (UnknownFormatError, ArithmeticError):
        cell = DoubtfulCell(general(value) if isinstance(value, float) else value)
        cell.problem = (
            f"cannot tell how the cell {column}{line} shows its value, {cell}. Save the sheet as CSV, which holds "
            "every cell as it is shown."
        )
        return cell


def _formats(source: Source, file: IO[bytes]) -> Callable[[str], Show]:
    """For a sheet's name, how it shows numbers. Those of the binary formats, .xls and .xlsb, cannot be told."""
    if zipfile.is_zipfile(file):
        archive = zipfile.ZipFile(file)
        check_expansion(source, sum(member.file_size for member in archive.infolist()))
        if "xl/workbook.xml" in archive.namelist():
            sheets = _xlsx_sheets(archive)
            codes = _xlsx_codes(archive)
            shows = {name: _xlsx_formats(source, name, archive.read(path), codes) for name, path in sheets.items()}
            return lambda name: shows.get(name, _unknown)
        if "content.xml" in archive.namelist():
            show = _ods_formats(source, archive.read("content.xml"))
            return lambda name: show
    return lambda name: _unknown


def _unknown(value: Any, line: int, column: str) -> str:
    raise UnknownFormatError


def _xlsx_sheets(archive: zipfile.ZipFile) -> dict[str, str]:
    """The member that holds each visible sheet."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    paths = {link.get("Id"): posixpath.join("xl", link.attrib["Target"]).lstrip("/") for link in links}
    return {
        sheet.attrib["name"]: paths[link]
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for key, link in sheet.attrib.items()
        if key.endswith("}id") and sheet.get("state", "visible") == "visible"
    }


def _xlsx_codes(archive: zipfile.ZipFile) -> list[str]:
    """The format code of each cell style."""
    if "xl/styles.xml" not in archive.namelist():
        return [GENERAL]
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    own = {int(item.attrib["numFmtId"]): item.attrib["formatCode"] for item in styles.iterfind("{*}numFmts/*")}
    known = BUILT_IN | own
    numbers = [int(style.get("numFmtId", 0)) for style in styles.iterfind("{*}cellXfs/*")]
    return [known.get(number, f"[built-in {number}]") for number in numbers] or [GENERAL]


def _xlsx_formats(source: Source, name: str, xml: bytes, codes: list[str]) -> Show:
    _check_extent(source, name, xml)
    styled: dict[str, dict[int, str]] = defaultdict(dict)
    if styles := "|".join(str(style) for style, code in enumerate(codes) if code != codes[0]):
        cell = rf'<(?:\w+:)?c (?=[^>]*?\bs="({styles})")(?:[^>]*?\br="([A-Z]+)(\d+)")?'
        for found in re.finditer(cell.encode(), xml):
            if found[2] is None:
                return _unknown
            styled[found[2].decode()][int(found[3])] = codes[int(found[1])]

    def show(value: Any, line: int, column: str) -> str:
        code = styled[column].get(line, codes[0])
        return general(value) if code == GENERAL and type(value) is float else as_shown(value, code)

    return show


def _check_extent(source: Source, name: str, xml: bytes) -> None:
    """calamine keeps every cell of the rectangle around the filled ones, so one stray cell can take gigabytes."""
    most = max(_ALWAYS_READ_CELLS, len(xml) // 4)
    stated = _DIMENSION.search(xml, 0, 2**12)
    if stated and _width(stated[1]) * int(stated[2]) <= most:
        return
    widest = last = (b"A", b"1")
    for found in _FILLED_CELL.finditer(xml):
        last = found[1], found[2]
        if (len(last[0]), last[0]) > (len(widest[0]), widest[0]):
            widest = last
    if _width(widest[0]) * int(last[1]) > most:
        cells = " and ".join(dict.fromkeys(b"".join(cell).decode() for cell in (widest, last)))
        raise InputError(
            f'{source.path}: the sheet "{name}" reaches as far as {cells}, and is nearly all empty on the way. Clear '
            "any stray cell there, which may hold just a space, or copy the table to a new workbook."
        )


def _ods_formats(source: Source, xml: bytes) -> Show:
    """OpenDocument stores the shown text beside each number."""
    for gap in _ODS_GAP.finditer(xml):
        if xml.find(b"office:value-type", gap.end(), xml.find(b"</table:table>", gap.end())) >= 0:
            raise InputError(
                f"{source.path}: a cell lies {int(gap[1]):,} empty rows below the others. Clear it, or copy the table "
                "to a new workbook."
            )
    texts: dict[float, bytes | None] = {}
    for found in _ODS_NUMBER.finditer(xml):
        number = float(found[1])
        texts[number] = found[2] if texts.get(number, found[2]) == found[2] else None

    def show(value: Any, line: int, column: str) -> str:
        if text := texts.get(value):
            return html.unescape(text.decode()).strip()
        raise UnknownFormatError

    return show


def _letters(column: int) -> str:
    """Of the column with this index: A, B, ... AA."""
    return (_letters(column // 26 - 1) if column >= 26 else "") + ascii_uppercase[column % 26]


def _width(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
