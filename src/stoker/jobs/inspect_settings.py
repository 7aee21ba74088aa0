"""The flags of `stoker inspect`."""

from dataclasses import dataclass

from stoker.jobs.options import Settings, argument, option


@dataclass(frozen=True, kw_only=True)
class InspectSettings(Settings):
    """Show the state of a run and its spikes, or what one update saw and did. Nothing in the run is changed."""

    run: str = argument("", "RUN", "A run folder, finished or in progress.")
    step: int | None = option(None, "Show this update's examples, ranked by loss.", at_least=1)
    examples: int = option(8, "How many examples to print; --json has all of them.", at_least=0)
    device: str = option("auto", "Where to score the examples; auto is the CPU while the run is in progress.")
    json: bool = option(False, "Print the findings as JSON.")
