"""The program: finds the command, reads its settings, runs it, and turns the outcome into an exit status."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import stoker
from stoker.cli.commands import commands
from stoker.cli.parser import Parser
from stoker.cli.process import tune_process
from stoker.run.first_error import is_first_to_tell
from stoker.runtime import clock, console
from stoker.runtime.errors import InputError, StokerError, did_you_mean
from stoker.runtime.memory import hold_no_spare_memory, is_allocation_failure, spare_memory


def program() -> NoReturn:
    """Run as a process of its own, where process-wide settings are ours to change."""
    tune_process()
    if "RANK" in os.environ:
        from stoker.runner.launch import follow_launcher

        follow_launcher()
    status = main(sys.argv[1:], owns_process=True)
    gc.freeze()  # Everything is saved and closed, so a last collection would only delay the exit.
    sys.exit(status)


def main(arguments: Sequence[str], *, owns_process: bool = False) -> int:
    """Run one command and return its exit status."""
    try:
        with clock.timing_command(), console.printing_warnings():
            _dispatch(list(arguments), owns_process)
    except StokerError as error:
        if not _is_told_elsewhere(error):
            _tell(str(error))
        return error.exit_status
    except BrokenPipeError:
        with suppress(OSError):  # The reader has gone, as with `| head`; Python would complain again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        _tell(f"{error}. Check the path, its permissions and the free space.")
        return 2 if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError) else 1
    except Exception as error:
        if not is_allocation_failure(error):
            is_first_to_tell()  # The others need not say that they have lost this rank.
            if is_first_to_tell("traceback"):
                raise
            return 1
        cause = f" ({str(error).splitlines()[0]})" if str(error) else ""
        remedy = "Take a smaller model, --batch-size or --block-size, or a machine with more."
        _tell(f"there is not enough memory{cause}. {remedy}")
        return 1
    except KeyboardInterrupt:
        console.say("Interrupted.")
        return 128 + signal.SIGINT
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    return 0


def _tell(message: str) -> None:
    """A machine's first error is the cause, whichever rank has it. The rest repeat it or follow from it."""
    if is_first_to_tell():
        console.say(f"Error: {message}", every_rank=True)


def _is_told_elsewhere(error: StokerError) -> bool:
    """Whether it only passes on the error of another rank. Without ranks, torch stays unimported."""
    world = sys.modules.get("stoker.runtime.world")
    return world is not None and isinstance(error, world.OtherRankError)


def _dispatch(arguments: list[str], owns_process: bool) -> None:
    command, *rest = arguments or [""]
    known = commands()
    if command == "help" and rest:
        command, rest = rest[0], ["--help"]
    if command in ("-h", "--help", "help"):
        print(_overview())
    elif command == "--version":
        print(f"stoker {stoker.__version__}")
    elif command not in known:
        problem = f"Unknown command {command}.{did_you_mean(command, known)}" if command else "Name a command."
        raise InputError(f"{problem}\n\n{_overview()}")
    else:
        settings = Parser(command, known[command].settings_class).read(rest)
        values = settings.values()
        if values.get("nproc", 1) > 1 and "RANK" not in os.environ:
            from stoker.runner.launch import launch

            raise SystemExit(launch(arguments, values["nproc"]))
        if owns_process and values.get("max_memory_gb"):
            hold_no_spare_memory()  # Until the run has found that it has room.
        elif owns_process and getattr(settings, "is_sharded", False):
            spare_memory()
        known[command].run(settings)


def _overview() -> str:
    lines = [f"  {name:<10}{command.summary}" for name, command in commands().items()]
    closing = "Start with `stoker demo`. `stoker COMMAND --help` lists a command's flags."
    return "\n".join(["usage: stoker COMMAND [flags]", "", *lines, "", closing])
