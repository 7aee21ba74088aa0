"""`stoker pretrain --lora-rank`, and the commands that use its adapter."""

import pytest
import torch
from chat_samples import stock_tokenizer, write_model
from safetensors.torch import load_file

import stoker
from stoker.runtime.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXTS = [f"What is two and two? Four. What is three and three? six. {number}" for number in range(60)]
QUICK = {"precision": "fp32", "log_to": [], "block_size": 16, "max_steps": 8, "val_fraction": 0.2, "save_steps": 4}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "run"
    return stoker.pretrain(TEXTS, output_dir=folder, pretrained_model=base, lora_rank=4, learning_rate=0.02, **QUICK)


def adapter_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def test_only_an_adapter_is_trained_and_it_lowers_the_loss(run):
    assert all("lora_" in name for name in adapter_of(run.best))
    assert run.scores["loss"] < run.scores_before["loss"] - 0.1
    assert stoker.evaluate(run.path, run.path / "data")["loss"] == pytest.approx(run.scores["loss"], rel=1e-4)


def test_stock_peft_generates_the_same_and_so_does_an_export(run, tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    peer = AutoPeftModelForCausalLM.from_pretrained(run.best)
    tokenizer = stock_tokenizer(run.best)
    ids = torch.tensor([tokenizer.encode("What is two")])
    expected = tokenizer.decode(peer.generate(input_ids=ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :])
    assert stoker.generate(run.best, ["What is two"], temperature=0, max_new_tokens=4, precision="fp32") == [expected]
    merged = AutoModelForCausalLM.from_pretrained(stoker.export(run.best, tmp_path / "merged"))
    torch.testing.assert_close(merged(ids).logits, peer(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_stopped_run_ends_with_the_same_adapter(run, base, tmp_path):
    class Fails(stoker.Callback):
        def on_step_end(self, step, logs):
            if step == 6:
                raise KeyError("stop")

    flags = {"output_dir": tmp_path / "run", "pretrained_model": base, "lora_rank": 4, "learning_rate": 0.02, **QUICK}
    with pytest.raises(KeyError):
        stoker.pretrain(TEXTS, callbacks=[Fails()], **flags)
    resumed = stoker.pretrain(TEXTS, **flags)
    assert '"resume"' in (resumed.path / "events.jsonl").read_text()
    torch.testing.assert_close(adapter_of(resumed.final), adapter_of(run.final))


def test_a_run_that_goes_on_from_it_shows_what_is_forgotten(run, tmp_path):
    texts = [f"Be brief, and say Hello {number}" for number in range(60)]
    flags = {"pretrained_model": run.path, "lora_rank": 4, "learning_rate": 0.05, **QUICK}
    later = stoker.pretrain(texts, output_dir=tmp_path / "later", **flags)
    assert later.scores_before["earlier_loss"] == pytest.approx(run.scores["loss"], rel=1e-4)
    assert later.scores["earlier_loss"] == pytest.approx(stoker.evaluate(later.best, run.path / "data")["loss"])


def test_finetune_goes_on_from_the_adapter(run, tmp_path):
    rows = [{"prompt": f"two {number}", "completion": "Four"} for number in range(20)]
    tuned = stoker.finetune(
        rows, output_dir=tmp_path / "chat", model=run.path, max_steps=2, precision="fp32", log_to=[]
    )
    before, after = adapter_of(run.best), adapter_of(tuned.final)
    assert all(0 < (after[name] - weight).abs().max() < 0.01 for name, weight in before.items())
    assert any("token" in name for name in after)  # The base has never ended a turn.


@pytest.mark.parametrize(
    ("flags", "remedy"), [({"lora_rank": 4}, "pretrained.model"), ({"lora_alpha": 8}, "needs an adapter")]
)
def test_flags_of_an_adapter_that_could_have_no_effect_are_refused(tmp_path, flags, remedy):
    with pytest.raises(InputError, match=remedy):
        stoker.pretrain(TEXTS, output_dir=tmp_path / "run", **flags)
