"""The public functions: data in memory, results, errors, and the caller's process."""

import inspect
import json
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from chat_samples import write_model

import stoker
from stoker.cli.commands import commands
from stoker.data.in_memory import as_files
from stoker.runtime import clock

ROWS = [{"id": n, "question": f"Is {n} there?", "answer": "No" if n % 2 else "Yes it is"} for n in range(24)]
SMALL_GPT = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 16, "max_steps": 3, "log_to": []}
DOCUMENTS = [f"The fire number {n} burns all night long." for n in range(60)]


@pytest.fixture(scope="module")
def tuning(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("base") / "model")
    return {"model": model, "max_steps": 4, "max_scored": 2, "precision": "fp32", "log_to": []}


@pytest.fixture(scope="module")
def tuned(tuning, tmp_path_factory):
    return stoker.finetune(ROWS[:20], val_data=ROWS[20:], output_dir=tmp_path_factory.mktemp("run"), **tuning)


def adapter_of(result):
    return (result.final / "adapter_model.safetensors").read_bytes()


def as_dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1))  # A view, not its own table.


def as_csv(rows):
    pd.DataFrame(rows).to_csv(path := Path(f"rows-{len(rows)}.csv"), index=False)
    return path


@pytest.mark.parametrize("form", [pd.DataFrame, as_dataset, iter, as_csv, lambda rows: [str(as_csv(rows))]])
def test_every_form_of_the_same_rows_trains_the_same_model(tuned, tuning, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = stoker.finetune(form(ROWS[:20]), val_data=form(ROWS[20:]), output_dir="run", **tuning)
    assert adapter_of(result) == adapter_of(tuned)


def test_the_result_has_the_scores_that_evaluate_gives(tuned, tuning, cli, tmp_path, write_rows):
    assert tuned.finished
    assert (tuned.best, tuned.final) == (tuned.path / "best", tuned.path / "final")
    scores = stoker.evaluate(tuned.best, ROWS[20:], max_scored=2)
    before = stoker.evaluate(tuning["model"], ROWS[20:], max_scored=2)
    for kept, given in [(tuned.scores, scores), (tuned.scores_before, before)]:
        assert kept["intervals"] == given["intervals"]
        assert kept | {"intervals": 0} == pytest.approx(given | {"intervals": 0}, rel=1e-4)
    file = write_rows(tmp_path / "val.jsonl", ROWS[20:])
    assert json.loads(cli("evaluate", tuned.best, file, "--max-scored", 2, "--json").out) == scores
    assert stoker.finetune(output_dir=tuned.path) == tuned


def test_predict_keeps_every_row_and_column_and_answers_as_generate(tuned, cli, tmp_path, write_rows):
    rows = [
        {"day": date(2026, 1, n), "question": f"Is {n} there?", "split": "test" if n == 2 else "train"}
        for n in (3, 1, 2)
    ]
    answers = stoker.generate(tuned.best, [row["question"] for row in rows], max_new_tokens=5)
    assert stoker.predict(tuned.best, pd.DataFrame(rows), max_new_tokens=5) == [
        row | {"prediction": answer} for row, answer in zip(rows, answers, strict=True)
    ]
    assert stoker.generate(tuned.best, [[{"role": "user", "content": "Is 3 there?"}]], max_new_tokens=5) == answers[:1]
    assert cli("generate", tuned.best, "--prompt", "Is 3 there?", "--max-new-tokens", 5).out == answers[0] + "\n"

    file = write_rows(
        tmp_path / "new.jsonl", [{"id": -1, "question": "=1+1"}, {"id": 2, "question": "Why?", "tags": ["a"]}]
    )
    (tmp_path / "out.csv").write_text(cli("predict", tuned.best, file, "--max-new-tokens", 1).out)
    table = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert list(table) == ["id", "question", "tags", "prediction"]
    assert table.iloc[:, :3].values.tolist() == [[-1, "'=1+1", ""], [2, "Why?", '["a"]']]


def test_a_missing_value_does_not_make_floats_of_a_frames_integers(tmp_path):
    frame = pd.DataFrame({"label": [1, None, 0], "score": [1.0, None, 0.5], "tags": [["a"], [], None]})
    for given, labels in [(frame, "[1, null, 0]"), (frame.dropna(subset="label"), "[1, 0]")]:
        [path] = as_files(given, tmp_path / "data")
        rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
        assert json.dumps([row["label"] for row in rows]) == labels
        assert json.dumps(rows[0]) == '{"label": 1, "score": 1.0, "tags": ["a"]}'


def test_export_and_report_give_their_paths(tuned, tmp_path):
    merged = stoker.export(tuned.best, tmp_path / "merged")
    assert stoker.generate(merged, "Hello", max_new_tokens=4) == stoker.generate(tuned.best, "Hello", max_new_tokens=4)
    assert stoker.report(tuned.path, output=tmp_path / "page.html") == tmp_path / "page.html"


def test_strings_are_documents_unless_they_name_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = stoker.pretrain(DOCUMENTS, val_data=DOCUMENTS[:5], output_dir="run", **SMALL_GPT)
    assert result.scores == pytest.approx(stoker.evaluate(result.best, DOCUMENTS[:5]), rel=1e-4)
    assert result.scores_before == {}
    for missing in (["book.txt", "texts/other"], ["my book.txt"], "book.txt"):
        with pytest.raises(stoker.InputError, match=r"book\.txt"):
            stoker.pretrain(missing, output_dir="other", **SMALL_GPT)


class CtrlC(stoker.Callback):
    def on_step_end(self, step, logs):
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)


def test_ctrl_c_saves_and_raises_and_the_same_call_continues(tuned, tuning, tmp_path):
    arguments = {"val_data": ROWS[20:], "output_dir": tmp_path / "run", **tuning}
    with pytest.raises(KeyboardInterrupt):
        stoker.finetune(ROWS[:20], callbacks=[CtrlC()], **arguments)
    assert not stoker.RunResult.read(tmp_path / "run").finished
    with pytest.raises(stoker.InputError, match="data has changed"):
        stoker.finetune(ROWS[:19], **arguments)
    assert adapter_of(stoker.finetune(ROWS[:20], **arguments)) == adapter_of(tuned)


def test_a_kill_before_the_closing_scores_does_not_lose_them(tuned, tuning, tmp_path, monkeypatch):
    arguments = {"val_data": ROWS[20:], "output_dir": tmp_path / "run", **tuning}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("stoker.runner.closing.open_model", lambda settings: 1 / 0)
        stoker.finetune(ROWS[:20], **arguments)
    stoker.finetune(ROWS[:20], **arguments)
    summaries = [json.loads((run / "summary.json").read_text()) for run in (tmp_path / "run", tuned.path)]
    assert summaries[0]["closing_evaluation"] == summaries[1]["closing_evaluation"]


def test_a_callback_sees_validation_and_can_stop(tmp_path):
    class StopAtFirst(stoker.Callback):
        def on_evaluation_end(self, step, logs):
            self.seen = step, logs["val_loss"]
            self.trainer.stop_training = True

    stop = StopAtFirst()
    result = stoker.pretrain(
        DOCUMENTS, output_dir=tmp_path / "run", eval_steps=1, precision="fp32", callbacks=[stop], **SMALL_GPT
    )
    assert stop.seen == (1, pytest.approx(result.scores["loss"], rel=1e-4))


def state_of_process():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return draws, handlers, dict(os.environ), torch.get_num_threads(), torch.is_grad_enabled(), Path.cwd()


def test_the_callers_process_is_left_as_it_was(tuned, tmp_path):
    before = state_of_process()
    threads = set(threading.enumerate())
    result = stoker.pretrain(DOCUMENTS, output_dir=tmp_path / "run", **SMALL_GPT | {"log_to": ["tensorboard"]})
    stoker.generate(result.best, "The", max_new_tokens=3)
    stoker.evaluate(tuned.best, ROWS[:2])
    stoker.export(tuned.best, tmp_path / "merged")
    stoker.load_model(tuned.best)
    with pytest.raises(stoker.InputError):
        stoker.pretrain(DOCUMENTS, output_dir=tmp_path / "run", **SMALL_GPT | {"seed": 1})
    assert state_of_process() == before
    assert [thread for thread in set(threading.enumerate()) - threads if not thread.daemon] == []


def test_a_warning_points_at_the_callers_line(tuned, capsys):
    with pytest.warns(stoker.StokerWarning, match="every sample is the same") as caught:
        stoker.generate(tuned.best, "Hello", temperature=0, num_samples=2, max_new_tokens=1)
    assert [warning.filename for warning in caught] == [__file__]
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (ROWS, {"max_step": 3}, "Did you mean max_steps"),
        (ROWS, {"max_steps": "many"}, "whole number"),
        (ROWS, {"output_dir": None}, "output_dir is required"),
        (ROWS, {"nproc": 2, "callbacks": [CtrlC()]}, "torchrun"),
        (ROWS, {"callbacks": [print]}, "Callback"),
        (None, {}, "data is required"),
        ([], {}, "no rows"),
        (pd.DataFrame(), {}, "no rows"),
        (7, {}, "of type int"),
        ({"train": ROWS}, {}, "one split"),
        ([ROWS[0], "text"], {}, "Row 2"),
        ([{"question": "Why?", "answer": object()}], {}, "A cell holds"),
        (pd.DataFrame([*ROWS[:3], {"id": 3, "question": "Why?", "answer": np.nan}]), {}, "^data, row 4"),
        ("missing.csv", {}, "missing.csv"),
    ],
)
def test_bad_input_raises_and_leaves_nothing(tuning, tmp_path, data, flags, message):
    with pytest.raises(stoker.InputError, match=message):
        stoker.finetune(data, **{"output_dir": tmp_path / "run", **tuning, **flags})
    assert not (tmp_path / "run").exists()


@pytest.mark.sweep
def test_nproc_starts_ranks(tmp_path):
    one = stoker.pretrain(DOCUMENTS, output_dir=tmp_path / "one", precision="fp32", **SMALL_GPT)
    two = stoker.pretrain(DOCUMENTS, output_dir=tmp_path / "two", precision="fp32", nproc=2, **SMALL_GPT)
    assert "2 ranks" in (two.path / "log.txt").read_text()
    assert two.scores == pytest.approx(one.scores, rel=1e-3)


@pytest.mark.parametrize("name", ["pretrain", "finetune", "keywords", "classify", "embed"])
def test_each_flag_is_a_keyword(name):
    flags = {
        flag for flag, about in commands()[name].settings_class.options().items() if about.flag and not about.positional
    }
    assert flags < inspect.signature(getattr(stoker, name)).parameters.keys()


@pytest.mark.sweep
def test_an_editor_completes_keywords_without_running_anything():
    import jedi

    script = jedi.Script(
        "import stoker\nstoker.finetune(rows, lora_", project=jedi.Project(Path(stoker.__file__).parents[1])
    )
    assert "lora_rank=" in [completion.name for completion in script.complete()]


def test_every_public_name_has_a_docstring_with_an_example():
    assert [name for name in stoker.__all__ if ">>>" not in (getattr(stoker, name).__doc__ or "")] == []


def test_a_datasets_transform_and_choice_of_columns_apply(tuned, tuning, tmp_path):
    secret = as_dataset([row | {"answer": "secret", "passage": "More text."} for row in ROWS[:20]])

    def redacted(rows):
        return {"question": rows["question"], "answer": [ROWS[n]["answer"] for n in rows["id"]]}

    chosen = as_dataset([row | {"passage": "More text."} for row in ROWS[20:]]).with_format(
        None, ["question", "answer"]
    )
    result = stoker.finetune(secret.with_transform(redacted), val_data=chosen, output_dir=tmp_path / "run", **tuning)
    assert adapter_of(result) == adapter_of(tuned)
    assert result.scores == tuned.scores


def test_one_row_or_conversation_is_one_prompt_and_texts_are_no_paths(tuned):
    [answer] = stoker.generate(tuned.best, "and/or", max_new_tokens=3)
    for prompt in ({"question": "and/or"}, [{"role": "user", "content": "and/or"}]):
        assert stoker.generate(tuned.best, prompt, max_new_tokens=3) == [answer]
    assert stoker.predict(tuned.best, ["hello there", "and/or"], max_new_tokens=3)[1]["prediction"] == answer
    assert stoker.predict(tuned.best, []) == []
    with pytest.raises(stoker.InputError, match="has no model_epoch1 yet"):
        stoker.generate(tuned.path / "model_epoch1", "Hello")
    with pytest.raises(stoker.InputError, match="data was in memory"):
        stoker.finetune(ROWS, fork=tuned.path, output_dir=tuned.path.with_name("fork"), max_steps=5)


def test_calls_inside_and_beside_a_run_change_neither_its_result_nor_its_clock(tuned, tmp_path):
    class Samples(stoker.Callback):
        def on_step_end(self, step, logs):
            before = clock.elapsed()
            stoker.generate(tuned.best, "Hello", max_new_tokens=1)
            assert clock.elapsed() > before

    def loss_of(name, callbacks=()):
        return stoker.pretrain(
            DOCUMENTS, output_dir=tmp_path / name, dropout=0.3, callbacks=callbacks, **SMALL_GPT
        ).scores["loss"]

    with torch.inference_mode():
        alone = loss_of("alone")
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(loss_of, "ab"), loss_of("sampling", [Samples()])] == [alone] * 3


def test_a_warning_that_is_an_error_leaves_a_finished_run(tmp_path):
    diverging = {"max_steps": 20, "lr": 3, "optimizer": "adamw", "scheduler": "constantlr", "architecture": "modern"}
    with warnings.catch_warnings(action="error", category=stoker.StokerWarning), pytest.raises(stoker.StokerWarning):
        stoker.pretrain(DOCUMENTS, output_dir=tmp_path, **SMALL_GPT | diverging)
    assert stoker.RunResult.read(tmp_path).finished


@pytest.mark.sweep
def test_the_first_call_of_a_process_leaves_its_environment(tmp_path):
    script = f"""
import os
before = dict(os.environ)
import stoker
from stoker.data.in_memory import as_files
stoker.pretrain({DOCUMENTS}, output_dir="run", **{SMALL_GPT})
assert dict(os.environ) == before, os.environ.keys() - before.keys()
"""
    fresh = {name: value for name, value in os.environ.items() if not name.startswith("TORCH")}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=fresh)
