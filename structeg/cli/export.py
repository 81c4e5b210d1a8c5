"""`structeg export`: checks that a model fits a format, and writes it whole or not at all."""

import tempfile
from pathlib import Path

from structeg.errors import InputError
from structeg.io import crfsuite as crfsuite_files
from structeg.io import files
from structeg.linear.features import Features
from structeg.models.base import Model
from structeg.models.tagger import crfsuite
from structeg.models.tagger.model import Tagger

_CARD = "README.md"
_CARDS = files.marked("the card of an earlier export", b"exported by structeg", within=2**20)
_CRFSUITE_EXPORTS = files.Kind("an earlier export", crfsuite_files.is_export)
_OWN_FILES = (_CARD, "config.json", "model*.safetensors*", "model.onnx*", "tokenizer*.json", "special_tokens*")


def export(model: Model, out: Path, export_format: str) -> None:
    if hasattr(model, "network"):
        raise InputError("a network of your own cannot be exported here; torch.onnx.export takes its scorer")
    if export_format == "crfsuite":
        files.write(out, crfsuite_files.encoded(crfsuite.as_crfsuite(model)), _CRFSUITE_EXPORTS)
        return
    if obstacle := _obstacle(model):
        raise InputError(f"this model cannot be written as {export_format}, since {obstacle}")
    assert isinstance(model, Tagger)
    files.check_local(out)
    earlier = _earlier_export(out)
    from structeg.hf import export as writers

    write = writers.write_onnx if export_format == "onnx" else writers.write_transformers
    with (
        files.making_folder(out),
        files.writing(out),
        tempfile.TemporaryDirectory(prefix=".export-", dir=out) as staging,
    ):
        write(model, Path(staging))
        # No file of the earlier export stays beside a new one. The card marks the folder as ours throughout.
        for file in earlier:
            if file.name != _CARD:
                file.unlink()
        for file in sorted(Path(staging).iterdir(), key=lambda file: file.name != _CARD):
            files.copy(file, out / file.name, _CARDS if file.name == _CARD else files.NEW)


def _obstacle(model: Model) -> str | None:
    if not isinstance(model, Tagger):
        return f"its task is {model.kind}, and only a tagger can be"
    if model.encoder is None or not isinstance(model.features, Features):
        return "it has no encoder; train with --config frozen or finetune"
    if getattr(model.encoder.network.config, "structeg_reads_logits", False):
        return "it came from transformers, whose own tools export it"
    if [template.name for table in model.features.tables.values() for template in table.templates] != ["bias"]:
        return "it has sparse features beside its encoder; train with --config frozen or finetune"
    options = {
        "last_subword": model.encoder.last_subword,
        "word_vectors": model.resources.vectors is not None,
        "bioes": model.scores.bioes,
        "context": model.reads_documents,
    }
    return next((f"it was trained with --model.{name}" for name, used in options.items() if used), None)


def _earlier_export(out: Path) -> list[Path]:
    """List the files of an earlier export in a folder, and refuse a folder that holds anything else."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; give a new or empty folder")
    present = [file for file in out.glob("*") if not file.name.startswith(".")]
    ours = (out / _CARD).is_file() and _CARDS.recognises(out / _CARD)
    if present and not (ours and all(file.is_file() and any(map(file.match, _OWN_FILES)) for file in present)):
        raise InputError(f"{out} holds files that no export wrote; give a new or empty folder")
    return present
