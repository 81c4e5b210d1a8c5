import itertools
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

import structeg
from structeg import InputError
from structeg.hf import CRFForTokenClassification
from tests import families, toys
from tests.counting import counting, slow_copies

NAMES = ["O", "B-PER", "I-PER", "B-THING", "I-THING"]
LABELS = dict(enumerate(NAMES))
WORDS = ["Omar", "fed", "the", "bird", "."]


def randomised(name, **options):
    model = CRFForTokenClassification.from_pretrained(name, id2label=LABELS, **options)
    for parameter in [*model.crf.parameters(), *model.classifier.parameters()]:
        torch.nn.init.normal_(parameter)
    return model


def encoded(tokenizer, pairs):
    batch = tokenizer([words for words, _ in pairs], is_split_into_words=True, padding=True, return_tensors="pt")
    word_ids = [batch.word_ids(row) for row in range(len(pairs))]
    return {**batch, "labels": structeg.nn.align_labels(word_ids, [list(map(NAMES.index, tags)) for _, tags in pairs])}


def enumerated(model, emissions):
    """Every legal path's probability, by the definition."""
    crf, scores = model.crf, {}
    for path in itertools.product(range(5), repeat=len(emissions)):
        if all(b not in (2, 4) or a in (b - 1, b) for a, b in itertools.pairwise((0, *path))):
            moves = sum(crf.transitions[a, b] for a, b in itertools.pairwise(path))
            ends = crf.start_transitions[path[0]] + crf.end_transitions[path[-1]]
            scores[path] = float(emissions[range(len(path)), path].sum() + moves + ends)
    return dict(zip(scores, torch.tensor(list(scores.values())).softmax(0).tolist()))


@pytest.mark.parametrize("family", families.FAMILIES)
@torch.no_grad()
def test_a_saved_model_gives_the_pipeline_its_best_path_and_marginals(family, tmp_path):
    model = randomised(families.save(family, tmp_path / "encoder"))
    model.save_pretrained(tmp_path / "saved")
    text = " ".join(WORDS[:-1]) + "."
    batch = AutoTokenizer.from_pretrained(tmp_path / "encoder")(text, return_tensors="pt")
    firsts = [batch.char_to_token(text.index(word)) for word in WORDS]
    firsts = [t - (batch.tokens()[t - 1] in "▁Ġ") for t in firsts]
    network = model.encoder.get_encoder() if family == "t5" else model.encoder
    chances = enumerated(model, model.classifier(network(**batch)[0][0, firsts]))
    best = max(chances, key=chances.get)
    marginals = [sum(p for path, p in chances.items() if path[t] == best[t]) for t in range(5)]
    loaded = AutoModelForTokenClassification.from_pretrained(tmp_path / "saved")
    assert tuple(loaded(**batch).logits[0, firsts].argmax(1).tolist()) == best
    rows = pipeline("token-classification", str(tmp_path / "saved"))(text, ignore_labels=[])
    rows = [row for row in rows if row["index"] in firsts]
    assert [row["entity"] for row in rows] == [NAMES[label] for label in best]
    assert [row["score"] for row in rows] == pytest.approx(marginals, abs=1e-4)


@pytest.mark.parametrize("objective", ["log", "hinge", "softmax_margin", "partial"])
def test_the_trainer_fits_it(objective, encoder, tmp_path):
    options = {"id2label": LABELS, "objective": objective.replace("partial", "log"), "hidden_dropout_prob": 0.0}
    model = CRFForTokenClassification.from_pretrained(encoder, **options)
    batch = encoded(AutoTokenizer.from_pretrained(encoder), toys.pairs(16))
    gold = batch["labels"]
    if objective == "partial":
        batch["labels"] = gold.masked_fill((gold >= 0) & (torch.rand(gold.shape) < 0.4), -1)
    quiet = {"disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=40, learning_rate=0.03, **quiet)
    trainer = transformers.Trainer(model, arguments, train_dataset=torch.utils.data.StackDataset(**batch))
    trainer.train()
    predicted = torch.from_numpy(trainer.predict(trainer.train_dataset).predictions).argmax(2)
    assert (predicted == gold)[gold >= 0].float().mean() > 0.9
    trainer.save_model(tmp_path / "saved")
    loaded = CRFForTokenClassification.from_pretrained(tmp_path / "saved", dtype=torch.bfloat16)
    assert torch.equal(loaded.crf.transitions, model.crf.transitions)
    assert loaded.config.objective == options["objective"]


@torch.no_grad()
def test_the_loss_of_partial_labels_is_that_of_all_their_completions(encoder):
    model = randomised(encoder)
    batch = encoded(model.tokenizer, [(["a", "the", "b"], ["B-PER", "O", "O"])])
    batch["labels"][0, 2] = -1
    chances = enumerated(model, model.classifier(model.encoder(batch["input_ids"])[0][0, 1:4]))
    wanted = sum(p for path, p in chances.items() if path[::2] == (1, 0))
    assert (-3 * model(**batch).loss).exp() == pytest.approx(wanted, rel=1e-3)
    batch["labels"][0, 1:4] = torch.tensor([-1, 0, 2])
    with pytest.raises(InputError, match=r"no legal sequence .* row 0"):
        model(**batch)
    model.config.objective = "hinge"
    with pytest.raises(InputError, match="need the objective log"):
        model(**batch)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@torch.no_grad()
def test_a_softmax_checkpoint_keeps_its_classifier(family, tmp_path):
    name = families.save(family, tmp_path / "softmax", AutoModelForTokenClassification, id2label=LABELS)
    batch = AutoTokenizer.from_pretrained(name)("Mei saw the dog", return_tensors="pt")
    logits = AutoModelForTokenClassification.from_pretrained(name)(**batch).logits
    CRFForTokenClassification.from_pretrained(name).save_pretrained(tmp_path / "saved")
    chain = CRFForTokenClassification.from_pretrained(tmp_path / "saved").chain(**batch)
    torch.testing.assert_close(chain.potentials.emissions, logits)
    assert chain.count() < 5 ** chain.mask.sum()
    reordered = CRFForTokenClassification.from_pretrained(name, id2label=dict(enumerate(NAMES[::-1])))
    torch.testing.assert_close(reordered.chain(**batch).potentials.emissions, logits.flip(2))
    assert CRFForTokenClassification.from_pretrained(name, num_labels=3).classifier.out_features == 3


def test_every_word_past_the_window_is_labelled_under_one_chain(tmp_path):
    model = randomised(families.save("roberta", tmp_path / "encoder"))
    model.tokenizer.model_max_length = 22
    model.save_pretrained(tmp_path / "saved")
    text = " ".join(word for words, _ in toys.pairs(20) for word in words)
    tagger = pipeline("token-classification", str(tmp_path / "saved"), aggregation_strategy="simple")
    groups, short, empty = tagger([text, "Ada saw", ""], ignore_labels=[], batch_size=3)
    assert " ".join(text[group["start"] : group["end"]] for group in groups) == text
    assert [group["word"] for group in short] == [group["word"] for group in tagger("Ada saw", ignore_labels=[])]
    assert empty == []
    model.tokenizer.model_max_length = 10_000
    own = transformers.TokenClassificationPipeline(model=model, tokenizer=model.tokenizer)
    stock = own(text, aggregation_strategy="simple")
    assert [(row["entity_group"], row["end"]) for row in stock] == [(r["entity_group"], r["end"]) for r in tagger(text)]


def test_other_models_keep_transformers_own_pipeline(tmp_path):
    name = families.save("bert", tmp_path, AutoModelForTokenClassification)
    assert type(pipeline("ner", name)) is transformers.TokenClassificationPipeline


def test_without_the_import_a_folder_fails_and_names_structeg(encoder, tmp_path):
    randomised(encoder).save_pretrained(tmp_path)
    code = f"from transformers import AutoConfig; AutoConfig.from_pretrained({str(tmp_path)!r})"
    assert (
        "model type `structeg-crf`"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"id2label": {1: "O"}}, "id2label must"), ({"objective": "ctc"}, "objective"), ({"window": 2}, "window must")],
)
def test_wrong_options_are_named(options, message, encoder):
    with pytest.raises(InputError, match=message):
        CRFForTokenClassification.from_pretrained(encoder, **options)


@pytest.mark.parametrize(("objective", "label"), [("log", 0), ("log", -1), ("hinge", 0)])
def test_a_training_steps_loss_does_not_wait(objective, label, encoder):
    model = randomised(encoder, objective=objective).train()
    batch = encoded(model.tokenizer, [(["a", "the", "b"], ["B-PER", "O", "O"])])
    labels = batch["labels"]
    labels[0, 2] = label
    emissions = torch.randn(*labels.shape, len(NAMES), requires_grad=True)
    wanted = model._loss(emissions, labels, labels != -100)
    with slow_copies(), counting() as counts:
        found = model._loss(emissions, labels, labels != -100)
        (gradient,) = torch.autograd.grad(found, emissions)
    assert counts.waits == 0
    torch.testing.assert_close((found, gradient), (wanted, *torch.autograd.grad(wanted, emissions)))
