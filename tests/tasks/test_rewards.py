"""`stoker finetune --reward`: the functions, the update, and the run around them."""

import asyncio
import json
import math
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_samples import assistant, stock_ids, stock_tokenizer, user, write_model
from safetensors.torch import load_file
from toys import Crash, CrashAt

import stoker
from stoker.data.chat.columns import Columns
from stoker.data.readers import ReadOptions, Record
from stoker.tasks.finetune import RewardSettings
from stoker.tasks.finetune.grpo import MOST_TIED_STEPS, Rollout, advantages_of, counted_rewards
from stoker.tasks.finetune.rewards import Answered, Reward, reward_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [{"prompt": f"What is {number} and two?", "number": number} for number in range(20)]
SMALL = {"num_generations": 4, "max_new_tokens": 5, "precision": "fp32", "log_to": (), "device": "cpu"}
FLAGS = ("--num-generations", 4, "--max-new-tokens", 5, "--precision", "fp32", "--log-to")
CHECKS = """
from pathlib import Path
Path(__file__).with_name("ran").touch()

def low_ids(completion_ids, number, **columns):
    return [-sum(ids) / len(ids) if own % 2 else 0 for ids, own in zip(completion_ids, number)]
"""


def low_ids(completion_ids):
    return [-sum(ids) / len(ids) for ids in completion_ids]


def logged(run, tag):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[tag] for row in rows if tag in row}


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def judge(reward, *fields, texts=("an answer",), **reading):
    records = [Record(own, Path("rows.jsonl"), line) for line, own in enumerate(fields, 1)]
    rows = reward_rows(records, Columns(), ReadOptions(), **reading)
    function = Reward(RewardSettings.from_values({"reward": reward}))
    function.check(rows)
    return function([Answered(row, text, (7, 8)) for row in rows for text in texts]).totals


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def train(base, tmp_path):
    def run(name="run", reward=low_ids, rows=ROWS, **flags):
        flags = {"model": base, "max_steps": 3, "val_fraction": 0, **SMALL, **flags}
        return stoker.finetune(rows, reward=reward, output_dir=tmp_path / name, **flags)

    return run


@pytest.fixture
def command(base, tmp_path):
    """Without its folder. The reward's file leaves a mark when it is run."""
    (tmp_path / "checks.py").write_text(CHECKS)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    reward = f"{tmp_path / 'checks.py'}:low_ids"
    return ["finetune", tmp_path / "rows.jsonl", "--model", base, "--reward", reward, "--max-steps", 3, *FLAGS]


def test_a_function_gets_strings_or_turns_and_every_column_as_it_is():
    seen = []

    def note(**given):
        seen.append(given)
        return [0]

    columns = {"words": ["a", "b"], "level": 3, "hint": "A long text that is meant for the reward and not the model."}
    judge(note, {"prompt": "Hi", **columns})
    judge(note, {"prompt": [user("Hi")]})
    judge(note, {"messages": [user("Hi"), assistant("Yes?"), user("Well"), assistant("Secret")]})
    assert (seen[0]["prompts"], seen[0]["completions"]) == (["Hi"], ["an answer"])
    assert {name: seen[0][name] for name in columns} == {name: [value] for name, value in columns.items()}
    assert (seen[0]["completion_ids"], seen[0]["trainer_state"].global_step) == ([[7, 8]], 0)
    assert (seen[1]["prompts"], seen[1]["completions"]) == ([[user("Hi")]], [[assistant("an answer")]])
    assert (seen[2]["prompts"], seen[2]["answer"]) == ([[user("Hi"), assistant("Yes?"), user("Well")]], ["Secret"])


def test_functions_of_every_form_are_added_and_none_does_not_apply():
    async def later(completions, **columns):
        await asyncio.sleep(0)
        return np.array([1.0, 2.0])

    functions = [later, lambda completions: torch.tensor([[10], [20]]), lambda completions: [None, True]]
    assert judge(functions, {"prompt": "Hi"}, texts="ab") == [11, 23]
    assert judge(functions[-1], {"prompt": "Hi"}, texts="ab") == [None, 1]

    async def in_a_notebook():
        return judge(later, {"prompt": "Hi"}, texts="ab")

    assert asyncio.run(in_a_notebook()) == [1, 2]


def test_the_built_in_rewards():
    row = {"question": "Two and two?", "answer": 4}
    assert judge("exact_match", row, texts=[" 4\n", "5"], answers_needed=True) == [1, 0]
    assert judge("valid_json", row, texts=['{"a": 1}', "4", '{"a": NaN}', "{"]) == [1, 0, 0, 0]
    whole, part, none = judge("chrf", row | {"answer": "four"}, texts=["four", "fou", "x"], answers_needed=True)
    assert whole == 1 > part > none == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, n: [1 / own for own in n], r"ZeroDivisionError.*test_rewards.py, line.*line 2: 'B'.*'x'"),
        (lambda completions, n: [own or math.nan for own in n], r"returned nan.*line 2: 'B'.*'x'"),
        (lambda completions, n: [own or "1" for own in n], r"returned '1'.*line 2"),
        (lambda completions: sys.exit(0), "SystemExit"),
        (lambda completions: [1], r"1 value for 2 answers.*line 1: 'A'.*'x'"),
        (lambda completions: 1.0, "returned 1.0 for 2 answers"),
        (lambda completions, m: m, 'takes "m", and the rows have no such column'),
        (lambda completion: 1, "takes no `completions`"),
        ("exact_math", "Did you mean exact_match"),
        ("exact_match", "these rows have none"),
        ("nowhere.py:f", "does not exist"),
    ],
)
def test_a_bad_function_is_named_with_the_row_and_the_answer(function, message):
    with pytest.raises(stoker.InputError, match=f"(?s){message}"):
        judge(function, {"prompt": "A", "n": 1}, {"prompt": "B", "n": 0}, texts="x")


def test_advantages_do_not_depend_on_the_scale_and_leave_out_ties():
    groups = [[0, 2], [0.1 + 0.2, 0.3], [None, 5], [None, 3, 1]]
    expected = [[-1, 1], [None, None], [None, None], [None, 1, -1]]
    assert advantages_of(groups) == expected
    assert advantages_of([[each and 100 * each for each in group] for group in groups]) == expected


def test_an_answer_that_is_cut_off_counts_as_the_worst_while_most_end():
    def group(ended, cut_off):
        return [Rollout("", "", "", (), reward in ended, reward, {}) for reward in (*ended, *cut_off)]

    groups = [group([2, 3, 4], [9, None]), group([5, 6, 7], [1])]
    assert counted_rewards(groups) == [[2, 3, 4, 2, None], [5, 6, 7, 1]]
    assert counted_rewards([group([2], [9, 8])]) == [[2, 9, 8]]


@pytest.mark.parametrize(
    "start", ["base", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("adapter", "every weight"))]
)
def test_the_loss_and_the_gradient_equal_a_plain_computation(train, base, tmp_path, start):
    """At the second step, where the model has left its reference. One group ties, and one answer has no reward."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    calls = []

    def reward(prompts, completion_ids):
        rewards = [None, *low_ids(completion_ids)[1:-4], 1, 1, 1, 1]
        calls.append((prompts, completion_ids, rewards))
        return rewards

    def stock(weights):
        if start == "every weight":
            return AutoModelForCausalLM.from_pretrained(weights or base)
        model = AutoModelForCausalLM.from_pretrained(base)
        return PeftModel.from_pretrained(model, weights, is_trainable=True) if weights else model

    earlier = train("earlier", lr=0.02, max_steps=2).final if start == "adapter" else None
    plain_descent = {"optimizer": "sgd", "momentum": 0, "lr": 0.1, "scheduler": "constantlr", "max_grad_norm": 0}
    flags = {"kl_beta": 0.7, "temperature": 0.6, "batch_size": 3, "global_batch_size": 4, "save_steps": 1}
    flags |= {"model": earlier or base, "replay": False, "lora_rank": 0 if start == "every weight" else 16}
    run = train(reward=reward, max_steps=2, **flags, **plain_descent).path

    model, reference = stock(run / "checkpoint-1"), stock(earlier)
    prompts, answers, rewards = calls[1]
    rewards = np.array(rewards[:-4], dtype=float).reshape(3, 4)
    leads = rewards - np.nanmean(rewards, axis=1, keepdims=True)
    advantages = (leads / np.sqrt(np.nanmean(leads**2))).ravel()
    terms, divergences = [], []
    for prompt, answer, advantage in list(zip(prompts, answers, advantages, strict=False))[1:]:
        ids = torch.tensor([stock_ids(stock_tokenizer(base), [user(prompt)], add_generation_prompt=True) + answer])
        own, old = (
            (each(input_ids=ids).logits[0, -len(answer) - 1 : -1] / 0.6).log_softmax(-1)[range(len(answer)), answer]
            for each in (model, reference)
        )
        terms.append(-advantage * own + 0.7 * (own - old.detach()) ** 2 / 2)
        divergences.append((old - own).exp() - (old - own) - 1)
    loss = torch.cat(terms).mean()
    loss.backward()
    assert logged(run, "train/loss")[2] == pytest.approx(loss.item(), abs=1e-5)
    assert logged(run, "train/kl") == pytest.approx({1: 0, 2: torch.cat(divergences).mean().item()}, rel=1e-3)
    assert logged(run, "train/kl")[2] > 1e-4
    for weight, stepped in zip(model.parameters(), stock(run / "final").parameters(), strict=True):
        if weight.requires_grad:
            torch.testing.assert_close((weight - stepped) / 0.1, weight.grad, atol=2e-5, rtol=1e-3)


def test_a_failing_reward_saves_the_run_which_resumes_bit_for_bit_once_mended(train, tmp_path):
    def failing(completion_ids, trainer_state):
        return [math.nan if trainer_state.global_step == 2 else each for each in low_ids(completion_ids)]

    whole = train("whole", lr=0.02, max_steps=4)
    with pytest.raises(stoker.TrainingError, match=r"(?s)returned nan.*row \d+: 'What is.*The answer: "):
        train(reward=failing, lr=0.02, max_steps=4)
    assert (tmp_path / "run" / "checkpoint-2").is_dir()
    resumed = train(lr=0.02, max_steps=4)
    torch.testing.assert_close(adapter(resumed.final), adapter(whole.final), atol=0, rtol=0)
    assert logged(resumed.path, "train/kl") == logged(whole.path, "train/kl")
    assert "The code of the reward has changed" in (resumed.path / "log.txt").read_text()


def test_a_step_whose_evaluation_was_cut_off_logs_its_reward_on_resuming(train):
    def failing(completion_ids, trainer_state):
        return [math.nan if trainer_state.global_step == 1 else each for each in low_ids(completion_ids)]

    flags = {"max_steps": 2, "eval_steps": 1, "val_fraction": 0.1}
    with pytest.raises(stoker.TrainingError, match="returned nan"):
        train(reward=failing, **flags)
    assert list(logged(train(**flags).path, "train/reward")) == [1, 2]


def test_code_runs_only_where_the_command_names_it(cli, command, tmp_path):
    run = tmp_path / "run"
    cli(*command, "--output-dir", run, "--save-steps", 2)
    (tmp_path / "ran").unlink()
    for arguments in (
        ["--output-dir", run],
        ["--output-dir", tmp_path / "new", "--fork", run / "checkpoint-2"],
        ["--output-dir", tmp_path / "new", "--config", run / "config.json"],
    ):
        assert "give it with --reward" in cli("finetune", *arguments, status=2).err
    with pytest.raises(stoker.InputError, match="give it with --reward"):
        stoker.finetune(config=run / "config.json", output_dir=tmp_path / "new", nproc=2)
    cli("report", run)
    assert cli("evaluate", run, tmp_path / "rows.jsonl", "--max-scored", 0).err.count("give --reward") == 1
    cli("generate", run, "--prompt", "Hi", "--max-new-tokens", 2)
    shown = json.loads(cli("inspect", run, "--step", 2, "--json").out)["examples"]
    assert not (tmp_path / "ran").exists()
    assert len(shown) == 16
    assert np.mean([answer["reward"] for answer in shown]) == pytest.approx(logged(run, "train/reward")[2])
    assert repr(shown[0]["prompt"]) in cli("inspect", run, "--step", 2).out

    (tmp_path / "checks.py").write_text(CHECKS + "# A comment changes nothing.\n")
    assert "already finished" in cli(*command, "--output-dir", run).err
    (tmp_path / "checks.py").write_text(CHECKS.replace("% 2", "% 3"))
    assert "the reward file has changed" in cli(*command, "--output-dir", run, status=2).err


def test_ties_cost_no_backward_pass_and_stop_the_run(train, tmp_path, monkeypatch):
    class ForbidBackward(stoker.Callback):
        def on_train_begin(self, logs):
            monkeypatch.setattr(torch.Tensor, "backward", None)

    with pytest.raises(stoker.InputError, match=r"(?s)Nothing can be learnt.*with a reward of 1.0"):
        train(reward=lambda completions: [1] * len(completions), max_steps=40, callbacks=[ForbidBackward()])
    assert logged(tmp_path / "run", "train/tied") == dict.fromkeys(range(1, MOST_TIED_STEPS + 1), 100)


@pytest.mark.sweep
@pytest.mark.parametrize("steps", [2, 10])
def test_a_folder_in_which_nothing_was_learnt_starts_afresh_with_the_remedy(train, steps):
    flags = {"max_steps": steps, "val_fraction": 0.2, "save_steps": 1}
    with pytest.raises(stoker.InputError, match="Nothing can be learnt"):
        train(reward=lambda completions: [1] * len(completions), **flags)
    again, fresh = (train(name, temperature=1.2, **flags) for name in ("run", "fresh"))
    assert again.scores_before == fresh.scores_before
    assert logged(again.path, "train/reward") == logged(fresh.path, "train/reward")


def test_a_list_of_prompts_too_short_to_split_still_shows_what_the_reward_bought(train):
    result = train(rows=["Why?", "How?"], val_fraction=None, max_steps=1)
    log = (result.path / "log.txt").read_text()
    assert "It is given the columns 'prompt' (str)." in log
    assert "These are of the training prompts" in log
    assert log.count("  after     (reward ") == 2


def test_a_function_for_turns_is_told_that_it_got_strings_and_the_reverse():
    with pytest.raises(stoker.InputError, match="completions are strings here"):
        judge(lambda completions: [each[0]["content"] for each in completions], {"prompt": "Hi"})
    with pytest.raises(stoker.InputError, match=r"(?s)are lists of turns here.*answer: \[\{'role'"):
        judge(lambda completions: [each.split() for each in completions], {"prompt": [user("Hi")]})


@pytest.mark.sweep
def test_ties_after_learning_end_the_run_with_its_model(train):
    def mastered(completion_ids, trainer_state):
        return [each if trainer_state.global_step < 2 else 0 for each in low_ids(completion_ids)]

    result = train(reward=mastered, max_steps=40)
    assert result.finished
    assert max(logged(result.path, "train/reward")) == 2 + MOST_TIED_STEPS
    with pytest.raises(stoker.InputError, match="None for every answer"):
        train("short", reward=lambda completions: [None] * len(completions), max_steps=2)


@pytest.mark.sweep
def test_the_reward_rises_and_the_run_shows_what_it_bought(train, base):
    result = train(lr=0.02, max_steps=24, val_fraction=0.2, eval_steps=8, num_generations=8)
    curve = logged(result.path, "eval/reward")
    assert result.scores_before["reward"] == curve[0] < result.scores["reward"] - 30
    assert result.scores["reward"] == pytest.approx(max(curve.values()))
    assert "  before    " in (result.path / "log.txt").read_text()
    assert "What the reward bought" in stoker.report(result.path).read_text()
    assert stoker.evaluate(result.best, ROWS, reward=low_ids, max_new_tokens=5)["reward"] > curve[0] + 30


@pytest.mark.sweep
def test_ranks_make_the_same_updates_though_one_has_only_ties(cli, command, tmp_path):
    """Half of the rows always tie, so with a prompt for each rank, one of them often has nothing to run."""
    flags = ("--global-batch-size", 2, "--max-steps", 6, "--optimizer", "sgd", "--lr", 0.05)
    cli(*command, *flags, "--output-dir", tmp_path / "one")
    cli(*command, *flags, "--output-dir", tmp_path / "two", "--nproc", 2)
    assert 50 in logged(tmp_path / "two", "train/tied").values()
    assert logged(tmp_path / "two", "eval/reward") == pytest.approx(logged(tmp_path / "one", "eval/reward"))
    torch.testing.assert_close(adapter(tmp_path / "two/final"), adapter(tmp_path / "one/final"), atol=1e-5, rtol=1e-4)


@pytest.mark.sweep
def test_a_stopped_run_goes_on_without_its_files_and_a_fork_keeps_the_reference(train, base, tmp_path):
    earlier = train("earlier", lr=0.02)
    whole = train("whole", model=earlier.path, rows=ROWS[:8], lr=0.02, save_steps=1)
    assert "12 prompts of the model's own run are replayed" in (whole.path / "log.txt").read_text()
    with pytest.raises(Crash):
        train(model=earlier.path, rows=ROWS[:8], lr=0.02, save_steps=1, callbacks=[CrashAt(2)])
    fork = train("fork", model=None, rows=ROWS[:8], fork=whole.path / "checkpoint-1")
    shutil.rmtree(earlier.path)
    resumed = stoker.finetune(reward=low_ids, output_dir=tmp_path / "run")
    for other in (resumed, fork):
        torch.testing.assert_close(adapter(other.final), adapter(whole.final), atol=0, rtol=0)


@pytest.mark.sweep
def test_answers_in_the_rows_are_never_shown_nor_replayed_as_targets(train, base, tmp_path):
    rows = [{"question": f"Is {number} there?", "answer": "Hello there four"} for number in range(12)]
    result = train(rows=rows, reward="chrf")
    assert "Hello" not in (result.path / "log.txt").read_text()
    tuned = stoker.finetune(rows[:4], model=result.path, output_dir=tmp_path / "sft", max_steps=1, val_fraction=0)
    assert "replayed" not in (tuned.path / "log.txt").read_text()


@pytest.mark.sweep
def test_a_dry_run_and_a_time_budget(cli, command, tmp_path):
    assert "What is" in cli(*command, "--output-dir", tmp_path / "run", "--dry-run").out
    assert not (tmp_path / "run").exists()
    cli(*command, "--output-dir", tmp_path / "plain")
    cli(*command, "--output-dir", tmp_path / "run", "--time-budget", "1h")
    torch.testing.assert_close(adapter(tmp_path / "run/final"), adapter(tmp_path / "plain/final"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward": None}, "--num-generations is for training on a reward"),
        ({"dpo_beta": 0.5}, "--dpo-beta does not apply"),
        ({"max_new_tokens": 250}, "20 of 20 prompts leave no room"),
        ({"rows": [row | {"image": "cat.png"} for row in ROWS]}, "only text can be read"),
        ({"nproc": 2}, "FILE.py:FUNCTION"),
    ],
)
def test_what_cannot_work_is_refused(train, flags, message):
    with pytest.raises(stoker.InputError, match=message):
        train(**flags)


def test_the_example_rewards_punish_dodging():
    checks = runpy.run_path(str(EXAMPLES / "rewards" / "checks.py"))
    answers = ["A dog runs in the park.", "A dog sits in the park.", "I like dog, run and park."]
    answers.append("One short sentence with the words: dog, run, park.")
    assert checks["uses_the_words"](answers, [["dog", "run", "park"]] * 4) == [1, 1 / 3, 0, -0.25]
    answers = ['{"age": 3}', 'Here: {"age": 3}', '{"age": "3"}', "age: 3"]
    assert checks["has_the_fields"](answers, [{"age": 3}] * 4) == [1, 0.5, 0.5, 0]


@pytest.mark.sweep
def test_the_plain_loop_learns(base, tmp_path):
    (tmp_path / "rows.csv").write_text("question\n" + "".join(f"{row['prompt']}\n" for row in ROWS))
    loop = runpy.run_path(str(EXAMPLES / "plain_loops" / "rewards.py"))["train"]
    rewards = loop(tmp_path / "rows.csv", base, steps=12, reward=lambda text: sum(map(str.isalpha, text)), lr=0.02)
    assert np.mean(rewards[-3:]) > 1.3 * np.mean(rewards[:3])
