"""`structeg export`: checks that a model fits a format, and writes it whole or not at all."""

import shutil
import tempfile
from pathlib import Path

from structeg.errors import InputError
from structeg.io import crfsuite as crfsuite_files
from structeg.io import files
from structeg.linear.features import Features
from structeg.models.base import Model
from structeg.models.tagger import crfsuite
from structeg.models.tagger.model import Tagger

_MARK = "exported by structeg"  # in the model card
_OWN_FILES = ("README.md", "config.json", "model*.safetensors*", "model.onnx*", "tokenizer*.json", "special_tokens*")


def export(model: Model, out: Path, export_format: str) -> None:
    if export_format == "crfsuite":
        _export_crfsuite(model, out)
        return
    if obstacle := _obstacle(model):
        raise InputError(f"this model cannot be written as {export_format}, since {obstacle}")
    assert isinstance(model, Tagger)
    out = out.resolve()
    earlier = _earlier_export(out)
    from structeg.hf import export as writers

    write = writers.write_onnx if export_format == "onnx" else writers.write_transformers
    with files.writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as staging:
            write(model, Path(staging))
            for file in earlier:
                file.unlink()
            for file in list(Path(staging).iterdir()):
                shutil.move(file, out / file.name)


def _export_crfsuite(model: Model, out: Path) -> None:
    contents = crfsuite_files.encoded(crfsuite.as_crfsuite(model))
    if out.exists() and not (out.is_file() and (crfsuite_files.is_model(out) or not out.stat().st_size)):
        raise InputError(f"{out} exists and is no CRFsuite model; give a new file's name")
    files.write(out, contents)


def _obstacle(model: Model) -> str | None:
    if not isinstance(model, Tagger):
        return f"its task is {model.kind}, and only a tagger can be"
    if model.encoder is None or not isinstance(model.features, Features):
        return "it has no encoder; train with --config frozen or finetune"
    if [template.name for table in model.features.tables.values() for template in table.templates] != ["bias"]:
        return "it has sparse features beside its encoder; train with --config frozen or finetune"
    options = {
        "last_subword": model.encoder.last_subword,
        "bioes": model.scores.bioes,
        "context": model.reads_documents,
    }
    return next((f"it was trained with --model.{name}" for name, used in options.items() if used), None)


def _earlier_export(out: Path) -> list[Path]:
    """The files to replace. A folder that holds anything else is refused."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; give a new or empty folder")
    present = [file for file in out.glob("*") if not file.name.startswith(".")]
    card = out / "README.md"
    ours = card.is_file() and _MARK.encode() in card.read_bytes()
    if present and not (ours and all(file.is_file() and any(map(file.match, _OWN_FILES)) for file in present)):
        raise InputError(f"{out} holds files that no export wrote; give a new or empty folder")
    return present
