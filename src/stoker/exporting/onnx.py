"""Writes a module as ONNX, and checks the file in ONNX Runtime."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.exporting.destination import new_files
from stoker.exporting.export import compare
from stoker.runtime.errors import InputError, require

OUTPUT = "logits"


def write_onnx(
    module: nn.Module, inputs: dict[str, Tensor], metadata: dict[str, str], path: Path, dtype: str | None
) -> float:
    """Return how far ONNX Runtime's logits are from the module's. `inputs` are its arguments, in a batch of three."""
    if dtype not in (None, "fp32"):
        raise InputError("ONNX files are written in fp32. Leave out --dtype, or export a model folder.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would report the check to its makers.
    require("onnxruntime", "onnx")
    require("onnxscript", "onnx")
    one, two = ({name: tensor[:size] for name, tensor in inputs.items()} for size in (1, 2))
    with new_files(path) as temporary:
        with torch.no_grad():
            expected = module.eval()(**inputs)
        program = _convert(module, two)
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # It says where each operation came from, with the paths of this machine.
        program.model.metadata_props.update(metadata)
        program.save(temporary / path.name)
        found = _run(temporary / path.name, [inputs, one])  # Neither batch has the size that was traced.
        return compare(found, torch.cat([expected, expected[:1]]), "fp32")


def _convert(module: nn.Module, inputs: dict[str, Tensor]) -> Any:
    try:
        with _quietly():
            return torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=[OUTPUT],
                dynamic_shapes=tuple({0: "batch"} for _ in inputs),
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
        return torch.cat([torch.from_numpy(session.run([OUTPUT], batch)[0]) for batch in arrays])
    except Exception as error:  # Its errors share no base class.
        raise InputError(f"ONNX Runtime cannot run this model ({error}). Export a model folder instead.") from error
