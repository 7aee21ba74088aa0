"""Keeps a program's environment variables from what libraries set as they are imported and run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def keeping_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
