"""The `--data.*` options."""

from pytorch_lightning import LightningDataModule

from structeg.errors import InputError
from structeg.models.reading import Reading


class Files(LightningDataModule):
    """The data: files, folders, or corpora such as wnut17:train.

    Args:
        train: the labelled data to train on.
        val: dev data, scored after each pass and by `validate`.
        test: for `test`.
        predict: for `predict`.
        format: columns, conllu, jsonl, crfsuite, svmhmm, libsvm, trees or text; by default the suffix's or the task's.
        encoding: of all the files.
        token_column: counts from 1; a field's name in CoNLL-U, or a key in JSON Lines.
        label_column: the same; by default the last, upos or tags.
        feature_columns: further columns that the features read.
        separator: tab, space or one character; by default that of the first row.
        unknown_label: marks a token whose label is not known; by default ?.
        label_names: the names of numbered tags in JSON Lines.
        batch_size: examples in a step of one process; by default 2048 fused (512 over several), 64 general, and
            16 by gradient.
    """

    def __init__(
        self,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        predict: str | None = None,
        format: str | None = None,
        encoding: str = "utf-8",
        token_column: int | str | None = None,
        label_column: int | str | None = None,
        feature_columns: list[int | str] | None = None,
        separator: str | None = None,
        unknown_label: str | None = None,
        label_names: list[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {batch_size}")
        self.sources, self.batch_size = {"train": train, "val": val, "test": test, "predict": predict}, batch_size
        columns = {"token_column": token_column, "label_column": label_column, "feature_columns": feature_columns}
        labels = {"unknown_label": unknown_label, "label_names": label_names}
        self.reading = Reading({"format": format, "separator": separator, **columns, **labels}, encoding)

    def train_dataloader(self) -> range:
        """Batch numbers. What they hold depends on the duals, so the module draws it anew for each pass."""
        return self.trainer.lightning_module.remaining_batches()  # type: ignore[union-attr,operator]

    def val_dataloader(self) -> range:
        """One step scores the whole file, since F1 does not add up over batches."""
        return range(1)

    test_dataloader = predict_dataloader = val_dataloader

    def source(self, split: str) -> str:
        if (source := self.sources[split]) is None:
            raise InputError(f"this command needs --data.{split} FILE")
        return source
