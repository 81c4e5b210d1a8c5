"""The Lightning module of every built-in model."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule

from structeg.errors import InputError
from structeg.models import storage
from structeg.models.base import Model, Output
from structeg.models.building import BUILDERS
from structeg.models.labelling import label
from structeg.models.loading import model_class, open_model, restore
from structeg.models.parser import Parser
from structeg.models.task import Recipe, Task
from structeg.optim.ranks import Ranks
from structeg.training import checkpoints
from structeg.training.course import Course, Setup
from structeg.training.dual_course import DualCourse
from structeg.training.files import Files
from structeg.training.gradient_course import GradientCourse
from structeg.training.options import Options

_LOG = logging.getLogger("structeg")


class Learner(LightningModule):
    """Trains a tagger, a parser or a classifier."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()
        self.options = Options(**kwargs)
        self.automatic_optimization = False
        self.optimizer: Callable[[list[torch.Tensor]], Any] | None = None  # in place of a solver
        self.prefer_cpu = False  # whether the fused sweep is taken even beside a GPU
        self.resuming = False
        self.cursor = 0  # the batches of this epoch that are done
        self.final_state: storage.State | None = None  # the finished model's
        self._model: Model | None = None

    @property
    def files(self) -> Files:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def model(self) -> Model:
        """The model in training or of the checkpoint, or else the one in the run's folder."""
        if self._model is None:
            self._model = open_model(Path(self.trainer.default_root_dir, "model"))
        return self._model

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        files, options, trainer = self.files, self.options, self.trainer
        task = self._task()
        self._model, dev = task.model, files.sources["val"]
        longest = options.max_length if isinstance(task.model, Parser) else None
        held_out = [] if dev is None else files.reading.held_out(task.model, dev, longest)
        ranks = Ranks(torch.distributed.group.WORLD if trainer.world_size > 1 else None, trainer.strategy.root_device)
        setup = Setup(task, options, held_out, ranks, int(os.environ.get("PL_GLOBAL_SEED", 0)), files.batch_size)
        if self.optimizer is not None:
            self.course: Course = GradientCourse(setup, self.optimizer)
        elif options.solver == "counts":
            self.course = Course(setup)
        else:
            self.course = DualCourse(setup)
            if options.init_from is not None and not self.resuming:
                self._adopt(self.course, options.init_from)

    def configure_optimizers(self) -> Any:
        return self.course.optimizers or None

    def remaining_batches(self) -> range:
        self.plan = self.course.plan()
        return range(self.cursor, len(self.plan))

    def training_step(self, batch: int, batch_idx: int) -> None:
        course, optimizers = self.course, self.optimizers()
        course.step(
            optimizers if isinstance(optimizers, list) else [optimizers], self.plan[batch], batch / len(self.plan)
        )
        self.cursor = batch + 1
        if batch_idx + 1 < self.trainer.num_training_batches:
            return
        self.cursor = 0
        course.end_epoch()
        row = course.history[-1]
        metrics = {name: row[name] for name in ("primal", "dual", "gap")}
        metrics |= {} if row["dev"] is None else {f"val_{self.model.metric}": row["dev"]}
        self.log_dict(metrics, prog_bar=True, on_step=False, on_epoch=True, batch_size=1)
        self.trainer.should_stop |= course.done

    def on_fit_start(self) -> None:
        self.trainer.should_stop |= self.course.done

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        course = self.course
        course.task.show()
        del checkpoint["loops"]  # `cursor` and the course's epoch say all, and do not change with Lightning's version.
        checkpoint["structeg"] = {
            "format_version": checkpoints.FORMAT_VERSION,
            "settings": self._settings(),
            "hashes": torch.from_numpy(course.task.hashes),
            "model": checkpoints.packed(self.final_state or self.model.state()),
            "course": course.state(),
            "cursor": self.cursor,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, path = checkpoint["structeg"], str(self.trainer.ckpt_path)
        if self.trainer.state.fn != "fit":
            with storage.reading(path):
                self._model = restore(checkpoints.unpacked(saved["model"]), path)
            return
        with storage.reading(path):
            self._check_resumable(saved, path)
            if self.model.encoder is not None:
                self.model.encoder.load_arrays(storage.unnest("encoder", checkpoints.unpacked(saved["model"]))[1])
            self.course.load(saved["course"])
            self.cursor, loop = saved["cursor"], self.trainer.fit_loop
            for optimizer, state in zip(self.course.optimizers, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(state)
            checkpoint["optimizer_states"] = []  # They are loaded here, so that damage gives a clear error.
            epochs: Any = loop.epoch_progress.current
            epochs.completed = epochs.processed = self.course.epoch
            loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = checkpoint["global_step"]

    def validation_step(self, batch: int) -> None:
        self._score("val")

    def test_step(self, batch: int) -> None:
        self._score("test")

    def predict_step(self, batch: int) -> None:
        if self.trainer.is_global_zero:
            label(self._placed(), self.files.reading, self.files.source("predict"), Output())

    def _placed(self) -> Model:
        if self.model.encoder is not None:
            self.model.encoder.to(self.trainer.strategy.root_device)
        return self.model

    def _score(self, split: str) -> None:
        model = self._placed()
        sentences = self.files.reading.held_out(model, self.files.source(split))
        scores = model.score(sentences, model.predict_checked([sentence.inputs for sentence in sentences]))
        self.log_dict(
            {f"{split}_{name}": score for name, score in scores.items() if isinstance(score, float)}, batch_size=1
        )

    def _task(self) -> Task:
        options, trainer, device, source = (
            self.options,
            self.trainer,
            self.trainer.strategy.root_device,
            self.files.source("train"),
        )
        sentences, layout = self.files.reading.training(model_class(options.task), source)
        shared = {name: getattr(options, name) for name in ("features", "edge_features", "min_count", "max_length")}
        recipe = Recipe(
            **shared, stepwise=options.solver.startswith("smo"), counts=options.solver == "counts", source=source
        )
        if options.encoder is not None:
            from structeg.models.encoder import Encoder

            recipe.encoder = Encoder.load(options.encoder).to(device)
            recipe.encoder.half_precision = trainer.precision == "bf16-mixed"
            recipe.encoder.cache = Path(options.vector_cache or Path(trainer.default_root_dir, "vectors"))
        task = BUILDERS[options.task](sentences, recipe)
        task.model.layout = layout
        on_cpu = device.type == "cpu" or (trainer.world_size == 1 and (self.prefer_cpu or options.route == "fused"))
        task.fused = on_cpu and options.route != "general" and self.optimizer is None and options.solver != "compact_eg"
        if not task.fused and options.solver != "counts":
            task.scorer.to(device)
        return task

    def _settings(self) -> dict[str, Any]:
        course = self.course
        return self.options.fixed() | {
            "route": "fused" if course.task.fused else "general",
            "optimizer": type(course.optimizers[0]).__name__ if self.optimizer else None,
            "batch_size": course.batch_size,
            "a process count of": self.trainer.world_size,
        }

    def _check_resumable(self, saved: dict[str, Any], path: str) -> None:
        retrain = f"to start from what still holds, retrain with --model.init_from {Path(path).parent.parent}"
        for name, value in self._settings().items():
            if saved["settings"][name] != value:
                raise InputError(
                    f"{path} was saved with {name} {saved['settings'][name]}, and cannot resume with {value}; {retrain}"
                )
        if not np.array_equal(saved["hashes"].numpy(), self.course.task.hashes):
            raise InputError(f"the training data has changed since {path} was saved; {retrain}")

    def _adopt(self, course: DualCourse, run: str) -> None:
        path = checkpoints.last_in(run) if os.path.isdir(run) else Path(run)
        if not path.exists() and Path(run, "model.json").exists():
            raise InputError(f"init_from needs the duals in a run's folder, not a model; try {Path(run).parent}")
        checkpoint = checkpoints.read(path)
        with storage.reading(path):
            saved, count = checkpoint["structeg"], 0
            if [saved["settings"][name] for name in ("task", "solver", "optimizer")] != [self.options.task, "eg", None]:
                raise InputError(f"init_from needs a run in which EG trained a {self.options.task}, and {run} is none")
            if checkpoints.unpacked(saved["model"])[0]["labels"] == self.model.labels:
                count = course.adopt(checkpoint["optimizer_states"][0], saved["hashes"].numpy())
            else:
                _LOG.warning("the labels have changed since %s, so its duals do not apply", run)
        _LOG.info(f"{count:,} of the {len(course.task):,} examples start from their duals in {run}")
