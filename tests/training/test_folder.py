"""Nothing that happens in a run's folder costs a good run, or another program's file."""

import shutil
import tracemalloc

import pytest

import structeg
from structeg import InputError
from structeg.models.tagger.model import Tagger
from structeg.training import checkpointer
from structeg.training.folder import RunFolder
from tests import toys


def contents(folder):
    """A run's own files."""
    names = "model/*", "checkpoints/*", "*.json", "*.yaml"
    found = (path for name in names for path in folder.glob(name) if not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.fixture
def first(runs, tmp_path):
    shutil.copytree(runs("tagger")[0], tmp_path, dirs_exist_ok=True)
    return contents(tmp_path)


@pytest.mark.parametrize("kind", toys.CORPORA)
def test_the_earlier_run_is_kept_whole(kind, first, train, tmp_path):
    model = train(toys.write(kind, tmp_path, seed=3), config=kind, run=tmp_path)
    assert contents(tmp_path / "previous") == first
    assert structeg.load(tmp_path / "model").report == model.report


@pytest.mark.parametrize("options", [{"C": 1e300}, {"val": "missing.txt"}, {"max_epochs": 0}], ids=str)
def test_a_fit_that_fails_changes_nothing(options, first, train, tmp_path):
    with pytest.raises(InputError):
        train("sample:train", run=tmp_path, **options)
    assert contents(tmp_path) == first
    assert not (tmp_path / "previous").exists()


def test_stopped_runs_do_not_push_out_a_finished_one(first, train, interrupt_at, tmp_path):
    interrupt_at({2})
    for C in (1, 2, 3):
        train("sample:train", run=tmp_path, C=C)
        assert contents(tmp_path / "previous") == first
        assert contents(tmp_path)["model/model.json"] == first["model/model.json"]
    model = train("sample:train", run=tmp_path, C=3, max_epochs=3, ckpt_path="last")
    assert structeg.load(tmp_path / "model").report == model.report
    assert contents(tmp_path / "previous") == first


@pytest.mark.parametrize("name", ["config.yaml", "report.json", "history.json", "model/notes.txt", "previous/a.json"])
def test_other_files_are_left_alone(name, train, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    for _ in range(3):
        train(toys.pairs(), run=tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}'
    assert "/" in name or (tmp_path / f"structeg-{name}").exists()


@pytest.mark.parametrize("name", ["model/model.json", "checkpoints/last.ckpt", "model", "checkpoints"])
def test_another_programs_file_in_the_way_is_refused_at_once(name, train, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(InputError, match="use another folder"):
        train("missing.txt", run=tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_second_live_fit_is_refused(train, tmp_path):
    with RunFolder(tmp_path, "").claimed(), pytest.raises(InputError, match="another fit is running"):
        train(toys.pairs(), run=tmp_path)
    assert train(toys.pairs(), run=tmp_path).report.converged


def test_the_model_is_saved_before_it_is_calibrated(train, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(Tagger, "log_loss", fail)
    with pytest.raises(MemoryError):
        train(toys.pairs(), toys.pairs(seed=1), run=tmp_path)
    assert structeg.load(tmp_path / "model").report.converged


def test_calibration_holds_one_sentence_at_a_time(train, monkeypatch):
    peaks = []

    def watched(*arguments, calibrate=checkpointer.calibrate):
        tracemalloc.start()
        is_done = calibrate(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return is_done

    train(toys.pairs(), toys.pairs())  # Imports and compiling are done.
    monkeypatch.setattr(checkpointer, "calibrate", watched)
    examples = [([f"w{n}", f"w{n + 1}"], [f"L{n}", f"L{n + 1}"]) for n in range(200)]
    train(examples, examples, max_epochs=1)
    assert peaks[0] < 10 * 8 * 200**2  # ten sentences' transitions


@pytest.mark.parametrize("tags", [["B-PER", "O"], ["B-PER", "?"]], ids=["whole", "incomplete"])
def test_a_model_that_is_saved_over_a_runs_takes_the_other_weights_report_away(tags, train, tmp_path):
    own = train([(["Ada", "sings"], tags), (["we", "sing"], ["O", "O"])], run=tmp_path)
    (tmp_path / "notes.json").write_text("{}")
    own.save(tmp_path / "model")
    assert (tmp_path / "report.json").exists()
    train(toys.pairs(5)).save(tmp_path / "model")
    assert [path.name for path in tmp_path.glob("*.json")] == ["notes.json"]
    (tmp_path / "report.json").write_text('{"mine": 1}')
    own.save(tmp_path / "model")
    assert (tmp_path / "report.json").read_text() == '{"mine": 1}'
