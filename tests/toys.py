"""Tiny corpora of every kind, made from a seed."""

import random
from importlib import import_module

NOUNS = ["dog", "cat", "bird", "park", "hill", "lamp"]
VERBS, NAMES = ["saw", "fed", "found", "liked"], ["Ada", "Omar", "Mei"]


def _phrase(r, depth=0):
    """A noun phrase as (bracketed text, words with tags, the head's index, heads by index)."""
    if r.random() < 0.3:
        name = r.choice(NAMES)
        return f"(NP (NNP {name}))", [(name, "PROPN")], 0, {}
    noun = r.choice(NOUNS)
    text, words, arcs = f"(NP (DT the) (NN {noun}))", [("the", "DET"), (noun, "NOUN")], {0: (1, "det")}
    if depth == 0 and r.random() < 0.4:
        inner, more, head, inner_arcs = _phrase(r, 1)
        arcs |= {2: (3 + head, "case"), 3 + head: (1, "nmod")} | {3 + d: (3 + h, k) for d, (h, k) in inner_arcs.items()}
        return f"(NP {text} (PP (IN near) {inner}))", [*words, ("near", "ADP"), *more], 1, arcs
    return text, words, 1, arcs


def _sentences(count, seed):
    r = random.Random(seed)
    for _ in range(count):
        (left, before, subject, arcs), verb, (right, after, thing, more) = _phrase(r), r.choice(VERBS), _phrase(r)
        v = len(before)
        arcs = arcs | {subject: (v, "nsubj"), v: (-1, "root"), v + 1 + thing: (v, "obj")}
        arcs |= {v + 1 + d: (v + 1 + h, k) for d, (h, k) in more.items()}
        words = [*before, (verb, "VERB"), *after, (".", "PUNCT")]
        yield f"( (S {left} (VP (VBD {verb}) {right}) (. .)) )", words, arcs | {len(words) - 1: (v, "punct")}


def treebank(count=30, seed=0):
    return "".join(tree + "\n" for tree, _, _ in _sentences(count, seed))


def conllu(count=30, seed=0):
    return "".join(
        "".join(
            f"{t + 1}\t{w}\t_\t{tag}\t_\t_\t{arcs[t][0] + 1}\t{arcs[t][1]}\t_\t_\n" for t, (w, tag) in enumerate(words)
        )
        + "\n"
        for _, words, arcs in _sentences(count, seed)
    )


def columns(count=30, seed=0):
    tags = {"DET": "B-THING", "NOUN": "I-THING", "PROPN": "B-PER"}
    return "\n".join(
        "".join(f"{w} {tags.get(tag, 'O')}\n" for w, tag in words) for _, words, _ in _sentences(count, seed)
    )


def pairs(count=30, seed=0):
    blocks = columns(count, seed).split("\n\n")
    return [tuple(map(list, zip(*map(str.split, block.splitlines())))) for block in blocks]


def libsvm(count=30, seed=0):
    r = random.Random(seed)
    return "".join(
        f"{n % 3} {n % 3 + 1}:{r.uniform(1, 2):.3f} {r.randint(4, 7)}:{r.gauss(0, 1):.3f}\n" for n in range(count)
    )


CORPORA = {
    "tagger": ("txt", columns),
    "parser": ("ptb", treebank),
    "wcfg": ("ptb", treebank),
    "dependency": ("conllu", conllu),
    "classifier": ("svm", libsvm),
}


def write(kind, folder, name="train", count=30, seed=0):
    suffix, make = CORPORA[kind]
    (folder / f"{name}.{suffix}").write_text(make(count, seed))
    return str(folder / f"{name}.{suffix}")


def encoder(folder, window=16):
    """A BERT of one small layer with random weights, and a tokenizer that splits most words."""
    import torch
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    letters = "abcdefghijklmnopqrstuvwxyz."
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "near", *letters, *("##" + letter for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]", pad_token="[PAD]").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(pieces), max_position_embeddings=window, **sizes)).save_pretrained(folder)
    return str(folder)


def trainer(package="pytorch_lightning", **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return import_module(package).Trainer(**quiet | {"accelerator": "cpu", "max_epochs": 300} | options)
