"""`stoker report`: writes the page, and prints where it is."""

from dataclasses import dataclass
from pathlib import Path

from stoker.options import Settings, argument, option
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """Draw a run, finished or in progress, as one HTML page that needs no network. Several runs are compared."""

    runs: tuple[str, ...] = argument((), "RUN", "One or more run folders.")
    output: str | None = option(None, "The page to write; report.html in the first run if unset.")


def run(settings: ReportSettings) -> None:
    from stoker.reporting.comparison import cautions, short_names
    from stoker.reporting.history import RunHistory
    from stoker.reporting.page import render

    distinct = {Path(path).expanduser().resolve(): path for path in settings.runs}
    records = [RunHistory(path) for path in distinct.values()]
    output = Path(settings.output).expanduser() if settings.output else records[0].path / "report.html"
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{output} exists and is not an HTML file. Give --output a name that ends in .html.")
    for caution in cautions(dict(zip(short_names(list(distinct)), records, strict=True))):
        console.warn(caution)
    page = render(records)
    try:
        with atomic_file(output) as temporary:
            temporary.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from error
    print(output)
