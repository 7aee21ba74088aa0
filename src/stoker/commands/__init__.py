"""The table of commands. It alone names the jobs, and it imports a command only when that is asked for."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.runner.task import Job, Workspace


@dataclass(frozen=True)
class Command:
    """A module `name` that holds `NameSettings` and `run(settings)`, and imports torch only inside its functions."""

    module: str
    summary: str

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]

    def settings_class(self) -> Any:
        return getattr(import_module(self.module), f"{self.name.capitalize()}Settings")

    def run(self, settings: Any) -> None:
        import_module(self.module).run(settings)


class JobCommand(Command):
    """A package `name` that holds `NameSettings`, with `build` in job.py and perhaps `evaluate` in evaluation.py."""

    def run(self, settings: Any) -> None:
        from stoker.runner.training import train

        train(self.name, settings, self.build)

    def build(self, settings: Any, workspace: "Workspace") -> "Job":
        return import_module(f"{self.module}.task").build(settings, workspace)

    def evaluate(self, folder: Path, settings: Any) -> dict[str, Any]:
        return import_module(f"{self.module}.evaluation").evaluate(folder, settings)


_TABLE = (
    Command("stoker.commands.demo", "Train a small GPT on text that every Python has, and print a sample."),
    Command("stoker.commands.prepare", "Turn text files into token files."),
    JobCommand("stoker.tasks.pretrain", "Train or continue a language model."),
    JobCommand("stoker.tasks.finetune", "Fine-tune a chat model on conversations or preferences."),
    JobCommand("stoker.tasks.keywords", "Train a model that writes a passage from keywords."),
    JobCommand("stoker.tasks.classify", "Train or fine-tune an image classifier."),
    Command("stoker.commands.generate", "Write text with a model."),
    Command("stoker.commands.chat", "Talk with a model."),
    Command("stoker.commands.predict", "Name the class of each image, as CSV."),
    Command("stoker.commands.evaluate", "Score a model on data."),
    Command("stoker.commands.export", "Write a model as a folder, as GGUF or as ONNX."),
    Command("stoker.commands.report", "Draw runs as one offline HTML page."),
    Command("stoker.commands.inspect", "Show the state of a run, or what one update saw."),
)
COMMANDS = {command.name: command for command in _TABLE}


def jobs() -> dict[str, JobCommand]:
    return {name: command for name, command in COMMANDS.items() if isinstance(command, JobCommand)}


def settings_class(name: str) -> Any:
    """The dataclass that holds a command's flags."""
    return COMMANDS[name].settings_class()
