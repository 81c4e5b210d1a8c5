"""Opening a saved model."""

import os

from structeg.errors import InputError
from structeg.io import crfsuite, storage
from structeg.io.files import PathLike
from structeg.io.state import Damaged, ModelState, opening, require
from structeg.models.base import Model
from structeg.models.registry import kind_named


def open_model(path: PathLike) -> Model:
    """From a model's folder, a checkpoint, or a model file of CRFsuite's."""
    if not os.path.isfile(path):
        return restore(storage.read(path), path)
    if os.path.basename(path) == storage.HEADER:
        raise InputError(f"{path} is only a part of a model; give its folder")
    if crfsuite.is_model(path):
        from structeg.models.tagger.crfsuite import state_of

        return restore(state_of(crfsuite.read(path)), path)
    from structeg.models import checkpoints

    return restore(checkpoints.model_state(checkpoints.read(path), path), path)


def restore(state: ModelState, path: PathLike) -> Model:
    """The model, checked whole. `path` is for messages."""
    with opening(path):
        try:
            kind = kind_named(state.setting("kind", str))
        except InputError as error:
            raise Damaged(str(error)) from None
        model: Model = kind.resolve("model", kind.model_class).restore(state)
        require(model.layout.format in (None, *kind.formats), f"its layout has no format of a {kind.name}")
        return model
