"""Writes a language model as one GGUF file, with a Modelfile beside it."""

import json
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from stoker import migrations
from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.extensions import jinja_literal
from stoker.data.chat.messages import Conversation
from stoker.data.chat.template import EXCHANGE
from stoker.data.tokenizer import Tokenizer
from stoker.exporting.destination import new_files
from stoker.exporting.export import check_weights
from stoker.exporting.gguf.modelfile import modelfile
from stoker.exporting.gguf.network import Network, architecture_of
from stoker.exporting.gguf.vocabulary import Vocabulary
from stoker.generation.context_settings import ContextSettings
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.models.language import end_ids, load_language_model, precision_for_export, vocabulary_size
from stoker.runtime import console
from stoker.runtime.adapter_folder import base_folder, is_adapter
from stoker.runtime.device import Precision

_TYPES = gguf.GGMLQuantizationType
_FORMATS = {
    "fp32": (_TYPES.F32, gguf.LlamaFileType.ALL_F32),
    "bf16": (_TYPES.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "fp16": (_TYPES.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (_TYPES.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_Q8_BLOCK = gguf.GGML_QUANT_SIZES[_TYPES.Q8_0][0]
_ROWS_AT_ONCE = 1024

_RESTORE_TOOLS = """\
{#- Added by stoker: llama.cpp gives each tool a description, and drops or moves its other keys. #}
{%- if tools %}
    {%- set stoker_tools = namespace(all=[], one=none) %}
    {%- for tool in tools %}
        {%- set stoker_tools.one = tool %}
        {%- if tool.function and tool.function.description == '' %}
            {%- set stoker_tools.one = {'type': 'function',
                'function': {'name': tool.function.name, 'parameters': tool.function.parameters} } %}
        {%- endif %}
KNOWN_TOOLS\
        {%- set stoker_tools.all = stoker_tools.all + [stoker_tools.one] %}
    {%- endfor %}
    {%- set tools = stoker_tools.all %}
{%- endif %}
"""
_KNOWN_TOOL = "        {{%- if tool | tojson == {seen} %}}{{%- set stoker_tools.one = {trained} %}}{{%- endif %}}\n"


def export_gguf(source: Path, path: Path, dtype: Precision | None, quantize: str | None) -> None:
    """Write the model in the folder `source`."""
    architecture = architecture_of(base_folder(source) if is_adapter(source) else source)
    tokenizer = Tokenizer.load(source)
    vocabulary = Vocabulary.of(tokenizer)
    keywords = PromptFormat.load(source)
    chat = _chat_format(source) if tokenizer.config.get("chat_template") and not keywords else None
    adds_start = _adds_start(tokenizer, chat, (keywords or ContextSettings.load(source)).start_token)
    precision = precision_for_export(source, dtype)
    dtype = dtype or ("fp16" if quantize else precision)
    beside = path.with_suffix(".Modelfile")
    with new_files(path, beside) as temporary:
        network = Network(load_language_model(source, dropout=0.0, precision=precision))
        size = min(tokenizer.vocab_size, vocabulary_size(network.model))

        writer = gguf.GGUFWriter(temporary / path.name, architecture)
        writer.add_name(path.stem)
        writer.add_file_type(_FORMATS[quantize or dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        network.describe(writer)
        vocabulary.describe(writer, size)
        ends = chat.end_ids if chat else end_ids(network.model)
        _add_special_tokens(writer, tokenizer, chat, [end for end in sorted(ends) if end < size])
        writer.add_add_bos_token(adds_start)
        with closing(writer):
            _write(writer, network, size, dtype, quantize)

        if text := modelfile(path.name, tokenizer, chat, keywords, adds_start=adds_start):
            (temporary / beside.name).write_text(text, encoding="utf-8", newline="\n")


def _add_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, chat: ChatFormat | None, ends: list[int]
) -> None:
    """The tokens that begin and end a text, and the template."""
    named_start = (index for index, token in tokenizer.tokens.items() if token == tokenizer.config.get("bos_token"))
    writer.add_bos_token_id([*tokenizer.opening_ids, *named_start, tokenizer.end_id][0])
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_add_eos_token(False)
    # llama.cpp has room for two more ends, besides those that it knows by their spelling. Ollama reads a list.
    others = [end for end in ends if end != tokenizer.end_id]
    if chat:
        others.sort(key=lambda end: end not in chat.marker_ids)
    for add, end in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(end)
    writer.add_array("tokenizer.ggml.eos_token_ids", others)
    if chat:
        writer.add_chat_template(_whole_template(chat))
        writer.add_sampling_temp(0.0)  # As in `stoker chat`, so that the answers are those that were scored.


def _adds_start(tokenizer: Tokenizer, chat: ChatFormat | None, begins_text: bool) -> bool:
    """Whether llama.cpp is to put a start token before each prompt. It drops the one that a template writes."""
    opening = list(tokenizer.opening_ids)
    return bool(opening) and (chat.prompt_ids(Conversation(EXCHANGE[:1]))[:1] == opening if chat else begins_text)


def _chat_format(folder: Path) -> ChatFormat:
    chat = ChatFormat.load(folder)
    tools, is_out_of_order = migrations.tools_from_run(folder)
    if is_out_of_order:
        console.warn(
            "llama-server allows a call's arguments only in the order of their schema, and will lose some of this "
            "model's, which stoker 0.2.0 trained in other orders. Fine-tune it again, or serve it with Ollama."
        )
    return replace(chat, known_tools=chat.known_tools or tools)


def _whole_template(chat: ChatFormat) -> str:
    """The template, behind lines that undo what llama.cpp does to its input."""
    source = migrations.template_for_llama_cpp(chat.saved_template)
    lines = []
    if "bos_token" in source and "bos_token" not in chat.template.tokens:
        lines.append("{%- set bos_token = '' %}\n")
    if "date_string" in source:  # llama.cpp gives one, and training took the template's own.
        lines.append("{%- set date_string = stoker_undefined %}\n")
    if "tools" in source:
        changed = {json.dumps(_as_llama_cpp_sees(tool), ensure_ascii=False): tool for tool in chat.known_tools}
        cases = (
            _KNOWN_TOOL.format(seen=jinja_literal(seen), trained=jinja_literal(tool))
            for seen, tool in changed.items()
            if seen != json.dumps(tool, ensure_ascii=False) or not tool["function"]["description"]
        )
        lines.append(_RESTORE_TOOLS.replace("KNOWN_TOOLS", "".join(cases)))
    return "".join(lines) + source


def _as_llama_cpp_sees(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"description": "", "parameters": {}} | tool["function"]
    return {"type": "function", "function": {key: function[key] for key in ("name", "description", "parameters")}}


def _write(writer: gguf.GGUFWriter, network: Network, vocab_size: int, dtype: str, quantize: str | None) -> None:
    """List the tensors, and then convert and write them one at a time."""
    formats, unfit = {}, 0
    for name, tensor in network.tensors(vocab_size):
        formats[name] = _format_of(name, tensor, quantize or dtype)
        if formats[name] == "q8_0" and tensor.shape[1] % _Q8_BLOCK:
            formats[name] = dtype
            unfit += 1
        kind = _FORMATS[formats[name]][0]
        in_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in network.tensors(vocab_size):
        parts = [_converted(name, rows, formats[name]) for rows in tensor.split(_ROWS_AT_ONCE)]
        writer.write_tensor_data(np.concatenate(parts))
    if unfit:
        console.say(f"{unfit} matrices stay in {dtype}, because q8_0 needs a width that is a multiple of {_Q8_BLOCK}.")


def _converted(name: str, rows: Tensor, number_format: str) -> np.ndarray:
    kind = _FORMATS[number_format][0]
    with np.errstate(all="ignore"):  # The check tells of weights that are too large.
        stored = gguf.quantize(rows.float().contiguous().numpy(), kind)
        check_weights(name, rows, torch.from_numpy(gguf.dequantize(stored, kind)), number_format)
    return stored


def _format_of(name: str, tensor: Tensor, wanted: str) -> str:
    """llama.cpp needs in fp32 what it adds or multiplies element by element."""
    return "fp32" if tensor.dim() == 1 or name == "position_embd.weight" else wanted
