"""LoRA against PEFT, DPO against TRL, and adapter folders as models."""

import copy
import shutil
import weakref

import pytest
import torch
from gpt_samples import sweep_but
from huggingface_samples import disturb, gradients, loss_alone, sample_rows, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.data.tokenizer import Tokenizer
from stoker.models import language
from stoker.models.gpt.config import GPTConfig
from stoker.models.huggingface.adapters import adapter_weights, add_lora, describe_adapter, load_adapter
from stoker.models.huggingface.loading import load_frozen
from stoker.models.huggingface.scoring import padded
from stoker.models.huggingface.tuning import ready_for_rows
from stoker.models.language import (
    describe_language_model,
    load_language_model,
    merge_adapter,
    new_language_model,
)
from stoker.runtime.adapter_folder import ADAPTER_WEIGHTS, BaseRecord, base_fingerprint
from stoker.runtime.errors import InputError
from stoker.runtime.weights import write_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CPU = torch.device("cpu")
ROWS = sample_rows()
IDS = torch.tensor(ROWS[0][0])[None]


def saved_base(folder, family="llama", **options):
    tiny_model(family, **options).save_pretrained(folder / "base")
    return folder / "base"


def with_new_adapter(model, *options, **more):
    add_lora(model, *options, **more)
    return ready_for_rows(model)


def with_stored_adapter(model, folder):
    load_adapter(model, folder, trainable=True)
    return ready_for_rows(model)


def saved_adapter(model, base, in_4bit=False):
    folder = base.parent / "adapter"
    folder.mkdir()
    write_weights(adapter_weights(model, model.state_dict()), folder / ADAPTER_WEIGHTS)
    describe_adapter(model, folder, base)
    BaseRecord(base_fingerprint(base), in_4bit).save(folder)
    return folder


def stock(base, adapter=None, **options):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    return PeftModel.from_pretrained(model, adapter, **options) if adapter else model


def assert_same_logits(model, other):
    torch.testing.assert_close(model(input_ids=IDS).logits, other(input_ids=IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "tokens"),
    sweep_but(
        [1, 4, 7],
        [
            ("llama", ()),
            ("llama", (5, 9)),
            ("gemma2", ()),
            ("phi", (5, 9)),
            ("gpt2", ()),
            ("mixtral", ()),
            ("mamba", ()),
            ("llama4_text", ()),  # Its router is a linear layer that returns a tuple.
        ],
    ),
)
def test_a_lora_update_equals_that_of_peft_which_loads_the_folder(family, tokens, tmp_path):
    base = saved_base(tmp_path, family)
    model = disturb(with_new_adapter(load_frozen(base), 4, 6, trained_tokens=tokens)).train()
    adapter = saved_adapter(model, base)
    peer = stock(base, adapter, is_trainable=True)
    expected, loss = loss_alone(peer, ROWS), model(**padded(ROWS)).loss
    torch.testing.assert_close(loss, expected)
    found = gradients(model, loss)
    torch.testing.assert_close(found, gradients(peer, expected), rtol=1e-3, atol=2e-5)
    assert all(gradient.any() for gradient in found.values())
    assert_same_logits(load_language_model(adapter), peer)
    assert_same_logits(with_stored_adapter(load_frozen(base), adapter), peer)


def test_a_router_is_refused_as_a_target():
    with pytest.raises(InputError, match="router chooses the experts"):
        add_lora(tiny_model("llama4_text"), 4, 4, ["q_proj", "router"])


@pytest.mark.parametrize(("activation", "wide_tensors"), [("silu", 2), ("gelu", 4)])
def test_a_swiglu_keeps_only_its_two_inputs_for_the_backward_pass(activation, wide_tensors, tmp_path):
    model = with_new_adapter(load_frozen(saved_base(tmp_path, hidden_act=activation)), 4, 4)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model.model.layers[0].mlp(torch.randn(1, 7, 32, requires_grad=True))
    assert len({tensor.data_ptr() for tensor in kept if tensor.shape[-2:] == (7, 48)}) == wide_tensors


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_frozen_weights_in_16_bits_give_nearly_the_update_of_fp32(precision, dtype, tmp_path):
    base = saved_base(tmp_path, initializer_range=0.05)
    exact = disturb(with_new_adapter(load_frozen(base), 4, 4, trained_tokens=ROWS[0][0][-3:].tolist()))
    model = with_stored_adapter(load_frozen(base, precision), saved_adapter(exact, base))
    assert model.forward.packs
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert kinds == {(True, torch.float32), (False, dtype)}
    with torch.autocast("cpu", dtype):
        loss = model(**padded(ROWS)).loss
    expected = gradients(exact, exact(**padded(ROWS)).loss)
    for name, gradient in gradients(model, loss).items():
        assert (gradient - expected[name]).norm() < 0.05 * expected[name].norm(), name


@pytest.mark.parametrize(("family", "stays"), sweep_but([0], [("llama", True), ("mixtral", True), ("mamba", False)]))
def test_a_large_base_stays_in_16_bits_and_gives_the_update_of_fp32(family, stays, tmp_path, monkeypatch):
    tiny_model(family).bfloat16().save_pretrained(base := tmp_path / "base")
    exact = disturb(with_new_adapter(load_frozen(base, "fp32"), 4, 4, ["q_proj" if stays else "in_proj"]))
    assert {weight.dtype for weight in exact.parameters()} == {torch.float32}
    monkeypatch.setattr("stoker.models.huggingface.loading._MOST_BYTES_WIDENED", 0)
    model = with_stored_adapter(load_frozen(base, "fp32"), saved_adapter(exact, base))
    blocks = {weight.dtype for name, weight in model.named_parameters() if "_proj." in name and "lora" not in name}
    assert blocks == {torch.bfloat16 if stays else torch.float32}
    assert model.forward.packs == exact.forward.packs
    found, expected = (gradients(each, each(**padded(ROWS)).loss) for each in (model, exact))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


class Fp32Peak(TorchDispatchMode):
    """The most fp32 matrices of one shape that existed at once."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.alive, self.peak = shape, weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and (result.dtype, result.shape) == (torch.float32, self.shape):
            self.alive |= set() if result.is_meta else {result.untyped_storage()}
            self.peak = max(self.peak, len(self.alive))
        return result


@pytest.mark.parametrize(("family", "tokens"), sweep_but([0], [("llama", (5, 9)), ("gemma2", ()), ("mixtral", ())]))
def test_an_adapter_is_merged_for_inference_a_layer_at_a_time(family, tokens, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees only its own thread.
    tiny_model(family, num_hidden_layers=4, initializer_range=0.05).bfloat16().save_pretrained(
        base := tmp_path / "base"
    )
    adapter = saved_adapter(disturb(with_new_adapter(load_frozen(base), 2, 2, ["q_proj", "o_proj"], tokens)), base)
    with Fp32Peak((32, 32)) as widened:
        expected = load_language_model(adapter)
    for weight in expected.parameters():
        weight.data = weight.data.bfloat16()
    with Fp32Peak((32, 32)) as by_layer:
        model = language.load_for_inference(adapter, CPU, "bf16")
    assert by_layer.peak < 8 <= widened.peak
    with torch.autocast("cpu", torch.bfloat16):
        found, wanted = (each(input_ids=IDS).logits for each in (model, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.05 if family == "mixtral" else 0)


def test_a_qlora_adapter_stays_on_its_4_bit_base_if_that_is_large(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    base = saved_base(tmp_path, hidden_size=64, intermediate_size=64)
    trained = disturb(with_new_adapter(load_frozen(base, in_4bit=True), 2, 2))
    monkeypatch.setattr("stoker.models.huggingface.loading._MOST_BYTES_WIDENED", 0)
    model = language.load_for_inference(saved_adapter(trained, base, in_4bit=True), CPU, "fp32")
    assert model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    assert_same_logits(model, trained)


def test_mistral_3_is_tuned_on_text_and_merges_for_stock_transformers(tmp_path):
    from transformers import AutoModelForImageTextToText, Mistral3Config

    text = tiny_model("mistral").config.to_dict()
    vision = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = Mistral3Config(vision_config=vision | {"num_attention_heads": 2}, text_config=text, image_token_index=0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(base := tmp_path / "base")
    model = disturb(with_new_adapter(load_frozen(base), 2, 2))
    assert all(gradient.any() for gradient in gradients(model, model(**padded(ROWS)).loss).values())
    (whole := tmp_path / "whole").mkdir()
    merge_adapter(saved_adapter(model, base), whole)
    assert_same_logits(AutoModelForImageTextToText.from_pretrained(whole), model)


def test_our_own_architecture_as_a_base_does_not_bypass_its_adapters(tmp_path):
    ours = disturb(new_language_model(GPTConfig("modern", 96, 64, n_layer=1, n_head=2, n_embd=16)))
    (base := tmp_path / "base").mkdir()
    write_weights(ours.state_dict(), base / "model.safetensors")
    describe_language_model(ours, base, 0)
    model = disturb(with_new_adapter(load_frozen(base), 2, 2, ["q_proj", "k_proj"]))
    assert all(gradient.any() for gradient in gradients(model, model(**padded(ROWS)).loss).values())
    merged = load_language_model(saved_adapter(model, base))
    assert type(merged) is type(ours)
    assert_same_logits(merged, model)
    assert not torch.allclose(merged(input_ids=IDS).logits, ours(input_ids=IDS).logits, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    sweep_but(
        [0, 3, 6],
        [
            {"use_dora": True},
            {"use_rslora": True, "rank_pattern": {"q_proj": 3}},
            {"modules_to_save": ["lm_head"]},
            {"target_modules": ["q_proj", "lm_head"]},
            {"target_modules": ["q_proj", "embed_tokens"]},
            {"added_tokens": 3},
            {"pickled": True},
        ],
    ),
    ids=str,
)
def test_a_folder_that_peft_wrote_is_a_model_and_merges_for_stock_transformers(options, tmp_path, characters):
    from peft import LoraConfig, get_peft_model

    options = dict(options)
    base = saved_base(tmp_path)
    characters.save(base)
    model = stock(base)
    model.resize_token_embeddings(96 + options.pop("added_tokens", 0))
    is_safe = not options.pop("pickled", False)
    peer = disturb(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, **options))).eval()
    peer.save_pretrained(tmp_path / "adapter", safe_serialization=is_safe)
    assert_same_logits(load_language_model(tmp_path / "adapter"), peer)
    assert Tokenizer.load(tmp_path / "adapter").fingerprint == characters.fingerprint
    (whole := tmp_path / "whole").mkdir()
    merge_adapter(tmp_path / "adapter", whole)
    shutil.rmtree(base)
    assert_same_logits(stock(whole), peer)
    assert Tokenizer.load(whole).fingerprint == characters.fingerprint


def test_a_base_that_has_changed_or_gone_is_refused_and_a_copy_will_do(tmp_path, monkeypatch):
    base = saved_base(tmp_path)
    model = disturb(with_new_adapter(load_frozen(base), 2, 2))
    adapter = saved_adapter(model, base)
    base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="is an adapter for the base model"):
        load_language_model(adapter)
    other = tiny_model("llama")
    other.model.norm.weight.data[3] += 1e-3
    other.save_pretrained(base)
    with pytest.raises(InputError, match="has changed since"):
        load_language_model(adapter)
    monkeypatch.setenv("STOKER_BASE_MODEL", str(tmp_path / "moved"))
    assert_same_logits(load_language_model(adapter), model)


def test_an_adapter_that_is_not_whole_and_a_misspelt_layer_are_refused(tmp_path):
    base = saved_base(tmp_path)
    with pytest.raises(InputError, match=r"no layer v_prj\. Did you mean v_proj"):
        with_new_adapter(load_frozen(base), 2, 2, ["q_proj", "v_prj"])
    model = with_new_adapter(load_frozen(base), 2, 2)
    adapter = saved_adapter(model, base)
    weights = adapter_weights(model, model.state_dict())
    weights.popitem()
    write_weights(weights, adapter / ADAPTER_WEIGHTS)
    with pytest.raises(InputError, match="it lacks"):
        load_language_model(adapter)


@pytest.mark.parametrize("bf16", sweep_but([1], [False, True]))
def test_qlora_trains_on_4_bit_weights_and_loads_as_the_model_that_was_trained(bf16, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = saved_base(tmp_path, hidden_size=64, intermediate_size=64)
    model = disturb(with_new_adapter(load_frozen(base, "bf16" if bf16 else "fp32", in_4bit=True), 2, 2))
    assert model.forward.packs
    assert model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    with torch.autocast("cpu", enabled=bf16):
        loss = model.train()(**padded(ROWS)).loss
    assert all(gradient.any() for gradient in gradients(model, loss).values())
    merged = load_language_model(saved_adapter(model, base, in_4bit=True))
    torch.testing.assert_close(loss_alone(merged, ROWS), loss, rtol=2e-2 if bf16 else 1e-5, atol=0)


@pytest.mark.sweep
@pytest.mark.slow
def test_the_dpo_loss_and_its_update_equal_those_of_trl(tmp_path, characters):
    trl = pytest.importorskip("trl")
    import numpy as np
    from datasets import Dataset
    from transformers import AutoTokenizer

    from stoker.tasks.finetune.dpo import dpo_loss

    characters.save(tmp_path)
    reference = tiny_model("llama", vocab_size=characters.vocab_size)
    policy = disturb(copy.deepcopy(reference))
    model = copy.deepcopy(policy)
    pairs = [
        {"prompt": "a cat ", "chosen": "sat", "rejected": "ran off"},
        {"prompt": "a ", "chosen": "dog", "rejected": "o"},
    ]
    options = trl.DPOConfig(
        tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, activation_checkpointing=False, report_to=[]
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, split_special_tokens=False)
    peer = trl.DPOTrainer(
        policy, reference, options, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )
    expected = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset)))

    rows = []
    for pair in pairs:
        for side in ("chosen", "rejected"):
            ids = np.array([*characters.encode(pair["prompt"] + pair[side]), characters.end_id])
            rows.append((ids, np.arange(len(ids)) >= len(pair["prompt"])))
    batch = {name: tensor.unflatten(0, (2, 2)) for name, tensor in padded(rows).items()}
    before = ready_for_rows(reference)(**batch, by_row=True).log_probs.detach()
    loss = dpo_loss(ready_for_rows(model)(**batch, by_row=True).log_probs, before, 0.3)["loss"]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model, loss), gradients(policy, expected), rtol=1e-3, atol=2e-5)
