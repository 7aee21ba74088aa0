"""Calls the callbacks, and saves and restores those that have state."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from stoker.runtime import console
from stoker.runtime.state_files import state_key


class Failure(NamedTuple):
    """Where an error cut off the calls of a hook. Callbacks are named by their keys."""

    passed: list[str]
    culprit: str
    arguments: tuple[Any, ...]


class CallbackList:
    """The callbacks of one fit, in the order in which they run."""

    def __init__(self, callbacks: Sequence[Any] = (), essential: Sequence[Any] = ()) -> None:
        self.callbacks = list(callbacks)
        self.essential = list(essential)
        """Those that run even when `enabled` is off, because the other ranks or the run folder depend on them."""
        self.enabled = True
        self._listeners: dict[str, list[tuple[Any, Callable[..., Any]]]] = {}
        self.on_every_rank: set[str] = set()
        """Class names of the callbacks that run on all ranks. Only those may start a collective."""
        self._unclaimed: dict[str, Any] = {}
        self.failures: dict[str, Failure] = {}
        self._left_out: Mapping[str, Sequence[str]] = {}

    def __iter__(self) -> Iterator[Any]:
        return iter(self.callbacks)

    def __call__(self, hook: str, *arguments: Any) -> None:
        if hook not in self._listeners:
            called = [each for key, each in self.by_key().items() if key not in self._left_out.get(hook, ())]
            self._listeners[hook] = [found for each in called if (found := _listener(each, hook, arguments))]
        try:
            for callback, method in self._listeners[hook]:
                if callback.run_callback and (self.enabled or callback in self.essential):
                    method(*arguments)
        except BaseException:
            keys = list(self.by_key())
            place = list(map(id, self.callbacks)).index(id(callback))
            self.failures[hook] = Failure(keys[:place], keys[place], arguments)
            raise

    @contextmanager
    def leaving_out(self, keys: Mapping[str, Sequence[str]]) -> Iterator[None]:
        """Within the block, each of these hooks passes over the callbacks that are named for it."""
        self._left_out = keys
        self._listeners = {}
        try:
            yield
        finally:
            self._left_out = {}
            self._listeners = {}

    def by_key(self) -> dict[str, Any]:
        return _keyed(self.callbacks)

    def state_dict(self) -> dict[str, Any]:
        return self._unclaimed | {key: callback.state_dict() for key, callback in self._stateful().items()}

    def load_state_dict(self, states: Mapping[str, Any], *, is_fork: bool = False) -> None:
        """Hand each callback its state. What none claims is warned of, and goes on into the run's later checkpoints."""
        stateful = self._stateful()
        for key, callback in stateful.items():
            if key in states and (callback.inherited_by_forks or not is_fork):
                self._load(callback, states[key])
        unclaimed = {key: state for key, state in states.items() if key not in stateful}
        if names := sorted(unclaimed.keys() - self._unclaimed.keys()):
            console.warn(
                f"no callback takes the stored state of {', '.join(names)}, which stays in the "
                f"{'parent' if is_fork else 'checkpoints'}. If you renamed a class, set its state_key to the old name."
            )
        if not is_fork:  # A callback that joined the fork later would take the parent's best score for its own.
            self._unclaimed = unclaimed

    def _load(self, callback: Any, state: Any) -> None:
        try:
            callback.load_state_dict(state)
        except (AttributeError, LookupError, TypeError):
            if "on_train_begin" in self._listeners:
                raise
            # A finished run calls no hook, but this one builds what the state goes into.
            callback.on_train_begin({})
            callback.load_state_dict(state)

    def _stateful(self) -> dict[str, Any]:
        return _keyed([each for each in self if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")])


def _keyed(callbacks: Sequence[Any]) -> dict[str, Any]:
    """By kind, not by place in the list, so that adding a logger does not shift the others' keys."""
    found = {}
    seen: Counter[str] = Counter()
    for callback in callbacks:
        key = state_key(callback)
        seen[key] += 1
        found[f"{key}-{seen[key]}"] = callback
    return found


def _listener(callback: Any, hook: str, arguments: tuple[Any, ...]) -> tuple[Any, Callable[..., Any]] | None:
    """`callback` with its method for `hook`; None if that is the base class's, which does nothing."""
    method = getattr(callback, hook)
    if getattr(method, "__module__", None) == "stoker.callbacks.base":
        return None
    if not arguments:
        try:
            inspect.signature(method).bind()
        except (TypeError, ValueError):  # torch4keras hands even these hooks a `logs`.
            return callback, lambda: method({})
    return callback, method
