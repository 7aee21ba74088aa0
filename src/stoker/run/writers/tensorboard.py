"""TensorBoard event files.

The records are framed here because TensorBoard's own writer takes five times as long to import as its messages,
holds events in a queue that a kill loses, and cannot take any back.
"""

import functools
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stoker.run.writers.base import Event, FileWriter, rows_by_step, unused_path
from stoker.runtime.files import PathLike, atomic_file, remove, rename

# A record is its length (8 bytes), that length's checksum (4), the message, and the message's checksum (4).
HEADER_BYTES = 12
FOOTER_BYTES = 4
CRC32C_POLYNOMIAL = 0x82F63B78
CRC_MASK = 0xA282EAD8


class TensorboardWriter(FileWriter):
    """Writes scalars into `folder`. Writers with different `series` names can share it and leave each other alone."""

    def __init__(self, folder: PathLike, series: str = "stoker") -> None:
        self.folder = Path(folder)
        self.series = series
        self._already_written: set[tuple[str, int]] = set()

    def write_events(self, events: Iterable[Event]) -> None:
        for step, row in rows_by_step(events).items():
            message = new_message(step=step)
            for tag, value in row.items():
                if (tag, step) not in self._already_written:
                    message.summary.value.add(tag=tag, simple_value=value)
            if message.summary.value:
                self._append(message)

    def rewind(self, step: int) -> None:
        # Going on in a new file lets a TensorBoard that is following the old one see the steps that are redone.
        self.close()
        self._already_written = set()
        for path in self._own_files():
            content = path.read_bytes()
            kept = [(record, message) for record, message in read_records(content) if message.step <= step]
            # What followed the checkpoint within its own step, such as an epoch's evaluation, may be logged again.
            at_step = (message for _, message in kept if message.step == step)
            self._already_written |= {(value.tag, step) for message in at_step for value in message.summary.value}
            if not any(message.HasField("summary") for _, message in kept):
                remove(path)
            elif sum(len(record) for record, _ in kept) < len(content):
                with atomic_file(path) as temporary:
                    temporary.write_bytes(b"".join(record for record, _ in kept))

    def set_aside(self) -> None:
        self.close()
        self._already_written = set()
        if earlier := self._own_files():
            shelf = unused_path(self.folder, "earlier-{}")
            shelf.mkdir()
            for path in earlier:
                rename(path, shelf / path.name)

    def _own_files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("events.out.tfevents.*") if path.suffix == f".{self.series}")

    def _append(self, message: Any) -> None:
        content = frame(message.SerializeToString())
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            self._file = (self.folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}.{self.series}").open("ab")
            content = frame(new_message(file_version="brain.Event:2").SerializeToString()) + content
        try:
            self._file.write(content)
            self._file.flush()
        except OSError:
            self.close()  # Nothing after a torn record can be read, so later events need a new file.
            raise


def new_message(**fields: object) -> Any:
    """A TensorBoard event stamped with the present time."""
    from tensorboard.compat.proto.event_pb2 import Event as Message

    return Message(wall_time=time.time(), **fields)


def frame(payload: bytes) -> bytes:
    """A serialised message as a record."""
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def read_records(content: bytes) -> Iterator[tuple[bytes, Any]]:
    """Each whole record with its message, up to the first torn one."""
    from google.protobuf.message import DecodeError

    parse = type(new_message()).FromString
    start = 0
    while start + HEADER_BYTES <= len(content):
        (length,) = struct.unpack_from("<Q", content, start)
        end = start + HEADER_BYTES + length + FOOTER_BYTES
        if length == 0 or end > len(content):
            return
        try:
            message = parse(content[start + HEADER_BYTES : end - FOOTER_BYTES])
        except DecodeError:
            return
        yield content[start:end], message
        start = end


def checksum(data: bytes) -> bytes:
    """The masked CRC-32C that the record format asks for."""
    table = crc_table()
    crc = 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + CRC_MASK) & 0xFFFFFFFF)


@functools.cache
def crc_table() -> list[int]:
    """The remainder that each byte value leaves."""
    table = list(range(256))
    for _ in range(8):
        table = [(entry >> 1) ^ (CRC32C_POLYNOMIAL if entry & 1 else 0) for entry in table]
    return table
