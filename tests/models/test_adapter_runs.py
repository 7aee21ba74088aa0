"""Runs with adapters: on added tokens, on quantised bases, and on bases that move or get a new commit."""

import json
import shutil

import pytest
import torch
from chat_samples import CHATML, stock_ids, stock_tokenizer, user, write_model
from gpt_samples import sweep_but
from huggingface_samples import disturb
from safetensors.torch import load_file

from stoker.models.language import load_language_model
from stoker.runtime.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_VARIABLE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUICK = ("--precision", "fp32", "--log-to", "--val-fraction", 0, "--max-steps", 2)
TAGS = {"two": "<even>", "three": "<odd>"}
IDS = torch.arange(5, 20)[None]


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base")


@pytest.fixture
def rows(tmp_path, write_rows):
    return write_rows(tmp_path / "rows.jsonl", [{"prompt": word, "completion": "Four"} for word in TAGS] * 4)


@pytest.fixture
def tagged(tmp_path, write_rows):
    return write_rows(tmp_path / "tagged.jsonl", [{"prompt": word, "completion": tag} for word, tag in TAGS.items()])


def stock_model(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **options)


def stock_adapter(folder):
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(folder)


def grown(base, tied=False):
    """The model and the tokenizer with two more tokens, whose rows are alike."""
    tokenizer, model = stock_tokenizer(base), stock_model(base)
    if tied:
        model.config.tie_word_embeddings = True
        model.lm_head.weight = model.model.embed_tokens.weight
        model.save_pretrained(base)
    tokenizer.add_tokens(list(TAGS.values()))
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def grow(base, tied=False):
    for part in grown(base, tied):
        part.save_pretrained(base)


def config_of(adapter):
    return json.loads((adapter / ADAPTER_CONFIG).read_text())


def rows_trained(adapter):
    tokens = (config_of(adapter)["trainable_token_indices"] or {}).values()
    return {token for ids in tokens for token in stock_tokenizer(adapter).convert_ids_to_tokens(ids)}


def assert_same_logits(model, other):
    ids = torch.cat([IDS, torch.tensor([[len(other.get_input_embeddings().weight) - 1, 5]])], dim=1)
    torch.testing.assert_close(model(input_ids=ids).logits, other(input_ids=ids).logits, rtol=1e-4, atol=1e-4)


def stop_after(run, step):
    """Leave the run as it was at that step, and return the weights that it had ended with."""
    weights = {name: weight.clone() for name, weight in load_file(run / "final" / ADAPTER_WEIGHTS).items()}
    for folder in [run / "final", *run.glob("checkpoint-*")]:
        if folder.name != f"checkpoint-{step}":
            shutil.rmtree(folder)
    (run / "summary.json").unlink()
    return weights


def assert_ended_with(run, weights):
    torch.testing.assert_close(load_file(run / "final" / ADAPTER_WEIGHTS), weights, rtol=0, atol=0)


@pytest.mark.parametrize("tied", sweep_but([1], [False, True]))
def test_added_tokens_are_learnt_and_reach_peft_the_export_and_a_resumed_run(cli, base, tagged, tmp_path, tied):
    grow(base, tied)
    run = tmp_path / "run"
    flags = ("--model", base, *QUICK, "--max-steps", 30, "--lr", 0.02, "--save-steps", 28, "--output-dir", run)
    assert "<even>, <odd>" in cli("finetune", tagged, *flags).err
    cli("export", run / "final", tmp_path / "merged")
    tokenizer = stock_tokenizer(run / "final")
    for model in (stock_adapter(run / "final"), stock_model(tmp_path / "merged")):
        for word, tag in TAGS.items():
            ids = torch.tensor([stock_ids(tokenizer, [user(word)], add_generation_prompt=True)])
            assert tokenizer.decode(model(input_ids=ids).logits[0, -1].argmax()) == tag
    assert cli("generate", run / "final", "--prompt", "three").out == "<odd>\n"
    weights = stop_after(run, 28)
    cli("finetune", tagged, *flags)
    assert_ended_with(run, weights)


@pytest.mark.sweep
def test_an_adapter_that_is_trained_further_gains_rows_and_a_fork_cannot(cli, base, rows, tagged, tmp_path):
    grow(base)
    first, second = tmp_path / "first", tmp_path / "second"
    cli("finetune", rows, "--model", base, *QUICK, "--lr", 0.01, "--output-dir", first)
    assert rows_trained(first / "final") == {"<|im_start|>", "<|im_end|>"}
    refusal = cli("finetune", tagged, "--fork", first, *QUICK, "--max-steps", 4, "--output-dir", second, status=2)
    assert "Give the run as --model" in refusal.err
    cli("finetune", tagged, "--model", first / "final", *QUICK, "--lr", 1e-12, "--output-dir", second)
    assert rows_trained(second / "final") == {"<|im_start|>", "<|im_end|>", *TAGS.values()}
    assert_same_logits(stock_adapter(second / "final"), stock_adapter(first / "final"))


@pytest.mark.sweep
def test_a_token_of_the_template_is_trained_only_if_the_model_does_not_predict_it(cli, base, tagged, tmp_path):
    grow(base)
    (template := tmp_path / "template.jinja").write_text(CHATML + "{# <even> <odd> #}")
    flags = ("--chat-template", template, *QUICK)
    cli("finetune", tagged, "--model", base, *flags, "--max-steps", 20, "--lr", 0.02, "--output-dir", tmp_path / "new")
    assert rows_trained(tmp_path / "new/final") >= set(TAGS.values())
    cli("export", tmp_path / "new/final", tmp_path / "merged")
    cli("finetune", tagged, "--model", tmp_path / "merged", *flags, "--output-dir", tmp_path / "known")
    assert rows_trained(tmp_path / "known/final").isdisjoint(TAGS.values())


@pytest.mark.parametrize("rank", [0, 4])
def test_an_added_token_without_an_embedding_is_refused(cli, base, tagged, tmp_path, rank):
    grown(base)[1].save_pretrained(base)
    flags = ("--model", base, "--lora-rank", rank, *QUICK, "--output-dir", tmp_path / "run")
    assert "resize_token_embeddings" in cli("finetune", tagged, *flags, status=2).err


@pytest.mark.parametrize("tied", sweep_but([1], [False, True]))
@pytest.mark.parametrize(
    "targets", sweep_but([2], [["embed_tokens"], ["lm_head"], ["q_proj", "embed_tokens", "lm_head"]]), ids=str
)
def test_the_embedding_and_the_head_can_be_lora_targets(cli, base, tagged, tmp_path, targets, tied):
    grow(base, tied)
    final = tmp_path / "run/final"
    flags = ("--lora-targets", *targets, "--lr", 0.05, "--output-dir", final.parent)
    cli("finetune", tagged, "--model", base, *QUICK, *flags)
    weights = load_file(final / ADAPTER_WEIGHTS)
    assert all(weight.any() for weight in weights.values())
    assert all(any(f"{target}.lora_" in name for name in weights) for target in targets)
    assert_same_logits(load_language_model(final), stock_adapter(final))


@pytest.mark.parametrize("tied", sweep_but([1], [False, True]))
@pytest.mark.parametrize(
    "kind",
    sweep_but([0, 4], ["embed_tokens lm_head", "embed_tokens", "lm_head", "tied copies", "token rows", "frozen"]),
)
def test_pefts_adapter_with_a_grown_vocabulary_is_merged_and_trained_further(cli, base, tagged, tmp_path, kind, tied):
    from peft import LoraConfig, get_peft_model

    model, tokenizer = grown(base, tied)
    options = {
        "tied copies": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": tied},
        "token rows": {"trainable_token_indices": [len(tokenizer) - 1]},
        "frozen": {},
    }.get(kind, {"modules_to_save": kind.split()})
    peer = disturb(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **options)))
    for part in (peer, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    assert_same_logits(load_language_model(tmp_path / "adapter"), peer)
    cli("finetune", tagged, "--model", tmp_path / "adapter", *QUICK, "--lr", 1e-12, "--output-dir", tmp_path / "run")
    for load in (stock_adapter, load_language_model):
        assert_same_logits(load(tmp_path / "run/final"), peer)


def use_in_every_command(cli, model, rows, folder):
    assert cli("generate", model, "--prompt", "two", "--max-new-tokens", 2).out
    cli("evaluate", model, rows, "--max-new-tokens", 2)
    cli("export", model, folder / "merged")
    cli("finetune", rows, "--model", model, *QUICK, "--precision", "bf16", "--output-dir", folder / "further")
    text = ("--text-field", "completion", "--special-tokens", "parse", "--block-size", 4)
    cli("pretrain", rows, "--pretrained-model", model, *text, *QUICK, "--output-dir", folder / "pretrained")


@pytest.mark.sweep
def test_every_command_takes_pefts_adapter_with_a_grown_vocabulary(cli, base, tagged, tmp_path):
    from peft import LoraConfig, get_peft_model

    model, tokenizer = grown(base)
    peer = disturb(
        get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"]))
    )
    for part in (peer, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    tagged.write_text(tagged.read_text() * 4)
    use_in_every_command(cli, tmp_path / "adapter", tagged, tmp_path)
    assert_same_logits(stock_model(tmp_path / "merged"), peer)


@pytest.mark.parametrize("every_command", sweep_but([0], [False, True]))
def test_a_base_that_is_stored_in_4_bits_is_tuned_and_exported(cli, base, rows, tmp_path, every_command):
    pytest.importorskip("bitsandbytes")
    from peft import PeftModel
    from transformers import BitsAndBytesConfig

    small, run = tmp_path / "small", tmp_path / "run"
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for part in (stock_model(base, quantization_config=config, device_map="cpu"), stock_tokenizer(base)):
        part.save_pretrained(small)
    cli("finetune", rows, "--model", small, *QUICK, "--lr", 0.01, "--output-dir", run)
    cli("export", run, tmp_path / "merged")
    for name, model in {"adapter": run, "base": small}.items() if every_command else ():
        (tmp_path / f"of-{name}").mkdir()
        use_in_every_command(cli, model, rows, tmp_path / f"of-{name}")
    peer = PeftModel.from_pretrained(stock_model(small, device_map="cpu").dequantize(), run / "best")
    assert_same_logits(stock_model(tmp_path / "merged"), peer)
    cli("finetune", rows, "--model", small, "--lora-rank", 0, *QUICK, "--output-dir", tmp_path / "whole")
    before, after = (stock_model(folder, device_map="cpu") for folder in (small, tmp_path / "whole/final"))
    moved = after.model.layers[0].mlp.up_proj.weight - before.dequantize().model.layers[0].mlp.up_proj.weight
    assert 0 < moved.abs().max() < 0.01


def change(folder):
    model = stock_model(folder)
    model.model.norm.weight.data[3] += 0.5
    model.save_pretrained(folder)
    return folder


def test_a_run_resumes_with_its_base_in_a_new_place_and_with_no_other_model(cli, base, rows, tmp_path):
    run, moved = tmp_path / "run", tmp_path / "moved"
    command = ("finetune", rows, *QUICK, "--max-steps", 4, "--save-steps", 2, "--output-dir", run)
    cli(*command, "--model", base)
    weights = stop_after(run, 2)
    other = change(shutil.copytree(base, tmp_path / "other"))
    assert "has other weights" in cli(*command, "--model", other, status=2).err
    base.rename(moved)
    assert "`stoker finetune --model`" in cli(*command, "--model", base, status=2).err
    assert "after step 2" in cli(*command, "--model", moved).err
    assert_ended_with(run, weights)
    assert config_of(run / "final")["base_model_name_or_path"] == str(moved)
    cli("generate", run / "checkpoint-2", "--prompt", "two", "--max-new-tokens", 1)


@pytest.mark.sweep
def test_a_run_of_all_weights_does_not_resume_from_another_model(cli, base, rows, tmp_path):
    command = ("finetune", rows, *QUICK, "--lora-rank", 0, "--output-dir", tmp_path / "run")
    cli(*command, "--model", base)
    cli(*command, "--model", change(shutil.copytree(base, tmp_path / "other")), status=2)


@pytest.mark.sweep
def test_other_commands_are_told_of_a_moved_base_by_a_variable(cli, base, rows, tmp_path, monkeypatch):
    cli("finetune", rows, "--model", base, *QUICK, "--output-dir", tmp_path / "run")
    command = ("generate", tmp_path / "run", "--prompt", "two", "--max-new-tokens", 4)
    expected = cli(*command).out
    base.rename(tmp_path / "moved")
    assert BASE_VARIABLE in cli(*command, status=2).err
    monkeypatch.setenv(BASE_VARIABLE, str(tmp_path / "moved"))
    assert cli(*command).out == expected
    change(tmp_path / "moved")
    assert "is not that model" in cli(*command, status=2).err


def test_a_project_holds_no_absolute_path_in_its_models_and_can_move(cli, rows, tmp_path, monkeypatch):
    project = tmp_path / "project"
    write_model(project / "models/base")
    monkeypatch.chdir(project)
    cli("finetune", rows, "--model", project / "models/base", *QUICK, "--output-dir", "runs/a")
    cli("export", "runs/a", "merged")
    for file in [*project.glob("runs/a/best/*"), *project.glob("merged/*")]:
        assert tmp_path.name.encode() not in file.read_bytes(), file
    peer = stock_adapter("runs/a/best")
    monkeypatch.chdir(tmp_path)
    project.rename("elsewhere")
    assert_same_logits(load_language_model("elsewhere/runs/a/best"), peer)


@pytest.mark.sweep
def test_a_new_commit_on_the_hub_refuses_no_adapter(cli, rows, tmp_path, monkeypatch):
    import huggingface_hub

    commits, cache = ["a" * 40], tmp_path / "cache"
    write_model(tmp_path / commits[0])

    def download(name, revision, **options):
        commit = revision or commits[-1]
        snapshot = cache / f"models--{name.replace('/', '--')}" / "snapshots" / commit
        return snapshot if snapshot.exists() else shutil.copytree(tmp_path / commit, snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    run = tmp_path / "run"
    command = ("finetune", rows, "--model", "made/up", *QUICK, "--save-steps", 1, "--output-dir", run)
    cli(*command)
    config = config_of(run / "final")
    assert (config["base_model_name_or_path"], config["revision"]) == ("made/up", commits[0])
    weights = stop_after(run, 1)

    commits.append("b" * 40)
    change(write_model(tmp_path / commits[1]))
    shutil.rmtree(cache)
    cli(*command)
    assert_ended_with(run, weights)

    # An adapter that records no commit finds its base among those that were downloaded.
    unpinned = shutil.copytree(run / "final", tmp_path / "unpinned")
    (unpinned / ADAPTER_CONFIG).write_text(json.dumps(config | {"revision": None}))
    assert_same_logits(load_language_model(unpinned), load_language_model(run / "final"))
