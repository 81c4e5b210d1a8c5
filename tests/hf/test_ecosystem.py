"""The CRF model beside transformers' own token classifiers, and under `Trainer`, PEFT and DDP."""

import copy
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForTokenClassification, AutoTokenizer, Trainer, TrainingArguments

from structeg import InputError
from structeg.hf import CRFForTokenClassification
from tests import families, toys
from tests.hf.test_model import LABELS, NAMES, encoded, randomised

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|Could not find a config)")


def batch_for(name, count=4):
    return encoded(AutoTokenizer.from_pretrained(name), [(words[:3], tags[:3]) for words, tags in toys.pairs(count)])


def train(model, batch, folder, **options):
    arguments = TrainingArguments(folder, max_steps=2, learning_rate=0.05, use_cpu=True, disable_tqdm=True, **options)
    return Trainer(model, arguments, train_dataset=torch.utils.data.StackDataset(**batch)).train().training_loss


@pytest.mark.parametrize("family", ["bert", "roberta", "deberta-v2", "modernbert", "layoutlm", "gpt2"])
@torch.no_grad()
def test_with_a_crf_of_zeros_it_is_transformers_own_classifier(family, tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "layoutlm", families.FAMILIES["bert"])
    name = families.save(family, tmp_path, AutoModelForTokenClassification, id2label=LABELS)
    theirs = AutoModelForTokenClassification.from_pretrained(name)
    ours = CRFForTokenClassification.from_pretrained(name, constrained=False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = encoded(tokenizer, [(["the", "dog"], ["B-THING", "I-THING"])])
    width = batch["input_ids"].shape[1]
    batch["position_ids"] = torch.arange(2, width + 2).flip(0)[None]
    if family == "layoutlm":
        batch["bbox"] = torch.randint(500, (1, width, 4)).sort(2).values
    wanted, found = (model(**batch, output_hidden_states=True) for model in (theirs, ours))
    assert_close((found.loss, found.hidden_states), (wanted.loss, wanted.hidden_states))
    embeddings = theirs.get_input_embeddings()(batch.pop("input_ids"))
    loss, _ = ours(**batch, inputs_embeds=embeddings, return_dict=False)
    assert_close(loss, wanted.loss)


def test_boxes_reach_the_encoder_under_trainer_and_past_its_window(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "layoutlm", families.FAMILIES["bert"])
    name = families.save("layoutlm", tmp_path / "encoder")
    model, batch = randomised(name), batch_for(name)
    boxes = [torch.full((*batch["labels"].shape, 4), corner) for corner in (0, 400)]
    assert len({train(copy.deepcopy(model), batch | {"bbox": bbox}, tmp_path) for bbox in boxes}) == 2
    model = randomised(name, window=6)
    assert model(**batch, bbox=boxes[0]).loss != model(**batch, bbox=boxes[1]).loss
    assert_close(model(**batch, bbox=boxes[0]).loss, model(**batch).loss)
    with pytest.raises(InputError, match="position_ids cannot serve"):
        model(**batch, position_ids=batch["input_ids"])


@pytest.mark.parametrize("by_peft", [True, False])
def test_lora_trains_saves_loads_and_merges(by_peft, encoder, tmp_path):
    peft = pytest.importorskip("peft")
    name = families.save("bert", tmp_path / "encoder")
    model, batch = CRFForTokenClassification.from_pretrained(name, id2label=LABELS), batch_for(name)
    config = peft.LoraConfig(task_type="TOKEN_CLS" if by_peft else None, r=2, target_modules=["query"])
    if by_peft:
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    before = copy.deepcopy(dict(model.named_parameters()))
    train(model, batch, tmp_path)
    moved = [key for key, parameter in model.named_parameters() if not torch.equal(parameter, before[key])]
    assert all(any(part in key for key in moved) for part in ("lora_B", "classifier", "crf.transitions"))
    assert all("lora" in key or "modules_to_save" in key for key in moved)
    model.eval().save_pretrained(tmp_path / "adapter")
    fresh = CRFForTokenClassification.from_pretrained(name, id2label=LABELS)
    if by_peft:
        merged = peft.PeftModel.from_pretrained(fresh, tmp_path / "adapter").merge_and_unload()
        merged.save_pretrained(tmp_path / "merged")
        fresh = AutoModelForTokenClassification.from_pretrained(tmp_path / "merged")
    else:
        fresh.load_adapter(tmp_path / "adapter")
    assert_close(fresh.eval()(**batch).loss, model(**batch).loss, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("names", [NAMES[::-1], ["B-LOC", *NAMES[::-1], "I-LOC"]], ids=["reordered", "more"])
@pytest.mark.parametrize("has_classifier", [False, True])
@torch.no_grad()
def test_each_name_keeps_its_weights(names, has_classifier, tmp_path):
    auto = AutoModelForTokenClassification if has_classifier else transformers.AutoModel
    name = families.save("bert", tmp_path / "encoder", auto, id2label=LABELS)
    model, batch = CRFForTokenClassification.from_pretrained(name, id2label=LABELS), batch_for(name)
    for parameter in model.crf.parameters():
        parameter.normal_()
    model.save_pretrained(tmp_path / "saved")
    CRFForTokenClassification.from_pretrained(tmp_path / "saved", id2label=dict(enumerate(names))).save_pretrained(
        tmp_path
    )
    other = CRFForTokenClassification.from_pretrained(tmp_path)
    gold, numbers = batch.pop("labels"), torch.tensor(list(map(names.index, NAMES)))
    assert_close(other.chain(**batch).score(numbers[gold.clamp(min=0)]), model.chain(**batch).score(gold.clamp(min=0)))


def test_constraints_follow_labels_that_are_set_after_loading(encoder):
    model, batch = CRFForTokenClassification.from_pretrained(encoder, num_labels=5), batch_for(encoder)
    free = model.chain(**batch).count()
    model.config.id2label = LABELS
    assert torch.equal(model.chain(**batch).count(), randomised(encoder).chain(**batch).count())
    assert (model.chain(**batch).count() < free).all()


def test_an_edge_that_cuts_an_entity_is_unconstrained(encoder):
    model = CRFForTokenClassification.from_pretrained(
        encoder, id2label=dict(enumerate(["O", "B-X", "I-X", "E-X", "S-X"]))
    )
    ids = torch.tensor([[2, 4, 5, 3]])
    for labels in ([2, 3], [1, 2], [2, 2], [-1, 2]):
        assert 0 < model(ids, labels=torch.tensor([[-100, *labels, -100]])).loss < 10
    with pytest.raises(InputError, match="cannot follow"):
        model(ids, labels=torch.tensor([[-100, 0, 2, -100]]))


def test_the_saved_tokenizer_is_this_models(encoder, tmp_path):
    families.save("roberta", tmp_path)
    model = randomised(encoder)
    model.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.get_vocab() == model.tokenizer.get_vocab()
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(tmp_path)
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(tmp_path)
    assert "zebra" in AutoTokenizer.from_pretrained(tmp_path).get_vocab()


def test_ddp_with_gradient_checkpointing(encoder, tmp_path):
    model, batch = randomised(encoder).train(), batch_for(encoder)
    model.gradient_checkpointing_enable()
    torch.distributed.init_process_group("gloo", f"file://{os.fspath(tmp_path)}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            wrapped(**batch).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


def test_label_smoothing_is_refused_and_the_classifiers_dropout_is_used(tmp_path):
    name = families.save("bert", tmp_path / "encoder", classifier_dropout=0.4)
    model = randomised(name)
    assert (model.dropout.p, randomised(name, classifier_dropout=0.0).dropout.p) == (0.4, 0.0)
    with pytest.raises(InputError, match="label_smoothing_factor"):
        train(model, batch_for(name), tmp_path, label_smoothing_factor=0.1)


def test_weights_under_the_names_of_release_2_load(encoder, tmp_path):
    model = randomised(encoder)
    model.save_pretrained(tmp_path)
    old = {key.removeprefix("score."): value for key, value in load_file(tmp_path / "model.safetensors").items()}
    assert "crf.transitions" in old
    save_file({key: value.clone() for key, value in old.items()}, tmp_path / "model.safetensors", {"format": "pt"})
    assert_close(CRFForTokenClassification.from_pretrained(tmp_path).state_dict(), model.state_dict())
    other = randomised(encoder)
    other.load_state_dict(old)
    assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("start", ["encoder", "classifier", "saved"])
def test_pefts_own_choice_of_layers_and_its_auto_class(start, tmp_path):
    peft = pytest.importorskip("peft")
    as_classifier = (AutoModelForTokenClassification,) if start == "classifier" else ()
    name = families.save("roberta", tmp_path / "encoder", *as_classifier, id2label=LABELS)
    model = CRFForTokenClassification.from_pretrained(name, id2label=LABELS, objective="hinge")
    if start == "saved":
        model.save_pretrained(tmp_path / "saved")
        model = CRFForTokenClassification.from_pretrained(tmp_path / "saved")
    stock = AutoModelForTokenClassification.from_pretrained(name)
    model, stock = (peft.get_peft_model(own, peft.LoraConfig(task_type="TOKEN_CLS", r=2)) for own in (model, stock))
    assert model.peft_config["default"].target_modules == stock.peft_config["default"].target_modules
    batch = batch_for(name)
    train(model, batch, tmp_path)
    for own, folder in ((model, tmp_path / "ours"), (stock, tmp_path / "theirs")):
        own.eval().save_pretrained(folder)
        opened = peft.AutoPeftModelForTokenClassification.from_pretrained(folder)
        assert type(opened.get_base_model()) is type(own.get_base_model())
        assert_close(opened(**batch)[:2], own(**batch)[:2])
