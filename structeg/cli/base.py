"""What the LightningCLI of the built-in models shares with that of a user's own module."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from structeg.cli.progress import with_progress
from structeg.errors import InputError
from structeg.io import files

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
else:
    LightningCLI = object


def cli_module(package: ModuleType) -> ModuleType:
    return import_module(f"{package.__name__}.cli")


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class BaseCLI(LightningCLI):
    """Lightning's own, with errors of one line and output that suits a log."""

    def __init__(self, package: ModuleType, *classes: Any, **options: Any) -> None:
        self.package = package
        options |= {"seed_everything_default": 0, "parser_kwargs": {"prog": "structeg", "exit_on_error": False}}
        super().__init__(*classes, **options)

    @property
    def given(self) -> Namespace:
        """The subcommand's options, with their classes instantiated."""
        return self.config_init[str(self.subcommand)]

    def parse_arguments(self, parser: "LightningArgumentParser", args: Any) -> None:
        super().parse_arguments(parser, args)
        seed = self.config[self.config.subcommand].seed_everything
        if not 0 <= seed < 2**32:
            raise InputError(f"--seed_everything must be from 0 to {2**32 - 1}, got {seed}")

    def instantiate_trainer(self, **settings: Any) -> "Trainer":
        given = self.given.trainer
        files.check_local(given.default_root_dir or "")
        shown = given.enable_progress_bar is not False and not given.barebones and self.subcommand == "fit"
        callbacks = as_list(given.callbacks)
        defaults = {
            "callbacks": with_progress(self.package, callbacks) if shown else callbacks,
            "enable_progress_bar": shown,
            "log_every_n_steps": 1
            if given.log_every_n_steps is None and not given.barebones
            else given.log_every_n_steps,
        }
        if given.logger in (None, True) and not given.barebones:
            fitting = self.subcommand == "fit"
            defaults["logger"] = fitting and self.package.loggers.CSVLogger(given.default_root_dir or ".", "logs")
        try:
            return super().instantiate_trainer(**defaults | settings)
        except (ValueError, RuntimeError) as error:
            raise InputError(str(error)) from None
