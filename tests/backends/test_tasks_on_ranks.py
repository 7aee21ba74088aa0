"""The training commands on two ranks, against the same commands in one process."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from rank_models import assert_near, backend_for, command, error_of, final_weights, zero_config
from rank_pair import Pair
from torch import nn
from toys import counting_reruns, rows_of

from stoker.backends.choose import choose_backend
from stoker.backends.sharded import build_once
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.optim.shards import whole
from stoker.runtime.world import join_world

pytestmark = pytest.mark.slow


def swept(*cases):
    return [pytest.param(case, marks=pytest.mark.sweep) for case in cases]


@pytest.fixture
def flags_of(tmp_path):
    def flags(engine):
        if not engine.startswith("zero"):
            return ["--backend", engine]
        (path := tmp_path / "ds.json").write_text(json.dumps(zero_config(engine)))
        return ["--deepspeed-config", path]

    return flags


@pytest.fixture
def both_ways(pair, flags_of, tmp_path):
    """Run a command alone and on two ranks, check that the models are the same, and return both run folders."""

    def run(engine, *arguments):
        alone, together = tmp_path / "alone", tmp_path / "together"
        results = [counting_reruns(command, *arguments, "--output-dir", alone)]
        results += pair(counting_reruns, command, *arguments, *flags_of(engine), "--output-dir", together)
        (_, first, second), reruns = zip(*results, strict=True)
        assert [count > 0 for count in reruns] == ["--activation-checkpointing" in arguments] * 3
        assert "Finished" in first
        # DeepSpeed names the device on every rank, in whichever test first imports it.
        assert [line for line in second.splitlines() if "real_accelerator.py" not in line] == []
        assert_near(final_weights(together), final_weights(alone))
        return alone, together

    return run


def column(run, tag):
    return [row[tag] for row in rows_of(run) if tag in row]


@pytest.mark.parametrize("architecture", ["modern", *swept("gpt2")])
@pytest.mark.parametrize("engine", ["ddp", *swept("fsdp", "accelerate", "zero2", "zero3")])
def test_pretrain_gives_one_process_s_model_and_logs(both_ways, pretrain, engine, architecture):
    options = ["--architecture", architecture, "--eval-steps", 3, "--gradient-stats-steps", 2]
    alone, together = both_ways(engine, *pretrain, *options, "--activation-checkpointing")
    assert column(together, "step") == [1, 2, 3, 4, 5, 6]
    for tag in ("train/loss", "eval/loss", "grad_norm_block_1", "grad_cos_sim_block_1"):
        assert column(together, tag) == pytest.approx(column(alone, tag), abs=1e-4)
        assert column(together, tag)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
@pytest.mark.sweep
def test_a_model_of_transformers_trains_and_exports(both_ways, pretrain, engine, tmp_path):
    from transformers import AutoModelForCausalLM

    sizes = {"hidden_size": 12, "intermediate_size": 15, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 64, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = pretrain.index("--n-layer")
    arguments = [*pretrain[:shape], *pretrain[shape + 6 :], "--model-config", tmp_path / "config.json"]
    alone, together = both_ways(engine, *arguments, "--activation-checkpointing")
    command("export", together / "checkpoint-6", tmp_path / "exported")
    exported, expected = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "exported", alone / "final"))
    assert_near(exported.state_dict(), expected.state_dict())


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.sweep
def test_export_from_a_sharded_run_loads_in_stock_transformers(both_ways, pretrain, engine, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    alone, together = both_ways(engine, *pretrain, "--architecture", "gpt2")
    command("export", together / "checkpoint-6", tmp_path / "exported")
    ids = AutoTokenizer.from_pretrained(tmp_path / "exported")("the value", return_tensors="pt").input_ids
    exported, expected = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "exported", alone / "final"))
    assert_near(exported(ids).logits, expected(ids).logits)


def one_tensor_at_a_time(*arguments):
    def looping(kind):
        return lambda *settings, **options: kind(*settings, **options | {"fused": False, "foreach": False})

    with patch.multiple("stoker.optim.build", AdamW=looping(torch.optim.AdamW), SGD=looping(torch.optim.SGD)):
        command(*arguments)


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_fsdp_in_bf16_steps_the_sharded_and_whole_weights_of_a_group_together(pair, pretrain, tmp_path, optimizer):
    arguments = [*pretrain, "--architecture", "gpt2", "--precision", "bf16", "--backend", "fsdp", "--max-steps", 1]
    arguments += ["--optimizer", optimizer, "--output-dir"]
    pair(command, *arguments, tmp_path / "together")
    pair(one_tensor_at_a_time, *arguments, tmp_path / "apart")
    assert_near(final_weights(tmp_path / "together"), final_weights(tmp_path / "apart"), 1e-7)


def cut_back(run, step):
    """Leave the run as a kill after this step's checkpoint would."""
    for folder in [run / "final", *run.glob("checkpoint-*")]:
        if folder.name != f"checkpoint-{step}":
            shutil.rmtree(folder)
    (run / "summary.json").unlink()


@pytest.mark.parametrize("engine", ["fsdp", *swept("ddp", "zero3")])
def test_three_steps_on_two_ranks_and_the_rest_on_one_and_the_reverse(both_ways, pair, pretrain, flags_of, engine):
    arguments = [*pretrain, "--global-batch-size", 4, "--save-steps", 3]
    alone, together = both_ways(engine, *arguments)
    expected, losses = final_weights(alone), column(alone, "train/loss")
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    cut_back(alone, 3)
    cut_back(together, 3)
    assert "after step 3" in command(*arguments, "--output-dir", together)
    assert "after step 3" in pair(command, *arguments, *flags_of(engine), "--output-dir", alone)[0]
    for run in (alone, together):
        assert_near(final_weights(run), expected)
        assert column(run, "train/loss") == pytest.approx(losses, abs=1e-5)


@pytest.mark.sweep
def test_two_ranks_share_a_preset_s_batch_and_the_same_command_continues(both_ways, pair, pretrain):
    flags = "--preset nano --n-embd 8 --block-size 8 --optimizer adamw --eps 1e-4 --precision fp32 --device cpu"
    arguments = [*pretrain[:3], *flags.split(), "--gradient-accumulation", 2, "--max-steps", 2, "--save-steps", 1]
    _, together = both_ways("ddp", *arguments)
    expected = {name: tensor.clone() for name, tensor in final_weights(together).items()}
    cut_back(together, 1)
    printed = pair(command, *arguments, "--output-dir", together)[0]
    assert "after step 1" in printed
    assert "--global-batch-size 64" in printed
    assert_near(final_weights(together), expected, 0)


@pytest.mark.parametrize("task", ["keywords", "finetune", "classify"])
@pytest.mark.sweep
def test_every_task_picks_the_same_update_on_two_ranks(pair, tmp_path, task):
    from chat_samples import write_model
    from image_samples import write_classes

    data = tmp_path / "rows.jsonl"
    if task == "classify":
        data, flags = write_classes(tmp_path / "photos", {"a": 20, "b": 20}), ["--model", "convnet", "--n-embd", 8]
    elif task == "keywords":
        data.write_text("\n".join(json.dumps({"keywords": ["cat"], "text": f"cat {n}"}) for n in range(70)))
        flags = ["--tokenizer", "char", "--n-embd", 8]
    else:
        data.write_text("\n".join(json.dumps({"prompt": "two " * n, "completion": "Four"}) for n in range(1, 21)))
        flags = ["--model", write_model(tmp_path / "base"), "--gradient-accumulation", 2]
    arguments = [task, data, *flags, "--val-fraction", 0, "--epochs", 1, "--precision", "fp32", "--output-dir"]
    command(*arguments, tmp_path / "alone")
    pair(command, *arguments, tmp_path / "together")
    alone, together = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("alone", "together"))
    assert together["global_batch_size"] == alone["global_batch_size"]
    assert column(tmp_path / "together", "step") == column(tmp_path / "alone", "step")


@pytest.mark.sweep
def test_four_ranks_derive_their_accumulation_and_take_over_the_shards_of_two(both_ways, pretrain):
    arguments = [*pretrain, "--global-batch-size", 16, "--save-steps", 3, "--optimizer", "muon"]
    alone, together = both_ways("fsdp", *arguments)
    cut_back(together, 3)
    four = Pair(4)
    try:
        four(command, *arguments, "--backend", "fsdp", "--output-dir", together)
    finally:
        four.close()
    assert json.loads((together / "config.json").read_text())["gradient_accumulation"] == 2
    assert_near(final_weights(together), final_weights(alone))


@pytest.mark.sweep
def test_a_fork_keeps_the_moments_of_another_engine(both_ways, pair, pretrain, flags_of, tmp_path):
    alone, together = both_ways("fsdp", *pretrain)
    longer = [*pretrain, "--max-steps", 8]
    command(*longer, "--fork", alone, "--output-dir", tmp_path / "a")
    pair(command, *longer, *flags_of("zero3"), "--fork", together, "--output-dir", tmp_path / "b")
    assert_near(final_weights(tmp_path / "b"), final_weights(tmp_path / "a"))


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
@pytest.mark.sweep
def test_keywords_gives_one_process_s_model(both_ways, pretrain, engine, tmp_path):
    words = ["cat", "dog", "fox", "owl", "hen"]
    rows = [
        {"keywords": [a, b], "text": f"the {a} sees the{' big' * len(set(a + b))} {b}"} for a in words for b in words
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["keywords", tmp_path / "rows.jsonl", *pretrain[3:], "--block-size", 64, "--val-fraction", 0.2]
    alone, together = both_ways(engine, *arguments, "--eval-batch-size", 2)
    assert column(together, "eval/loss") == pytest.approx(column(alone, "eval/loss"), abs=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_classify_scores_every_image_once(pair, flags_of, engine, tmp_path, cli):
    from PIL import Image

    for number in range(19):
        folder = tmp_path / "photos" / ("train" if number < 14 else "val") / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (200 * (number % 2), 10 * number, 50)).save(folder / f"{number}.png")
    run, sizes = tmp_path / "run", ["--n-embd", 16, "--batch-size", 4, "--eval-batch-size", 2, "--epochs", 2]
    options = [*sizes, "--precision", "fp32", "--optimizer", "adamw", "--ema" if engine != "zero3" else "--no-ema"]
    pair(command, "classify", tmp_path / "photos", *options, *flags_of(engine), "--output-dir", run)
    scores = json.loads(cli("evaluate", run / "final", tmp_path / "photos" / "val", "--json").out)
    assert scores["count"] == 5
    assert column(run, "eval/loss")[-1] == pytest.approx(scores["loss"], abs=1e-4)


def exchanges_of(*arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        command(*arguments)
    return {event.name() for event in profile.profiler.kineto_results.events() if event.name().startswith("c10d::")}


@pytest.mark.sweep
def test_fsdp_takes_no_coalesced_exchange_since_gloo_can_crash_after_one(pair, pretrain, flags_of, tmp_path):
    options = ["--optimizer", "muon", "--max-steps", 2, "--output-dir", tmp_path / "run"]
    for names in pair(exchanges_of, *pretrain, *flags_of("fsdp"), *options):
        assert names
        assert not [name for name in names if "coalesced" in name]


def gathered_rows(rows):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (join_world().size,))
    return whole(distribute_tensor(torch.arange(rows * 3.0).view(rows, 3), mesh, [Shard(0)]))


@pytest.mark.parametrize("rows", [1, 4, 5])
def test_empty_and_uneven_shards_gather_into_the_whole(pair, rows):
    for gathered in pair(gathered_rows, rows):
        assert torch.equal(gathered, torch.arange(rows * 3.0).view(rows, 3))


@pytest.mark.sweep
def test_a_head_on_stored_features_learns_the_same_on_two_ranks(pair, tmp_path):
    from image_samples import write_classes
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16, patch_size=8)
    Dinov2Model(config).save_pretrained(tmp_path / "base")
    flags = [write_classes(tmp_path / "photos", {"a": 11, "b": 4}), "--model", tmp_path / "base", "--max-steps", 4]
    flags += ["--freeze-backbone", "--no-crop", "--no-flip", "--global-batch-size", 5, "--precision", "fp32"]
    command("classify", *flags, "--output-dir", tmp_path / "alone")
    pair(command, "classify", *flags, "--output-dir", tmp_path / "together")
    assert_near(final_weights(tmp_path / "together"), final_weights(tmp_path / "alone"))
    assert len(list((tmp_path / "together/data").glob("features-*.npy"))) == 2


CONFIG = GPTConfig(architecture="gpt2", vocab_size=64, block_size=8, n_layer=4, n_head=2, n_embd=16)


def bytes_held(model):
    tensors = (getattr(weight, "_local_tensor", weight) for weight in model.parameters())
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def build_sharded():
    calls = []

    def build():
        calls.append(True)
        return GPT(CONFIG)

    before_sharding = bytes_held(build_once(build, join_world()))
    return before_sharding, bytes_held(choose_backend("fsdp").build_model(build, torch.device("cpu"))), len(calls)


def test_under_fsdp_only_the_first_rank_ever_builds_the_whole_model(pair):
    model = GPT(CONFIG)
    whole, one_number_each = bytes_held(model), 4 * len(list(model.parameters()))
    assert pair(build_sharded) == [(whole, whole / 2, 2), (one_number_each, whole / 2, 0)]


def build_for_stage_3():
    """Where the built model is, and the most that this rank holds of it while the engine starts."""
    import deepspeed.comm

    backend, held, broadcast = backend_for("zero3"), [], deepspeed.comm.broadcast
    model = backend.build_model(lambda: GPT(CONFIG), torch.device("meta"))
    places = {weight.device.type for weight in model.parameters()}

    def measure_and_broadcast(*arguments):
        held.append(bytes_held(model))
        broadcast(*arguments)

    with patch.object(deepspeed.comm, "broadcast", measure_and_broadcast):
        backend.attach(model, [torch.optim.SGD(model.parameters())])
    return places, max(held)


@pytest.mark.sweep
def test_stage_3_takes_one_weight_at_a_time_from_the_first_rank_s_host(pair):
    model = GPT(CONFIG)
    largest, one_number_each = max(weight.nbytes for weight in model.parameters()), 4 * len(list(model.parameters()))
    (places, _), (_, most) = pair(build_for_stage_3)
    assert places == {"cpu"}
    assert largest <= most <= largest + one_number_each


def build_unsendable():
    def build():
        model = nn.Linear(2, 2)
        model.register_forward_hook(lambda module, inputs, output: output + 1)
        return model

    return choose_backend("fsdp").build_model(build, torch.device("cpu"))(torch.ones(2)).tolist()


def test_a_model_that_cannot_be_sent_is_built_on_each_rank(pair):
    first, second = pair(build_unsendable)
    assert first == second


def test_a_misspelt_back_end_gets_a_suggestion():
    assert "Did you mean fsdp?" in error_of(choose_backend, "fdsp")


@pytest.mark.sweep
@pytest.mark.parametrize(("engine", "kind"), [("ddp", "pairs"), ("fsdp", "conversations")])
def test_finetune_gives_one_process_s_adapter_also_from_shards(engine, kind, pair, tmp_path):
    from chat_samples import write_model
    from safetensors.torch import load_file

    answers = {"chosen": "Four", "rejected": "six"} if kind == "pairs" else {"completion": "Four"}
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": "two " * count} | answers) + "\n" for count in range(1, 21)))
    recipe = "--global-batch-size 5 --batch-size 2 --max-steps 2 --save-steps 1 --max-scored 1 --eps 1e-4"
    arguments = ["finetune", rows, "--model", write_model(tmp_path / "base"), *recipe.split(), "--precision", "fp32"]
    alone, together = tmp_path / "alone", tmp_path / "together"
    command(*arguments, "--output-dir", alone)
    pair(command, *arguments, "--backend", engine, "--output-dir", together)
    expected = load_file(alone / "final" / "adapter_model.safetensors")
    assert_near(load_file(together / "final" / "adapter_model.safetensors"), expected)
    cut_back(together, 1)
    assert "after step 1" in command(*arguments, "--output-dir", together)
    assert_near(load_file(together / "final" / "adapter_model.safetensors"), expected)
