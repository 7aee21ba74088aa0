"""Conversations and a chat model that take no download, for timing. The model's weights are random.

python benchmarks/made_up_chat.py FOLDER [SmolLM2-135M | Qwen3-0.6B]
"""

import random
import string
import sys

START, END, PADDING = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SHAPES = {
    "SmolLM2-135M": {
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}


def conversations(count=2000):
    """Questions of 20 to 120 words, and answers of 10 to 40. A word is a token."""
    draws = random.Random(0)
    words = ["".join(draws.choices(string.ascii_lowercase, k=5)) for _ in range(500)]

    def turn(role, fewest, most):
        return {"role": role, "content": " ".join(draws.choices(words, k=draws.randint(fewest, most)))}

    return [[turn("user", 20, 120), turn("assistant", 10, 40)] for _ in range(count)]


def write_model(folder, shape="SmolLM2-135M"):
    import torch
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    learner = ByteLevelBPETokenizer()
    texts = (turn["content"] for turns in conversations() for turn in turns)
    learner.train_from_iterator(texts, 4096, special_tokens=[PADDING, START, END], show_progress=False)
    backend = Tokenizer.from_str(learner.to_str())
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, pad_token=PADDING, chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)

    config = AutoConfig.for_model(
        **SHAPES[shape],
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    # A model that never ends a turn would have stoker train embeddings too. One shared feature makes the end likely.
    embedding = model.get_input_embeddings().weight.detach()
    embedding[:, 0] = 8
    embedding[tokenizer.eos_token_id, 0] = 9
    model.save_pretrained(folder)


if __name__ == "__main__":
    write_model(*sys.argv[1:])
