"""Classes and splits as 0.1.0 read them, for the runs that it began where today's reading differs."""

from pathlib import Path

from stoker.data.readers import TRAIN, ReadOptions, Source, read_table
from stoker.runtime.errors import InputError
from stoker.tasks.classify.images.columns import LABEL_COLUMNS, PATH_COLUMNS, SPLIT_COLUMNS, named
from stoker.tasks.classify.images.files import LabelledFile, LabelledImages, is_image, list_all
from stoker.tasks.classify.images.folders import SPLIT_WORDS, wrapping_folders
from stoker.tasks.classify.images.labels import class_name


def find_as_first_released(path: Path, encoding: str | None) -> LabelledImages:
    """Nothing is checked, since the result is used only if it is the run's own data."""
    read_options = ReadOptions(encoding, "label", legacy=True)
    is_table = path.is_file() and path.suffix.lower() in (".csv", ".tsv")
    return LabelledImages(_by_table(path, read_options) if is_table else _by_folders(path, read_options))


def _by_table(path: Path, read_options: ReadOptions) -> list[LabelledFile]:
    files = []
    for record in read_table(Source.on_disk(path), read_options):
        columns = (named(record.fields, names) for names in (PATH_COLUMNS, LABEL_COLUMNS, SPLIT_COLUMNS))
        name, label, split = (record.fields[column].strip() if column else "" for column in columns)
        if not name or not label:
            raise InputError(f"{record.place}: the path or the label is empty.")
        name = name.replace("\\", "/")
        file = Source.on_disk(path.parent / name, name)
        files.append(LabelledFile(file, (class_name(label),), SPLIT_WORDS.get(split.lower(), TRAIN)))
    return files


def _by_folders(path: Path, read_options: ReadOptions) -> list[LabelledFile]:
    images = list(filter(is_image, list_all(path, read_options)))
    paths = [file.name.split("/")[:-1] for file in images]
    depth = len(wrapping_folders(paths))
    placed = [(file, folders[depth:]) for file, folders in zip(images, paths, strict=True) if folders[depth:]]
    splits = [SPLIT_WORDS.get(folders[0].lower()) for _, folders in placed]
    in_train = {tuple(folders[1:2]) for (_, folders), split in zip(placed, splits, strict=True) if split == TRAIN}
    if len(set(splits) - {None}) < 2 and (len(in_train) < 2 or () in in_train):
        return [LabelledFile(file, (class_name(folders[0]),), TRAIN) for file, folders in placed]
    return [
        LabelledFile(file, (class_name(folders[1]),), split)
        for (file, folders), split in zip(placed, splits, strict=True)
        if split and len(folders) > 1
    ]
