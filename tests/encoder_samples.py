"""Tiny text encoders, and pairs that they can learn."""

import random
import string

import torch

COLOURS = ["red", "green", "blue", "black", "white", "pink", "grey", "brown"]
THINGS = ["lamp", "chair", "table", "sofa", "bed", "desk", "shelf", "rug", "clock", "vase"]
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_LETTERS = string.ascii_lowercase + string.digits
_WORDS = [*_SPECIAL, *COLOURS, *THINGS, "query", "passage", ":", *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_OWN_SIZES = {
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 32},
    "t5": {"d_kv": 8, "d_ff": 48},
    "modernbert": dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
}


def write_encoder(folder, architecture="bert", **options):
    """A plain model of transformers, with random weights and 40 positions."""
    from transformers import AutoConfig, AutoModel, BertTokenizer, PreTrainedTokenizerFast

    torch.manual_seed(0)
    options = _SIZES | {"initializer_range": 0.2} | _OWN_SIZES.get(architecture, {}) | options
    config = AutoConfig.for_model(
        architecture, vocab_size=len(_WORDS), max_position_embeddings=40, pad_token_id=1, **options
    )
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(_WORDS)})
    if architecture != "bert":
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, pad_token="[PAD]")
    tokenizer.save_pretrained(folder)
    return folder


def catalogue():
    """80 pairs. A query shares no word with its document, so only training can link them."""
    rows = [
        {"query": f"{colour} {thing}", "document": f"{string.ascii_lowercase[first]} {second}"}
        for first, colour in enumerate(COLOURS)
        for second, thing in enumerate(THINGS)
    ]
    random.Random(0).shuffle(rows)
    return rows
