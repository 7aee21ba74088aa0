"""A run's images and the classifier for them: from the user's files, or from what the run has kept."""

import atexit
import hashlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.data.readers import ReadOptions
from stoker.models.vision.classifier import Classifier
from stoker.runner.task import Workspace
from stoker.runtime.files import remove
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.features import drop_unfinished
from stoker.tasks.classify.images.columns import Fields
from stoker.tasks.classify.images.dataset import load_training_sets, training_classes
from stoker.tasks.classify.images.files import typical_edge
from stoker.tasks.classify.images.labels import merge_spellings
from stoker.tasks.classify.images.layout import find_labelled_images
from stoker.tasks.classify.images.stored import CACHE_FOLDER, ImageSets
from stoker.tasks.classify.model import classifier_for, keep_origin
from stoker.tasks.classify.recipe import with_model


@dataclass(frozen=True)
class Prepared:
    settings: ClassifySettings
    """With the model chosen."""
    classifier: Classifier
    sets: ImageSets
    is_stored: bool = False

    def keep(self, folder: Path) -> None:
        """Write what the run needs in order to go on without the files and the model that it began with."""
        if not self.is_stored:
            self.sets.save(folder)
            keep_origin(self.classifier, folder)
        drop_unfinished(folder)


def prepare(settings: ClassifySettings, workspace: Workspace) -> Prepared:
    """A run that has begun is left as it is until `Prepared.keep`, since this start may yet be refused."""
    if sets := _stored_sets(settings, workspace):
        classifier = classifier_for(settings, workspace, sets.train.classes, sets.edge, sets.train.multi_label)
        return Prepared(settings, classifier, sets, is_stored=True)
    spare = None
    if workspace.fingerprints:
        spare = Path(tempfile.mkdtemp(prefix="stoker-"))
        atexit.register(remove, spare)
    return _read(settings, workspace, spare)


def fingerprints(sets: ImageSets) -> dict[str, str]:
    classes = hashlib.sha256(ascii(sets.train.classes).encode()).hexdigest()[:16]
    found = {"train": sets.train.fingerprint(), "class list": classes}
    if sets.val:
        found["val"] = sets.val.fingerprint()
    return found


def _stored_sets(settings: ClassifySettings, workspace: Workspace) -> ImageSets | None:
    chooses_anew = any(settings.is_passed(name) for name in ("include", "exclude"))
    if not workspace.is_reopened or (chooses_anew and Path(settings.data_path).expanduser().exists()):
        return None
    sets = ImageSets.load(workspace.data)
    return sets if sets and fingerprints(sets).items() <= workspace.fingerprints.items() else None


def _read(settings: ClassifySettings, workspace: Workspace, spare: Path | None) -> Prepared:
    """The model comes before the pixels, since it decides the size at which they are cached."""
    path = Path(settings.data_path).expanduser()
    read_options = ReadOptions.from_settings(settings)
    fields = Fields(settings.image_field, settings.label_field, settings.label_separator)
    found = find_labelled_images(path, read_options, fields)
    found = replace(found, files=merge_spellings(found.files, read_options.report))
    classes = training_classes(found.files)
    edge = typical_edge(found.files)
    settings = with_model(settings, workspace, found.files, edge)
    classifier = classifier_for(settings, workspace, classes, edge, found.multi_label)
    train, val = load_training_sets(
        found,
        classifier.preprocessing,
        workspace.data / CACHE_FOLDER,
        read_options.report,
        val_fraction=settings.val_fraction,
        skip_bad_files=settings.skip_bad_files,
        spare_folder=spare,
    )
    return Prepared(settings, classifier, ImageSets(train, val, edge, read_options.report.lines()))
