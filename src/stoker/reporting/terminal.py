from stoker.reporting.inspection import format_run, format_step, printable  # noqa: F401
