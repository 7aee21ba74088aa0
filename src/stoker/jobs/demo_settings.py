"""The flags of `stoker demo`."""

from dataclasses import dataclass

from stoker.jobs.options import Settings, option


@dataclass(frozen=True, kw_only=True)
class DemoSettings(Settings):
    """Train a small GPT on the language reference that ships with Python, and print a sample. No download."""

    output_dir: str = option("runs/demo", "The run folder.")
