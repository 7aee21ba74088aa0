"""Print docs/flags.md from the settings classes: `python scripts/flag_reference.py > docs/flags.md`."""

from stoker.cli.commands import commands
from stoker.options import flag_of
from stoker.settings import TrainingSettings
from stoker.tasks.text import TextJobSettings

OPENING = """# Flags

`stoker COMMAND --help` shows the same. `stoker` and `python -m stoker` are one program.

- `--max-steps` and `--max_steps` are one flag, and every switch has a `--no-` form.
- `--config FILE` reads settings from TOML, YAML or JSON, under the flags' names. A run's own `config.json` will do.
  Flags win over the file, and the file wins over a preset.
- `--fp16` and `--bf16` are short for `--precision`.
- Results go to standard output; progress and messages go to standard error.

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 1 | Training failed, or a write did |
| 2 | Bad input or usage; nothing was overwritten |
| 128 + signal | Stopped by a signal, after saving |
"""


def in_words(value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return " ".join(map(str, value)) if isinstance(value, tuple) else "" if value is None else str(value)


def table(settings, leave_out=()) -> list[str]:
    rows = []
    for name, about in settings.options().items():
        if name in leave_out or not (about.flag or about.positional):
            continue
        spellings = [flag_of(spelling) for spelling in (name, *about.aliases)] if about.flag else []
        shown = ", ".join(f"`{spelling}`" for spelling in filter(None, [about.positional, *spellings]))
        default = "required" if about.required else in_words(about.default)
        rows.append(f"| {shown} | {default} | {about.help} |")
    return ["| Flag | Default | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def reference() -> str:
    lines = [OPENING, "## All training commands", "", "Presets and automatic choices replace these defaults.", ""]
    lines += [
        *table(TrainingSettings),
        "## pretrain and keywords",
        "",
        *table(TextJobSettings, TrainingSettings.options()),
    ]
    for name, command in commands().items():
        settings = command.settings_class
        shared = next(
            (base.options() for base in (TextJobSettings, TrainingSettings) if issubclass(settings, base)), ()
        )
        lines += [f"## {name}", "", command.summary, "", *table(settings, shared)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
