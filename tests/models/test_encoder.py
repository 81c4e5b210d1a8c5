import json
import shutil
import sys
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import structeg
from structeg import InputError
from structeg.io.sentences import linked
from structeg.models.encoder import Encoder
from structeg.models.options import ModelOptions
from structeg.models.predictor import open_model
from structeg.models.reading import DataReader
from structeg.training.options import RunOptions
from structeg.training.start import start_run
from tests import families, toys


def test_a_words_vector_is_its_first_subwords(encoder):
    from transformers import AutoModel, AutoTokenizer

    words = ["Ada", "near", "the", "hill"]
    batch = AutoTokenizer.from_pretrained(encoder)([words], is_split_into_words=True, return_tensors="pt")
    wanted = AutoModel.from_pretrained(encoder)(**batch).last_hidden_state[structeg.nn.word_mask([batch.word_ids()])]
    assert Encoder.load(encoder).vectors([["a"], words, []])[1:] == pytest.approx(wanted.detach().numpy(), abs=1e-5)


def test_no_word_is_lost_to_a_window_or_to_the_tokenizer(encoder):
    model, words = Encoder.load(encoder), ["a", "\u200b", "[SEP]", "x" * 40, "", *"bcdefghij" * 9]
    windows = list(model._windows([words]))
    assert sorted(word for window in windows for word in window.slots) == list(range(len(words)))
    assert max(len(window.ids) for window in windows) == 16
    assert all(window.ids.count(3) == 1 for window in windows)
    firsts = {word: window.ids[place] for window in windows for word, place in zip(window.slots, window.places)}
    assert [model.subwords.tokenizer.id_to_token(firsts[n]) for n in range(5, len(words))] == words[5:]
    assert np.abs(model.vectors([words])).sum(1).min() > 0


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("tagger", "frozen"),
        ("tagger", "hybrid"),
        ("parser", "parser"),
        pytest.param("dependency", "dependency_encoder", marks=pytest.mark.slow),
    ],
)
def test_a_frozen_encoder_is_cached_certified_and_saved_with_the_model(kind, config, encoder, fit, cli, tmp_path):
    shutil.copytree(encoder, tmp_path / "encoder")
    train, primals = toys.write(kind, tmp_path), []
    for route in ("fused", "general")[: 1 + (kind != "parser")]:
        fit(tmp_path, train, "--config", config, "--model.encoder", tmp_path / "encoder", "--model.route", route)
        report, (cache,) = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "vectors").iterdir()
        assert report["converged"]
        primals.append((report["primal"], cache.stat().st_mtime_ns))
    assert primals[-1] == (pytest.approx(primals[0][0], rel=1e-2), primals[0][1])
    shutil.rmtree(tmp_path / "encoder")
    scores = json.loads(cli("evaluate", tmp_path / "model", train, "--json").out)
    assert scores["uas" if kind == "dependency" else "accuracy"] > 0.7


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


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_gives_the_vectors_of_running_text(family, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name, (_, kind, window) = families.save(family, tmp_path), families.FAMILIES[family]
    model = Encoder.load(name, last_subword=True).adapt([-1])
    assert model.frame.size == window
    words = ["Omar", "fed", "the", "bird"]
    batch = AutoTokenizer.from_pretrained(name)(" " * (kind == "bytes") + " ".join(words), return_tensors="pt")
    network = AutoModel.from_pretrained(name)
    states = (network.get_encoder() if family == "t5" else network)(**batch)[0][0].detach()
    edges = [batch.word_to_tokens(n) for n in range(4)]
    wanted = torch.stack([torch.cat([states[edge.start], states[edge.end - 1]]) for edge in edges]).numpy()
    long = words * 150
    assert model.vectors([words, long])[:4] == pytest.approx(wanted, abs=1e-4)
    assert Encoder.restore(model.state()).vectors([long]) == pytest.approx(model.vectors([long]), abs=1e-4)


def test_layers_on_another_scale_are_left_out_and_no_dimension_rules(tmp_path):
    model = Encoder.load(families.save("modernbert", tmp_path))
    with torch.no_grad():
        model.network.embeddings.norm.weight.mul_(300)
        model.network.final_norm.weight[0] = 10
    assert model.adapt().layers == [2]
    variances = model.training_vectors([words for words, _ in toys.pairs()]).var(0)
    assert variances.sum() == pytest.approx(64, rel=0.01)
    assert variances.max() < 2.1 * np.median(variances)


def test_a_sentence_in_a_document_has_that_texts_vectors(encoder):
    model = Encoder.load(encoder)
    sentences = [words for words, _ in toys.pairs(4)]
    together = [columns[0] for columns in linked([[words] for words in sentences])]
    wanted = model.vectors([[word for words in sentences for word in words]])
    assert model.vectors(together) == pytest.approx(wanted, abs=1e-5)
    assert model.vectors(together[-1:]) == pytest.approx(wanted[-len(sentences[-1]) :], abs=1e-5)


@pytest.mark.slow
def test_vectors_in_16_bits_have_the_optimum_of_those_in_32(encoder, tmp_path, monkeypatch):
    options = {"encoder": encoder, "objective": "log", "tol": 1e-4, "enable_progress_bar": False, "task": "dependency"}
    train = toys.write("dependency", tmp_path)
    wide = structeg.fit(train, **options).report.primal
    monkeypatch.setattr("structeg.models.encoder.words.MANY_INPUTS", 1)
    for route in ("fused", "general"):
        narrow = structeg.fit(train, route=route, vector_cache=tmp_path / "vectors", **options).report.primal
        assert narrow == pytest.approx(wide, rel=2e-4)
    (cache,) = (tmp_path / "vectors").iterdir()
    assert cache.stat().st_size == 2 * 16 * sum(len(words) for words, _ in toys.pairs()) + 4  # and a checksum


@pytest.mark.parametrize("place", [0, 1000, -1])
def test_a_damaged_cache_of_vectors_is_computed_again(place, encoder, train, tmp_path):
    options = {"encoder": encoder, "vector_cache": tmp_path, "features": "none", "objective": "log"}
    report = train(toys.pairs(8), **options).report
    (cache,) = tmp_path.iterdir()
    whole, written_at = cache.read_bytes(), cache.stat().st_mtime_ns
    assert (train(toys.pairs(8), **options).report, cache.stat().st_mtime_ns) == (report, written_at)
    damaged = bytearray(whole)
    damaged[place] ^= 0x55
    cache.write_bytes(damaged)
    assert train(toys.pairs(8), **options).report == report
    assert cache.read_bytes() == whole


def test_an_encoder_that_cannot_serve_gets_one_line(encoder, fit, tmp_path):
    from transformers import ByT5Tokenizer

    def error(name, *options):
        train = toys.write("tagger", tmp_path)
        return fit(tmp_path / "run", train, "--model.encoder", name, *options, status=1).err.strip()

    assert "no layer 7" in error(encoder, "--model.encoder_layers", "[7]")
    shutil.copytree(encoder, bare := tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "without a tokenizer" in error(bare)
    ByT5Tokenizer().save_pretrained(bare)
    assert "no fast tokenizer" in error(bare)
    assert "\n" not in error(tmp_path / "absent")


def test_a_config_cannot_name_code_on_the_hub(encoder, tmp_path):
    shutil.copytree(encoder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"attn_implementation": "nobody/kernel", "auto_map": {"AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    network = Encoder.load(str(tmp_path)).network
    assert (network.config._attn_implementation, network.use_kernels) == ("sdpa", False)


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


def test_only_many_words_are_served_in_bfloat16_and_only_where_that_is_allowed(encoder, train, tmp_path, monkeypatch):
    train(toys.pairs(), encoder=encoder).save(tmp_path / "model")
    few, many = [["Ada", "sings"]], [["Ada", "sings"]] * 1000

    def vectors(sentences, precision):
        return structeg.load(tmp_path / "model", precision=precision)._model.encoder.vectors(sentences)[:2]

    exact, rounded = vectors(few, "32-true"), vectors(few, "bf16-mixed")
    assert 1e-5 < np.abs(exact - rounded).max() < 0.2 * np.abs(exact).max()
    for is_faster, sentences, precision in product((False, True), (few, many), ("auto", "32-true")):
        monkeypatch.setattr("structeg.models.encoder.words.has_bfloat16", lambda is_faster=is_faster: is_faster)
        is_rounded = np.abs(vectors(sentences, precision) - exact).max() > 1e-5
        assert is_rounded == (is_faster and sentences is many and precision == "auto")
    with pytest.raises(InputError, match="precision must be one of"):
        vectors(few, "fp8")
