"""A network of one's own, from the data modules through either module to a saved model."""

import functools
import itertools
import json
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.testing import assert_close

import structeg
from structeg import InputError
from structeg.examples.hybrid import Hybrid
from structeg.examples.networks import Biaffine, BiLSTM, SpanScorer
from structeg.lightning import EGModule, GradientModule, ParsingDataModule, TaggingDataModule, WordEncoder
from structeg.nn import CRF
from structeg.structures.contract.conditioning import sharpened
from tests import toys
from tests.counting import counting, slow_copies, with_triton
from tests.kernels.test_triton import interpreted
from tests.lightning.test_hybrid import Sparse
from tests.toys import trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|exists and is not|in eval mode)")
ADAM = functools.partial(torch.optim.Adam, lr=0.03)
SENTENCE = ["Ada", "saw", "the", "dog", "."]


class Constituents(nn.Module):
    def __init__(self, num_labels: int, num_tags: int, size: int = 16):
        super().__init__()
        self.tags = nn.Embedding(num_tags, size, padding_idx=0)
        self.firsts, self.lasts = nn.Conv1d(size, size, 3, padding=1), nn.Conv1d(size, size, 3, padding=1)
        self.out = nn.Linear(size, num_labels)

    def forward(self, batch):
        tags = self.tags(batch["tags"]).mT
        spans = self.out((self.firsts(tags).mT[:, :, None] + self.lasts(tags).mT[:, None]).tanh())
        return structeg.SpanTree(spans, batch["lengths"], empty_label=0)


def nested_rows(count, seed=0):
    def as_text(words, tags):
        starts = np.cumsum([0, *(len(word) + 1 for word in words)]).tolist()
        kinds = {"B-PER": (1, "PER"), "B-THING": (2, "THING"), "I-THING": (1, "NOUN")}
        spans = [(t, t + kinds[tag][0], kinds[tag][1]) for t, tag in enumerate(tags) if tag != "O"]
        return {"text": " ".join(words), "spans": [[starts[a], starts[b] - 1, kind] for a, b, kind in spans]}

    return [as_text(*pair) for pair in toys.pairs(count, seed)]


def data_for(kind, folder, **options):
    if kind in ("tagger", "nested"):
        train, dev = (nested_rows(40), nested_rows(9, 1)) if kind == "nested" else (toys.pairs(40), toys.pairs(9, 1))
        return TaggingDataModule(train, dev, batch_size=8, nested=kind == "nested", **options), dev
    train, dev = toys.write(kind, folder, count=40), toys.write(kind, folder, "dev", 9, 1)
    return ParsingDataModule(train, dev, batch_size=8, **options), dev


NETWORKS = {
    "tagger": lambda data: BiLSTM(data.labels, data.num_words, data.num_characters, data.num_attributes, 16),
    "nested": lambda data: SpanScorer(data.num_labels, data.num_attributes, data.max_width, 16),
    "dependency": lambda data: Biaffine(data.num_labels, data.num_words, data.num_tags, 16),
    "parser": lambda data: Constituents(data.num_labels, data.num_tags),
}
WANTED = {
    "tagger": ["B-PER", "O", "B-THING", "I-THING", "O"],
    "nested": [(0, 1, "PER"), (2, 4, "THING"), (3, 4, "NOUN")],
    "dependency": [(2, "nsubj"), (0, "root"), (4, "det"), (2, "obj"), (2, "punct")],
    "parser": "( (S (NP (NNP Ada)) (VP (VBD saw) (NP (DT the) (NN dog))) (. .)))",
}


def model_of(module, kind):
    return module.tagger if kind in ("tagger", "nested") else module.parser


def test_words_and_characters_are_numbered_and_rare_ones_are_unknown(tmp_path):
    (tmp_path / "vectors.txt").write_text("cat 1 0\nzebra 0 2\n")
    rows = [(["the", "cat", "the"], ["O", "B-X", "O"]), (["qi", "the"], ["O", "O"])]
    data = TaggingDataModule(rows, [(["Zebra", "ox", "the"], ["O"] * 3)], word_vectors=tmp_path / "vectors.txt")
    batch = data.train_dataloader().dataset.__getitems__([0, 1])
    assert batch["words"].tolist() == [[2, 3, 2], [1, 2, 0]]
    assert batch["characters"][1].tolist() == [[1, 1, 0], [2, 3, 4], [0, 0, 0]]
    assert (data.num_words, data.num_characters, batch["lengths"].tolist()) == (5, 5, [3, 2])
    (dev,) = data.val_dataloader()
    assert data.vectors[dev["words"][0]].sign().tolist() == [[0, 1], [0, 0], [0, 0]]


def test_training_batches_have_like_lengths_and_every_sentence_once():
    rows = [(["a"] * (1 + n % 20), ["O"] * (n % 20) + ["B-X"]) for n in range(203)]
    loader = TaggingDataModule(rows, batch_size=10, num_workers=1).train_dataloader()
    first, second = ([batch["lengths"].tolist() for batch in loader] for _ in range(2))
    assert sorted(itertools.chain(*first)) == sorted(len(words) for words, _ in rows)
    assert max(max(lengths) - min(lengths) for lengths in first) <= 1
    assert first != second


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_data_module_can_go_to_a_spawned_process(kind, tmp_path):
    data, _ = data_for(kind, tmp_path)
    (wanted, *_), (found, *_) = (one.val_dataloader() for one in (data, pickle.loads(pickle.dumps(data))))
    assert_close(found, wanted)


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_trained_network_is_a_model_like_any_other(kind, tmp_path):
    data, dev = data_for(kind, tmp_path)
    torch.manual_seed(0)
    fitting = trainer(max_epochs=12)
    fitting.fit(module := GradientModule(NETWORKS[kind](data), ADAM), data)
    model = model_of(module, kind)
    assert model.predict([SENTENCE, [], SENTENCE[:2]])[0] == WANTED[kind]
    metric = "las" if kind == "dependency" else "f1"
    assert fitting.callback_metrics[f"val_{metric}"] == pytest.approx(model.evaluate(dev)[metric])
    (ranked,) = model.nbest([SENTENCE], 3)
    assert ranked[0][0] == WANTED[kind]
    assert 0.5 < ranked[0][1] <= sum(p for _, p in ranked) <= 1 + 1e-9
    alone, beside_a_longer = model.marginals([SENTENCE])[0], model.marginals([SENTENCE * 2, SENTENCE])[1]
    for a, b in zip(alone, beside_a_longer, strict=True) if isinstance(alone, list) else [(alone, beside_a_longer)]:
        assert {key: b.get(key, 0) for key in a} == pytest.approx(a, abs=1e-4)

    model.save(tmp_path / "model")
    fitting.save_checkpoint(tmp_path / "last.ckpt")
    scorer = functools.partial(type(module.scorer), size=16)
    for path in (tmp_path / "model", tmp_path / "last.ckpt"):
        assert structeg.load(path, scorer=scorer).nbest([SENTENCE], 3) == [ranked]
        with pytest.raises(InputError, match="needs your own code"):
            structeg.load(path)
    with pytest.raises(InputError, match=r"does not fit .* has shape"):
        structeg.load(tmp_path / "model", scorer=functools.partial(scorer, size=8))

    class Edited(type(module.scorer)):
        def forward(self, batch):
            return sharpened(super().forward(batch), 1.01)

    with pytest.raises(InputError, match="gives other scores"):
        structeg.load(tmp_path / "model", scorer=functools.partial(Edited, size=16))
    with pytest.raises(InputError, match="cannot be pickled"):
        pickle.dumps(model)
    if kind in ("tagger", "nested"):
        (entities,) = model.entities(["Ada saw the dog."], known=[[(0, 3, "THING")]])
        assert [entity[:2] for entity in entities[:2]] == [("Ada", "THING"), ("the dog", "THING")]
    else:
        assert "dog" in model.parse(["Ada saw the dog."])[0]
    if kind == "dependency":
        assert model.predict([SENTENCE], known=[[None, None, (2, "obj"), None, None]])[0][2] == (2, "obj")


INCOMPLETE = [
    {"tokens": ["Ada", "saw", "Mei"], "tags": ["B-PER", "?", "?"]},
    {"tokens": ["the", "dog"], "tags": [["O", "B-THING"], "I-THING"], "weight": 2},
    {"tokens": ["Mei", "fed"], "tags": ["B-PER", "O"]},
]


@interpreted
@pytest.mark.parametrize("kind", ["incomplete", "nested", "dependency", "parser"])
def test_a_training_step_never_waits_for_the_device(kind, tmp_path):
    data = TaggingDataModule(INCOMPLETE) if kind == "incomplete" else data_for(kind, tmp_path)[0]
    examples = data.train_dataloader().dataset
    batch = examples.__getitems__(examples.lengths.argsort()[: 3 if kind == "incomplete" else 1])
    rows, width = batch["mask"].shape
    makers = {
        "incomplete": lambda: structeg.LinearChain(scores(width), torch.zeros(2 * [data.num_labels]), batch["mask"]),
        "nested": lambda: structeg.NestedSpans(scores(width, data.max_width), batch["lengths"]),
        "dependency": lambda: structeg.DependencyTree(scores(width, width), batch["lengths"]),
        "parser": lambda: structeg.SpanTree(scores(width, width), batch["lengths"], empty_label=0),
    }

    def scores(*shape):
        return torch.zeros(rows, *shape, data.num_labels, requires_grad=True)

    module = GradientModule(nn.Module())
    module.scorer.forward = lambda _: makers[kind]()
    module.log = lambda *_, **__: None
    checked = mock.patch("structeg.structures.backends.self_check.PASSED", mock.MagicMock(__contains__=lambda *_: True))
    with with_triton(), slow_copies(), checked, counting() as counts:
        module.training_step(batch).backward()
    assert (counts.waits, counts.triton > 0) == (0, True), counts.names


@pytest.mark.parametrize("objective", ["log", "hinge"])
def test_the_loss_of_incomplete_labels_is_that_of_enumeration(objective):
    data = TaggingDataModule(INCOMPLETE)
    module = GradientModule(Sparse(data), objective=objective)
    module.log = lambda *_, **__: None
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    batch = data.train_dataloader().dataset.__getitems__([0, 1, 2])
    assert batch["labels"][0, 1:].tolist() == [-100, -100]
    total = 0.0
    for number, row in enumerate(INCOMPLETE):
        chain = module(data.train_dataloader().dataset.__getitems__([number]))
        paths = torch.tensor(list(itertools.product(range(data.num_labels), repeat=len(row["tags"]))))
        scores = chain.score(paths[:, None])[:, 0]
        allowed = [data.labels if tag == "?" else tag if isinstance(tag, list) else [tag] for tag in row["tags"]]
        if number == 1:
            allowed[0] = ["B-THING"]  # Only that one can come before I-THING.
        wrong = torch.tensor([sum(data.labels[k] not in ok for k, ok in zip(path, allowed)) for path in paths])
        if objective == "log":
            total += row.get("weight", 1) * (scores.logsumexp(0) - scores[wrong == 0].logsumexp(0))
        else:
            total += row.get("weight", 1) * ((scores + wrong).max() - scores[wrong == 0].max())
    assert_close(module.training_step(batch).float(), total / 3)


@pytest.mark.parametrize("route", ["auto", "general"])
def test_eg_on_incomplete_labels_is_the_built_in_tagger(route, train):
    rows = [*INCOMPLETE, *({"tokens": words, "tags": tags} for words, tags in toys.pairs(8))]
    data = TaggingDataModule(rows)
    trainer().fit(module := EGModule(Sparse(data), 1.0, "log", route=route), data)
    assert module.report.converged
    assert (module._run.shortcut is None) == (route == "general")
    assert module.report.primal == pytest.approx(
        train(rows, C=1.0, objective="log", tol=1e-3, route=route).report.primal, rel=3e-3
    )


@pytest.mark.parametrize("kind", ["nested", "dependency"])
@pytest.mark.parametrize("by_eg", [False, True])
def test_spans_and_trees_train_on_incomplete_labels(kind, by_eg, tmp_path):
    if kind == "nested":
        rows = nested_rows(30)
        for row in rows[::3]:
            row |= {"spans": [span for span in row["spans"] if span[2] == "PER"], "types": ["PER"]}
        data = TaggingDataModule(rows, batch_size=8, nested=True)
    else:
        (tmp_path / "a.conllu").write_text(toys.conllu(20) + toys.conllu(10, 1).replace("\t2\tnsubj", "\t_\t_"))
        data = ParsingDataModule(tmp_path / "a.conllu", batch_size=8)
    assert data.train_dataloader().dataset.gold.evidence
    torch.manual_seed(0)
    scorer = NETWORKS[kind](data)
    head = ["out"] if kind == "nested" else ["arc", "of_head", "of_dependent"]
    options = {"head": head, "optimizer": ADAM, "optimizer_epochs": 12}
    module = EGModule(scorer, 1.0, "log", 0.3, **options) if by_eg else GradientModule(scorer, ADAM)
    trainer(max_epochs=60 if by_eg else 12).fit(module, data)
    assert model_of(module, kind).predict([SENTENCE]) == [WANTED[kind]]


def test_a_linear_scorer_saves_as_a_built_in_model_that_needs_no_torch(tmp_path):
    data = TaggingDataModule(toys.pairs(20))
    trainer(max_epochs=3).fit(module := GradientModule(Sparse(data), ADAM), data)
    module.tagger.save(tmp_path / "model")
    code = f"import sys, structeg; print(structeg.load(sys.argv[1]).nbest([{SENTENCE}], 1)[0][0][1])"
    code += "; print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"], text=True).split()
    assert (float(printed[0]), printed[1]) == (
        pytest.approx(module.tagger.nbest([SENTENCE], 1)[0][0][1], 1e-4),
        "False",
    )


class Clamped(Hybrid):
    def forward(self, batch):
        emissions = self.dense(batch["vectors"]) + self.sparse(batch["attributes"])
        return self.crf(emissions.clamp(max=1e6), batch["mask"])


@pytest.mark.parametrize("kind", [Hybrid, Clamped])
def test_a_tuned_encoder_is_saved_and_only_a_linear_scorer_needs_no_class(kind, encoder, tmp_path):
    data = TaggingDataModule(toys.pairs(20), encoder=encoder, batch_size=8)
    scorer = kind(data.labels, data.num_attributes, data.vector_size)
    module = GradientModule(scorer, ADAM, backbone=WordEncoder(encoder), encoder_lr=1e-3)
    trainer(max_epochs=2).fit(module, data)
    before, after = (next(part.parameters()) for part in (WordEncoder(encoder), module.backbone))
    assert 0 < (after - before).abs().max() < 0.01
    module.tagger.save(tmp_path / "model")
    if kind is Clamped:
        with pytest.raises(InputError, match=r"give the class .*test_own\.Clamped"):
            structeg.load(tmp_path / "model")
    loaded = structeg.load(tmp_path / "model", scorer=kind)
    assert loaded.marginals([SENTENCE])[0] == [
        pytest.approx(row, abs=1e-4) for row in module.tagger.marginals([SENTENCE])[0]
    ]


def test_a_parser_gets_an_encoders_vector_for_each_word(encoder, tmp_path):
    data, _ = data_for("dependency", tmp_path, encoder=encoder)
    backbone = WordEncoder(encoder).eval()
    examples = data.train_dataloader().dataset
    batch = backbone(examples.__getitems__([0, 1]))
    wanted = backbone.encoder.vectors([examples.sentences[0][0], examples.sentences[1][0]])
    assert_close(batch["vectors"][batch["mask"]], torch.from_numpy(wanted), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "flags", [{"strategy": "ddp_fork", "devices": 2}, {"precision": "bf16-mixed", "gradient_clip_val": 1.0}], ids=str
)
def test_the_trainers_flags_apply_and_spared_sentences_calibrate(flags, tmp_path, caplog):
    data = TaggingDataModule(toys.pairs(40), batch_size=4)
    module = GradientModule(Sparse(data), ADAM, objective="hinge")
    fitting = trainer(max_epochs=2, accumulate_grad_batches=2, default_root_dir=tmp_path, **flags)
    fitting.fit(module, data)
    assert module.tagger.predict([SENTENCE]) == [WANTED["tagger"]]
    assert module.tagger._model.sharpness > 1.5
    assert module.tagger.entities([SENTENCE])[0][0].confidence > 0.9
    assert "calibration" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_module_or_scorer_trains_and_saves(whole, tmp_path):
    data, _ = data_for("tagger", tmp_path)
    compiled = functools.partial(torch.compile, backend="aot_eager")
    scorer = Untyped(data.labels, data.num_words)
    module = GradientModule(scorer if whole else compiled(scorer), ADAM)
    trainer(max_epochs=8).fit(compiled(module) if whole else module, data)
    module.tagger.save(tmp_path / "model")
    assert structeg.load(tmp_path / "model", scorer=Untyped).predict([SENTENCE]) == [WANTED["tagger"]]


def test_early_stopping_keeps_a_trained_network_and_is_named(tmp_path):
    data, _ = data_for("tagger", tmp_path)
    torch.manual_seed(0)
    options = {"head": ["dense", "sparse", "crf"], "optimizer": ADAM, "optimizer_epochs": 50}
    module = EGModule(NETWORKS["tagger"](data), **options)
    best = ModelCheckpoint(tmp_path, monitor="val_f1", mode="max")
    callbacks = [EarlyStopping("val_f1", patience=1, mode="max"), best]
    with pytest.warns(RuntimeWarning, match="EarlyStopping stopped training"):
        trainer(callbacks=callbacks, enable_checkpointing=True).fit(module, data)
    kept = structeg.load(best.best_model_path, scorer=functools.partial(BiLSTM, size=16))
    assert kept.predict([SENTENCE]) == [WANTED["tagger"]]


@pytest.mark.parametrize(("C", "keeps_eg"), [(1.0, True), (1e-6, False)])
def test_eg_last_ends_no_worse_on_dev_data_than_the_optimizer_alone(C, keeps_eg, tmp_path):
    data, dev = data_for("tagger", tmp_path)

    def make():
        head = ["dense", "sparse", "crf"]
        return EGModule(NETWORKS["tagger"](data), C, "log", 0.05, head=head, optimizer=ADAM, optimizer_epochs=4)

    fitting = trainer(enable_checkpointing=True, default_root_dir=tmp_path)
    fitting.fit(module := make(), data)
    trainer().fit(resumed := make(), data, ckpt_path=fitting.checkpoint_callback.best_model_path)
    for trained in (module, resumed):
        assert (trained.report is not None) == keeps_eg
        assert trained.tagger.evaluate(dev)["f1"] == fitting.callback_metrics["val_f1"] == 1


def test_a_signal_is_refused_by_that_name():
    with pytest.raises(InputError, match="holds a signal"):
        TaggingDataModule([(np.zeros((4, 2)), ["a", "a", "b", "b"])])


@pytest.mark.parametrize(("returns_chain", "message"), [(True, r'must give batch\["mask"\]'), (False, "got Tensor")])
def test_a_scorer_that_forgets_the_mask_or_the_crf_is_told(returns_chain, message, tmp_path):
    data, _ = data_for("tagger", tmp_path)
    scorer = Sparse(data)
    last = scorer.crf if returns_chain else torch.clone
    scorer.forward = lambda batch: last(scorer.linear(batch["attributes"]))
    with pytest.raises(InputError, match=message):
        trainer().fit(GradientModule(scorer), data)


class Untyped(nn.Module):
    def __init__(self, labels, num_words, size=4):
        super().__init__()
        self.words = nn.Embedding(num_words, size)
        self.out = nn.Linear(size, len(labels))
        self.crf = CRF(len(labels), labels=labels)

    def forward(self, batch):
        return self.crf(self.out(nn.functional.dropout(self.words(batch["words"]), 0.1, self.training)), batch["mask"])


@pytest.mark.parametrize("odd", ["random", "bfloat16", "short"])
def test_a_network_opens_though_its_scores_vary_and_names_a_sentence_on_which_it_fails(odd, tmp_path):
    class Odd(Untyped):
        def forward(self, batch):
            if odd == "short" and batch["mask"].shape[1] != 5:
                raise IndexError
            vectors = nn.functional.dropout(self.words(batch["words"]), 0.5, odd == "random")
            return self.crf(self.out(vectors), batch["mask"])

    data = TaggingDataModule(
        *[[(SENTENCE, WANTED["tagger"]), (SENTENCE[::-1], ["O"] * 5)] * 2 + [([*"aabbc"], ["O"] * 5)]] * 2
    )
    trainer(max_epochs=1).fit(module := GradientModule(Odd(data.labels, data.num_words)), data)
    (module.bfloat16() if odd == "bfloat16" else module).tagger.save(tmp_path / "model")
    model = structeg.load(tmp_path / "model", scorer=Odd)
    assert len(model.predict([SENTENCE])[0]) == 5
    if odd == "short":
        with pytest.raises(IndexError, match="longest sentence has 10 tokens"):
            model.predict([SENTENCE * 2])


def test_the_command_leaves_a_run_with_the_best_epochs_model(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    train, dev = toys.write("tagger", tmp_path), toys.write("tagger", tmp_path, "dev", 9, 1)
    config = {
        "model": {
            "class_path": "structeg.lightning.EGModule",
            "init_args": {"scorer": {"class_path": "mine.Untyped", "init_args": {"size": 7}}},
        },
        "data": {
            "class_path": "structeg.lightning.TaggingDataModule",
            "init_args": {"train": train, "val": dev, "batch_size": 8},
        },
        "optimizer": {"class_path": "Adam", "init_args": {"lr": 0.3}},
        "trainer": {"default_root_dir": str(run := tmp_path / "run")},
    }
    (tmp_path / "own.yaml").write_text(json.dumps(config))
    cli("fit", "--config", tmp_path / "own.yaml", "--trainer.max_epochs", 2)
    cli("fit", "--config", run / "config.yaml", "--trainer.max_epochs", 6, "--ckpt_path", "last")
    passes = json.loads((run / "history.json").read_text())["passes"]
    assert [row["passes"] for row in passes] == [1, 2, 3, 4, 5, 6]
    scores = json.loads(cli("evaluate", run / "model", dev, "--json", "--scorer", "mine.Untyped").out)
    assert scores["f1"] == pytest.approx(max(row["dev"] for row in passes))
    (tmp_path / "new.txt").write_text("Ada saw the dog.")
    labelled = cli("label", run / "model", tmp_path / "new.txt", "--format", "raw", "--scorer", "mine.Untyped").out
    assert [entity["text"] for entity in json.loads(labelled)["entities"]] == ["Ada", "the dog"]
    new = "--data.predict", tmp_path / "new.txt", "--data.format", "raw"
    assert cli("predict", "--config", run / "config.yaml", *new).out == labelled
    assert "--scorer" in cli("label", run / "model", tmp_path / "new.txt", status=1).err
    assert "PYTHONPATH" in cli("label", run / "model", tmp_path / "new.txt", "--scorer", "yours.Net", status=1).err
    assert structeg.load(run / "model", scorer="mine.Untyped").evaluate(dev)["f1"] == scores["f1"]
    cli("compile", run / "model", "--scorer", "mine.Untyped")
    assert "go unused" in cli("fit", "--config", tmp_path / "own.yaml", "--data.word_vectors", dev, status=1).err

    changed = "--config", run / "config.yaml", "--ckpt_path", "last", "--model.optimizer.lr", 0.1
    assert "a resume keeps those" in cli("fit", *changed, status=1).err
    whole = tmp_path / "whole"
    cli("fit", "--config", tmp_path / "own.yaml", "--trainer.max_epochs", 6, "--trainer.default_root_dir", whole)
    assert json.loads((whole / "history.json").read_text())["passes"][-1]["primal"] == passes[-1]["primal"]

    header = (run / "model/model.json").read_bytes()
    cli("fit", "--config", tmp_path / "own.yaml", "--trainer.max_epochs", 1)
    assert (run / "previous/model/model.json").read_bytes() == header


def test_the_option_optimizer_trains_a_module_on_any_data(cli, tmp_path):
    printed = cli("fit", "--config", "own_module", "--optimizer", "AdamW", "--trainer.default_root_dir", tmp_path).out
    assert "pass 10: " in printed
    assert "train_loss" in printed


def classifier(folder, encoder, tags):
    """Save a token classifier with random weights."""
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    network = AutoModelForTokenClassification.from_pretrained(encoder, id2label=dict(enumerate(tags)))
    nn.init.normal_(network.classifier.weight, generator=torch.Generator().manual_seed(0))
    network.save_pretrained(folder)
    AutoTokenizer.from_pretrained(encoder).save_pretrained(folder)
    return network.eval(), AutoTokenizer.from_pretrained(folder)


def test_a_token_classifier_gives_its_best_legal_sequence(encoder, tmp_path):
    tags = ["I-X", "O", "B-X"]
    network, tokenizer = classifier(tmp_path / "hf", encoder, tags)
    words = ["the", "ox", "near", "a"]
    encoded = tokenizer([words], is_split_into_words=True, return_tensors="pt")
    logits = network(**encoded).logits[0, [encoded.word_ids().index(t) for t in range(4)]].double()
    paths = [path for path in itertools.product(range(3), repeat=4) if (1, 0) not in itertools.pairwise((1, *path))]
    chances = torch.stack([logits[range(4), path].sum() for path in paths]).softmax(0)
    model = structeg.from_transformers(tmp_path / "hf", scheme="IOB2")
    model.save(tmp_path / "model")
    for opened in (model, structeg.load(tmp_path / "model")):
        ((best, chance),) = opened.nbest([words], 1)[0]
        assert (best, chance) == ([tags[k] for k in paths[chances.argmax()]], pytest.approx(chances.max().item(), 1e-4))
    twice = chances * torch.tensor([path.count(2) == 2 for path in paths])
    ((best, chance),) = model.nbest([words], 1, rules={"X": {"at_least": 2, "at_most": 2}})[0]
    assert (best, chance) == (
        [tags[k] for k in paths[twice.argmax()]],
        pytest.approx((twice.max() / twice.sum()).item(), 1e-4),
    )
    assert len(model.predict([words * 30])[0]) == 120  # That is past its window.
    assert structeg.from_transformers(tmp_path / "hf", scheme="IOB1").labels == ["I-X", "O"]
    with pytest.raises(InputError, match="no fine-tuned token classifier"):
        structeg.from_transformers(encoder)


def test_a_teachers_probabilities_train_beside_a_file(train, cli, tmp_path):
    path = toys.write("tagger", tmp_path, count=6)
    sentences = [words for words, _ in toys.pairs(6, 1)]
    soft = list(zip(sentences, train(toys.pairs(30)).marginals(sentences)))
    mixed = train([path, soft], objective="log")
    assert mixed.report.primal == pytest.approx(train([*toys.pairs(6), *soft], objective="log").report.primal, rel=1e-2)

    (tmp_path / "iob1.txt").write_text(toys.columns(9, 1).replace("B-", "I-"))
    cli(
        "fit",
        "--data.train",
        json.dumps([path, str(tmp_path / "iob1.txt")]),
        "--trainer.default_root_dir",
        tmp_path / "run",
    )
    assert structeg.load(tmp_path / "run/model").report == train([*toys.pairs(6), *toys.pairs(9, 1)]).report
    with pytest.raises(InputError, match="do not have the same inputs"):
        train([path, [([{"a": 1}], ["O"])]])


class WithOptionalWords(nn.Module):
    def __init__(self, labels, num_attributes, num_words):
        super().__init__()
        self.sparse = structeg.nn.SparseLinear(num_attributes, len(labels))
        self.words = nn.Embedding(num_words, len(labels))
        self.crf = CRF(len(labels), labels=labels)

    def forward(self, batch):
        scores = self.sparse(batch["attributes"])
        return self.crf(scores + self.words(batch["words"]) if "words" in batch else scores, batch["mask"])


def test_a_scorer_that_asks_for_a_key_is_not_saved_as_a_linear_one(tmp_path):
    data = TaggingDataModule(toys.pairs(20))
    module = GradientModule(WithOptionalWords(data.labels, data.num_attributes, data.num_words))
    trainer(max_epochs=1).fit(module, data)
    module.tagger.save(tmp_path)
    with pytest.raises(InputError, match="needs your own code"):
        structeg.load(tmp_path)
    assert structeg.load(tmp_path, scorer=WithOptionalWords).marginals([SENTENCE]) == module.tagger.marginals(
        [SENTENCE]
    )


class Blindfolded(GradientModule):
    def forward(self, batch):
        return self.scorer(batch | {"words": batch["words"].clamp(max=1)})


def test_a_module_with_its_own_forward_leaves_checkpoints_that_load_refuses(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    config = {
        "model": {"class_path": "mine.Blindfolded", "init_args": {"scorer": {"class_path": "mine.Untyped"}}},
        "data": {"class_path": "structeg.lightning.TaggingDataModule", "init_args": {"train": "sample:dev"}},
        "trainer": {"default_root_dir": str(run := tmp_path / "run"), "max_epochs": 2},
    }
    (tmp_path / "own.yaml").write_text(json.dumps(config))
    assert "saves checkpoints and no model" in cli("fit", "--config", tmp_path / "own.yaml").err
    (checkpoint,) = run.rglob("*.ckpt")
    with pytest.raises(InputError, match="forward of its own"):
        structeg.load(checkpoint, scorer=Untyped)


def test_a_pass_of_several_sweeps_fits_the_trainers_epoch():
    data = TaggingDataModule("sample:train")
    module = EGModule(Sparse(data), tol=1e-4)
    with pytest.warns(RuntimeWarning, match="not converged"):
        (fitter := trainer(max_epochs=6)).fit(module, data)
    loads = module._loader.loads
    assert len(loads) == fitter.num_training_batches
    assert sum(len(load.step) for load in loads) == 3 * len(module._run.training_set)


@pytest.mark.parametrize("are_weights", [False, True])
def test_a_scorer_gets_its_pretrained_vectors_again_even_under_autocast(are_weights, tmp_path):
    class Pretrained(Untyped):
        def __init__(self, labels, num_words, vectors):
            super().__init__(labels, num_words)
            self.register_buffer("table", vectors, persistent=are_weights)
            self.scale = float(vectors.std())

        def forward(self, batch):
            vectors = self.words(batch["words"]) + self.scale * self.table[batch["words"]].repeat(1, 1, 2)
            return self.crf(self.out(vectors), batch["mask"])

    (tmp_path / "vectors.txt").write_text("dog 1 0\nAda 0 2\n")
    data, _ = data_for("tagger", tmp_path, word_vectors=tmp_path / "vectors.txt")
    fitting = trainer(max_epochs=1)
    fitting.fit(module := GradientModule(Pretrained(data.labels, data.num_words, data.vectors)), data)
    with torch.autocast("cpu", torch.bfloat16):
        module.tagger.save(tmp_path / "model")
    assert structeg.load(tmp_path / "model", scorer=Pretrained).nbest([SENTENCE], 2) == module.tagger.nbest(
        [SENTENCE], 2
    )
    if not are_weights:
        fitting.save_checkpoint(tmp_path / "last.ckpt")
        with pytest.raises(InputError, match="lacks the word vectors"):
            structeg.load(tmp_path / "last.ckpt", scorer=Pretrained)
