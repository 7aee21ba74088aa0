"""What a fit leaves in its folder: frozen weights once, a final/ that stock libraries load, and all of its state."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from toys import Crash, CrashAt, assert_identical

from stoker import Callback, InputError, LambdaCallback, Run, Trainer

X = torch.randn(8, 200, generator=torch.Generator().manual_seed(0))
BATCHES = [(X[:4], X[:4, :1]), (X[4:], X[4:, :1])]


def probe(seed=0):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(200, 400).requires_grad_(False), nn.Tanh(), nn.Linear(400, 1))
    trainer = Trainer(net)
    trainer.compile(nn.MSELoss(), torch.optim.Adam(net.parameters(), 0.01), bar=None)
    return trainer


def fit(run_dir, *callbacks, seed=0, epochs=3):
    trainer = probe(seed)
    trainer.fit(BATCHES, epochs=epochs, callbacks=callbacks, run_dir=run_dir)
    return trainer.state_dict()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_frozen_weights_are_stored_once_and_a_checkpoint_still_gives_the_whole_model(tmp_path):
    with pytest.raises(Crash):
        fit(tmp_path / "first", CrashAt(4))
    run = (tmp_path / "first").rename(tmp_path / "moved")
    weights = fit(run, seed=1)
    assert_identical(weights, fit(None))
    [frozen] = run.glob("frozen-*")
    assert [size_of(each) < frozen.stat().st_size / 8 for each in run.glob("checkpoint-*")] == [True] * 3
    assert_identical(load_file(run / "final/model.safetensors"), weights)

    other = probe(seed=2)
    other.load_weights(run / "checkpoint-6")
    assert_identical(other.state_dict(), weights)
    shutil.copytree(run / "checkpoint-6", tmp_path / "alone")
    with pytest.raises(InputError, match=frozen.name):
        other.load_weights(tmp_path / "alone")


def test_a_fork_outlives_the_frozen_weights_of_its_parent(tmp_path):
    fit(tmp_path / "parent", epochs=1)
    with pytest.raises(Crash):
        fit(Run(tmp_path / "fork", fork=tmp_path / "parent"), CrashAt(3), seed=1)
    shutil.rmtree(tmp_path / "parent")
    assert_identical(fit(tmp_path / "fork", seed=2), fit(None))


def test_frozen_weights_that_change_all_the_same_are_not_lost(tmp_path):
    class Drifts(Callback):
        def on_batch_end(self, global_step, local_step, logs):
            self.model[0].bias.data += 0.1

    with pytest.raises(Crash):
        fit(tmp_path, Drifts(), CrashAt(4))
    assert_identical(fit(tmp_path, Drifts()), fit(None, Drifts()))


def test_damage_to_the_frozen_weights_is_found_and_the_next_save_mends_it(tmp_path):
    def damage(global_step, epoch, logs):
        if epoch == 1:
            [frozen] = tmp_path.glob("frozen-*")
            frozen.write_bytes(frozen.read_bytes()[:-4] + b"oops")
            with pytest.raises(InputError, match="checksum"):
                fit(Run(tmp_path / "fork", fork=tmp_path))

    weights = fit(tmp_path, LambdaCallback(on_epoch_end=damage))
    assert_identical(fit(Run(tmp_path / "fork", fork=tmp_path / "checkpoint-2"), seed=1), weights)


class WeightedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, output, y):
        return F.mse_loss(output + self.shift, y)


class Sums(Callback):
    """Builds its state only when training begins, as the hooks' order allows."""

    def on_train_begin(self, logs):
        self.total = torch.zeros(())

    def on_batch_end(self, global_step, local_step, logs):
        self.total += logs["loss"]

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total.copy_(state["total"])


def test_a_finished_script_that_runs_again_has_all_that_it_had(tmp_path):
    def script():
        net, loss, sums = probe().module, WeightedLoss(), Sums()
        optimizer = torch.optim.Adam([*net.parameters(), *loss.parameters()], 0.01)
        trainer = Trainer(net)
        trainer.compile(loss, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), bar=None)
        history = trainer.fit(BATCHES, epochs=2, callbacks=sums, run_dir=tmp_path).history
        after = (history, sums.total.item(), trainer.evaluate(BATCHES), torch.rand(1).item())
        return after, trainer.fit(BATCHES).history

    assert script() == script()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "t5"])
def test_the_final_folder_of_a_transformers_model_loads_in_transformers(family, tmp_path):
    import transformers

    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes = {"vocab_size": 20, "intermediate_size": 8, "d_ff": 8, "decoder_start_token_id": 0, "eos_token_id": 1}
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **shape, **sizes))
    model.generation_config.max_new_tokens = 7
    batch = {"input_ids": torch.arange(12).view(2, 6), "labels": torch.arange(12).view(2, 6)}
    trainer = Trainer(model)
    trainer.compile(optimizer=torch.optim.SGD(model.parameters(), 1), bar=None)
    trainer.fit([batch], run_dir=tmp_path)

    loaded = auto.from_pretrained(tmp_path / "final")
    assert_identical(loaded.state_dict(), model.state_dict())
    torch.testing.assert_close(loaded(**batch).logits, model.eval()(**batch).logits)
    assert loaded.generation_config.max_new_tokens == 7


@pytest.mark.slow
@pytest.mark.sweep
def test_the_final_folder_of_an_adapter_loads_in_peft_and_its_checkpoints_are_small(tmp_path, monkeypatch):
    from peft import PeftModel

    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bert_with_adapter.py"))
    model = example["train"]().module.eval()
    run = Path("runs/bert")
    loaded = PeftModel.from_pretrained(example["base_model"](), run / "final")
    ids = torch.arange(6)[None]
    assert torch.equal(loaded(input_ids=ids).logits, model(input_ids=ids).logits)
    assert_identical(load_file(run / "final/model.safetensors"), model.state_dict())
    assert load_file(run / "checkpoint-12/model.safetensors").keys() == {
        name for name, weight in model.named_parameters() if weight.requires_grad
    }
