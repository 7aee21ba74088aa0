"""Model folders go in and out, through our GPT where it is exact and through transformers where it is not."""

import json

import pytest
import torch
from gpt_samples import in_transformers, random_gpt, random_ids, relative_error, saved
from torch.testing import assert_close

from stoker.generation.stock import StockDecoder
from stoker.kernels import matmul
from stoker.models.gpt.config import from_transformers
from stoker.models.gpt.model import GPT
from stoker.models.language import (
    context_length,
    load_language_model,
    new_language_model,
    prepare_for_decoding,
    vocabulary_size,
)
from stoker.runtime.errors import InputError
from stoker.runtime.hub import local_folder
from stoker.runtime.weights import write_weights

LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 48,
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return path


@pytest.mark.sweep
@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_hugging_faces_gpt2_gives_the_logits_of_transformers(monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr(matmul, "PREFER_ONEDNN", True)  # On no processor may the choice of library show.
    folder = local_folder("openai-community/gpt2")
    text = "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in my purse,"
    ids = AutoTokenizer.from_pretrained(folder)(text * 3, return_tensors="pt").input_ids
    ours = load_language_model("openai-community/gpt2")
    assert isinstance(ours, GPT)
    assert_close(ours(ids).logits, AutoModelForCausalLM.from_pretrained(folder)(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "modern", "llama"])
def test_a_folder_that_transformers_saved_again_loads_as_the_same_gpt(tmp_path, architecture):
    model, ids = random_gpt(architecture), random_ids(2, 9)
    in_transformers(saved(model, tmp_path / "ours")).save_pretrained(tmp_path / "stock", max_shard_size="10KB")
    loaded = load_language_model(tmp_path / "stock", dropout=0.2)
    assert isinstance(loaded, GPT)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert (context_length(loaded), vocabulary_size(loaded), loaded.config.dropout) == (160, 37, 0.2)
    assert all(parameter.requires_grad for parameter in loaded.parameters())


@pytest.mark.parametrize("model_type", ["gpt2", "nanochat"])
def test_keys_left_out_of_a_config_mean_what_they_do_in_transformers(model_type):
    from transformers import AutoConfig

    spelled_out = AutoConfig.for_model(model_type).to_dict()
    assert from_transformers({"model_type": model_type}) == from_transformers(spelled_out) is not None


def test_an_old_pickled_checkpoint_in_half_precision_loads(tmp_path):
    model = random_gpt("gpt2").half()
    (saved(model, tmp_path) / "model.safetensors").unlink()
    old = {name.removeprefix("transformer."): tensor for name, tensor in model.state_dict().items()}
    extras = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "lm_head.weight": old["wte.weight"]}
    torch.save(old | extras, tmp_path / "pytorch_model.bin")
    assert_close(load_language_model(tmp_path).state_dict(), model.float().state_dict())


@pytest.mark.parametrize(
    ("architecture", "change"),
    [
        ("gpt2", {"activation_function": "relu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"attn_pdrop": 0.3}),
        ("modern", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"stoker_layout": None}),
    ],
)
def test_a_variant_that_our_gpt_would_get_wrong_goes_to_transformers(tmp_path, architecture, change):
    edit_config(saved(random_gpt(architecture), tmp_path), **change)
    assert type(load_language_model(tmp_path)).__module__.startswith("transformers.")


def test_another_architecture_is_built_saved_and_loaded_through_transformers(tmp_path):
    model, ids = new_language_model(edit_config(tmp_path, **LLAMA), 37, dropout=0.25).eval(), random_ids(2, 9)
    assert (context_length(model), vocabulary_size(model), model.config.attention_dropout) == (48, 37, 0.25)
    folder = saved(model, tmp_path / "model")
    assert torch.equal(load_language_model(folder)(ids).logits, model(ids).logits)
    assert in_transformers(folder).generation_config.eos_token_id == 0


@pytest.mark.parametrize("architecture", ["gpt2", "modern", "llama"])
def test_decoding_in_bf16_stores_the_matrices_in_it_and_keeps_the_logits(tmp_path, architecture):
    is_ours, ids = architecture != "llama", random_ids(2, 9)
    model = random_gpt(architecture) if is_ours else new_language_model(edit_config(tmp_path, **LLAMA), 37)
    expected = model(ids).logits.detach()
    prepare_for_decoding(model, torch.device("cpu"), "bf16")
    assert {x.dtype for name, x in model.named_parameters() if "proj" in name} == {torch.bfloat16}
    with torch.autocast("cpu", torch.bfloat16):
        logits = StockDecoder(model).next_logits([tuple(row) for row in ids.tolist()])
    assert relative_error(logits, expected[:, -1]) < 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_embd": 32}, "do not fit its config.json"),
        ({"n_layer": 3}, "h.2.* is absent"),
        ({"n_layer": 1}, "h.1.* should be absent"),
        ({"n_head": "two"}, "config.json does not describe a model"),
        ({"model_type": None}, "model_type"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "home_made", "auto_map": {"AutoConfig": "code.Config"}}, "never runs code"),
    ],
)
def test_a_config_that_does_not_match_is_refused(tmp_path, change, message):
    edit_config(saved(random_gpt("gpt2"), tmp_path), **change)
    with pytest.raises(InputError, match=message):
        load_language_model(tmp_path)


def test_a_head_that_differs_from_its_tied_embedding_is_not_dropped(tmp_path):
    edit_config(saved(random_gpt("gpt2", tie_embeddings=False), tmp_path), tie_word_embeddings=True)
    with pytest.raises(InputError, match="tie_word_embeddings"):
        load_language_model(tmp_path)


def test_missing_weights_are_never_filled_in_at_random(tmp_path):
    model = new_language_model(edit_config(tmp_path, **LLAMA), 37)
    state = {name: tensor for name, tensor in model.state_dict().items() if "up_proj" not in name}
    write_weights(state, saved(model, tmp_path) / "model.safetensors")
    with pytest.raises(InputError, match="up_proj"):
        load_language_model(tmp_path)


def test_a_pickle_that_holds_more_than_weights_is_refused(tmp_path):
    (saved(random_gpt("gpt2"), tmp_path) / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        load_language_model(tmp_path)
    torch.save({"place": tmp_path}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than weights"):
        load_language_model(tmp_path)
