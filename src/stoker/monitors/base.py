"""The base of all monitors."""

from types import TracebackType
from typing import Any

from stoker.monitors.shared_writer import get_monitor
from stoker.monitors.writer import Writer

Item = dict[str, Any]


class BaseMonitor:
    """A context manager around one step, which writes what it measured to `self.monitor`.

    `self.item` describes the step: `step` (updates done once it is over), `mode` ("train" or "eval"), `batch`, `loss`,
    `lr` and `eval_result`. The `Monitors` callback fills it in. In a loop of your own, fill it in yourself:

        with monitor as item:
            item.update(step=step, loss=train_one_step(batch))

    A subclass overrides `measure`, or `__enter__` and `__exit__` themselves.
    """

    mode = "train"
    """The kind of step that `measure` is called for."""

    def __init__(self, config: Any = None) -> None:
        self.config = config
        self.monitor: Writer = get_monitor(config)
        self.item: Item = {}
        self._steps_seen = 0

    def __enter__(self) -> Item:
        return self.item

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        mode = self.item.get("mode", "train")
        if error_type is not None:
            return
        self._steps_seen += mode == "train"
        if mode == self.mode:
            step = self.item.get("step", self.item.get("global_batch_idx", self._steps_seen))
            if events := [(tag, value, step) for tag, value in self.measure().items() if value is not None]:
                self.monitor.write_events(events)

    def measure(self) -> dict[str, Any]:
        """The numbers to record for the step that has just ended, by tag. A value of None is left out."""
        return {}
