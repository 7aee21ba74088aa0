"""What is measured of a model of transformers before it is used."""

import copy
import importlib.util
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from gpt_samples import sweep_but
from huggingface_samples import disturb, gradients, tiny_model
from torch.nn import functional as F

from stoker.generation.context import fast_paths_of
from stoker.models.huggingface.scoring import score_from_logits, score_targets_only
from stoker.models.huggingface.trial import require_causal
from stoker.models.language import new_language_model, precision_for
from stoker.runtime.errors import InputError
from stoker.settings import TrainingSettings
from stoker.tasks.keywords.keyword_gpt import KeywordGPT
from stoker.tasks.text.model import with_safe_precision

IDS = torch.randint(1, 96, (3, 11), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS[:, :-1], "shift_labels": IDS[:, 1:].masked_fill(IDS[:, 1:] % 3 == 0, -100)}


def loss_of_logits(model):
    return F.cross_entropy(model(input_ids=BATCH["input_ids"]).logits.transpose(1, 2), BATCH["shift_labels"])


def built(tmp_path, **config):
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    return new_language_model(path, 96)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind"),
    sweep_but(
        [0, 3],
        [
            ("bart", "trained"),
            ("mamba", "trained"),
            ("gemma2", "trained"),
            ("roberta", "refused"),
            ("xlnet", "refused"),
        ],
    ),
)
def test_a_family_reports_the_loss_of_its_logits_or_is_refused(family, kind, tmp_path):
    spec = importlib.util.spec_from_file_location("sweep", Path(__file__).parents[2] / "scripts" / "sweep_families.py")
    spec.loader.exec_module(sweep := importlib.util.module_from_spec(spec))
    result = sweep.try_family(family, tmp_path)
    assert result.kind == kind, result.detail
    assert ("sees the tokens" in result.detail) == (kind == "refused")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weak_look_at_the_next_token_is_found(dtype):
    model = tiny_model("llama").to(dtype)
    require_causal(model, "it")
    model.model.norm.register_forward_hook(lambda layer, args, output: output + 0.002 * output.roll(-1, 1))
    with pytest.raises(InputError, match="not a causal"):
        require_causal(model, "it")


def test_the_trials_keep_the_users_choice_of_tf32(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    model, seen = tiny_model("llama"), set()
    model.register_forward_hook(lambda *_: seen.add(matmul.fp32_precision))
    require_causal(model, "it")
    assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")


def test_a_model_that_does_not_run_on_the_host_is_still_checked(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    model, calls = tiny_model("llama"), []

    def fail_once_and_look_ahead(layer, args, output):
        calls.append(True)
        if len(calls) == 1:
            raise NotImplementedError("no kernel for the host")
        return output + output.roll(-1, 1)

    model.model.norm.register_forward_hook(fail_once_and_look_ahead)
    with pytest.raises(InputError, match="not a causal"):
        require_causal(model, "it")


@pytest.mark.parametrize(("family", "picked"), [("gemma3_text", "fp32"), ("llama", "fp16")])
def test_fp16_is_not_picked_for_a_model_that_overflows_in_it(family, picked, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert precision_for(tmp_path, "auto", torch.device("cuda")) == picked
    assert with_safe_precision(replace(TrainingSettings(), precision="fp16"), tmp_path).precision == picked
    if picked != "fp16":
        with pytest.raises(InputError, match="overflows in fp16"):
            precision_for(tmp_path, "fp16", torch.device("cuda"))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_large_model_is_tried_once_and_other_weights_are_tried_again(family, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr("stoker.models.huggingface.trial._FEWEST_WEIGHTS_REMEMBERED", 0)

    def start(model):
        calls = []
        model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(True))
        require_causal(model, "it")
        scorer = score_targets_only(model)
        return (scorer.packs, scorer.picks_targets, scorer.has_plain_head, fast_paths_of(model)), calls

    found, calls = start(tiny_model(family))
    assert len(calls) > 10 and found[0] == (family == "llama")
    assert start(tiny_model(family)) == (found, [])
    assert start(disturb(tiny_model(family)))[1]


def test_the_trials_leave_no_trace(tmp_path):
    model = built(tmp_path, model_type="rwkv", hidden_size=16, num_hidden_layers=7).train()
    before = copy.deepcopy((torch.get_rng_state(), model.state_dict()))
    require_causal(model, "it")
    score_from_logits(model)
    torch.testing.assert_close((torch.get_rng_state(), model.state_dict()), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


def test_a_fast_path_that_would_change_the_loss_is_not_taken():
    stock = tiny_model("llama")
    # Each position's logits take in those before it, so the head needs them all.
    stock.lm_head.register_forward_hook(lambda layer, args, output: output.cumsum(1))
    model = copy.deepcopy(stock)
    score_from_logits(model)
    torch.testing.assert_close(model(**BATCH).loss, loss_of_logits(stock))


def test_the_balancing_of_experts_steers_the_update_and_is_not_reported():
    stock = disturb(tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)).train()
    model = copy.deepcopy(stock)
    score_from_logits(model)
    loss = model(**BATCH).loss
    expected = loss_of_logits(stock)
    torch.testing.assert_close(loss, expected)
    with_penalty = expected + 0.5 * stock(input_ids=BATCH["input_ids"]).aux_loss
    torch.testing.assert_close(gradients(model, loss), gradients(stock, with_penalty), rtol=1e-3, atol=2e-5)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_a_compiled_model_scores_each_batch_without_compiling_again(family):
    stock = tiny_model(family, num_hidden_layers=1)
    model = copy.deepcopy(stock)
    score_from_logits(model)
    graphs = []
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    counts = []
    for ids in (IDS, IDS.flip(0, 1), IDS.roll(1)):
        expected = F.cross_entropy(stock(input_ids=ids[:, :-1]).logits.transpose(1, 2), ids[:, 1:])
        torch.testing.assert_close(model(input_ids=ids[:, :-1], shift_labels=ids[:, 1:]).loss, expected)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def test_keyword_gpt_shifts_the_labels_of_a_class_that_does_not(tmp_path):
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    model = KeywordGPT(disturb(built(tmp_path, model_type="mbart", **sizes)).eval(), end_id=0)
    output = model(IDS[:, 3:], IDS[:, :3], labels=IDS[:, 3:])
    logits = model.model(input_ids=IDS).logits
    torch.testing.assert_close(output.loss, F.cross_entropy(logits[:, 2:-1].transpose(1, 2), IDS[:, 3:]))
