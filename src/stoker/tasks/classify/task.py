"""Tells whether the data holds images or texts, and builds the task for it."""

import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from stoker.data.readers import (
    ReadOptions,
    Record,
    Source,
    content_fields,
    find_held_out,
    is_table,
    peek_rows,
    read_records,
)
from stoker.data.readers.listing import expand
from stoker.options import flag_of
from stoker.runner.task import Task, Workspace
from stoker.runtime.errors import InputError
from stoker.tasks.classify import IMAGE_SETTINGS, TEXT_SETTINGS, ClassifySettings
from stoker.tasks.classify.images.files import IMAGE_SUFFIXES
from stoker.tasks.classify.images.lookup import bytes_in, path_in
from stoker.tasks.classify.label_columns import LABEL_COLUMNS, PATH_COLUMNS, plain


def build_task(settings: ClassifySettings, workspace: Workspace) -> Task[ClassifySettings]:
    settings = settings.suggest(inputs=settings.inputs or ("texts" if _holds_texts(settings) else "images"))
    is_texts = settings.inputs == "texts"
    for name in IMAGE_SETTINGS if is_texts else TEXT_SETTINGS:
        if settings.is_passed(name) and getattr(settings, name):
            other = "images" if is_texts else "texts"
            raise InputError(
                f"{flag_of(name)} is for {other}, and the data is read as {settings.inputs}. Leave it out."
            )
    if is_texts:
        from stoker.tasks.classify.texts.task import TextTask

        return TextTask(settings, workspace)
    from stoker.tasks.classify.images.task import ImageTask

    return ImageTask(settings, workspace)


ClassifyTask = build_task


def _holds_texts(settings: ClassifySettings) -> bool:
    if settings.image_field or settings.text_field:
        return not settings.image_field
    paths = [path for name in settings.data_path for path in expand(name)]
    if not paths or not all(map(_has_only_tables, paths)):
        return False
    read_options = ReadOptions.from_settings(settings, skip_bad_rows=True, columns=(*LABEL_COLUMNS, *PATH_COLUMNS))
    try:
        sample, _ = peek_rows(read_records(find_held_out(settings.data_path, read_options, ("train",)), read_options))
    except InputError:
        return False  # The reader of images says the same of it.
    return bool(sample) and not sample[0].is_bare and not _lists_images(sample, settings.label_field)


def _has_only_tables(path: Path) -> bool:
    """Of the files that could be data. A tar is not looked into, since that takes as long as reading it."""
    if path.is_dir():
        return not any(file.suffix.lower() in (*IMAGE_SUFFIXES, ".zip", ".tar", ".tgz") for file in path.rglob("*"))
    if path.is_file() and is_table(Source.on_disk(path)):
        return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return not any(map(_is_image_name, archive.namelist()))


def _lists_images(sample: Sequence[Record], label_field: str | None) -> bool:
    """Beside prose, names of pictures may be attachments. There they count only if the pictures are found."""
    folder = sample[0].path.parent
    has_prose = bool(content_fields(sample))
    has_words = has_prose

    @cache
    def nearby() -> set[str]:
        files = (file for pattern in ("*", "*/*") for file in folder.glob(pattern) if _is_image_name(file.name))
        return {name for file in files for name in (file.name, file.stem)}

    for column in sample[0].fields:
        if plain(column) in LABEL_COLUMNS or column == label_field:
            continue
        cells = [record.fields.get(column) for record in sample]
        names = [name[:255] for name in map(path_in, cells)]
        is_called_image = plain(column) in PATH_COLUMNS
        if any(map(_is_binary, cells)) or (is_called_image and not has_prose):
            return True
        if _most(list(map(_is_image_name, names))) and (is_called_image or not has_prose):
            return True
        if 2 * len(set(names)) > len(names):
            if _most([PurePosixPath(name).name in nearby() for name in names]):
                return True
            has_words |= _most([name.isalpha() or (" " in name and name[0].isalpha()) for name in names])
    return not (has_words or any(plain(column) == "text" for column in sample[0].fields))


def _is_image_name(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES


def _is_binary(cell: object) -> bool:
    """Some Parquet writers store text as bytes too."""
    content = bytes_in(cell) or b""
    return b"\0" in content or "\ufffd" in content.decode(errors="replace")


def _most(findings: Sequence[bool]) -> bool:
    return 2 * sum(findings) > len(findings)
