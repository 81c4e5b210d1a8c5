import json
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import structeg
from structeg import InputError
from structeg.models.encoder import Encoder
from structeg.models.loading import open_model
from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.training.options import RunOptions
from structeg.training.start import start_run
from tests import toys


def test_a_words_vector_is_its_first_subwords(encoder):
    from transformers import AutoModel, AutoTokenizer

    words = ["Ada", "near", "the", "hill"]
    batch = AutoTokenizer.from_pretrained(encoder)([words], is_split_into_words=True, return_tensors="pt")
    wanted = AutoModel.from_pretrained(encoder)(**batch).last_hidden_state[structeg.nn.word_mask([batch.word_ids()])]
    assert Encoder.load(encoder).vectors([["a"], words, []])[1:] == pytest.approx(wanted.detach().numpy(), abs=1e-5)


def test_no_word_is_lost_to_a_window_or_to_the_tokenizer(encoder):
    model, words = Encoder.load(encoder), ["a", "\u200b", "[SEP]", "x" * 40, "", *"bcdefghij" * 9]
    windows = list(model._windows([words]))
    assert sorted(word for window in windows for word in window.words) == list(range(len(words)))
    assert max(len(window.ids) for window in windows) == 16
    assert all(window.ids.count(3) == 1 for window in windows)
    firsts = {word: window.ids[place] for window in windows for word, place in zip(window.words, window.places)}
    assert [model.tokenizer.id_to_token(firsts[n]) for n in range(5, len(words))] == words[5:]
    assert np.abs(model.vectors([words])).sum(1).min() > 0


@pytest.mark.parametrize(("kind", "config"), [("tagger", "frozen"), ("tagger", "hybrid"), ("parser", "parser")])
def test_a_frozen_encoder_is_cached_certified_and_saved_with_the_model(kind, config, encoder, fit, cli, tmp_path):
    shutil.copytree(encoder, tmp_path / "encoder")
    train, primals = toys.write(kind, tmp_path), []
    for route in ("fused", "general")[: 1 + (kind == "tagger")]:
        fit(tmp_path, train, "--config", config, "--model.encoder", tmp_path / "encoder", "--model.route", route)
        report, (cache,) = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "vectors").iterdir()
        assert report["converged"]
        primals.append((report["primal"], cache.stat().st_mtime_ns))
    assert primals[-1] == (pytest.approx(primals[0][0], rel=1e-2), primals[0][1])
    shutil.rmtree(tmp_path / "encoder")
    assert json.loads(cli("evaluate", tmp_path / "model", train, "--json").out)["accuracy"] > 0.7


@pytest.mark.parametrize(
    "head", [[], ["--optimizer", "Adam", "--optimizer.lr", 0.05], ["--trainer.precision", "bf16-mixed"]], ids=str
)
def test_fine_tuning_moves_the_encoder_and_lowers_the_objective(head, encoder, fit, tmp_path):
    train, primals = toys.write("tagger", tmp_path), []
    for epochs in (0, 4):
        options = (
            "--model.encoder",
            encoder,
            "--model.finetune_epochs",
            epochs,
            "--model.encoder_lr",
            0.01,
            "--data.batch_size",
            8,
        )
        log = fit(tmp_path, train, "--config", "finetune", *options, *head).err
        primals.append(json.loads((tmp_path / "report.json").read_text())["primal"])
    assert primals[1] < 0.8 * primals[0]
    assert ("covers the head, given the encoder" in log) == ("--optimizer" not in head)
    name = "embeddings.word_embeddings.weight"
    assert not torch.equal(
        open_model(tmp_path / "model").encoder.network.state_dict()[name],
        load_file(f"{encoder}/model.safetensors")[name],
    )


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'structeg\[transformers\]'"):
        Encoder.load("any")


@pytest.mark.pretrained
def test_a_real_encoder(fit, cli, tmp_path):
    fit(tmp_path, "sample:train", "--config", "frozen", "--model.encoder", "sentence-transformers/all-MiniLM-L6-v2")
    assert json.loads(cli("evaluate", tmp_path / "model", "sample:test", "--json").out)["f1"] > 0.7


def _fine_tune(rank, folder, encoder, train):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    options = ModelOptions(encoder=str(encoder), finetune_epochs=1, encoder_lr=0.01)
    run = start_run(options, RunOptions().on(torch.device("cpu"), dist.group.WORLD), DataReader(), train, None)
    matrix, sentences = run.training_set.scorer.matrix, run.training_set.sentences
    before = matrix.dense.copy()
    run.train(200)
    own = np.arange(len(sentences)).repeat(np.diff(matrix.items[0])) % 2 == rank
    now = run.model.encoder.vectors([sentence.inputs[0] for sentence in sentences])
    assert run.done
    assert matrix.dense[own] == pytest.approx(now[own], abs=1e-4)
    assert np.array_equal(matrix.dense[~own], before[~own])
    np.save(folder / f"{rank}.npy", now - before)
    dist.destroy_process_group()


def test_each_process_encodes_its_own_sentences_again(encoder, tmp_path):
    arguments = tmp_path, encoder, toys.write("tagger", tmp_path)
    torch.multiprocessing.start_processes(_fine_tune, arguments, 2, start_method="fork")
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in range(2))
    assert np.abs(first).max() > 0.01
    assert np.array_equal(first, second)


def test_a_device_without_float64_serves_the_encoder_alone(monkeypatch):
    monkeypatch.setattr("structeg.training.options.widest", lambda device: torch.float32)
    options = RunOptions().on(torch.device("mps"))
    assert (options.encoder_device.type, options.ranks.device.type) == ("mps", "cpu")
