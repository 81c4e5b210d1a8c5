"""A model that has been edited either opens and works, or gets one line. Kernels would crash on a bad index."""

import copy
import json
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import structeg
from structeg import InputError
from structeg.io import files, storage
from structeg.io.state import ModelState
from structeg.models.registry import restore

RUNS = sorted((Path(__file__).parent / "released/v1").glob("*/model"))
VALUES = [None, True, -1, 0, 1, 7, 10**6, 2**70, 0.5, float("nan"), "", "x", [], [7], ["x"], [[]], {}, {"x": 1}]
REMOVED = object()
every_kind = pytest.mark.parametrize("folder", RUNS, ids=lambda path: path.parent.name)


def places(value, chance, path=()):
    """Every field; of a long list, three items."""
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else chance.sample(range(len(value)), min(len(value), 3))
        for key in keys:
            yield (*path, key)
            yield from places(value[key], chance, (*path, key))


def edited(settings, path, value):
    settings = owner = copy.deepcopy(settings)
    for key in path[:-1]:
        owner = owner[key]
    if value is REMOVED:
        del owner[path[-1]]
    else:
        owner[path[-1]] = value
    return settings


def works(state, folder, cli, monkeypatch):
    """Whether it opens. If so, `label` and `inspect` may still refuse it, but with nothing but an InputError."""
    try:
        model = restore(state, "the model")
    except InputError as error:
        assert len(str(error).splitlines()) == 1  # noqa: PT017
        return False
    monkeypatch.setattr("structeg.cli.commands.open_model", lambda *_: model)
    cli("label", folder, next(folder.parent.glob("new.*")), status=(0, 1))
    cli("inspect", folder, status=(0, 1))
    return True


@every_kind
def test_each_field_damaged(folder, cli, monkeypatch):
    state, chance = storage.read(folder), random.Random(0)
    assert works(state, folder, cli, monkeypatch)
    outcomes = []
    for path in places(state.settings, chance):
        in_transformers = path[0] == "encoder" and len(path) > 2
        for value in [REMOVED, *chance.sample(VALUES, 1 if in_transformers else 6)]:
            print(path, value)
            damaged = ModelState(edited(state.settings, path, value), state.arrays)
            outcomes.append(works(damaged, folder, cli, monkeypatch))
    assert 0 < sum(outcomes) < len(outcomes)


@every_kind
def test_each_array_damaged(folder, cli, monkeypatch):
    state, chance = storage.read(folder), np.random.default_rng(0)
    for name, array in state.arrays.items():
        others = {key: value for key, value in state.arrays.items() if key != name}
        variants = [array[:-1], array[:0], array[None], array.astype(np.float16), array[::-1].copy()]
        for value in (-1, 7, 10**6) if array.size else ():
            variants.append(array.copy())
            variants[-1].flat[chance.integers(array.size)] = np.array(value).astype(array.dtype)
        for arrays in (others, *(others | {name: variant} for variant in variants)):
            print(name, arrays.get(name))
            works(ModelState(state.settings, arrays), folder, cli, monkeypatch)
    assert not works(ModelState(state.settings, {}), folder, cli, monkeypatch)


def test_a_new_model_has_a_checksum_that_spacing_does_not_change(runs, tmp_path):
    shutil.copytree(runs("tagger")[0] / "model", tmp_path, dirs_exist_ok=True)
    header = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(header, indent=2), newline="\r\n")
    assert structeg.load(tmp_path).labels == header["labels"]
    header["labels"].reverse()
    (tmp_path / "model.json").write_text(json.dumps(header))
    with pytest.raises(InputError, match="does not match its checksum"):
        structeg.load(tmp_path)


def test_loading_while_two_others_save(tmp_path):
    states = [ModelState({"number": n}, {"values": np.full(1000, n)}) for n in range(4)]
    storage.write(tmp_path, states[0])
    savers = [
        threading.Thread(target=lambda own=own: [storage.write(tmp_path, own[n % 2]) for n in range(100)])
        for own in (states[:2], states[2:])
    ]
    for saver in savers:
        saver.start()
    seen = set()
    while any(saver.is_alive() for saver in savers):
        state = storage.read(tmp_path)
        assert state.arrays["values"][0] == state.settings["number"]
        seen.add(state.settings["number"])
    assert len(seen) > 1
    assert len(storage.model_files(tmp_path)) == 2
    assert storage.read(tmp_path).settings["number"] in (1, 3)


def test_only_this_hosts_dead_writers_lose_their_partial_files(tmp_path):
    dead = 2**22 + 1
    ours = tmp_path / f".a.{files._host()}-{dead}-01234567.partial"
    kept = [tmp_path / f".a.0123456789ab-{dead}-01234567.partial", tmp_path / ".download.partial"]
    for path in (ours, *kept):
        path.touch()
    files.write(tmp_path / "a", "text", files.NEW)
    assert sorted(tmp_path.glob(".*.partial")) == sorted(kept)
