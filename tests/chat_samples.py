"""Chat templates in the styles of five families, each with a small tokenizer of its kind."""

import json
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHATML = """\
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# It writes the start token itself, prints the date, trims, and ends a call with a token of its own.
LLAMA = """\
{%- macro head(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\\n\\n' }}{% endmacro %}
{{- bos_token + head('system') + strftime_now('%Y-%m-%d') }}
{%- for tool in tools or [] %}{{ ' ' + tool | tojson }}{% endfor %}
{{- ' ' + messages[0].content if messages[0].role == 'system' }}{{ '<|eot_id|>' }}
{%- for m in messages if m.role != 'system' %}
    {%- if m.tool_calls %}
        {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
        {{- head(m.role) + m.tool_calls[0].function | tojson + '<|eom_id|>' }}
    {%- else %}{{ head(m.role) + m.content | trim + '<|eot_id|>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""

# It has no system turn, calls the assistant "model", and ends a turn with a token that is not the tokenizer's end.
GEMMA = """\
{{- bos_token }}
{%- for m in messages %}
    {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Turns must alternate') }}{% endif %}
    {{- '<start_of_turn>' + ['user', 'model'][loop.index0 % 2] + '\\n' + m.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""

# It has no header for the assistant, and shows the system turn only in a question that is the last turn.
MISTRAL = """\
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}
        {%- set system = messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' else '' %}
        {{- '[INST] ' + system + m.content + '[/INST]' }}
    {%- else %}{{ ' ' + m.content + eos_token }}{% endif %}
{%- endfor %}"""

# Only the last answer keeps its thinking, and it has the tags even if there is none.
QWEN3 = """\
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' %}
        {%- set parts = m.content.rpartition('</think>') %}
        {%- set thinking = m.reasoning_content or parts[0].replace('<think>', '') %}
        {{- '<think>\\n' + thinking.strip() + '\\n</think>\\n\\n' if loop.last }}{{ parts[2].lstrip() }}
    {%- else %}{{ m.content }}{% endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# The template, the start token, the end token, the other special tokens, and whether spaces are SentencePiece's.
FAMILIES = {
    "chatml": (CHATML, None, "<|im_end|>", ["<|im_start|>", "<|endoftext|>"], False),
    "llama": (
        LLAMA,
        "<|begin_of_text|>",
        "<|eot_id|>",
        ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>"],
        False,
    ),
    "gemma": (GEMMA, "<bos>", "<eos>", ["<start_of_turn>", "<end_of_turn>"], True),
    "mistral": (MISTRAL, "<s>", "</s>", ["[INST]", "[/INST]"], True),
    "qwen3": (QWEN3, None, "<|im_end|>", ["<|im_start|>", "<|endoftext|>"], False),
    "base": (None, "<s>", "</s>", [], False),
}
WORDS = (
    "user assistant system model\n\n\n\nHello there. What is two and two? Four, and three and three is six. Be brief."
)
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


def system(content):
    return {"role": "system", "content": content}


def call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


@cache
def _definition(family):
    _, start, end, others, is_sentencepiece = FAMILIES[family]
    backend = Tokenizer(models.BPE())
    if is_sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127))]
    else:
        words = pre_tokenizers.Split(Regex(r"\n+| ?\w+| ?[^\w\s]+"), "isolated")
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, in_bytes])
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    specials = [token for token in (start, end, *others) if token]
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([WORDS], trainer)
    if family == "qwen3":
        backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    if start:
        backend.post_processor = processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, backend.token_to_id(start))]
        )
    return backend.to_str()


def write_tokenizer(folder, family, template=None):
    """A tokenizer whose padding token is its end token, as many have."""
    own, start, end, _, _ = FAMILIES[family]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_definition(family), encoding="utf-8")
    config = {"bos_token": start, "eos_token": end, "pad_token": end, "chat_template": template or own}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def write_model(folder, family="chatml", context=256):
    """A random Llama whose choices depend on every token before, with a family's tokenizer."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    backend = Tokenizer.from_str(_definition(family))
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=context,
        initializer_range=0.3,
        eos_token_id=backend.token_to_id(FAMILIES[family][2]),
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return write_tokenizer(folder, family)


def stock_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def stock_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(list(messages), return_dict=False, **options)
