"""`fit`, `validate`, `test` and `predict`: a LightningCLI, for the built-in models or for a user's own module."""

import functools
import gc
import inspect
import logging
import os
import re
import shutil
import signal
import sys
import warnings
from argparse import ArgumentError
from contextlib import suppress
from enum import Enum
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import torch
import yaml
from jsonargparse import Namespace

from structeg.cli.learner import CheckpointFiles, Files, Learner
from structeg.cli.packages import prepare, with_base
from structeg.cli.progress import with_progress
from structeg.errors import InputError
from structeg.io import files
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.lightning.trainer_state import ignore_hpc_checkpoints
from structeg.models import checkpoints
from structeg.report import Report, outcome_of
from structeg.training.folder import RunFolder
from structeg.training.messages import explaining_memory
from structeg.training.options import (
    MOST_PASSES,
    RunOptions,
    check_options,
    default_max_epochs,
    device_type,
    uses_bfloat16,
)
from structeg.training.resume import checkpoint_to_resume, find_checkpoint

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
    from pytorch_lightning.strategies import DDPStrategy
else:
    LightningCLI = DDPStrategy = SaveConfigCallback = object

_LOG = logging.getLogger("structeg")
_UNION_MISMATCH = r"Does not validate against any of the Union subtypes Subtypes: \[(.*)\] Errors: .* Given value: (.*)"
_OWN_MODULE_MARK = "# Saved by structeg fit.\n"
_OWN_MODULE_CONFIGS = files.marked("the config of an earlier run", _OWN_MODULE_MARK.encode())

_LINKED = "labels", "num_labels", "num_attributes", "vector_size"


@explaining_memory()
def run() -> None:
    arguments, package, has_own_module, has_tagging_data = prepare(sys.argv[1:])
    sys.argv[1:] = arguments  # Further processes start from these.
    for name in (package.__name__, "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # torch's notice to Lightning's authors, on which a user cannot act.
    warnings.filterwarnings("ignore", "`isinstance.treespec, LeafSpec.` is deprecated", FutureWarning)
    gc.freeze()  # The libraries' objects need no more scanning while a corpus is read.
    try:
        if has_own_module:
            _run_own_module(package, _TaggingCLI if has_tagging_data else _OwnModuleCLI)
        else:
            _run_built_in(package)
    except (ArgumentError, package.utilities.exceptions.MisconfigurationException) as error:
        message = re.sub(_UNION_MISMATCH, r"expected one of \1, got \2", " ".join(str(error).split()))
        raise InputError(message[:400]) from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # The trainer makes it a silent status 1.
            raise KeyboardInterrupt from None
        raise
    except RuntimeError as error:  # torch has no class for a lost connection.
        if torch.distributed.is_initialized() and any(word in str(error) for word in ("gloo", "NCCL")):
            raise InputError("another process has ended; resume with --ckpt_path last") from None
        raise
    finally:
        gc.unfreeze()


def _run_built_in(package: ModuleType) -> None:
    with_base(_BuiltInCLI, _cli_module(package).LightningCLI)(
        package,
        with_base(Learner, package.LightningModule),
        with_base(Files, package.LightningDataModule),
        save_config_callback=None,
        trainer_defaults={"default_root_dir": "run"},
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
    )


def _run_own_module(package: ModuleType, kind: Any) -> None:
    with_base(kind, _cli_module(package).LightningCLI)(
        package,
        save_config_callback=with_base(_ConfigSaver, _cli_module(package).SaveConfigCallback),
        trainer_defaults={"default_root_dir": "run", "max_epochs": MOST_PASSES},
    )


def _cli_module(package: ModuleType) -> ModuleType:
    return import_module(f"{package.__name__}.cli")


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class _CLI(LightningCLI):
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
        callbacks = _as_list(given.callbacks)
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


class _ConfigSaver(SaveConfigCallback):
    """Without a logger, the config goes to the folder itself, where Lightning would refuse or replace any other."""

    def setup(self, trainer: "Trainer", pl_module: object, stage: str) -> None:
        path = Path(trainer.log_dir or ".", self.config_filename)  # All processes must ask for that folder.
        if stage == "fit" and trainer.is_global_zero:
            files.write(path, _OWN_MODULE_MARK + self.parser.dump(self.config, skip_unset=False), _OWN_MODULE_CONFIGS)


class _OwnModuleCLI(_CLI):
    def before_instantiate_classes(self) -> None:
        """As for a built-in model, `last` and the commands that score mean the run in the folder."""
        config = self.config[str(self.subcommand)]
        fitting = self.subcommand == "fit"
        if config.ckpt_path != "last" and (fitting or config.ckpt_path is not None):
            return
        folder = config.trainer.default_root_dir or "."
        newest = max(Path(folder).rglob("*.ckpt"), key=os.path.getmtime, default=None)
        if newest is None and not fitting:
            raise InputError(f"there is no checkpoint in {folder}; name one with --ckpt_path")
        config.ckpt_path = newest and str(newest)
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
        """The command's own options hold, such as a new `tol`. Lightning would put the checkpoint's in their place."""


class _TaggingCLI(_OwnModuleCLI):
    def add_arguments_to_parser(self, parser: "LightningArgumentParser") -> None:
        """A link is ignored where the class has no argument of that name."""
        targets = {name: f"scorer.init_args.{name}" for name in _LINKED} | {"encoder": "backbone.init_args.encoder"}
        for source, target in targets.items():
            parser.link_arguments(f"data.{source}", f"model.init_args.{target}", apply_on="instantiate")

    def after_instantiate_classes(self) -> None:
        """Lightning also saves the links that were ignored, and could not open the checkpoint with them."""
        for name in ("scorer", "backbone"):
            saved = self.model.hparams.get(name)
            if isinstance(saved, dict) and (part := getattr(self.model, name, None)) is not None:
                for unused in {*_LINKED, "encoder"} - inspect.signature(type(part)).parameters.keys():
                    saved["init_args"].pop(unused, None)

    def predict(self, **arguments: Any) -> None:
        """An `EGModule` prints what a built-in model would. The trainer's own loop runs only for a writer."""
        from structeg.lightning import EGModule

        trainer = self.trainer
        prints = isinstance(self.model, EGModule)
        if prints and not any(isinstance(c, self.package.callbacks.BasePredictionWriter) for c in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.limit_predict_batches = 0
        trainer.predict(**arguments)
        if prints and trainer.is_global_zero:
            self.datamodule._write_predictions(self.model.to(trainer.strategy.root_device).tagger._model)

    def _dump_config(self) -> None:
        """Lightning writes the linked values into `init_args`, and fails if a class was given none."""
        super()._dump_config()
        for part in self.config_dump["model"].get("init_args", {}).values():
            if isinstance(part, dict) and "class_path" in part:
                part.setdefault("init_args", {})


class _UnwrappedDDP(DDPStrategy):
    """A run combines its processes' changes itself."""

    def configure_ddp(self) -> None:
        pass

    def save_checkpoint(self, checkpoint: Json, filepath: PathLike, storage_options: object = None) -> None:
        """On every rank, since each writes its own duals."""
        checkpoints.write(filepath, checkpoint, cast(Learner, self.lightning_module).run.ranks)


class _BuiltInCLI(_CLI):
    model: Learner
    datamodule: Files

    def add_arguments_to_parser(self, parser: "LightningArgumentParser") -> None:
        parser.add_optimizer_args((torch.optim.Optimizer,))
        parser.add_lr_scheduler_args(_cli_module(self.package).LRSchedulerTypeTuple)

    def instantiate_trainer(self, **settings: Any) -> "Trainer":
        given = self.given.trainer
        if given.default_root_dir is None:
            raise InputError("--trainer.default_root_dir must name the run's folder")
        self.model.run_options = self._run_options()
        by_gradient = self.model.run_options.optimizer is not None
        checkpoint_class = self.package.callbacks.ModelCheckpoint
        settings |= self._hardware(by_gradient) | {
            "plugins": [*_as_list(given.plugins), with_base(CheckpointFiles, self.package.plugins.CheckpointIO)()],
            "enable_checkpointing": any(
                isinstance(callback, checkpoint_class) for callback in _as_list(given.callbacks)
            ),
            "max_epochs": default_max_epochs(self.model.options, by_gradient)
            if given.max_epochs is None
            else given.max_epochs,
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
        check_options(learner.options, learner.run_options, trainer.world_size, self.datamodule.options.val is not None)
        trainer.limit_val_batches = 0  # Each pass ends with its own score on the dev data.
        config = self._saved_config()
        resumed_from = checkpoint_to_resume(ckpt_path, trainer.default_root_dir, config)
        learner.resumed_from = resumed_from
        learner.requeue_signal = self._requeue_signal()
        if resumed_from is None:
            ignore_hpc_checkpoints(trainer)
        with learner.cleanup:
            if not self.given.trainer.fast_dev_run:
                learner.folder = RunFolder(trainer.default_root_dir, config, resumed_from)
                if trainer.is_global_zero:
                    learner.cleanup.enter_context(learner.folder.claimed())
                    learner.cleanup.callback(self._remove_unused_logs, learner.folder)
            trainer.fit(ckpt_path=resumed_from, **arguments)

    def validate(self, **arguments: Any) -> None:
        self.trainer.validate(**self._with_checkpoint(arguments))

    def test(self, **arguments: Any) -> None:
        self.trainer.test(**self._with_checkpoint(arguments))

    def predict(self, **arguments: Any) -> None:
        arguments["return_predictions"] = False
        self.trainer.predict(**self._with_checkpoint(arguments))

    def _parse_ckpt_path(self) -> None:
        """Lightning would open the checkpoint here, for options that ours do not hold, and fail on a damaged one."""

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
        given = [plugin for plugin in _as_list(self.given.trainer.plugins) if isinstance(plugin, slurm)]
        environment = given[0] if given else slurm() if slurm.detect() else None
        return environment.requeue_signal if environment is not None and environment.auto_requeue else None

    def _remove_unused_logs(self, folder: RunFolder) -> None:
        """Lightning makes their folder before a run can be refused."""
        if self.given.trainer.logger in (None, True) and self.trainer.logger is not None and not folder.has_saved:
            logs = Path(str(self.trainer.logger.log_dir))
            if not (logs / "metrics.csv").exists():
                shutil.rmtree(logs, ignore_errors=True)
                with suppress(OSError):
                    logs.parent.rmdir()

    def _run_options(self) -> RunOptions:
        given = self.given.trainer

        def factory(name: str) -> Any:
            spec = self.given.get(name)
            return functools.partial(_cli_module(self.package).instantiate_class, init=spec) if spec else None

        return RunOptions(
            seed=int(self.config[str(self.subcommand)].seed_everything),
            batch_size=self.datamodule.options.batch_size,
            fused_beside_gpu=given.accelerator == "auto",
            bfloat16=uses_bfloat16(given.precision),
            vector_cache=None if given.fast_dev_run else Path(given.default_root_dir, "vectors"),
            optimizer=factory("optimizer"),
            lr_scheduler=factory("lr_scheduler"),
            gradient_clip_val=given.gradient_clip_val,
            gradient_clip_algorithm=given.gradient_clip_algorithm,
            accumulate_grad_batches=given.accumulate_grad_batches,
        )

    def _hardware(self, by_gradient: bool) -> Json:
        given = self.given.trainer
        accelerator = device_type(given.accelerator, self.model.options, by_gradient)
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
        """Without the arguments of `fit` alone, so that the other subcommands take it too."""
        config = self.config["fit"].clone()
        for name in self._subcommand_method_arguments["fit"]:
            config.pop(name, None)
        # Some callbacks, such as Timer, have a default that is an enum.
        yaml.SafeDumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_data(member.value))
        return self._parser("fit").dump(config, skip_unset=False)
