"""From files to the examples that a model is trained and validated on, with an account of what was left out."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.examples import ChatDataset, TrainOn
from stoker.data.chat.messages import ASSISTANT, Conversation, Row, sides
from stoker.data.chat.rows import COLUMNS, Columns, RowParser
from stoker.data.chat.split import hold_out, without_shared
from stoker.data.chat.stored_rows import SplitRows
from stoker.data.readers import DataFile, ReadOptions, Record, find_data, find_held_out, read_records
from stoker.runtime.errors import InputError

# Rows are not padded, so a limit saves nothing on short ones. It only keeps a stray giant from taking all memory.
LONGEST_BY_DEFAULT = 4096


@dataclass(frozen=True)
class ChatData:
    """What a fine-tuning run learns from."""

    train: ChatDataset
    val: ChatDataset | None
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
        kind = "pairs" if self.train.is_pairs else "conversations"
        return (
            f"{len(self.train):,} {kind} for training and {len(self.val or ()):,} for validation. Of "
            f"{self.train.lengths.sum():,} training tokens, {self.train.target_counts.sum():,} are targets"
        )


def read_split(
    inputs: Sequence[str],
    read_options: ReadOptions,
    columns: Columns,
    *,
    val_inputs: Sequence[str] = (),
    val_fraction: float | None = None,
) -> SplitRows:
    """Rows for training and for validation, which share no conversation. The account is in `read_options`."""
    read_options = looking_for(columns, read_options)
    files = find_data(inputs, val_inputs, read_options, own_val=val_fraction != 0)
    parser = RowParser(columns)
    rows = _read(files.train, parser, read_options, inputs)
    if not files.val:
        return SplitRows(*_hold_out(rows, val_fraction, read_options))
    val_rows = _read(files.val, parser, read_options, val_inputs or inputs)
    return SplitRows(_apart(rows, val_rows, read_options), val_rows)


def encode_split(
    rows: SplitRows,
    chat: ChatFormat,
    read_options: ReadOptions,
    *,
    context: int,
    train_on: TrainOn = "assistant",
    block_size: int | None = None,
) -> ChatData:
    """`context` is the most tokens that the model can read at once."""
    block_size = _block_size(block_size, context)
    chat = _extended(chat, rows.train + rows.val, read_options)
    if train_on == "all" and len(sides(rows.train[0])) > 1:
        raise InputError("--train-on all does not apply to pairs, which differ in their answers only. Leave it out.")
    train = _encode(rows.train, chat, block_size, train_on, read_options)
    val = _encode(rows.val, chat, block_size, train_on, read_options)
    _require_some(train, ["The training data"], block_size)
    if rows.val and not val:
        read_options.report.note("No validation row has a target, so there is no validation.")
    _note_cut([train, val], block_size, read_options)
    return ChatData(train, val or None, chat, block_size, read_options.report.lines())


def questions_in(records: Iterable[Record], columns: Columns) -> list[Conversation]:
    """Each record's conversation, up to where its last answer stands or would stand."""

    def refuse(error: InputError) -> None:
        raise error

    questions = []
    for row in RowParser(columns, answers_needed=False).rows(records, refuse):
        conversation = sides(row)[0]
        while conversation.messages and conversation.messages[-1]["role"] == ASSISTANT:
            conversation = conversation.before(-1)
        if not conversation.messages:
            raise InputError(f"{row.place}: the row has no turn to answer. Give it a user's turn.")
        questions.append(conversation)
    return questions


def load_held_out(
    inputs: Sequence[str],
    chat: ChatFormat,
    read_options: ReadOptions,
    columns: Columns,
    *,
    context: int,
    block_size: int | None,
) -> tuple[ChatDataset, ChatFormat]:
    """Examples to score a model on, and the format that they have. The account is in `read_options`."""
    block_size = _block_size(block_size, context)
    read_options = looking_for(columns, read_options)
    rows = _read(find_held_out(inputs, read_options), RowParser(columns), read_options, inputs)
    chat = _extended(chat, rows, read_options)
    examples = _encode(rows, chat, block_size, "assistant", read_options)
    _require_some(examples, inputs, block_size)
    _note_cut([examples], block_size, read_options)
    return examples, chat


def first_record(inputs: Sequence[str], read_options: ReadOptions) -> Record | None:
    """A look at what some data holds. None if it has no table with a row that can be read."""
    read_options = replace(looking_for(Columns(), read_options.quietly()), skip_bad_rows=True)
    with suppress(InputError):
        tables = [file for file in find_held_out(inputs, read_options) if file.format != "text"]
        return next(iter(read_records(tables[:1], read_options)), None)
    return None


def looking_for(columns: Columns, read_options: ReadOptions) -> ReadOptions:
    """The same way of reading, which knows the names of conversations' columns."""
    return replace(read_options, columns=(*filter(None, (columns.prompt, columns.response)), *COLUMNS))


def _block_size(asked: int | None, context: int) -> int:
    if asked is not None and asked > context:
        raise InputError(f"--block-size {asked} is longer than the model's context of {context}. Lower it.")
    return asked or min(context, LONGEST_BY_DEFAULT)


def _read(files: Iterable[DataFile], parser: RowParser, read_options: ReadOptions, names: Sequence[str]) -> list[Row]:
    rows = list(parser.rows(read_records(files, read_options), read_options.bad_row))
    if not rows:
        raise InputError(
            f"{', '.join(map(str, names))} has no rows that can be used. Give a table with a column of questions and "
            'one of answers, or lines such as {"prompt": "A question", "completion": "Its answer"}.'
        )
    for line in parser.describe():
        read_options.report.note(line)
    return rows


def _apart(rows: list[Row], val_rows: list[Row], read_options: ReadOptions) -> list[Row]:
    kept, shared = without_shared(rows, val_rows)
    if not kept:
        raise InputError(
            "Every training row is also in the validation data, so its scores would say nothing about new prompts. "
            "Give --val-file other rows, or leave it out to have some held out."
        )
    for row in shared:
        read_options.report.leave_out("training rows whose prompt is also in the validation data", row.place)
    return kept


def _hold_out(rows: list[Row], fraction: float | None, read_options: ReadOptions) -> tuple[list[Row], list[Row]]:
    train_rows, val_rows = hold_out(rows, fraction)
    if not val_rows and fraction != 0:
        read_options.report.note("There are too few different prompts to hold any out, so there is no validation.")
    return train_rows, val_rows


def _extended(chat: ChatFormat, rows: list[Row], read_options: ReadOptions) -> ChatFormat:
    chat = chat.extended_for(side for row in rows for side in sides(row))
    for note in chat.notes:
        read_options.report.note(note)
    return chat


def _encode(
    rows: list[Row], chat: ChatFormat, block_size: int, train_on: TrainOn, read_options: ReadOptions
) -> ChatDataset:
    examples = ChatDataset(rows, chat, block_size, train_on=train_on, bad_row=read_options.bad_row)
    reasons = {
        "rows with no target, as they have no answer": examples.unanswered,
        f"rows with no target, as they are cut off at {block_size:,} tokens before it": examples.too_long,
        "pairs whose two answers are the same": examples.tied,
    }
    for reason, places in reasons.items():
        for place in places:
            read_options.report.leave_out(reason, place)
    return examples


def _require_some(examples: ChatDataset, names: Sequence[str], block_size: int) -> None:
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
    raise InputError(f"{', '.join(map(str, names))} has no targets: {cause}.")


def _note_cut(parts: list[ChatDataset], block_size: int, read_options: ReadOptions) -> None:
    if places := [place for examples in parts for place in examples.cut]:
        count = "1 row is" if len(places) == 1 else f"{len(places):,} rows are"
        read_options.report.note(
            f"{count} cut off at {block_size:,} tokens (--block-size), first {places[0]}. "
            "An answer that is cut gets no end token."
        )
