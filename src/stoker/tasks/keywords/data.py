"""The training and validation rows of the keywords task."""

import gzip
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from stoker.data.readers import ReadOptions, find_data
from stoker.runner.task import Workspace
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file
from stoker.tasks.keywords import KeywordsSettings
from stoker.tasks.keywords.rows import KeywordRow, by_keyword_set, fingerprint, for_keywords, rows_in, split_rows
from stoker.tasks.keywords.word_rules import WORD_RULES


@dataclass(frozen=True)
class KeywordData:
    """Both sides, and how they were read."""

    train: list[KeywordRow]
    val: list[KeywordRow]
    read_options: ReadOptions

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"train": fingerprint(self.train), "val": fingerprint(self.val)}


def read_data(settings: KeywordsSettings, workspace: Workspace) -> KeywordData:
    """Read the rows. Without --val-file or a validation split, some keyword sets are held out."""
    copy = workspace.data / "rows.json.gz"
    if workspace.is_reopened and copy.exists():
        return KeywordData(*_read_copy(copy), ReadOptions.from_settings(settings))
    data = _read(settings)
    if not workspace.fingerprints and not copy.exists():
        sides = [[(row.keywords, row.text, row.place) for row in rows] for rows in (data.train, data.val)]
        with atomic_file(copy) as temporary:
            temporary.write_bytes(gzip.compress(json.dumps(sides).encode(), compresslevel=1))
    return data


def _read_copy(path: Path) -> tuple[list[KeywordRow], list[KeywordRow]]:
    """The run's own rows, with which it resumes when their files have gone."""
    try:
        sides = json.loads(gzip.decompress(path.read_bytes()))
        train, val = ([KeywordRow(tuple(keywords), text, place) for keywords, text, place in rows] for rows in sides)
    except (OSError, EOFError, zlib.error, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}. Name the training data again.") from error
    return train, val


def _read(settings: KeywordsSettings) -> KeywordData:
    read_options = for_keywords(ReadOptions.from_settings(settings), settings.keywords_field)
    files = find_data(settings.train_file, settings.val_file, read_options, own_val=settings.val_fraction != 0)
    rules = WORD_RULES[settings.word_rules]
    train = rows_in(files.train, read_options, settings.keywords_field, rules)
    if not files.val:
        return KeywordData(*split_rows(train, settings.val_fraction), read_options)
    if settings.val_fraction and not settings.val_file:
        console.warn("--val-fraction has no effect, since the data has a validation split.")
    val = rows_in(files.val, read_options, settings.keywords_field, rules)
    if shared := by_keyword_set(train).keys() & by_keyword_set(val).keys():
        console.warn(f"{len(shared):,} keyword sets of the validation data are in the training data too.")
    return KeywordData(train, val, read_options)
