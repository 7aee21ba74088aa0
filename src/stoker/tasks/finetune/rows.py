"""The rows of a fine-tuning run, from its files or its own copy, and the chat format that they are put in."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.columns import Columns
from stoker.data.chat.loading import read_split
from stoker.data.chat.messages import sides
from stoker.data.readers import ReadOptions
from stoker.data.rows import RowStore, SplitRows
from stoker.runner.task import Workspace
from stoker.runtime.files import read_json, write_json
from stoker.tasks.finetune.model import ChatModel


def rows_of_run(
    model: ChatModel,
    workspace: Workspace,
    store: RowStore[Any],
    with_replayed: Callable[[SplitRows[Any]], SplitRows[Any]],
    **how_to_read: Any,
) -> tuple[SplitRows[Any], ChatFormat, ReadOptions]:
    """The read options hold the report of what was left out."""
    settings = model.settings
    is_resumed = bool(workspace.fingerprints)

    def file_of(name: str) -> str | None:
        """A checkpoint holds the template and the tools in full, should their files be gone."""
        return None if workspace.origin and not settings.is_passed(name) else getattr(settings, name)

    chat = ChatFormat.load(
        model.folder,
        template_file=file_of("chat_template"),
        tools_file=file_of("tools"),
        system=settings.system,
        today=_first_day(workspace.data),
    )
    read_options = ReadOptions.from_settings(settings)
    columns = chat.columns

    def read_files() -> SplitRows[Any]:
        nonlocal columns
        named = Columns(settings.prompt_field, settings.response_field)
        rows, columns = read_split(
            settings.train_file,
            read_options,
            chat.columns if named == Columns() else named,
            val_inputs=settings.val_file,
            val_fraction=settings.val_fraction,
            tools=chat.tools,
            **how_to_read,
        )
        return rows if is_resumed else with_replayed(rows)

    rows = store.rows_for_run(read_files, is_reopened=workspace.is_reopened, is_resumed=is_resumed)
    if rows.is_outdated:
        return rows, chat, ReadOptions.from_settings(settings)  # That report is of rows that are not used.
    conversations = [side for row in rows.train for side in sides(row)]
    chat = replace(chat, columns=columns).remembering(conversations, keep_system=settings.system is not None)
    return rows, chat, read_options


def _first_day(folder: Path) -> date:
    """Some templates print the date, and a run that is resumed tomorrow must see the same tokens."""
    path = folder / "first_day.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_json(path, {"date": date.today().isoformat()})
    return date.fromisoformat(read_json(path)["date"])
