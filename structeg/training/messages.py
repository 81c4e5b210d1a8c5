"""What a run tells its user."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from structeg.errors import InputError, option
from structeg.report import Report
from structeg.training.gradient import GradientRun
from structeg.training.run import Run

_LOG = logging.getLogger("structeg")
_PRECISE = ("primal", "dual")


def formatted(metrics: Mapping[str, object]) -> dict[str, str]:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return {name: f"{value:.{6 if name in _PRECISE else 3}g}" for name, value in numbers.items()}


def pass_line(number: int, metrics: Mapping[str, object]) -> str:
    return f"pass {number}: " + ", ".join(f"{name}={text}" for name, text in formatted(metrics).items())


def summarise(run: Run, report: Report | None, ending: str, remedy: str) -> None:
    """Log how the run ended. Unless it converged, `ending` says what stopped it, and `remedy` how to go on."""
    options = run.options
    if len(options.C_values) > 1:
        for row in {row["C"]: row for row in run.history}.values():
            mark = " (kept)" if row["C"] == (run.model.training or {}).get("C") else ""
            _LOG.info("C = %g: dev %s %.4f%s", row["C"], run.model.metric, row["dev"], mark)
    if report is None:
        return
    if isinstance(run, GradientRun):
        _LOG.info(
            "primal %.8g after %d epochs; a gradient optimizer gives no certificate", report.primal, report.passes
        )
        return
    scope = " (it covers the head, given the encoder)" if options.finetune_epochs else ""
    bounds = f"gap {report.gap:.3g}{scope}, primal {report.primal:.8g}, dual {report.dual:.8g}"
    if report.moved is not None:
        bounds += f"; a local optimum, which the last of {report.rounds} rounds moved by {report.moved:.2g}"
    if run.done:
        method = "" if report.method in ("", "EG") else f" of {report.method}"
        _LOG.info("converged after %d passes%s and %.1f s: %s", report.passes, method, report.seconds, bounds)
    else:
        ending = ending.format(passes=run.history[-1]["passes"])
        unfinished = "with training left to do" if report.converged else f"not converged to tol {options.tolerance:g}"
        _LOG.warning("%s, %s: %s; %s", ending, unfinished, bounds, remedy)


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"the GPU is out of memory; lower {option('data.batch_size')}, or keep the duals in host memory with "
            f"{option('model.dual_storage')} cpu. The last checkpoint is unharmed, and {option('ckpt_path')} last "
            "resumes from it"
        ) from error
