"""Small GPTs for tests."""

import pytest
import torch

from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.models.language import describe_language_model
from stoker.runtime.weights import write_weights

VOCABULARY = 37


def random_gpt(architecture, **changes):
    """A GPT in which no weight is still at the zero or one that it starts from."""
    torch.manual_seed(0)
    shape = {"vocab_size": VOCABULARY, "block_size": 160, "n_layer": 2, "n_head": 2, "n_embd": 16}
    model = GPT(GPTConfig(architecture, **shape | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def random_ids(*shape):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


def saved(model, folder):
    folder.mkdir(exist_ok=True)
    describe_language_model(model, folder, end_id=0)
    write_weights(model.state_dict(), folder / "model.safetensors")
    return folder


def in_transformers(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def sweep_but(kept, cases):
    """Cases for `parametrize`, all marked `sweep` except those at the places in `kept`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=() if place in kept else pytest.mark.sweep) for place, row in enumerate(rows)]
