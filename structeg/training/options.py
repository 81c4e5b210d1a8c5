"""The options of a run beside the model's own, and the checks of them all together."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from structeg.devices import widest
from structeg.errors import InputError, as_whole, check_positive, option
from structeg.io.state import Json
from structeg.models.options import ModelOptions, check_model_options
from structeg.optim.ranks import Ranks

MOST_PASSES = 500
_PRECISIONS = {None: False, 32: False, "32": False, "32-true": False, "bf16": True, "bf16-mixed": True}


@dataclass
class TrainerOptions:
    """The `--trainer.*` options that need no Lightning."""

    max_epochs: int | None = None
    accelerator: str = "auto"
    precision: int | str | None = None
    enable_progress_bar: bool | None = None
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    accumulate_grad_batches: int = 1


@dataclass(frozen=True)
class Recipe:
    """How a run makes its features, beyond the user's options. A resumed run takes its checkpoint's."""

    data: Json = field(default_factory=dict)  # `--data` options, over the user's
    model: Json = field(default_factory=dict)  # the same for `--model`
    blind_passes: int = 3  # for a tagger that only makes a parser's training tags as faulty as those of new text
    adapts_encoder: bool = True  # whether its tokenizer and layers are suited to its family
    scales_dimensions: bool = True  # whether each dimension of the vectors has a scale of its own
    vector_type: str = "int16"  # of the stored vectors
    drops_unlabelled: bool = True  # whether the rows of which nothing is known are left out
    withstands_outliers: bool = True  # whether they have no part in a feature's scale
    has_finer_templates: bool = True  # whether a dependency parser has the feature templates that 0.4 added
    spares_held_out: bool = True  # whether fine-tuning leaves some examples unseen, where there is no dev data


@dataclass
class RunOptions:
    """How and where a run takes its steps. On the command line, these come from `--trainer.*` and the like."""

    seed: int = 0
    batch_size: int | None = None
    ranks: Ranks = field(default_factory=lambda: Ranks(None, torch.device("cpu")))
    is_device_chosen: bool = True  # by the user. Otherwise a GPU takes only what the fused route cannot do.
    bfloat16: bool = False  # for the encoder
    vector_cache: Path | None = None  # unless the model's options name one
    optimizer: Callable[[list[Tensor]], Optimizer] | None = None  # in place of a solver
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    accumulate_grad_batches: int = 1
    recipe: Recipe = field(default_factory=Recipe)
    device_for_encoder: torch.device | None = None  # where that is not the ranks' device

    @property
    def encoder_device(self) -> torch.device:
        return self.device_for_encoder or self.ranks.device

    def on(self, device: torch.device, group: "dist.ProcessGroup | None" = None) -> "RunOptions":
        """Return the options for this device and these processes. One without float64 serves only the encoder."""
        if widest(device) == torch.float64:
            return replace(self, ranks=Ranks(group, device))
        return replace(self, ranks=Ranks(group, torch.device("cpu")), device_for_encoder=device)


def uses_bfloat16(precision: object) -> bool:
    if precision not in list(_PRECISIONS):
        raise InputError(
            f"precision {precision} cannot work, since duals are float64; use 32-true, or bf16-mixed for the encoder"
        )
    return _PRECISIONS[precision]


def device_type(accelerator: object, options: ModelOptions, by_gradient: bool) -> str:
    """Choose the device. `auto` takes a GPU only for what the fused route does not do faster."""
    if accelerator == "auto":
        wanted = options.encoder or by_gradient or options.route == "general"
        return "cuda" if wanted and torch.cuda.is_available() else "cpu"
    remedy = f"give cpu as {option('trainer.accelerator')}"
    if accelerator == "mps":
        if not options.encoder:
            raise InputError(f"mps serves only an encoder, since duals are float64; {remedy}")
        if not torch.backends.mps.is_available():
            raise InputError(f"torch sees no MPS device here; {remedy}")
        return "mps"
    if accelerator not in ("cpu", "gpu", "cuda"):
        raise InputError(f"the accelerator {accelerator} cannot work, since duals are float64; use cpu, gpu or mps")
    if accelerator != "cpu" and not torch.cuda.is_available():
        raise InputError(f"torch sees no CUDA GPU here; {remedy}")
    return "cpu" if accelerator == "cpu" else "cuda"


def check_options(options: ModelOptions, run: RunOptions, processes: int, has_dev: bool) -> None:
    """Refuse what cannot work, before any data is read."""
    check_model_options(options, is_final=False)
    by_gradient = run.optimizer is not None
    is_rival = options.solver != "eg"
    if by_gradient and is_rival:
        raise InputError(f"give {option('optimizer')} or {option('model.solver')}, not both")
    if (by_gradient or is_rival) and (len(options.C_values) > 1 or options.init_from or options.dual_storage):
        raise InputError("a list of C, init_from and dual_storage need the solver eg")
    if by_gradient and options.route == "active":
        raise InputError(f"the active route is for EG, and not for {option('optimizer')}")
    if is_rival and (options.l1 or options.finetune_epochs or processes > 1):
        raise InputError(f"l1, finetune_epochs and several processes need the solver eg or {option('optimizer')}")
    if not has_dev and len(options.C_values) > 1:
        raise InputError(f"a list of C is chosen on dev data; give {option('data.val')}")
    if not has_dev and isinstance(options.missed, list | str):
        raise InputError(f"missed {options.missed} is chosen on dev data; give {option('data.val')}")
    if run.batch_size is not None and run.batch_size < 1:
        raise InputError(f"batch_size must be at least 1, got {run.batch_size}")
    _check_gradient_steps(options, run)


def _check_gradient_steps(options: ModelOptions, run: RunOptions) -> None:
    """Refuse clipping, accumulation or a scheduler that is invalid, or that has no gradient steps to serve."""
    as_whole("accumulate_grad_batches", run.accumulate_grad_batches)
    if run.gradient_clip_val:
        check_positive("gradient_clip_val", run.gradient_clip_val)
    if run.gradient_clip_algorithm not in (None, "norm", "value"):
        raise InputError(f"gradient_clip_algorithm must be norm or value, got {run.gradient_clip_algorithm!r}")
    if run.lr_scheduler is not None and run.optimizer is None:
        raise InputError(f"{option('lr_scheduler')} needs {option('optimizer')}; EG has no learning rate")
    has_gradients = run.optimizer is not None or options.finetune_epochs
    if not has_gradients and (run.gradient_clip_val or run.accumulate_grad_batches > 1):
        raise InputError(
            f"clipping and accumulation need {option('optimizer')} or finetune_epochs; EG takes no gradient steps"
        )
