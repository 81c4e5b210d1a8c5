"""Tiny encoders of many families, with random weights and each family's kind of tokenizer."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import toys

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LIMITED = SIZES | {"max_position_embeddings": 24}
SPECIALS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
# The config, the kind of tokenizer, and the subwords that fit a window.
FAMILIES = {
    "bert": (LIMITED, "wordpiece", 24),
    "distilbert": ({"dim": 16, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 24}, "wordpiece", 24),
    "electra": (LIMITED | {"embedding_size": 8}, "wordpiece", 24),
    "albert": (LIMITED | {"embedding_size": 8}, "metaspace", 24),
    "roberta": (LIMITED | SPECIALS, "bytes", 22),
    "xlm-roberta": (LIMITED | SPECIALS, "metaspace", 22),
    "mpnet": (LIMITED, "wordpiece", 22),
    "deberta-v2": (LIMITED, "metaspace", 24),
    "modernbert": (LIMITED | SPECIALS | {"cls_token_id": 0, "sep_token_id": 2}, "bytes", 24),
    "xlnet": ({"d_model": 16, "d_inner": 16, "n_layer": 2, "n_head": 2}, "metaspace", 512),
    "gpt2": ({"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 24} | SPECIALS, "bytes", 24),
    "t5": ({"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 2, "num_heads": 2}, "metaspace", 512),
}  # fmt: skip


def save(family, folder, auto=transformers.AutoModel, **settings):
    sizes, kind, _ = FAMILIES[family]
    tokenizer = _tokenizer(kind)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **settings)
    auto.from_config(config).save_pretrained(folder)
    return str(folder)


def _tokenizer(kind):
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    letters = list("abcdefghijklmnopqrstuvwxyzAMO.")
    if kind == "wordpiece":
        pieces = [*specials, "the", "near", *letters, *("##" + letter for letter in letters)]
        tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False) if kind == "bytes" else pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.ByteLevel() if kind == "bytes" else decoders.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=70, special_tokens=specials, initial_alphabet=letters)
        tokenizer.train_from_iterator([" ".join(words) for words, _ in toys.pairs()], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    names = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], specials))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)
