"""`fit`, `validate`, `test` and `predict`: a LightningCLI."""

import functools
import gc
import logging
import os
import re
import sys
import warnings
from argparse import ArgumentError
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI, instantiate_class
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from structeg.errors import InputError
from structeg.training.checkpoints import SafeIO, last_in
from structeg.training.files import Files
from structeg.training.keeper import Keeper
from structeg.training.module import Learner

_PACKAGE = Path(__file__).parents[1]
_MOST_PASSES, _GRADIENT_EPOCHS = 500, 10
_PRECISIONS = (None, 32, "32", "32-true", "bf16", "bf16-mixed")


class _Processes(DDPStrategy):
    """The optimizers combine their own changes, so the module is not wrapped."""

    def configure_ddp(self) -> None:
        pass


class _Bar(TQDMProgressBar):
    def get_metrics(self, trainer: Any, pl_module: Any) -> Any:
        metrics: Any = super().get_metrics(trainer, pl_module)
        metrics.pop("v_num", None)
        return {name: f"{value:.{6 if name in ('primal', 'dual') else 3}g}" for name, value in metrics.items()}


class _CLI(LightningCLI):
    model: Learner
    datamodule: Files

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_optimizer_args((torch.optim.Optimizer,))

    def _parse_ckpt_path(self) -> None:
        """The command line alone says what to train. A checkpoint that disagrees is refused later."""

    def _set_seed(self) -> None:
        try:
            super()._set_seed()
        except ValueError as error:
            raise InputError(f"--seed_everything: {error}") from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given, fitting = self._get(self.config_init, "trainer"), self.subcommand == "fit"
        if given.default_root_dir is None:
            raise InputError("--trainer.default_root_dir must name the run's folder")
        if optimizer := self._get(self.config_init, "optimizer"):
            self.model.optimizer = functools.partial(instantiate_class, init=optimizer)
        callbacks = (
            given.callbacks if isinstance(given.callbacks, list) else [given.callbacks] if given.callbacks else []
        )
        shown = given.enable_progress_bar is not False and fitting
        if shown and not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks.append(_Bar())
        if fitting:
            callbacks.append(Keeper(self._parser("fit").dump(self._saved_config(), skip_unset=False)))
        epochs = _MOST_PASSES if not optimizer else self.model.options.finetune_epochs or _GRADIENT_EPOCHS
        plugins = given.plugins if isinstance(given.plugins, list) else [given.plugins] if given.plugins else []
        settings = self._hardware(given) | {
            "callbacks": callbacks,
            "plugins": [*plugins, SafeIO()],
            "enable_progress_bar": shown,
            "enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
            "logger": (fitting and CSVLogger(given.default_root_dir, "logs"))
            if given.logger in (None, True)
            else given.logger,
            "max_epochs": epochs if given.max_epochs is None else given.max_epochs,
            "reload_dataloaders_every_n_epochs": 1,
            "use_distributed_sampler": False,
            "enable_model_summary": False,
            "limit_val_batches": 0 if fitting else None,  # In `fit`, each pass ends with its own score on dev data.
        }
        try:
            trainer = super().instantiate_trainer(**settings)
        except (ValueError, RuntimeError) as error:
            raise InputError(str(error)) from None
        if fitting:
            self.model.options.check(bool(optimizer), trainer.world_size, self.datamodule.sources["val"] is not None)
        return trainer

    def _hardware(self, given: Any) -> dict[str, Any]:
        model, accelerator = self.model, given.accelerator
        if given.precision not in _PRECISIONS:
            raise InputError(
                f"precision {given.precision} cannot work, since duals are float64; use 32-true, "
                "or bf16-mixed for the encoder"
            )
        if accelerator == "auto":  # A GPU is for an encoder or a gradient optimizer; sparse models are faster fused.
            wanted = model.options.encoder or model.optimizer or model.options.route == "general"
            accelerator, model.prefer_cpu = "cuda" if wanted and torch.cuda.is_available() else "cpu", True
        if accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
            raise InputError("torch sees no CUDA GPU here; use --trainer.accelerator cpu")
        if accelerator not in ("cpu", "gpu", "cuda"):
            raise InputError(f"the accelerator {accelerator} cannot work, since duals are float64; use cpu or gpu")
        if given.strategy not in ("auto", "ddp"):
            raise InputError("EG combines its processes' changes itself; use --trainer.strategy ddp or auto")
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if given.devices == "auto" else given.devices
        if isinstance(devices, str) and not re.fullmatch(r"-1|[\d, ]+", devices):
            raise InputError(f"--trainer.devices must be a number or a list of numbers, got {devices!r}")
        if given.strategy == "auto" and str(devices) in ("1", "[0]") and given.num_nodes == 1:
            return {"accelerator": accelerator, "devices": devices}
        return {"accelerator": accelerator, "devices": devices, "strategy": _Processes()}

    def _saved_config(self) -> Any:
        """Without the arguments of `fit` alone, so that the other subcommands take it too."""
        config = self.config["fit"].clone()
        for name in self._subcommand_method_arguments["fit"]:
            config.pop(name, None)
        return config

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        arguments = super()._prepare_subcommand_kwargs(subcommand)
        if arguments.get("ckpt_path") == "last":
            arguments["ckpt_path"] = path = last_in(self.trainer.default_root_dir)
            if subcommand == "fit" and not path.exists():
                logging.getLogger("structeg").info("there is no %s yet, so the run starts afresh", path)
                arguments["ckpt_path"] = None
        elif arguments.get("ckpt_path") in ("best", "hpc", "registry"):
            raise InputError("--ckpt_path takes last or a file; the run's model is already the one to use")
        self.model.resuming = arguments.get("ckpt_path") is not None
        return arguments | ({"return_predictions": False} if subcommand == "predict" else {})


def _config(name: str) -> str:
    """A config that comes with the package, such as `parser` or `configs/parser.yaml`, unless a file is so named."""
    if os.path.isfile(name) or Path(name).parent not in (Path(), Path("configs")):
        return name
    found = (folder / "configs" / f"{Path(name).stem}.yaml" for folder in (_PACKAGE, _PACKAGE.parent))
    return next((str(path) for path in found if path.is_file()), name)


def run() -> None:
    for n, argument in enumerate(sys.argv):
        if sys.argv[n - 1] in ("--config", "-c"):
            sys.argv[n] = _config(argument)
        elif argument.startswith("--config="):
            sys.argv[n] = "--config=" + _config(argument.partition("=")[2])
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=name)
    gc.freeze()  # The libraries' objects need no more scanning while a corpus is read.
    try:
        _CLI(
            Learner,
            Files,
            save_config_callback=None,
            trainer_defaults={"default_root_dir": "run"},
            seed_everything_default=0,
            parser_kwargs={"prog": "structeg", "exit_on_error": False},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )
    except (ArgumentError, MisconfigurationException) as error:
        message = " ".join(str(error).split())
        union = r"Does not validate against any of the Union subtypes Subtypes: \[(.*)\] Errors: .* Given value: (.*)"
        raise InputError(re.sub(union, r"expected one of \1, got \2", message)[:400]) from None
    except RuntimeError as error:
        if torch.distributed.is_initialized() and any(word in str(error) for word in ("gloo", "NCCL")):
            raise InputError("another process has ended; resume with --ckpt_path last") from None
        if str(error).startswith("Early stopping"):  # It names the metrics that there are.
            raise InputError(str(error)) from None
        raise
    finally:
        gc.unfreeze()
