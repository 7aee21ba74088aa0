"""With this folder on PYTHONPATH, a process on Linux and all that it starts meet the limits that Windows sets.

Libraries were built for Linux and keep their view of it. Only stoker's modules see `sys.platform` as "win32".
"""

import builtins
import errno
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import filelock

_TOLD = ("stoker.", "transformers.modeling_utils")  # On Windows, that one reads weights without mapping them.
_MISSING_MODULES = ("fcntl", "resource", "readline", "termios", "pwd")
_MISSING_NAMES = {
    "os": ("fork", "getuid", "geteuid", "killpg", "sched_getaffinity", "setsid", "sysconf"),
    "signal": ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGCHLD", "SIGKILL", "SIGALRM", "pthread_sigmask"),
}
_OTHER_VALUES = {"sys": {"platform": "win32"}, "os": {"name": "nt"}, "platform": {"system": lambda: "Windows"}}


class _AsOnWindows:
    def __init__(self, module):
        vars(self).update(_OTHER_VALUES.get(module.__name__, {}), _module=module)

    def __getattr__(self, name):
        if name in _MISSING_NAMES.get(self._module.__name__, ()):
            raise AttributeError(f"Windows has no {self._module.__name__}.{name}")
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def _import(name, globals=None, locals=None, fromlist=(), level=0, *, real=builtins.__import__):
    module = real(name, globals, locals, fromlist, level)
    if not str((globals or {}).get("__name__")).startswith(_TOLD):
        return module
    if name in _MISSING_MODULES:
        raise ModuleNotFoundError(f"Windows has no module {name}")
    if name == "torch.distributed":
        vars(sys.modules[name]).pop("HashStore", None)
    return _AsOnWindows(module) if name in (*_MISSING_NAMES, *_OTHER_VALUES) else module


def _no_fork():
    raise OSError("Windows has no fork")


def _send_signal(process, number, *, real=subprocess.Popen.send_signal):
    if number not in (signal.SIGTERM, signal.SIGKILL):
        raise ValueError(f"Unsupported signal: {number}")
    real(process, signal.SIGKILL)  # SIGTERM is TerminateProcess, which no handler sees.


def _start(process, *given, real=subprocess.Popen.__init__, **named):
    real(process, *given, **named | {"start_new_session": False})  # Ctrl-C reaches all processes of a console.


def _release(lock, *, real=filelock.FileLock._release):
    real(lock)
    with suppress(OSError):
        Path(lock.lock_file).unlink()  # As filelock's build for Windows does.


def _files_in_use():
    """Lines that each end in a space and a path."""
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes())
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.is_file():
                lines += f" {descriptor.readlink()}\n"
    return lines


def _refuse_if_in_use(name, folder_descriptor):
    """A file that is open or mapped can be neither deleted, renamed nor replaced, and no folder around it renamed."""
    path = Path(f"/proc/self/fd/{folder_descriptor}" if folder_descriptor >= 0 else "", os.fsdecode(name))
    path = str(path.parent.resolve() / path.name)
    if not os.path.lexists(path) or "__pycache__" in path:
        return
    in_use = _files_in_use()
    if f" {path}\n" in in_use or f" {path}/" in in_use:
        raise PermissionError(errno.EACCES, "The file is being used by another process", path)


def _audit(event, arguments):
    if event == "os.remove":
        _refuse_if_in_use(*arguments)
    elif event == "os.rename":
        source, target, source_folder, target_folder = arguments
        _refuse_if_in_use(source, source_folder)
        _refuse_if_in_use(target, target_folder)


builtins.__import__ = _import
os.fork = _no_fork
filelock.FileLock._release = _release
subprocess.Popen.send_signal = _send_signal
subprocess.Popen.__init__ = _start
sys.addaudithook(_audit)
