"""From files to the datasets that a chat model is trained and scored on, with a report of what was left out.

Held-out rows are kept apart from training: rows that answer the same prompt, or continue one another, stay together.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.columns import COLUMNS, Columns
from stoker.data.chat.dataset import ChatDataset, TrainOn
from stoker.data.chat.messages import (
    ASSISTANT,
    Conversation,
    Row,
    as_context,
    row_from_json,
    row_of,
    row_to_json,
    sides,
)
from stoker.data.chat.parsing import RowParser
from stoker.data.chat.replies import Tools
from stoker.data.readers import DataFile, ReadOptions, Record, find_data, find_held_out, read_records, shown_path
from stoker.data.rows import RowStore, SplitRows, are_few, hold_out, read_test_split, without_shared
from stoker.runtime.console import counted
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import DATA, RunFolder

VAL_FRACTION = 0.1
MOST_VAL_ROWS = 256
# An opening that more rows than this share have in common is a greeting, and does not make them one conversation.
_GREETING_SHARE = 0.02
_GREETING_ROWS = 8
_REPLAYED = " (replayed)"


@dataclass(frozen=True)
class ChatData:
    """What a fine-tuning run learns from."""

    train: ChatDataset
    val: ChatDataset | None
    earlier_val: ChatDataset | None
    """The validation rows of the run that this one continues."""
    chat: ChatFormat
    """The format that the examples have, which is extended where they needed that."""
    block_size: int
    notes: list[str]
    """What was read, cut and left out, and how the template was changed."""

    @property
    def fingerprint(self) -> str:
        """Equal for the same tokens and targets on each side."""
        both = self.train.fingerprint + (self.val.fingerprint if self.val else "")
        return hashlib.sha256(both.encode()).hexdigest()[:16]

    @property
    def description(self) -> str:
        kind = "pair" if self.train.is_pairs else "conversation"
        return (
            f"{counted(len(self.train), kind)} for training and {len(self.val or ()):,} for validation. Of "
            f"{self.train.lengths.sum():,} training tokens, {self.train.target_counts.sum():,} are targets"
        )


def read_split(
    inputs: Sequence[str],
    read_options: ReadOptions,
    columns: Columns,
    *,
    val_inputs: Sequence[str] = (),
    val_fraction: float | None = None,
    parser_of: Callable[[Columns, ReadOptions, Tools], RowParser] = RowParser,
    tools: Tools = (),
) -> tuple[SplitRows[Row], Columns]:
    """Rows for training, validation and the test, which share no conversation, and the columns that held them."""
    read_options = looking_for(columns, read_options)
    files = find_data(inputs, val_inputs, read_options, own_val=val_fraction != 0)
    parser = parser_of(columns, read_options, tools)
    train = _read(files.train, parser, read_options, inputs)
    columns_read = parser.columns_read
    val = _read(files.val, parser, read_options, val_inputs or inputs) if files.val else []
    test = read_test_split(partial(_read, files.test, parser, read_options, inputs), read_options) if files.test else []
    if test:
        train = _apart(train, test, "test", read_options)
    if val:
        return SplitRows(_apart(train, val, "validation", read_options), val, test), columns_read
    train, val = split_rows(train, val_fraction)
    if not val and val_fraction != 0:
        read_options.report.note("There are too few different prompts to hold any out, so there is no validation.")
    return SplitRows(train, val, test), columns_read


def split_rows(rows: Sequence[Row], fraction: float | None) -> tuple[list[Row], list[Row]]:
    """Rows for training and for validation. Which side a row is on depends on neither a seed nor the rows' order."""
    if fraction == 0:
        return list(rows), []
    if fraction is None:
        count = min(round(len(rows) * VAL_FRACTION), MOST_VAL_ROWS)
    else:
        count = max(round(len(rows) * fraction), 1)
    chains = [_prompts(row) for row in rows]
    last = {chain[-1] for chain in chains}
    counts = Counter(key for chain in chains for key in chain)
    few = max(_GREETING_ROWS, _GREETING_SHARE * len(rows))
    keys = (next(key for key in chain if key in last or counts[key] <= few) for chain in chains)
    return hold_out(rows, keys, count, at_most=2 * count)


def finetuning_run_of(model: Path) -> RunFolder | None:
    """The fine-tuning run that is this folder or holds it."""
    run = next((run for run in map(RunFolder, (model, model.resolve().parent)) if run.exists()), None)
    return run if run and model.is_dir() and run.config()["job"] == "finetune" else None


def stored_rows_of(model: Path) -> SplitRows[Row] | None:
    """The rows of that run. They are empty if its copy has gone."""
    if (run := finetuning_run_of(model)) is None:
        return None
    return RowStore(run.path / DATA, row_to_json, row_from_json).read() or SplitRows()


def count_trained_on(rows: Sequence[Row], stored: SplitRows[Row], chat: ChatFormat) -> int:
    """How many of the rows have a prompt that a run was trained on."""

    def with_defaults(row: Row) -> Row:
        return row_of([chat.with_defaults(side) for side in sides(row)])

    is_shared = _shares_with(map(with_defaults, stored.train + stored.replayed))
    return sum(is_shared(with_defaults(row)) for row in rows)


def with_earlier_rows(
    rows: SplitRows[Row], earlier: SplitRows[Row], earlier_chat: ChatFormat, *, replay: bool
) -> SplitRows[Row]:
    """The rows with those of the run that they continue. Where both have a prompt, the new row counts."""
    if len(sides(rows.train[0])) != len(sides(earlier.train[0])):
        return rows

    def as_trained(row: Row) -> Row:
        place = row.place.removesuffix(_REPLAYED) + _REPLAYED
        return row_of([replace(earlier_chat.with_defaults(side), place=place) for side in sides(row)])

    def unless_among(old: list[Row], new: list[Row]) -> list[Row]:
        """The new rows may leave to the model's defaults what the old ones spelt out."""
        is_shared = _shares_with([*new, *map(as_trained, new)])
        return [as_trained(row) for row in old if not (is_shared(row) or is_shared(as_trained(row)))]

    replayed = unless_among(earlier.train + earlier.replayed, rows.train + rows.val + rows.test) if replay else []
    earlier_val = unless_among(earlier.val + earlier.earlier_val, rows.train)
    return replace(rows, replayed=replayed, earlier_val=earlier_val)


def encode_split(
    rows: SplitRows[Row],
    chat: ChatFormat,
    read_options: ReadOptions,
    *,
    context: int,
    train_on: TrainOn = "assistant",
    block_size: int | None = None,
) -> ChatData:
    """`context` is the most tokens that the model can read at once. A `block_size` allows any number of cut rows."""
    if train_on == "all" and len(sides(rows.train[0])) > 1:
        raise InputError("--train-on all does not apply to pairs, which differ in their answers only. Leave it out.")
    if not rows.is_outdated:
        chat = _extended(chat, rows.train + rows.val + rows.replayed + rows.earlier_val, read_options)
    size = _block_size(block_size, context)
    encode = partial(_encode, chat, size, read_options, train_on=train_on, is_checked=not rows.is_outdated)
    train = encode(rows.train + rows.replayed)
    val = encode(rows.val)
    _account_for([train, val], len(rows.train + rows.val), size, read_options, may_cut=block_size is not None)
    _require_some(train, "The training data", size)
    if rows.val and not val:
        read_options.report.note("No validation row has a target, so there is no validation.")
    if rows.replayed:
        read_options.report.note(
            f"The {len(rows.replayed):,} rows that the model's own run was trained on are replayed, so that it keeps "
            "what they taught. --no-replay leaves them out."
        )
    return ChatData(train, val or None, encode(rows.earlier_val) or None, chat, size, read_options.report.lines())


def read_held_out(inputs: Sequence[str], read_options: ReadOptions, columns: Columns, tools: Tools = ()) -> list[Row]:
    """Rows to score a model on."""
    read_options = looking_for(columns, read_options)
    return _read(find_held_out(inputs, read_options), RowParser(columns, read_options, tools), read_options, inputs)


def encode_held_out(
    rows: list[Row], chat: ChatFormat, read_options: ReadOptions, *, context: int, block_size: int | None
) -> tuple[ChatDataset, ChatFormat]:
    """A dataset to score a model on, and the format that it has."""
    size = _block_size(block_size, context)
    chat = _extended(chat, rows, read_options)
    examples = _encode(chat, size, read_options, rows)
    _account_for([examples], len(rows), size, read_options, may_cut=block_size is not None)
    _require_some(examples, "The data", size)
    return examples, chat


def questions_in(records: Iterable[Record], columns: Columns, read_options: ReadOptions) -> list[Conversation]:
    """Each record's conversation, up to where its last answer stands or would stand."""
    questions = []
    for row in RowParser(columns, replace(read_options, skip_bad_rows=False), answers_needed=False).rows(records):
        conversation = sides(row)[0]
        while conversation.messages and conversation.messages[-1]["role"] == ASSISTANT:
            conversation = conversation.before(-1)
        if not conversation.messages:
            raise InputError(f"{row.place}: the row has no turn to answer. Give it a user's turn.")
        questions.append(replace(conversation, messages=tuple(as_context(list(conversation.messages)))))
    return questions


def first_record(inputs: Sequence[str], read_options: ReadOptions) -> Record | None:
    """A look at what some data holds. None if it has no table with a row that can be read."""
    read_options = replace(looking_for(Columns(), read_options.quietly()), skip_bad_rows=True)
    with suppress(InputError):
        tables = [file for file in find_held_out(inputs, read_options) if file.format != "text"]
        return next(iter(read_records(tables[:1], read_options)), None)
    return None


def looking_for(columns: Columns, read_options: ReadOptions) -> ReadOptions:
    """The same read options, which know the names of conversations' columns."""
    named = [name for typed in filter(None, (columns.prompt, columns.response)) for name in (typed, *typed.split(","))]
    return replace(read_options, columns=(*named, *COLUMNS))


def _block_size(asked: int | None, context: int) -> int:
    if asked is not None and asked > context:
        raise InputError(f"--block-size {asked} is longer than the model's context of {context}. Lower it.")
    return asked or context


def _read(files: Iterable[DataFile], parser: RowParser, read_options: ReadOptions, names: Sequence[str]) -> list[Row]:
    rows = parser.rows(read_records(files, read_options))
    if not rows:
        left_out = "".join(f"\n  {line}" for line in read_options.report.lines() if line.startswith("Left out"))
        raise InputError(
            f"{', '.join(map(shown_path, names))} has no rows that can be used. Give a table with a column of "
            'questions and one of answers, or lines such as {"prompt": "A question", "completion": "Its answer"}.'
            + left_out
        )
    return rows


def _apart(rows: list[Row], held: list[Row], name: str, read_options: ReadOptions) -> list[Row]:
    reason = f"training rows whose prompt is also in the {name} data"
    if not (kept := without_shared(rows, _shares_with(held), reason, read_options)):
        raise InputError(
            f"Every training row is also in the {name} data, so its scores would say nothing about new prompts. "
            "Give other rows there, or give the training file alone to have some held out."
        )
    return kept


def _shares_with(held: Iterable[Row]) -> Callable[[Row], bool]:
    """A test of whether a row has the prompt of one of these, or begins or continues one."""
    chains = [_prompts(row) for row in held]
    last = {chain[-1] for chain in chains}
    every = {key for chain in chains for key in chain}

    def is_shared(row: Row) -> bool:
        chain = _prompts(row)
        return chain[-1] in every or not last.isdisjoint(chain)

    return is_shared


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


def _extended(chat: ChatFormat, rows: list[Row], read_options: ReadOptions) -> ChatFormat:
    chat = chat.extended_for([side for row in rows for side in sides(row)])
    for note in chat.notes:
        read_options.report.note(note)
    return chat


def _encode(
    chat: ChatFormat,
    block_size: int,
    read_options: ReadOptions,
    rows: list[Row],
    *,
    train_on: TrainOn = "assistant",
    is_checked: bool = True,
) -> ChatDataset:
    def bad_row(row: Row, error: InputError) -> None:
        """A replayed row is in no file that the user could mend."""
        is_skipped = read_options.skip_bad_rows or row.place.endswith(_REPLAYED)
        replace(read_options, skip_bad_rows=is_skipped).bad_row(error)

    examples = ChatDataset(rows, chat, block_size, train_on=train_on, bad_row=bad_row, is_checked=is_checked)
    reasons = {
        "rows with no target, as they have no answer": examples.unanswered,
        f"rows with no target, as they are cut off at {block_size:,} tokens before it": examples.too_long,
        "pairs whose two answers are the same": examples.tied,
    }
    for reason, places in reasons.items():
        for place in places:
            read_options.report.leave_out(reason, place)
    return examples


def _account_for(
    parts: Sequence[ChatDataset], total: int, block_size: int, read_options: ReadOptions, *, may_cut: bool
) -> None:
    """Say what the rows that are kept have lost, and stop if many are too long."""
    cut = [place for examples in parts for place in examples.cut]
    lost = [place for examples in parts for place in examples.too_long + examples.cut if not place.endswith(_REPLAYED)]
    if not (may_cut or are_few(len(lost), total)):
        raise InputError(
            f"{len(lost):,} of {total:,} rows are longer than the model's context of {block_size:,} tokens, first "
            f"{lost[0]}. Shorten them, take a model with a longer context, or give --block-size {block_size} to have "
            "them cut or left out."
        )
    sides_kept = (sides(row)[0] for examples in parts for row in examples.rows)
    notes = {
        f"Cut off at {block_size:,} tokens (--block-size), and so without an end token": cut,
        "Text that spells a special token which marks turns stays plain text": [
            place for examples in parts for place in examples.with_markers
        ],
        "Turns after the last answer are left out": [
            side.place for side in sides_kept if side.messages[-1]["role"] != ASSISTANT
        ],
    }
    for note, places in notes.items():
        if places:
            read_options.report.note(f"{note}: {counted(len(places), 'row')}, first {places[0]}.")


def _require_some(examples: ChatDataset, name: str, block_size: int) -> None:
    if examples:
        return
    if examples.too_long:
        cause = f"no answer begins within {block_size:,} tokens. Raise --block-size, or shorten the prompts"
    elif examples.tied:
        cause = "each pair's two answers are the same. Give a worse one as the rejected"
    elif examples.unanswered:
        cause = "no row has an answer. Give each an assistant's turn"
    else:
        cause = "every row is bad. Leave out --skip-bad-rows to see why"
    raise InputError(f"{name} has no targets: {cause}.")
