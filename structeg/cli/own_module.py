"""The LightningCLI for a user's own module."""

import inspect
import logging
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from structeg.cli.base import BaseCLI, cli_module, with_base
from structeg.errors import InputError
from structeg.io import files
from structeg.report import Report, outcome_of
from structeg.training.options import (
    MOST_PASSES,
)

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.cli import LightningArgumentParser, SaveConfigCallback
else:
    SaveConfigCallback = object

_LOG = logging.getLogger("structeg")
_OWN_MODULE_MARK = "# Saved by structeg fit.\n"
_OWN_MODULE_CONFIGS = files.marked("the config of an earlier run", _OWN_MODULE_MARK.encode())
_LINKED = "labels", "num_labels", "num_attributes", "vector_size"


def run_own_module(package: ModuleType, has_tagging_data: bool) -> None:
    kind: Any = _TaggingCLI if has_tagging_data else _OwnModuleCLI
    with_base(kind, cli_module(package).LightningCLI)(
        package,
        save_config_callback=with_base(_ConfigSaver, cli_module(package).SaveConfigCallback),
        trainer_defaults={"default_root_dir": "run", "max_epochs": MOST_PASSES},
    )


class _ConfigSaver(SaveConfigCallback):
    """This saves the config. Without a logger it goes to the folder itself, and must spare other files there."""

    def setup(self, trainer: "Trainer", pl_module: object, stage: str) -> None:
        path = Path(trainer.log_dir or ".", self.config_filename)  # All processes must ask for that folder.
        if stage == "fit" and trainer.is_global_zero:
            files.write(path, _OWN_MODULE_MARK + self.parser.dump(self.config, skip_unset=False), _OWN_MODULE_CONFIGS)


class _OwnModuleCLI(BaseCLI):
    def before_instantiate_classes(self) -> None:
        """Use the folder's newest checkpoint for `last`, and for commands that score."""
        config = self.config[str(self.subcommand)]
        fitting = self.subcommand == "fit"
        if config.ckpt_path != "last" and (fitting or config.ckpt_path is not None):
            return
        folder = config.trainer.default_root_dir or "."
        newest = max(Path(folder).rglob("*.ckpt"), key=os.path.getmtime, default=None)
        if newest is None and not fitting:
            raise InputError(f"there is no checkpoint in {folder}; name one with --ckpt_path")
        config.ckpt_path = None if newest is None else str(newest)
        _LOG.info(f"using {newest}" if newest else f"there is no checkpoint in {folder} yet, so the run starts afresh")
        if not fitting:  # No checkpoint will be written.
            warnings.filterwarnings("ignore", "The dirpath has changed")

    def after_fit(self) -> None:
        if not self.trainer.is_global_zero:
            return
        if isinstance(report := getattr(self.model, "report", None), Report):
            _LOG.info(outcome_of(report))
        if path := getattr(self.trainer.checkpoint_callback, "best_model_path", None):
            _LOG.info(f"the checkpoint is {path}")

    def _parse_ckpt_path(self) -> None:
        """Do nothing. Lightning would replace the command's options by the checkpoint's."""


class _TaggingCLI(_OwnModuleCLI):
    def add_arguments_to_parser(self, parser: "LightningArgumentParser") -> None:
        """Link the data's sizes to the scorer's arguments of the same names, where it has them."""
        targets = {name: f"scorer.init_args.{name}" for name in _LINKED} | {"encoder": "backbone.init_args.encoder"}
        for source, target in targets.items():
            parser.link_arguments(f"data.{source}", f"model.init_args.{target}", apply_on="instantiate")

    def after_instantiate_classes(self) -> None:
        """Forget the links that were not used, with which the checkpoint would not open."""
        for name in ("scorer", "backbone"):
            saved = self.model.hparams.get(name)
            if isinstance(saved, dict) and (part := getattr(self.model, name, None)) is not None:
                for unused in {*_LINKED, "encoder"} - inspect.signature(type(part)).parameters.keys():
                    saved["init_args"].pop(unused, None)

    def predict(self, **arguments: Any) -> None:
        """Print an `EGModule`'s predictions as a built-in model's, unless the trainer has a writer for them."""
        from structeg.lightning import EGModule

        trainer = self.trainer
        prints = isinstance(self.model, EGModule)
        if prints and not any(isinstance(c, self.package.callbacks.BasePredictionWriter) for c in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.limit_predict_batches = 0
        trainer.predict(**arguments)
        if prints and trainer.is_global_zero:
            self.datamodule._write_predictions(self.model.to(trainer.strategy.root_device).tagger._model)

    def _dump_config(self) -> None:
        """Give every class `init_args` in the dump, because Lightning writes the linked values there."""
        super()._dump_config()
        for part in self.config_dump["model"].get("init_args", {}).values():
            if isinstance(part, dict) and "class_path" in part:
                part.setdefault("init_args", {})
