"""The flags of `stoker report`."""

from dataclasses import dataclass

from stoker.jobs.options import Settings, argument, option


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """Draw a run, finished or in progress, as one HTML page that needs no network. Several runs are compared."""

    runs: tuple[str, ...] = argument((), "RUN", "One or more run folders.")
    output: str | None = option(None, "The page to write; report.html in the first run if unset.")
