"""`stoker inspect`: the state of a run, or what one of its updates saw."""

import json

from stoker.jobs.inspect_settings import InspectSettings
from stoker.report.history import RunHistory
from stoker.report.inspection import describe_run, describe_step
from stoker.report.terminal import format_run, format_step, printable
from stoker.runtime.files import without_nan


def run(settings: InspectSettings) -> None:
    record = RunHistory(settings.run)
    if settings.step is None:
        found = describe_run(record)
        lines = format_run(found)
    else:
        found = describe_step(record, settings.step)
        from stoker.jobs.inspect_examples import rank_examples

        found |= rank_examples(record, settings.step, settings.device)
        lines = format_step(found, settings.examples)
    print(json.dumps(without_nan(found)) if settings.json else "\n".join(map(printable, lines)))
