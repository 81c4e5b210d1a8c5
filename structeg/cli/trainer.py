"""`fit`, `validate`, `test` and `predict`: a LightningCLI, for the built-in models or for a user's own module."""

import gc
import logging
import re
import sys
import warnings
from argparse import ArgumentError
from importlib import import_module

import torch

from structeg.cli.base import prepare
from structeg.cli.built_in import run_built_in
from structeg.cli.own_module import run_own_module
from structeg.errors import InputError
from structeg.limits import collector_paused
from structeg.training.messages import explaining_memory

_UNION_MISMATCH = r"Does not validate against any of the Union subtypes Subtypes: \[(.*)\] Errors: .* Given value: (.*)"


@explaining_memory()
def run() -> None:
    with collector_paused():
        command = prepare(sys.argv[1:])
        gc.freeze()  # The libraries' objects need no more scanning while a corpus is read.
    package = command.package
    sys.argv[1:] = command.arguments  # Further processes start from these.
    if command.has_own_module:
        import_module("structeg.lightning.packages")  # Each package sets its log's level as it loads.
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # A notice to Lightning's authors, on which a user cannot act. The bound torch<2.17 covers it.
    warnings.filterwarnings("ignore", "`isinstance.treespec, LeafSpec.` is deprecated", FutureWarning)
    try:
        if command.has_own_module:
            run_own_module(command)
        else:
            run_built_in(package)
    except (ArgumentError, package.utilities.exceptions.MisconfigurationException) as error:
        message = re.sub(_UNION_MISMATCH, r"expected one of \1, got \2", " ".join(str(error).split()))
        message = re.sub(r"Expected a typing\.Literal\[(.*?)\]\. Got value:", r"expected one of \1, got", message)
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
