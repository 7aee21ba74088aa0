"""Keeps validation apart from training: rows that answer the same prompt, or continue one another, stay together."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence

from stoker.data.chat.messages import ASSISTANT, Row, sides

DEFAULT_FRACTION = 0.1
MOST_BY_DEFAULT = 256
# An opening that more rows than this share have in common is a greeting, and does not make them one conversation.
_GREETING_SHARE = 0.02
_GREETING_ROWS = 8


def hold_out(rows: Sequence[Row], fraction: float | None) -> tuple[list[Row], list[Row]]:
    """Rows for training and for validation. Which side a row is on depends on neither a seed nor the rows' order."""
    if fraction == 0:
        return list(rows), []
    if fraction is None:
        wanted = min(round(len(rows) * DEFAULT_FRACTION), MOST_BY_DEFAULT)
    else:
        wanted = max(round(len(rows) * fraction), 1)
    groups = _groups(rows)
    held: set[int] = set()
    for key in sorted(groups):
        size = len(held) + len(groups[key])
        if len(held) < wanted and size <= 2 * wanted and size < len(rows):
            held.update(groups[key])
    if wanted and not held and len(groups) > 1:
        smallest = min(sorted(groups), key=lambda key: len(groups[key]))
        held.update(groups[smallest])
    return [row for index, row in enumerate(rows) if index not in held], [rows[index] for index in sorted(held)]


def without_shared(train: Sequence[Row], val: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The training rows that share no conversation with validation, and those that do."""
    chains = [_prompts(row) for row in val]
    last = {chain[-1] for chain in chains}
    every = {key for chain in chains for key in chain}
    kept: list[Row] = []
    shared: list[Row] = []
    for row in train:
        chain = _prompts(row)
        (shared if chain[-1] in every or not last.isdisjoint(chain) else kept).append(row)
    return kept, shared


def _groups(rows: Sequence[Row]) -> dict[bytes, list[int]]:
    chains = [_prompts(row) for row in rows]
    last = {chain[-1] for chain in chains}
    counts = Counter(key for chain in chains for key in chain)
    few = max(_GREETING_ROWS, _GREETING_SHARE * len(rows))
    groups = defaultdict(list)
    for index, chain in enumerate(chains):
        groups[next(key for key in chain if key in last or counts[key] <= few)].append(index)
    return groups


def _prompts(row: Row) -> list[bytes]:
    """A digest of what precedes each of the assistant's turns, whatever its letter case and spacing."""
    conversation = sides(row)[0]
    if len(sides(row)) > 1 and (answers := conversation.answers()):
        conversation = conversation.before(answers[0] + 1)
    digest = hashlib.blake2b(" ".join(tool["function"]["name"] for tool in conversation.tools).encode(), digest_size=12)
    keys = []
    for message in conversation.messages:
        if message["role"] == ASSISTANT:
            keys.append(digest.digest())
        text = " ".join(message["content"].casefold().split())
        digest.update(f"\0{message['role']}\0{text}".encode())
        for call in message.get("tool_calls", ()):
            digest.update(json.dumps(call["function"], sort_keys=True, default=str).encode())
    return keys or [digest.digest()]
