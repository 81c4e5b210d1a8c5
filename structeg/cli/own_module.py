"""The LightningCLI for a user's own module."""

import inspect
import logging
import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from structeg.cli.base import BaseCLI, Command, as_list, cli_module, with_base
from structeg.cli.run_saver import RunSaver, best_in, saver_for
from structeg.errors import InputError
from structeg.io import files
from structeg.lightning.trainer_state import why_stopped
from structeg.models.custom.network import check_needs_no_vectors
from structeg.report import Report, outcome_of
from structeg.training.options import MOST_PASSES
from structeg.training.start import GRADIENT_EPOCHS
from structeg.version import __version__

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.cli import LightningArgumentParser, SaveConfigCallback
else:
    SaveConfigCallback = object

_LOG = logging.getLogger("structeg")
_OWN_MODULE_MARK = "# Saved by structeg fit.\n"
_OWN_MODULE_CONFIGS = files.marked("the config of an earlier run", _OWN_MODULE_MARK.encode())
_FOR_GRADIENTS = "scorer", "backbone", "objective", "optimizer", "lr_scheduler"  # of `EGModule`'s arguments
_KEPT_RUNS = "previous", "earlier"


def run_own_module(command: Command) -> None:
    kind: Any = _TextCLI if command.sizes else _OwnModuleCLI
    lightning = cli_module(command.package)
    with_base(kind, lightning.LightningCLI)(
        command,
        save_config_callback=with_base(_ConfigSaver, lightning.SaveConfigCallback),
        trainer_defaults={"default_root_dir": "run"},
    )


class _ConfigSaver(SaveConfigCallback):
    """This saves the config. Without a logger it goes to the folder itself, and must spare other files there."""

    def setup(self, trainer: "Trainer", pl_module: object, stage: str) -> None:
        path = Path(trainer.log_dir or ".", self.config_filename)  # All processes must ask for that folder.
        is_saved_anyway = not trainer.loggers and any(isinstance(each, RunSaver) for each in vars(trainer)["callbacks"])
        if stage == "fit" and trainer.is_global_zero and not is_saved_anyway:
            files.write(path, _OWN_MODULE_MARK + self.parser.dump(self.config, skip_unset=False), _OWN_MODULE_CONFIGS)


class _OwnModuleCLI(BaseCLI):
    def __init__(self, command: Command, **options: Any) -> None:
        self.command = command
        super().__init__(command.package, **options)

    def before_instantiate_classes(self) -> None:
        config = self.config[str(self.subcommand)]
        _choose_module(config)
        if config.trainer.max_epochs is None:
            is_by_gradient = _is_a(config.model, "GradientModule") and config.trainer.max_steps < 0
            config.trainer.max_epochs = (
                GRADIENT_EPOCHS if is_by_gradient and not config.trainer.max_time else MOST_PASSES
            )
        if config.ckpt_path == "last" or (config.ckpt_path is None and self.subcommand != "fit"):
            config.ckpt_path = self._checkpoint_in(Path(config.trainer.default_root_dir or "."), config.ckpt_path)

    def after_fit(self) -> None:
        if not self.trainer.is_global_zero:
            return
        if isinstance(report := getattr(self.model, "report", None), Report):
            _LOG.info(outcome_of(report))
        elif self.trainer.should_stop:
            _LOG.info("%s stopped training after %d epochs", why_stopped(self.trainer)[0], self.trainer.current_epoch)
        if path := getattr(self.trainer.checkpoint_callback, "best_model_path", None):
            _LOG.info(f"the checkpoint is {path}")

    def _checkpoint_in(self, folder: Path, given: str | None) -> str | None:
        """Return the folder's newest checkpoint. A command that scores takes the best epoch's, unless told `last`."""
        is_fitting = self.subcommand == "fit"
        best = best_in(folder)
        found = [path for path in folder.rglob("*.ckpt") if path.relative_to(folder).parts[0] not in _KEPT_RUNS]
        chosen = max((path for path in found if path != best), key=os.path.getmtime, default=None)
        if given is None and best.is_file():
            chosen = best
        if chosen is None and not is_fitting:
            raise InputError(f"there is no checkpoint in {folder}; name one with --ckpt_path")
        _LOG.info(f"using {chosen}" if chosen else f"there is no checkpoint in {folder} yet, so the run starts afresh")
        if not is_fitting:  # No checkpoint will be written.
            warnings.filterwarnings("ignore", "The dirpath has changed")
        return None if chosen is None else str(chosen)


class _TextCLI(_OwnModuleCLI):
    """The command line for a module on one of structeg's data modules. It also saves a model's folder."""

    saver: RunSaver | None = None

    def add_arguments_to_parser(self, parser: "LightningArgumentParser") -> None:
        """Link the data's sizes to the scorer's arguments of the same names, where it has them."""
        for part, names in self._links().items():
            for name in names:
                parser.link_arguments(
                    f"data.{name}", f"model.init_args.{part}.init_args.{name}", apply_on="instantiate"
                )

    def after_instantiate_classes(self) -> None:
        """Forget the links that were not used, with which the checkpoint would not open."""
        for name, linked in self._links().items():
            saved = self.model.hparams.get(name)
            if isinstance(saved, dict) and (part := getattr(self.model, name, None)) is not None:
                for unused in linked - inspect.signature(type(part)).parameters.keys():
                    saved["init_args"].pop(unused, None)

    def instantiate_trainer(self, **settings: object) -> "Trainer":
        given = self.given.trainer
        if self.subcommand == "fit" and self._has_our_module() and not (given.fast_dev_run or given.barebones):
            if self.model._can_be_saved():
                self.saver = saver_for(self.package, given, self._saved_config(), self.given.ckpt_path)
                given.callbacks = [*as_list(given.callbacks), self.saver]
            else:
                _LOG.warning(
                    "the module has a forward or a state of its own, so the run saves checkpoints and no model"
                )
        return super().instantiate_trainer(**settings)

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        config = self.config[str(self.subcommand)]
        scorer = config.get("model.init_args.scorer.class_path")
        if scorer is None:
            return
        classes = filter(None, [scorer, config.get("model.init_args.backbone.class_path")])
        if config.get("data.init_args.word_vectors") is None:
            check_needs_no_vectors(resolve_name(scorer))
        elif not any("vectors" in inspect.signature(resolve_name(path)).parameters for path in classes):
            raise InputError(f"the data's word_vectors would go unused, since {scorer} has no argument named vectors")

    def fit(self, **arguments: Any) -> None:
        for callback in vars(self.trainer)["callbacks"]:
            monitor = getattr(callback, "monitor", None) or ""
            if monitor.startswith("val_") and self.datamodule.val_dataloader is None:
                raise InputError(f"{type(callback).__name__} monitors {monitor}, which needs --data.val")
        with ExitStack() as stack:
            if self.saver is not None and self.trainer.is_global_zero:
                stack.enter_context(self.saver.folder.claimed())
            self.trainer.fit(**arguments)

    def predict(self, **arguments: Any) -> None:
        """Print our modules' predictions as a built-in model's, unless the trainer has a writer for them."""
        trainer = self.trainer
        prints = self._has_our_module()
        if prints and not any(isinstance(c, self.package.callbacks.BasePredictionWriter) for c in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.limit_predict_batches = 0
        trainer.predict(**arguments)
        if prints and trainer.is_global_zero:
            self.datamodule._write_predictions(self.model.to(trainer.strategy.root_device)._as_model())

    def _has_our_module(self) -> bool:
        return hasattr(self.model, "_as_model")

    def _links(self) -> dict[str, set[str]]:
        """Return the arguments that each part of the module gets from the data."""
        sizes = set(self.command.sizes)
        return {part: sizes | {"encoder"} if part == "backbone" else sizes for part in self.command.parts}

    def _saved_config(self) -> str:
        """Dump the config for the run's folder."""
        config = self._shared_options()
        return f"# structeg=={__version__}\n" + self._parser("fit").dump(config, skip_unset=False)

    def _dump_config(self) -> None:
        """Give every class `init_args` in the dump, because Lightning writes the linked values there."""
        super()._dump_config()
        for part in self.config_dump["model"].get("init_args", {}).values():
            if isinstance(part, dict) and "class_path" in part:
                part.setdefault("init_args", {})


def _is_a(model: Namespace, name: str) -> bool:
    """Tell whether the config's model is this class of ours, or inherits from it."""
    bases = resolve_name(model.class_path).__mro__
    return any(base.__name__ == name and base.__module__.startswith("structeg.") for base in bases)


def _choose_module(config: Namespace) -> None:
    """Give `--optimizer` and `--lr_scheduler` to our modules. With them, `GradientModule` replaces `EGModule`."""
    model = config.model
    is_eg = _is_a(model, "EGModule")
    if not (is_eg or _is_a(model, "GradientModule")):
        return
    arguments = model.init_args
    is_by_gradient = config.get("optimizer") is not None
    for name in ("optimizer", "lr_scheduler"):
        if config.get(name) is not None:
            arguments[name] = config[name]
            config[name] = None
    if not (is_eg and is_by_gradient):
        return
    if resolve_name(model.class_path).__module__ != "structeg.lightning.module":
        raise InputError(f"{model.class_path} trains by EG; for --optimizer, make it a GradientModule")
    model.class_path = "structeg.lightning.GradientModule"
    model.init_args = Namespace(**{name: arguments[name] for name in _FOR_GRADIENTS if name in arguments})
