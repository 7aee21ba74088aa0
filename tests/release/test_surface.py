"""The public names and flags are kept for good, so each new one is a decision: add it to surface.txt."""

import inspect
import runpy
from pathlib import Path

import stoker
from stoker.cli.main import COMMANDS, settings_class
from stoker.cli.parser import Parser

ROOT = Path(__file__).parents[2]


def parameters(function):
    return ", ".join(name for name in inspect.signature(function).parameters if name != "self")


def surface():
    for name in stoker.__all__:
        thing = getattr(stoker, name)
        is_error = isinstance(thing, type) and issubclass(thing, Exception)
        yield (
            name
            if is_error or ("__init__" not in vars(thing) and isinstance(thing, type))
            else f"{name}({parameters(thing)})"
        )
    for method in (
        "compile",
        "fit",
        "evaluate",
        "predict",
        "save_weights",
        "load_weights",
        "save_to_checkpoint",
        "resume_from_checkpoint",
    ):
        yield f"Trainer.{method}({parameters(getattr(stoker.Trainer, method))})"
    for command in COMMANDS:
        flags = Parser(command, settings_class(command)).flags
        yield f"stoker {command} {' '.join(sorted(flag for flag in flags if not flag.startswith('--no-')))}"


def test_the_public_surface_is_the_one_that_was_decided():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_the_flag_reference_is_current():
    reference = runpy.run_path(str(ROOT / "scripts" / "flag_reference.py"))["reference"]
    assert (ROOT / "docs" / "flags.md").read_text() == reference()


def test_every_public_name_is_in_the_api_reference():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in stoker.__all__ if name not in text] == []
