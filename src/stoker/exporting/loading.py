"""`load_model`: a trained model, for use from Python."""

from torch import nn

from stoker.models.kinds import kind_of
from stoker.models.language import load_language_model
from stoker.models.vision.loading import load_classifier
from stoker.run.model_folder import model_folder
from stoker.runtime.files import PathLike


def load_model(model: PathLike) -> nn.Module:
    """A language model or an image classifier, in fp32, on the CPU and in evaluation mode. An adapter comes merged.

    Args:
        model: A run folder (its best model), a checkpoint, a model folder or a Hugging Face name.
    """
    folder = model_folder(model)
    return load_classifier(folder).model if kind_of(folder) == "classifier" else load_language_model(folder)
