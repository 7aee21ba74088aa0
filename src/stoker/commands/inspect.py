"""`stoker inspect`: the state of a run, or what one of its updates saw."""

import json
from dataclasses import dataclass

from stoker.options import Settings, argument, option
from stoker.runtime.files import without_nan


@dataclass(frozen=True, kw_only=True)
class InspectSettings(Settings):
    """Show the state of a run and its spikes, or what one update saw and did. Nothing in the run is changed."""

    run: str = argument("", "RUN", "A run folder, finished or in progress.")
    step: int | None = option(None, "Show this update's examples, ranked by loss.", at_least=1)
    examples: int = option(8, "How many examples to print; --json has all of them.", at_least=0)
    device: str = option("auto", "Where to score the examples; auto is the CPU while the run is in progress.")
    json: bool = option(False, "Print the findings as JSON.")


def run(settings: InspectSettings) -> None:
    from stoker.reporting.history import RunHistory
    from stoker.reporting.inspection import describe_run, describe_step
    from stoker.reporting.terminal import format_run, format_step, printable

    record = RunHistory(settings.run)
    if settings.step is None:
        found = describe_run(record)
        lines = format_run(found)
    else:
        found = describe_step(record, settings.step)
        from stoker.commands.inspect_examples import rank_examples

        found |= rank_examples(record, settings.step, settings.device)
        lines = format_step(found, settings.examples)
    print(json.dumps(without_nan(found)) if settings.json else "\n".join(map(printable, lines)))
