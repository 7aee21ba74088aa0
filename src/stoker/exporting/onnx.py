"""Writes a module as ONNX, and checks the file in ONNX Runtime."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.exporting.destination import new_files
from stoker.exporting.export import compare
from stoker.models.encoder.model import Encoder
from stoker.runtime.errors import InputError, require


def write_onnx(
    module: nn.Module,
    inputs: dict[str, Tensor],
    metadata: dict[str, str],
    path: Path,
    dtype: str | None,
    output: str = "logits",
    axes: Sequence[str] = ("batch",),
) -> float:
    """Return how far ONNX Runtime's output is from the module's. `inputs` are its arguments, in a batch of three.

    `axes` names the first axes of the inputs, whose sizes may vary.
    """
    if dtype not in (None, "fp32"):
        raise InputError("ONNX files are written in fp32. Leave out --dtype, or export a model folder.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would report the check to its makers.
    require("onnxruntime", "onnx")
    require("onnxscript", "onnx")
    # Neither batch of the check has a size that was traced.
    one = {name: tensor[:1] for name, tensor in inputs.items()}
    two = {name: (tensor[:2, :-1] if len(axes) > 1 else tensor[:2]).contiguous() for name, tensor in inputs.items()}
    with new_files(path) as temporary:
        with torch.no_grad():
            expected = module.eval()(**inputs)
        program = _convert(module, two, output, axes)
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # It says where each operation came from, with the paths of this machine.
        program.model.metadata_props.update(metadata)
        program.save(temporary / path.name)
        found = _run(temporary / path.name, [inputs, one])
        return compare(found, torch.cat([expected, expected[:1]]), "fp32")


def write_encoder_onnx(
    encoder: Encoder, metadata: dict[str, str], path: Path, dtype: str | None, *, pairs: bool = False
) -> float:
    """From `input_ids` and `attention_mask` to `logits`, or without a head to `sentence_embedding`.

    For `pairs` of texts it takes `token_type_ids` too, if the model has them.
    The file's metadata holds the tokenizer, which cuts and pads texts as the model needs, and the prompts.
    """
    reader = encoder.reader
    texts = ["Where is my new card? I ordered it more than a week ago.", "Thank you!", "How do I close my account?"]
    batch = reader.tokenizer(
        texts,
        texts if pairs else None,
        padding=True,
        truncation=True,
        max_length=reader.max_length,
        return_tensors="pt",
    )
    metadata = metadata | {"max_length": str(reader.max_length), "prompt": reader.prompt()}
    metadata |= {"query_prompt": reader.prompt("query"), "document_prompt": reader.prompt("document")}
    if reader.tokenizer.is_fast and not reader.lower_case:
        metadata["tokenizer"] = reader.tokenizer.backend_tokenizer.to_str()
    names = ("input_ids", "attention_mask", "token_type_ids")[: 3 if pairs else 2]
    inputs = {name: batch[name] for name in names if name in batch}
    output = "logits" if encoder.head else "sentence_embedding"
    return write_onnx(_Padded(encoder), inputs, metadata, path, dtype, output, ("batch", "length"))


class _Padded(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        return self.encoder.padded_forward(input_ids, attention_mask, token_type_ids)


def _convert(module: nn.Module, inputs: dict[str, Tensor], output: str, axes: Sequence[str]) -> Any:
    try:
        with _quietly():
            return torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=[output],
                dynamic_shapes=tuple(dict(enumerate(axes)) for _ in inputs),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot turn this model into ONNX ({cause}). Export a model folder instead.") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals and of packages that are not needed. The check says what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _run(path: Path, batches: list[dict[str, Tensor]]) -> Tensor:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        arrays = ({name: tensor.numpy() for name, tensor in batch.items()} for batch in batches)
        return torch.cat([torch.from_numpy(session.run(None, batch)[0]) for batch in arrays])
    except Exception as error:  # Its errors share no base class.
        raise InputError(f"ONNX Runtime cannot run this model ({error}). Export a model folder instead.") from error
