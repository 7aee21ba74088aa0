"""`stoker report`: writes the page, and prints where it is."""

from pathlib import Path

from stoker.jobs.report_settings import ReportSettings
from stoker.report.comparison import cautions, short_names
from stoker.report.history import RunHistory
from stoker.report.page import render
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file


def run(settings: ReportSettings) -> None:
    distinct = {Path(path).expanduser().resolve(): path for path in settings.runs}
    records = [RunHistory(path) for path in distinct.values()]
    output = Path(settings.output).expanduser() if settings.output else records[0].path / "report.html"
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{output} exists and is not an HTML file. Give --output a name that ends in .html.")
    for caution in cautions(dict(zip(short_names(list(distinct)), records, strict=True))):
        console.warn(caution)
    page = render(records)
    try:
        with atomic_file(output) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from error
    print(output)
