"""A callback made of plain functions."""

from collections.abc import Callable
from typing import Any

from stoker.callbacks.base import Callback
from stoker.runtime.aliases import KeywordError
from stoker.runtime.errors import did_you_mean

Hook = Callable[..., Any] | None


class LambdaCallback(Callback):
    """Each function is called with the arguments of the hook that it is named for. Other keywords become attributes."""

    logs_irregularly = True

    def __init__(
        self,
        on_epoch_begin: Hook = None,
        on_epoch_end: Hook = None,
        on_batch_begin: Hook = None,
        on_batch_end: Hook = None,
        on_train_begin: Hook = None,
        on_train_end: Hook = None,
        on_dataloader_end: Hook = None,
        *,
        run_callback: bool = True,
        **attributes: Any,
    ) -> None:
        super().__init__(run_callback=run_callback)
        hooks = [name for name in dir(Callback) if name.startswith("on_")]
        for name in attributes:
            if name.startswith("on_") and name not in hooks:
                raise KeywordError(f"There is no hook {name!r}.{did_you_mean(name, hooks)} Hooks: {', '.join(hooks)}.")
        functions = {
            "on_epoch_begin": on_epoch_begin,
            "on_epoch_end": on_epoch_end,
            "on_batch_begin": on_batch_begin,
            "on_batch_end": on_batch_end,
            "on_train_begin": on_train_begin,
            "on_train_end": on_train_end,
            "on_dataloader_end": on_dataloader_end,
        }
        for name, value in (functions | attributes).items():
            if value is not None or name not in hooks:
                setattr(self, name, value)
