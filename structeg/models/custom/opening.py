"""Opens a model whose network is the user's, from its folder or from a module's checkpoint."""

from collections.abc import Mapping

from structeg.errors import InputError
from structeg.io import migrations
from structeg.io.files import PathLike
from structeg.io.state import Json, ModelState, opening
from structeg.models.custom.model import NetworkModel, restored, restored_features
from structeg.models.custom.network import Maker, Network, as_array, plain_arguments, weights_of


def from_folder(state: ModelState, path: PathLike, makers: Mapping[str, Maker | None]) -> NetworkModel:
    """Make a saved model, and its network by the user's classes."""
    with opening(path):
        model = restored(state)
        network = state.nested("network")
    model.network = Network.restore(network, makers, model.arguments(), path)
    return model


def from_checkpoint(checkpoint: Json, path: PathLike, makers: Mapping[str, Maker | None]) -> NetworkModel:
    """Make the model of an `EGModule` or a `GradientModule`, and its network by the user's classes."""
    network = ModelState({}, {})
    with opening(path):
        migrations.upgrade_eg_module(checkpoint, 1)
        saved = checkpoint["eg_module"]
        if "features" not in saved:
            raise InputError(f"{path} was not trained on structeg's data modules; open it with load_from_checkpoint")
        if saved.get("has_custom_forward"):
            raise InputError(f"the module of {path} has a forward of its own; open it with its load_from_checkpoint")
        model = restored_features(saved["features"])
        model.sharpness = saved["sharpness"] or 1.0
        model.training = {"calibrated": saved["sharpness"] is not None}
        hyperparameters = checkpoint.get("hyper_parameters", {})
        for name, arguments in plain_arguments(hyperparameters).items():
            if weights := weights_of(name, checkpoint["state_dict"]):
                given = hyperparameters.get(name)
                class_path = given["class_path"] if isinstance(given, dict) else f"that was its {name}"
                arrays = {key: as_array(key, value) for key, value in weights.items()}
                network.nest(name, ModelState({"class": class_path, "arguments": arguments}, arrays))
    model.network = Network.restore(network, makers, model.arguments(), path)
    return model
