"""Two small dataset bases that torch4keras scripts subclass."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from stoker.runtime.console import say
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike

Paths = PathLike | Sequence[PathLike]


class ListDataset(Dataset[Any]):
    """A dataset whose examples are held in memory.

    Args:
        file_path: What `load_data` is called with. Unless you override that, a UTF-8 file gives its lines.
        data: The examples themselves, in place of a file.
        **kwargs: Kept as `self.kwargs`, for a subclass.

    Example:
        >>> class Reviews(ListDataset):
        ...     @staticmethod
        ...     def load_data(file_path):
        ...         return [json.loads(line) for line in Path(file_path).read_text().splitlines()]
        >>> loader = DataLoader(Reviews("train.jsonl"), batch_size=32)
    """

    def __init__(self, file_path: Any = None, data: Sequence[Any] | None = None, **kwargs: Any) -> None:
        self.kwargs = kwargs
        if file_path is None and data is None:
            raise InputError(f"{type(self).__name__} needs examples: pass data=[...], or file_path= for load_data.")
        self.data: Any = data if file_path is None else self.load_data(file_path)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        return self.data[index]

    @staticmethod
    def load_data(file_path: Any) -> Any:
        """Override this to read your files. By default a list is the examples, and a file gives its lines."""
        return list(read_lines(file_path)) if isinstance(file_path, str | os.PathLike) else file_path


class IterDataset(IterableDataset[Any]):
    """A dataset that streams its examples. It has no length, so give `fit` a `steps_per_epoch`.

    Args:
        file_path: One path or several, which `load_data` is called with. Unless you override that, it yields their
            lines.
        **kwargs: Kept as `self.kwargs`, for a subclass.

    Example:
        >>> loader = DataLoader(IterDataset(["a.txt", "b.txt"]), batch_size=32, collate_fn=tokenize)
        >>> trainer.fit(loader, steps_per_epoch=1000)
    """

    def __init__(self, file_path: Paths | None = None, **kwargs: Any) -> None:
        self.kwargs = kwargs
        if file_path is None:
            raise InputError(f"{type(self).__name__} needs file_path=: one path, or a list of them.")
        self.file_path = file_path

    def __iter__(self) -> Iterator[Any]:
        return iter(self.load_data(self.file_path))

    @staticmethod
    def load_data(file_path: Paths, verbose: int = 0) -> Iterator[Any]:
        """The lines of UTF-8 files, shared out among a loader's workers. An override must do its own sharing."""
        worker = get_worker_info()
        lines = read_lines(file_path, verbose)
        return itertools.islice(lines, worker.id, None, worker.num_workers) if worker else lines


def read_lines(paths: Paths, verbose: int = 0) -> Iterator[str]:
    """Each line of each file, with its line ending."""
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if verbose:
            say(f"Reading {path}")
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                yield from file
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Convert it, or override load_data to read it.") from error
