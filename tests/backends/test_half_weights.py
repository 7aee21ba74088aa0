"""FSDP and ZeRO hold weights in bf16. Whatever trains in bf16 on one device trains there too."""

import json
from unittest.mock import patch

import pytest
import torch
from rank_models import assert_near, backend_for, command, engines, tagged, tagger_on, train_tagger, zero_config
from torch import nn
from toys import Recorder, rows_of

from stoker import Trainer
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.models.vision.convnet import ConvNet, ConvNetConfig

pytestmark = pytest.mark.slow


def with_stock_linear(function, *arguments, **keywords):
    """ZeRO-3 replaces `F.linear` in its process for good, by one that rounds otherwise."""
    with patch.object(nn.functional, "linear", torch._C._nn.linear):
        return function(*arguments, **keywords)


class MixedBlock(nn.Module):
    """Makes an fp32 tensor of its own, which reaches a norm and a linear layer."""

    def __init__(self):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return self.inner(self.norm(x + torch.linspace(0, 1, 4)))


def model_and_batch(kind):
    torch.manual_seed(0)
    if kind == "convnet":
        net, pixels = ConvNet(ConvNetConfig((4, 4)), 2), torch.randn(4, 3, 9, 9)
        net.fit_stem(pixels)
        return net, nn.CrossEntropyLoss(), (pixels, torch.arange(4) % 2)
    if kind == "mixed":
        return nn.Sequential(MixedBlock(), MixedBlock()), nn.MSELoss(), (torch.randn(4, 4), torch.randn(4, 4))
    config = GPTConfig(architecture=kind, vocab_size=11, block_size=6, n_layer=2, n_head=2, n_embd=8, dropout=0.0)
    ids = torch.randint(11, (2, 6))
    return GPT(config), None, {"input_ids": ids, "labels": ids}


def losses_in_bf16(backend, kind):
    """Each rank takes the same batch, so that BatchNorm sees what it does on one device."""
    net, loss, batch = model_and_batch(kind)
    trainer, recorder = Trainer(net), Recorder()
    options = {"mixed_precision": "bf16", "activation_checkpointing": True, "self_check": False}
    trainer.compile(loss, torch.optim.SGD(net.parameters(), lr=0.3), backend=backend_for(backend), **options)
    trainer.fit([batch] * 3 * trainer.world.size, verbose=0, callbacks=recorder)
    trainer.predict(batch["input_ids"] if loss is None else batch[0])
    return [*(update["loss"] for update in recorder.updates), trainer.evaluate([batch])["loss"]]


@pytest.mark.parametrize("kind", ["modern", "llama", "convnet", "mixed"])
@pytest.mark.parametrize("backend", engines("fsdp", "zero2", "zero3"))
def test_a_model_of_mixed_types_learns_as_on_one_device(pair, backend, kind):
    alone, together = losses_in_bf16("auto", kind), pair(with_stock_linear, losses_in_bf16, backend, kind)[0]
    assert alone[2] < 0.99 * alone[0]
    assert together == pytest.approx(alone, rel=1e-5 if backend == "fsdp" else 0.02)


def types_under_fsdp():
    trainer, seen = tagger_on("fsdp", mixed_precision="bf16"), {}

    def note(block, *_):
        seen.update({name: weight.dtype for name, weight in block.named_parameters()})

    trainer.module.blocks[1].register_forward_pre_hook(note)
    outputs = trainer.predict(tagged().tensors[0])
    return seen, outputs.dtype


def test_fsdp_gathers_matrices_in_bf16_and_still_predicts_in_fp32(pair):
    seen, predicted = pair(types_under_fsdp)[0]
    assert (seen["inner.weight"], seen["norm.weight"], predicted) == (torch.bfloat16, torch.float32, torch.float32)


def test_fsdp_in_bf16_ends_on_the_weights_of_ddp_in_bf16(pair):
    sharded, whole = (pair(with_stock_linear, train_tagger, name, mixed_precision="bf16") for name in ("fsdp", "ddp"))
    assert_near(sharded[0]["weights"], whole[0]["weights"])


@pytest.mark.parametrize("engine", engines("fsdp", "zero3"))
def test_finetune_in_bf16_follows_one_process(pair, engine, tmp_path):
    from chat_samples import write_model

    rows = [{"prompt": "two " * count, "completion": "Four"} for count in range(1, 11)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "ds.json").write_text(json.dumps(zero_config("zero3")))
    flags = ["--backend", "fsdp"] if engine == "fsdp" else ["--deepspeed-config", tmp_path / "ds.json"]
    torch.manual_seed(0)
    arguments = ["finetune", tmp_path / "rows.jsonl", "--model", write_model(tmp_path / "base"), "--precision", "bf16"]
    arguments += ["--max-steps", 2, "--max-scored", 1, "--val-fraction", 0.2, "--device", "cpu", "--output-dir"]
    assert "the embeddings of" in command(*arguments, tmp_path / "alone")
    pair(command, *arguments, tmp_path / "together", *flags)
    alone, together = (rows_of(tmp_path / name)[-1]["eval/loss"] for name in ("alone", "together"))
    assert together == pytest.approx(alone, rel=0.02)
