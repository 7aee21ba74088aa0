"""Every field of a row is used or named as left out, and each format gives the values that its author saw."""

import datetime
import io
import json
import tracemalloc
from types import SimpleNamespace

import openpyxl
import pyarrow
import pyarrow.json
import pytest
from pyarrow import feather, parquet
from text_helpers import documents_of, parquet_bytes, prepared, records_of, write_files, zipped

from stoker.data.readers import ReadOptions, TextField, find_held_out, is_missing, json_in_cell, read_records
from stoker.runtime.errors import InputError

TEXTS = ["The lamp by the door is out.", "Two of the shades came cracked.", "My order has not come yet."]
BESIDE_THE_TEXT = {
    "ticket_id": ["T-1", "T-2", "T-3"],
    "created": ["Tue Mar 3 10:00:00 PST 2020", "2020-03-04", "5 March 2020"],
    "url": ["https://example.org/a b"] * 3,
    "title": ["A lamp that will not light up at all", "Why are the shades cracked?", "Where is it"],
    "category": ["Lamps, shades and other lighting"] * 3,
    "from": ["ann@example.org", "bo@example.org", "cy@example.org"],
    "customer": ["Ann Lee", "Bo van Dyk", "Acme Inc."],
    "source": ["California Department of Public Health", "Centre for Disease Control (CDC)", "Ministry of Health"],
    "stars": [1, 2, 3],
}


def lines(columns):
    return "".join(
        json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in zip(*columns.values(), strict=True)
    )


def workbook(**sheets):
    """Each cell is a value, or a value with its format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for place, cell in cells.items():
            sheet[place], code = cell if isinstance(cell, tuple) else (cell, None)
            sheet[place].number_format = code or sheet[place].number_format
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


@pytest.mark.parametrize(("name", "save"), [("a.jsonl", lines), ("a.parquet", lambda table: parquet_bytes(**table))])
def test_an_ordinary_export_needs_no_flag_and_other_prose_does(tmp_path, name, save):
    found = prepared(write_files(tmp_path, {name: save(BESIDE_THE_TEXT | {"text": TEXTS})}), val_fraction=0)
    assert found.train == TEXTS
    assert f"Left out the fields {', '.join(map(repr, BESIDE_THE_TEXT))}." in found.notes

    for replies in (["", "We will send you new ones.", None], ["", "我们会给您寄新的灯罩", ""]):
        write_files(tmp_path, {name: save({"id": [1, 2, 3], "text": TEXTS, "reply": replies})})
        with pytest.raises(InputError, match=r"'text', 'reply' could each hold the text.*--text-field text,reply"):
            prepared(tmp_path)
        assert "Left out the fields 'id', 'reply'." in prepared(tmp_path, text_field="text").notes
        assert documents_of(tmp_path, text_field="text,reply") == [TEXTS[0], f"{TEXTS[1]}\n\n{replies[1]}", TEXTS[2]]


def test_a_field_that_begins_far_into_a_file_is_accounted_for(tmp_path):
    start = lines({"text": [f"row {number}" for number in range(500)]})
    write_files(tmp_path, {"a.jsonl": start + lines({"text": ["last"], "stars": [1]})})
    assert "Left out the field 'stars'." in prepared(tmp_path).notes
    write_files(tmp_path, {"a.jsonl": start + lines({"text": ["last"], "reply": TEXTS[:1]})})
    with pytest.raises(InputError, match=r"line 501: the fields 'text', 'reply'"):
        prepared(tmp_path)


@pytest.mark.parametrize(
    ("columns", "chosen"),
    [
        ({"title": BESIDE_THE_TEXT["title"], "body": TEXTS}, "body"),
        ({"id": [1, 2, 3], "title": BESIDE_THE_TEXT["title"]}, "title"),
        ({"mood": ["sad"] * 3, "complaint": TEXTS}, "complaint"),
        ({"rank": [1, 2, 3], "fruit": ["fig", "plum", "sloe"]}, "fruit"),
    ],
)
def test_without_a_field_called_text_the_only_one_that_could_be_is_read(tmp_path, columns, chosen):
    assert documents_of(write_files(tmp_path, {"a.jsonl": lines(columns)})) == columns[chosen]


def test_ids_are_no_text_though_the_task_takes_every_other_field(tmp_path):
    path = write_files(tmp_path, {"a.csv": "id,keywords\n1,lamp\n2,door\n"})
    records = list(read_records(find_held_out([str(path)], ReadOptions()), ReadOptions()))
    with pytest.raises(InputError, match="none of the fields 'id' looks like text"):
        TextField(ReadOptions(), besides=["keywords"]).choose(records)


def test_rows_that_were_given_in_memory_are_not_named_by_their_temporary_file(tmp_path):
    path = write_files(tmp_path, {"data.in-memory.jsonl": lines({"text": ["one", "", 3]})}) / "data.in-memory.jsonl"
    with pytest.raises(InputError, match=r"^data, row 3: "):
        prepared(path)
    notes = prepared(path, skip_bad_rows=True).notes
    assert "Left out data, row 2 (blank documents)" in notes
    assert str(tmp_path) not in notes


def test_missing_values_are_no_text(tmp_path):
    missing = [None, float("nan"), "nan", "NaN", "#N/A", " #REF! ", "#DIV/0!", "NULL", "<NA>", "Err:502"]
    words = ["Nan", "None", "nan bread", "#1", "0"]
    assert [value for value in [*missing, *words, 0, 0.0] if not is_missing(value)] == [*words, 0, 0.0]
    found = prepared(write_files(tmp_path, {"a.jsonl": lines({"text": missing + words})}), val_fraction=0)
    assert found.train == words
    assert "Left out 10 blank documents" in found.notes


@pytest.mark.parametrize(("name", "write"), [("a.parquet", parquet.write_table), ("a.arrow", feather.write_feather)])
def test_arrow_gives_the_rows_that_json_lines_give(tmp_path, name, write):
    rows = [
        {"turns": [{"role": "user"}, {"role": "bot", "calls": [{"arguments": {"port": "quay"}}]}]},
        {"turns": [{"role": "bot", "calls": [{"arguments": {"day": "2024-05-01", "hours": [1, None]}}]}]},
    ]
    write(pyarrow.json.read_json(io.BytesIO("\n".join(map(json.dumps, rows)).encode())), tmp_path / name)
    assert [record.fields for record in records_of(tmp_path / name)] == rows

    arguments = pyarrow.array([[("port", "quay")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    write(pyarrow.table({"arguments": arguments, "day": [datetime.date(2024, 5, 1)]}), tmp_path / name)
    assert records_of(tmp_path / name)[0].fields == {"arguments": {"port": "quay"}, "day": "2024-05-01"}


NOON = datetime.datetime(2024, 3, 5, 12, 7, 9)
SHOWN = [
    (0.15, "0%", "15%"),
    (0.12345, "0.00%", "12.35%"),
    (19.9, '"$"#,##0.00', "$19.90"),
    (-1234.5, "$#,##0.00_);[Red]($#,##0.00)", "($1,234.50)"),
    (1234567, "#,##0\\ [$€-407]", "1,234,567 €"),
    (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
    (2134, "00000", "02134"),
    (5551234, "000\\-0000", "555-1234"),
    (-2.5, "0", "-3"),
    (0.5, "#.0#", ".5"),
    (3, 'General" kg"', "3 kg"),
    (0.1 + 0.2, "General", "0.3"),
    (42.0, "@", "42"),
    (7, '0.0;"see "@', "7.0"),
    (0, '0;;"none"', "none"),
    (datetime.timedelta(hours=36), "[h]:mm", "36:00"),
    (datetime.time(9, 5), "h:mm AM/PM", "9:05 AM"),
    (NOON, "dd/mm/yyyy hh:mm:ss", "05/03/2024 12:07:09"),
    (NOON, "dddd, mmmm d", "Tuesday, March 5"),
    (NOON, "d-mmm-yy", "5-Mar-24"),
    (NOON, 'yyyy" {0.year}"', "2024 {0.year}"),
    (True, "General", "TRUE"),
    ("#N/A", "General", "#N/A"),
]


def test_a_workbooks_cells_are_read_as_they_are_shown(tmp_path):
    cells = {f"C{line}": (value, code) for line, (value, code, _) in enumerate(SHOWN, 4)}
    records = records_of(write_files(tmp_path, {"a.xlsx": workbook(rows={"C3": "text"} | cells)}))
    assert [(record.line, record.fields["text"]) for record in records] == [
        (line, shown) for line, (*_, shown) in enumerate(SHOWN, 4)
    ]


@pytest.mark.parametrize("code", ["# ?/?", "0.00E+00", "[<1]0%;0", '0,"k"'])
def test_a_cell_whose_format_is_not_known_is_named_if_it_is_used(tmp_path, code):
    write_files(tmp_path, {"a.xlsx": workbook(rows={"A1": "text", "B1": "size", "A2": "words", "B2": (0.5, code)})})
    assert documents_of(tmp_path) == ["words"]
    with pytest.raises(InputError, match=r"cannot tell how the cell B2 shows its value, 0\.5"):
        documents_of(tmp_path, text_field="size")


def open_document(rows):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    table = f'<office:spreadsheet><table:table table:name="rows">{rows}</table:table></office:spreadsheet>'
    content = f"<office:document-content {spaces}><office:body>{table}</office:body></office:document-content>"
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    return zipped({"mimetype": kind, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def test_an_open_document_sheet_is_read_as_shown_or_refused_for_a_stray_cell(tmp_path):
    def row(kind, shown):
        cell = f"<table:table-cell office:value-type={kind}><text:p>{shown}</text:p></table:table-cell>"
        return f"<table:table-row>{cell}</table:table-row>"

    rows = row('"string"', "text") + row('"percentage" office:value="0.15"', "15%")
    gap = '<table:table-row table:number-rows-repeated="1048570"><table:table-cell/></table:table-row>'
    assert documents_of(write_files(tmp_path, {"a.ods": open_document(rows + gap)})) == ["15%"]
    with pytest.raises(InputError, match="1,048,570 empty rows below"):
        documents_of(write_files(tmp_path, {"a.ods": open_document(rows + gap + row('"string"', "x"))}))


def test_a_stray_cell_far_away_is_refused_and_a_mere_format_there_is_not(tmp_path):
    table = {"A1": "text", "A2": "words"}
    assert documents_of(write_files(tmp_path, {"a.xlsx": workbook(rows=table | {"Z1048576": (None, "0%")})})) == [
        "words"
    ]
    with pytest.raises(InputError, match="reaches as far as Z1048576"):
        documents_of(write_files(tmp_path, {"a.xlsx": workbook(rows=table | {"Z1048576": " "})}))


def test_a_cell_of_ten_megabytes_takes_memory_in_proportion(tmp_path):
    write_files(tmp_path, {"a.csv": "id,text\n1," + "word " * 2_000_000})
    tracemalloc.start()
    try:
        assert len(records_of(tmp_path)[0].fields["text"]) == 10**7
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def test_json_in_a_cell_is_parsed_up_to_the_limit_of_nesting():
    assert [json_in_cell(cell) for cell in ('["a", 1]', "[sic] words")] == [["a", 1], "[sic] words"]
    for depth in (101, 100_000):
        with pytest.raises(InputError, match="deeper than the limit of 100"):
            json_in_cell("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("faq.csv", "When do you open?,At nine.\nIs parking free?,After six.\n", "such as: question,answer"),
        ("a.xlsx", workbook(old={"A1": "question", "A2": "a"}, new={"A1": "question", "A2": "b"}), "--prompt-field"),
        ("a.jsonl", '{"question": "a"}\n17\n', "Mend or remove the row"),
    ],
    ids=["no header", "two sheets", "a bad row"],
)
def test_advice_names_only_flags_that_the_command_has(tmp_path, name, content, advice):
    read_options = ReadOptions.from_settings(SimpleNamespace(prompt_field=None, encoding=None), columns=["question"])
    with pytest.raises(InputError, match=advice) as refusal:
        list(read_records(find_held_out([write_files(tmp_path, {name: content})], read_options), read_options))
    assert "--" not in str(refusal.value).replace("--prompt-field", "")


def test_a_column_that_the_user_names_picks_the_sheet(tmp_path):
    sheets = {"notes": {"A1": "question", "A2": "a"}, "rows": {"A1": "question", "B1": "Asked", "A2": "b", "B2": "c"}}
    write_files(tmp_path, {"a.xlsx": workbook(**sheets)})
    [record] = records_of(tmp_path, columns=["question"], named_columns=["asked"])
    assert record.fields == {"question": "b", "Asked": "c"}
