"""Reading logs back with readers other than the code that wrote them."""

import csv
import json
import struct
from pathlib import Path


def jsonl_rows(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def tensorboard_scalars(folder):
    """`{tag: [(step, value)]}` by TensorBoard's own reader, which verifies checksums; doubled steps are kept."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def wandb_history(folder):
    """The history rows of every offline run under `folder`, from their LevelDB-style logs."""
    from wandb.proto.wandb_internal_pb2 import Record

    block, header, rows = 32768, 7, []
    for path in sorted(Path(folder).glob("**/offline-run-*/*.wandb")):
        content, offset, payload = path.read_bytes(), header, b""
        while offset + header <= len(content):
            _, length, kind = struct.unpack_from("<IHB", content, offset)
            payload += content[offset + header : offset + header + length]
            offset += header + length
            offset += (-offset % block) if (-offset % block) < header else 0
            if kind in (1, 4):  # A whole record, or the last part of one.
                record, payload = Record.FromString(payload), b""
                if record.HasField("history"):
                    items = record.history.item
                    rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows
