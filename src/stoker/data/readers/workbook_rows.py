"""The rows of an Excel or OpenDocument workbook."""

import zipfile
from collections.abc import Iterator
from typing import Any

from stoker.data.readers.fields import Record
from stoker.data.readers.header import SAMPLE_ROWS, Row, find_header, no_header, note_title, records_below
from stoker.data.readers.read_options import ReadOptions, plain_name
from stoker.data.readers.streams import Source, check_expansion, open_seekable
from stoker.runtime.errors import InputError


def read_workbook_records(source: Source, read_options: ReadOptions) -> Iterator[Record]:
    """The rows of the one visible sheet that has a column which the job looks for, or of the only one."""
    sheets = _read_sheets(source)
    headers = {name: find_header(rows[:SAMPLE_ROWS], read_options) for name, rows in sheets.items()}
    named = [name for name, row in headers.items() if row and read_options.wanted & set(map(plain_name, row[1]))]
    if len(named or sheets) > 1:
        raise InputError(
            f"{source.path} has several sheets that could hold the data: {named or list(sheets)}. Name a column that "
            "only one has with --text-field, or save that one as a file of its own."
        )
    for name in named or sheets:
        header = headers[name]
        if header is None:
            raise no_header(source.path, sheets[name], read_options)
        for other in sheets:
            if other != name:
                read_options.report.leave_out("other sheets", f'"{other}" in {source.name}')
        note_title(header, sheets[name], source.path, read_options)
        yield from records_below(header, sheets[name], source.path, read_options)
    read_options.advance(source.size)


def _read_sheets(source: Source) -> dict[str, list[Row]]:
    """The rows that are not blank, of each visible sheet that has any."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    with open_seekable(source) as file:
        try:
            if zipfile.is_zipfile(file):
                check_expansion(source, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
            file.seek(0)
            workbook = CalamineWorkbook.from_filelike(file)
            for sheet in workbook.sheets_metadata:
                if sheet.visible == SheetVisibleEnum.Visible:
                    content = workbook.get_sheet_by_name(sheet.name)
                    first = content.start[0] + 1 if content.start else 1
                    rows = enumerate(([_as_shown(cell) for cell in row] for row in content.to_python()), first)
                    sheets[sheet.name] = [(line, cells) for line, cells in rows if any(map(str.strip, cells))]
        except (CalamineError, zipfile.BadZipFile, OSError) as error:
            raise InputError(
                f"{source.path}: not readable as a workbook ({error}). Save it again, or as CSV."
            ) from error
    return {name: rows for name, rows in sheets.items() if rows}


def _as_shown(cell: Any) -> str:
    """A cell as the same table would have it in CSV. Workbooks store whole numbers as floats."""
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return text.replace("\r\n", "\n").replace("\r", "\n")
