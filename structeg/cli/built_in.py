"""The LightningCLI for the built-in models."""

import functools
import os
import re
import shutil
import signal
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import torch
import yaml

from structeg.cli.base import BaseCLI, as_list, cli_module, with_base
from structeg.cli.learner import CheckpointFiles, Files, Learner
from structeg.errors import InputError
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.lightning.trainer_state import ignore_hpc_checkpoints
from structeg.models import checkpoints
from structeg.training.checkpointer import find_checkpoint
from structeg.training.folder import RunFolder
from structeg.training.options import TrainerOptions
from structeg.training.start import Setup

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.cli import LightningArgumentParser
    from pytorch_lightning.strategies import DDPStrategy
else:
    DDPStrategy = object


def run_built_in(package: ModuleType) -> None:
    with_base(_BuiltInCLI, cli_module(package).LightningCLI)(
        package,
        with_base(Learner, package.LightningModule),
        with_base(Files, package.LightningDataModule),
        save_config_callback=None,
        trainer_defaults={"default_root_dir": "run"},
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
    )


class _UnwrappedDDP(DDPStrategy):
    """A run combines its processes' changes itself."""

    def configure_ddp(self) -> None:
        pass

    def save_checkpoint(self, checkpoint: Json, filepath: PathLike, storage_options: object = None) -> None:
        """Write the checkpoint on every rank, since each has duals of its own."""
        checkpoints.write(filepath, checkpoint, cast(Learner, self.lightning_module).run.ranks)


class _BuiltInCLI(BaseCLI):
    model: Learner
    datamodule: Files

    def add_arguments_to_parser(self, parser: "LightningArgumentParser") -> None:
        parser.add_optimizer_args((torch.optim.Optimizer,))
        parser.add_lr_scheduler_args(cli_module(self.package).LRSchedulerTypeTuple)

    def instantiate_trainer(self, **settings: object) -> "Trainer":
        given = self.given.trainer
        if given.default_root_dir is None:
            raise InputError("--trainer.default_root_dir must name the run's folder")
        setup = self.model.fit_setup = self._setup()
        checkpoint_class = self.package.callbacks.ModelCheckpoint
        settings |= self._hardware(setup.device_type) | {
            "plugins": [*as_list(given.plugins), with_base(CheckpointFiles, self.package.plugins.CheckpointIO)()],
            "enable_checkpointing": any(
                isinstance(callback, checkpoint_class) for callback in as_list(given.callbacks)
            ),
            "max_epochs": setup.max_epochs,
            "reload_dataloaders_every_n_epochs": 1,
            "use_distributed_sampler": False,
            "enable_model_summary": False,
            # The run does these itself.
            "accumulate_grad_batches": 1,
            "gradient_clip_val": None,
            "gradient_clip_algorithm": None,
        }
        return super().instantiate_trainer(**settings)

    def fit(self, ckpt_path: str | None, **arguments: Any) -> None:
        learner = self.model
        trainer = self.trainer
        setup = learner.fit_setup
        setup.prepare(self._saved_config(), ckpt_path, trainer.world_size, has_dev=setup.data.val is not None)
        trainer.limit_val_batches = 0  # Each pass ends with its own score on the dev data.
        learner.requeue_signal = self._requeue_signal()
        if setup.resumed_from is None:
            ignore_hpc_checkpoints(trainer)
        with learner.cleanup:
            if setup.folder is not None and trainer.is_global_zero:
                learner.cleanup.enter_context(setup.folder.claimed())
                learner.cleanup.callback(self._remove_unused_logs, setup.folder)
            trainer.fit(ckpt_path=setup.resumed_from, **arguments)

    def validate(self, **arguments: object) -> None:
        self.trainer.validate(**self._with_checkpoint(arguments))

    def test(self, **arguments: object) -> None:
        self.trainer.test(**self._with_checkpoint(arguments))

    def predict(self, **arguments: object) -> None:
        arguments["return_predictions"] = False
        self.trainer.predict(**self._with_checkpoint(arguments))

    def _with_checkpoint(self, arguments: Json) -> Json:
        folder = self.trainer.default_root_dir
        given = arguments["ckpt_path"]
        if given is None:
            ignore_hpc_checkpoints(self.trainer)
        return arguments | {
            "ckpt_path": checkpoints.last_in(folder) if given == "last" else find_checkpoint(given, folder)
        }

    def _requeue_signal(self) -> signal.Signals | None:
        slurm = import_module(f"{self.package.__name__}.plugins.environments").SLURMEnvironment
        given = [plugin for plugin in as_list(self.given.trainer.plugins) if isinstance(plugin, slurm)]
        environment = given[0] if given else slurm() if slurm.detect() else None
        return environment.requeue_signal if environment is not None and environment.auto_requeue else None

    def _remove_unused_logs(self, folder: RunFolder) -> None:
        """Remove the folder of logs that Lightning made for a run that was then refused."""
        if self.given.trainer.logger in (None, True) and self.trainer.logger is not None and not folder.has_saved:
            logs = Path(str(self.trainer.logger.log_dir))
            if not (logs / "metrics.csv").exists():
                shutil.rmtree(logs, ignore_errors=True)
                with suppress(OSError):
                    logs.parent.rmdir()

    def _setup(self) -> Setup:
        given = self.given.trainer

        def factory(name: str) -> functools.partial | None:
            spec = self.given.get(name)
            return functools.partial(cli_module(self.package).instantiate_class, init=spec) if spec else None

        return Setup(
            self.model.options,
            self.datamodule.options,
            TrainerOptions(**{field.name: given[field.name] for field in fields(TrainerOptions)}),
            int(self.config[str(self.subcommand)].seed_everything),
            factory("optimizer"),
            factory("lr_scheduler"),
            given.default_root_dir,
            saves=not given.fast_dev_run,
        )

    def _hardware(self, accelerator: str) -> Json:
        given = self.given.trainer
        if given.strategy not in ("auto", "ddp"):
            raise InputError("EG combines its processes' changes itself; use --trainer.strategy ddp or auto")
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if given.devices == "auto" else given.devices
        if isinstance(devices, str) and not re.fullmatch(r"-1|[\d, ]+", devices):
            raise InputError(f"--trainer.devices must be a number or a list of numbers, got {devices!r}")
        hardware = {"accelerator": accelerator, "devices": devices}
        if given.strategy == "auto" and str(devices) in ("1", "[0]") and given.num_nodes == 1:
            return hardware
        return hardware | {"strategy": with_base(_UnwrappedDDP, self.package.strategies.DDPStrategy)()}

    def _saved_config(self) -> str:
        """Dump the config for the run's folder."""
        config = self._shared_options()
        # Some callbacks, such as Timer, have a default that is an enum.
        yaml.SafeDumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_data(member.value))
        return self._parser("fit").dump(config, skip_unset=False)
