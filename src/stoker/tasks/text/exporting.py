"""What an export needs to know of a language model: how to check it, and the program for its model card."""

from pathlib import Path

import torch
from torch import Tensor

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.tokenizer import Tokenizer
from stoker.exporting.card import usage_section
from stoker.generation.context_settings import ContextSettings
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.models.language import context_length, load_for_inference, vocabulary_size
from stoker.runtime.device import CPU
from stoker.runtime.files import read_json
from stoker.runtime.run_folder import CONFIG

_PROGRAM = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".", split_special_tokens=False)
model = AutoModelForCausalLM.from_pretrained(".")
{inputs}
output = model.generate(**inputs, max_new_tokens={new_tokens})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""

_CHAT_INPUTS = """\
messages = {messages!r}
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""

_NEW_TOKENS = 40
_PROBE_TOKENS = 64


@torch.no_grad()
def probe_logits(folder: Path) -> Tensor:
    """In fp32 for a fixed row of tokens, less the offset that a softmax ignores: GPT-2's would hide any difference."""
    model = load_for_inference(folder, CPU, "fp32")
    shape = (1, min(context_length(model), _PROBE_TOKENS))
    ids = torch.randint(vocabulary_size(model), shape, generator=torch.Generator().manual_seed(0))
    logits = model(input_ids=ids).logits[0].float()
    return logits - logits.mean(-1, keepdim=True)


def card_sections(folder: Path) -> list[str]:
    """The shortest program that uses the model as it was trained."""
    tokenizer = Tokenizer.load(folder)
    keywords = PromptFormat.load(folder)
    if keywords:
        words = ["river", "morning"] if keywords.space else ["山", "水"]
        opening = "".join(tokenizer.tokens[index] for index in keywords.opening_ids(tokenizer))
        prompt = opening + keywords.keyword_text(words) + keywords.space + keywords.closer
        inputs = f'inputs = tokenizer({prompt!r}, add_special_tokens=False, return_tensors="pt")'
    elif tokenizer.config.get("chat_template"):
        system = ChatFormat.load(folder).system
        messages = [{"role": "system", "content": system}] if system else []
        inputs = _CHAT_INPUTS.format(messages=[*messages, {"role": "user", "content": "Hello!"}])
        prompt = ""
    else:
        prompt = tokenizer.tokens[tokenizer.end_id] if tokenizer.unknown_characters("The") else "The"
        unframed = (
            ""
            if ContextSettings.load(folder).start_token or not tokenizer.opening_ids
            else "add_special_tokens=False, "
        )
        inputs = f'inputs = tokenizer({prompt!r}, {unframed}return_tensors="pt")'
    # Learned positions end with the context.
    room = read_json(folder / CONFIG).get("n_positions", _NEW_TOKENS * 10) - len(tokenizer.encode_quietly([prompt])[0])
    return usage_section(_PROGRAM.format(inputs=inputs, new_tokens=max(1, min(_NEW_TOKENS, room))))
