"""A tokenizer as one of llama.cpp's.

llama.cpp has its ways of cutting text built in, and a file can only name one. So each is rebuilt here, and the one is
named that cuts a trying text as the tokenizer does.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import gguf
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from stoker.data.tokenizer import Tokenizer
from stoker.runtime.errors import InputError

_SPACE = "▁"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_PROBE = (
    "It's 1234567 O'Clock, DON'T   Ｇo!\n\n\tCafé naïve_x=y;\r\n(camelCase/42nd 3.14159) 中文，かな 한글 Привет "
    "नमस्ते 🙂👍🏽 $5...  \n  end "
)


def _words(digits: str) -> Any:
    pattern = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    split = pre_tokenizers.Split(tokenizers.Regex(pattern + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_GPT2_WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
_PRE_TOKENIZERS = {
    # llama.cpp's name: how it finds words, and whether it takes a word that is in the vocabulary without merging.
    "gpt-2": (_GPT2_WORDS, False),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2_WORDS]), False),
    "qwen2": (_words(r"\p{N}"), False),
    "llama-bpe": (_words(r"\p{N}{1,3}"), True),
    "smaug-bpe": (_words(r"\p{N}{1,3}"), False),
}


@dataclass(frozen=True)
class Vocabulary:
    """What llama.cpp needs to turn text into a tokenizer's ids and back."""

    tokenizer: Tokenizer
    model: str
    pre_tokenizer: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    space_prefix: bool = False

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        """Refuses a tokenizer that llama.cpp would not follow."""
        found = None
        if tokenizer.is_character_level:
            found = _characters(tokenizer)
        elif tokenizer.definition["model"]["type"] == "BPE" and len(tokenizer.opening_ids) <= 1:
            found = _pieces(tokenizer) if tokenizer.definition["model"].get("byte_fallback") else _byte_level(tokenizer)
        if found is None:
            raise InputError(
                "llama.cpp would cut text differently from this model's tokenizer. stoker carries over characters, and "
                "BPE in the styles of GPT-2, SmolLM, Qwen and Llama 2 and 3. Export a model folder, which "
                "transformers runs, or train with `stoker pretrain --tokenizer bpe`."
            )
        return found

    def describe(self, writer: gguf.GGUFWriter, size: int) -> None:
        """Add the first `size` tokens."""
        tokens = [self.tokenizer.tokens.get(index, f"[UNUSED{index}]") for index in range(size)]
        writer.add_tokenizer_model(self.model)
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list([_SPACE if token == " " and self.model == "t5" else token for token in tokens])
        writer.add_token_types(self._types(tokens))
        writer.add_token_merges(self.merges)
        if self.model != "gpt2":
            writer.add_token_scores([self.scores.get(token, 0.0) for token in tokens])
            writer.add_add_space_prefix(self.space_prefix)
            writer.add_remove_extra_whitespaces(False)
        if self.tokenizer.unknown_id is not None:
            writer.add_unk_token_id(self.tokenizer.unknown_id)

    def _types(self, tokens: list[str]) -> list[gguf.TokenType]:
        kinds = gguf.TokenType
        types = dict.fromkeys(self.tokenizer.tokens, kinds.NORMAL)
        if self.model == "llama":
            types |= {tokens.index(byte): kinds.BYTE for byte in _BYTES}
        for token in self.tokenizer.definition["added_tokens"]:
            types[token["id"]] = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        if self.model != "gpt2" and self.tokenizer.unknown_id is not None:
            types[self.tokenizer.unknown_id] = kinds.UNKNOWN
        return [types.get(index, kinds.UNUSED) for index in range(len(tokens))]


def _characters(tokenizer: Tokenizer) -> Vocabulary | None:
    """As a unigram model, the one kind in which llama.cpp has a token for unknown characters."""
    if tokenizer.unknown_id is None or _SPACE in tokenizer.tokens.values():
        return None
    return Vocabulary(tokenizer, "t5")


def _byte_level(tokenizer: Tokenizer) -> Vocabulary | None:
    model = tokenizer.definition["model"]
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return None
    ours = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.definition))
    if ours.pre_tokenizer is None:
        return None
    words = ours.pre_tokenizer.pre_tokenize_str(ours.normalizer.normalize_str(_PROBE) if ours.normalizer else _PROBE)
    for name, (theirs, ignores_merges) in _PRE_TOKENIZERS.items():
        if theirs.pre_tokenize_str(_PROBE) == words and ignores_merges == bool(model.get("ignore_merges")):
            return Vocabulary(tokenizer, "gpt2", name, merges=[" ".join(pair) for pair in model["merges"]])
    return None


def _pieces(tokenizer: Tokenizer) -> Vocabulary | None:
    """SentencePiece's BPE, which llama.cpp knows by a score for each token: it joins whichever pair scores highest."""
    vocabulary: dict[str, int] = tokenizer.definition["model"]["vocab"]
    if not vocabulary.keys() >= set(_BYTES):
        return None
    scores: dict[str, float] = {}
    for rank, pair in enumerate(tokenizer.definition["model"]["merges"]):
        scores.setdefault("".join(pair), -1.0 - rank)
    splits = ((token[:cut], token[cut:]) for token in scores for cut in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]
    theirs = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    texts = [_PROBE, *(_PROBE[0] + token.replace(_SPACE, " ") for token in list(scores)[:2000])]
    for space_prefix in (True, False):
        steps = [normalizers.Prepend(_SPACE)] if space_prefix else []
        theirs.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
        if [row.ids for row in theirs.encode_batch(texts)] == tokenizer.encode_quietly(texts):
            return Vocabulary(tokenizer, "llama", scores=scores, space_prefix=space_prefix)
    return None
