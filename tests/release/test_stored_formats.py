"""What each release stored still opens and resumes. The folders under stored/ are never edited."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file
from stored_fits import fit_with_frozen_weights, fit_with_saves
from torch.testing import assert_close
from toys import rows_of

from stoker import Trainer
from stoker.data.chat.chat_format import ChatFormat

FOLDER = Path(__file__).with_name("stored")
STORED = {path.parent.name: json.loads(path.read_text()) for path in FOLDER.glob("*/expected.json")}
KINDS = [(release, kind) for release in sorted(STORED) for kind in STORED[release]]
UNFINISHED = [(release, kind) for release, kind in KINDS if (FOLDER / release / f"{kind}-run").exists()]
every_kind = pytest.mark.parametrize(("expected", "kind"), KINDS, indirect=["expected"])
every_unfinished_kind = pytest.mark.parametrize(("expected", "kind"), UNFINISHED, indirect=["expected"])


def releases_with(sample):
    releases = [release for release in sorted(STORED) if (FOLDER / release / sample).exists()]
    return pytest.mark.parametrize("expected", releases, indirect=True)


def bare(command):
    """The task without its data and flags. Only a reward's code must be named each time."""
    return [command.split()[0], *re.findall(r"--reward=\S+", command)]


def logged(run, tag):
    return [row[tag] for row in rows_of(run) if row["step"]]


@every_unfinished_kind
def test_a_stored_run_opens_and_resumes_to_the_same_losses(cli, expected, kind):
    run = Path(f"{kind}-run")
    assert json.loads(cli("inspect", run, "--json").out)["step"] == 3
    assert "after step 3" in cli(*expected[kind]["command"].split(), "--output-dir", run).err
    assert logged(run, "train/loss") == pytest.approx(expected[kind]["losses"], rel=1e-3)


@pytest.mark.sweep
@releases_with("embed-run")
def test_a_stored_run_resumes_from_its_own_copy_of_the_data(cli, expected):
    for folder in ("pictures", "encoder", "backbone"):
        shutil.rmtree(folder)
    for path in [*Path().glob("*.csv"), *Path().glob("*.jsonl"), *Path().glob("*.txt")]:
        path.unlink()
    for kind, about in expected.items():
        if (run := Path(f"{kind}-run")).exists():
            assert "after step 3" in cli(*bare(about["command"]), "--output-dir", run).err
            assert logged(run, "train/loss") == pytest.approx(about["losses"], rel=1e-3), kind


@pytest.mark.sweep
@every_unfinished_kind
def test_a_stored_run_keeps_its_totals_its_clock_and_its_scores(cli, expected, kind, monkeypatch):
    """These are the state of its callbacks. test_unfinished_runs.py has runs that end on an earlier best score."""
    run = Path(f"{kind}-run")
    before = json.loads((run / "summary.json").read_text())
    step = Trainer.step

    def step_and_terminate(trainer):
        step(trainer)
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Trainer, "step", step_and_terminate)
    cli(*expected[kind]["command"].split(), "--output-dir", run, "--eval-steps", 100, status=128 + signal.SIGTERM)

    after = json.loads((run / "summary.json").read_text())
    assert after["step"] == 4
    assert after["best_evaluation"] == before["best_evaluation"]
    assert after["last_evaluation"] == before["last_evaluation"]
    (total,) = (tag.removesuffix("_per_sec") for tag in rows_of(run)[-1] if tag.endswith("_per_sec"))
    for tag in ("time", total):
        values = logged(run, tag)
        assert values == sorted(set(values)), tag


@every_kind
def test_a_stored_model_scores_as_it_did(cli, expected, kind):
    data = expected[kind].get("scored_on", expected[kind]["command"].split()[1])
    scores = json.loads(cli("evaluate", f"{kind}-model", data, "--json", "--precision", "fp32").out)
    name = "loss" if "loss" in expected[kind] else "ndcg@10"
    assert scores[name] == pytest.approx(expected[kind][name], rel=1e-4)


@pytest.mark.sweep
@releases_with("pretrain-finished")
def test_a_finished_run_is_left_as_it_is_and_can_be_drawn_inspected_and_forked(cli, expected):
    for kind, about in expected.items():
        task, run = bare(about["command"]), Path(f"{kind}-finished")
        assert "finished" in cli(*task, "--output-dir", run).err
        assert logged(run, "train/loss") == about["losses"]
        cli("report", run)
        if (tables := run / "tables.json").exists():
            page = (run / "report.html").read_text(encoding="utf-8")
            assert all(table["title"] in page for table in json.loads(tables.read_text())["tables"])
        if Path(f"{kind}-run").exists():  # A head that was solved for has no updates to show or to go on from.
            assert json.loads(cli("inspect", run, "--step", 2, "--json").out)["examples"]
            cli(*task, "--fork", run, "--max-steps", 7, "--output-dir", f"{kind}-fork")
            assert rows_of(Path(f"{kind}-fork"))[-1]["step"] == 7


@releases_with("reward-finished")
def test_the_answers_of_a_step_are_shown_without_the_reward(cli, expected):
    Path("rewards.py").unlink()
    answers = json.loads(Path("reward-finished/rollouts/2.json").read_text())["answers"]
    shown = json.loads(cli("inspect", "reward-finished", "--step", 2, "--json").out)
    assert shown["examples"] == answers


@releases_with("tools-model")
def test_a_chat_model_remembers_its_tools_and_columns(expected):
    tools = tuple(json.loads(Path("calls.jsonl").read_text().splitlines()[0])["tools"])
    chat = ChatFormat.load(Path("tools-model"))
    assert chat.tools == chat.known_tools == tools
    columns = ChatFormat.load(Path("finetune-model")).columns
    assert (columns.prompt, columns.response) == ("question", "answer")


@pytest.mark.sweep
@releases_with("tracked-run")
def test_a_tracked_run_keeps_its_id_and_logs_each_step_once(cli, expected):
    logs = Path("tracked-run/logs")
    identity = json.loads((logs / "wandb-run.json").read_text())["id"]
    cli("pretrain", "--output-dir", "tracked-run")
    assert list(logs.glob(f"wandb/offline-run-*-{identity}"))
    journal = map(json.loads, (logs / "wandb-journal.jsonl").read_text().splitlines())
    assert [row["step"] for row in journal] == [1, 2, 3, 4, 5, 6]
    (losses,) = logs.glob("mlflow/*/*/metrics/train/loss")
    assert [line.split()[2] for line in losses.read_text().splitlines()] == list("123456")


@releases_with("saves.pt")
def test_a_fit_goes_on_from_its_own_saves_and_prunes_them(expected):
    resumed = fit_with_saves(epochs=3, resume_from="saves/2")
    assert [path.name for path in Path("saves").iterdir()] == ["3"]
    assert_close(resumed, fit_with_saves(epochs=3))


@releases_with("sharded-run")
def test_a_sharded_checkpoint_goes_on_in_one_process(cli, expected):
    cli("pretrain", "--fork", "sharded-run/checkpoint-3", "--output-dir", "fork")
    assert_close(
        *(load_file(f"{run}/final/model.safetensors") for run in ("fork", "sharded-run")), rtol=1e-3, atol=1e-4
    )


@releases_with("frozen-run")
@pytest.mark.parametrize("run", ["frozen-run", "frozen-finished"])
def test_a_fit_whose_frozen_weights_are_stored_once(expected, run):
    assert list(Path(run).glob("frozen-*.safetensors"))
    finished = load_file("frozen-finished/final/model.safetensors")
    assert_close(dict(fit_with_frozen_weights(run)), finished, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["pretrain-run/config.json", "corpus/meta.json"])
def test_a_format_from_the_future_is_refused(cli, expected, name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format_version": 99}))
    refusal = cli(*expected["pretrain"]["command"].split(), "--output-dir", "pretrain-run", status=2)
    assert "Upgrade stoker" in refusal.err
