"""Keeps a model's class in its run's folder, if the class cannot be imported by name."""

from ..config.model_class import MODEL_CLASS_FILE, ModelClass
from .folder import Folder


def read_model_class(folder: Folder, name: str) -> ModelClass | None:
    """Return the class that the run stores under this `model.name`, if there is one."""
    if ":" not in name:
        return None
    try:
        stored = ModelClass.decode(folder.read(MODEL_CLASS_FILE), folder.show(MODEL_CLASS_FILE))
    except FileNotFoundError:
        return None
    return stored if stored.name == name else None


def write_model_class(folder: Folder, model_class: ModelClass | None) -> None:
    """Store the class that is about to train, in place of any earlier one."""
    if model_class and model_class.pickled:
        folder.write(MODEL_CLASS_FILE, model_class.encode())
    elif folder.size(MODEL_CLASS_FILE) is not None:
        folder.delete(MODEL_CLASS_FILE)
