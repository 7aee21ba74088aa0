import json
import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from chat_samples import write_model
from logs_on_disk import jsonl_rows
from torch.nn import functional as F
from torch.utils.data import DataLoader
from toys import Crash, CrashAt

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_custom_model_learns_and_a_second_run_finds_it_finished(run_example):
    printed = run_example("custom_model")
    assert float(printed.split()[-1]) > 0.9
    assert run_example("custom_model") == printed


@pytest.mark.slow
def test_the_hugging_face_model_learns_its_sentence(run_example):
    assert run_example("hugging_face_model").splitlines()[-1] == "keep the fire burning"


def test_the_custom_callback_stops_and_the_custom_monitor_records(run_example):
    updates = int(
        re.fullmatch(r"y = 3.00 x -1.00 after (\d+) updates\n", run_example("custom_callback_and_monitor"))[1]
    )
    assert updates < 200
    assert [row["Largest Input"] > 0 for row in jsonl_rows("runs/line/metrics.jsonl")] == [True] * updates


@pytest.fixture
def support(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "tiny")
    Path("support.csv").write_text("question,answer\n" + "".join(f"Is {n} there?,No\n" for n in range(40)))


@pytest.mark.sweep
def test_the_notebook_runs_in_a_real_kernel(support):
    notebook = nbformat.read(EXAMPLES / "finetune_dataframe.ipynb", as_version=4)
    notebook.cells.insert(2, nbformat.v4.new_code_cell("MODEL, STEPS = 'tiny', 3"))
    nbclient.execute(notebook, cwd=".")
    shown = "".join(
        output.get("data", {}).get("text/plain", "") for cell in notebook.cells for output in cell.get("outputs", ())
    )
    assert "exact_match" in shown
    assert "prediction" in shown
    assert Path("orders-model/model.safetensors").exists()
    assert Path("runs/orders/report.html").exists()


@pytest.mark.slow
def test_the_search_names_the_trial_with_the_lowest_loss(support, run_example, monkeypatch):
    monkeypatch.setattr("sys.argv", ["search", "support.csv", "--model", "tiny", "--trials", "4", "--max-steps", "4"])
    best = run_example("search_learning_rate").split()[-1]
    losses = {
        run: json.loads((run / "summary.json").read_text())["best_evaluation"]["loss"]
        for run in Path("runs/search").iterdir()
    }
    assert len(losses) == 4
    assert Path(best) == min(losses, key=losses.get) / "best"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("pretrain", ["support.csv"]),
        ("finetune", ["support.csv", "tiny"]),
        ("classify", [Path(__file__).with_name("samples") / "pictures" / "train"]),
    ],
)
def test_a_plain_loop_learns(support, name, arguments):
    if name == "pretrain":
        Path("support.csv").write_text("Keep the fire burning. " * 20)
    losses = runpy.run_path(str(EXAMPLES / "plain_loops" / f"{name}.py"))["train"](*arguments, steps=12)
    assert losses[-1] < 0.8 * losses[0]


def vae_loss(net, x, _):
    logits, mean, log_variance = net(x)
    code = torch.distributions.Normal(mean, (log_variance / 2).exp())
    divergence = torch.distributions.kl_divergence(code, torch.distributions.Normal(0, 1))
    return divergence.sum() - torch.distributions.Bernoulli(logits=logits).log_prob(x).sum()


def distillation_loss(pair, x, y):
    student = pair.student(x)
    return 4 * F.cross_entropy(student / 2, (pair.teacher(x) / 2).softmax(1)) + F.cross_entropy(student, y)


def judged(gan, x, label):
    scores = gan.discriminator(x)
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))


def discriminator_loss(gan, real):
    return judged(gan, real, 1) + judged(gan, gan.generator(torch.randn(16, 16)), 0)


def generator_loss(gan, real):
    return judged(gan, gan.generator(torch.randn(16, 16)), 1)


def tagger_loss(net, x, y):
    return F.cross_entropy(net(x).flatten(0, 1), y.flatten(), torch.tensor([0.2, 1.0, 2.0]))


PLAIN_LOOPS = {
    "segmentation": [("", "Adam", 0.03, lambda net, x, y: F.cross_entropy(net(x), y, ignore_index=255))],
    "token_classification": [("", "Adam", 0.03, tagger_loss)],
    "vae": [("", "SGD", 0.01, vae_loss)],
    "distillation": [("student", "Adam", 0.03, distillation_loss)],
    "gan": [("discriminator", "Adam", 0.01, discriminator_loss), ("generator", "Adam", 0.01, generator_loss)],
    "bert_with_adapter": [("", "SGD", 0.5, lambda net, ids, y: F.cross_entropy(net(input_ids=ids).logits, y))],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if "bert" in name else []) for name in PLAIN_LOOPS]
)
@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_an_example_equals_a_plain_loop_with_accumulation_and_a_resume(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    with pytest.raises(Crash):
        example["train"]([CrashAt(6)])
    trained = example["train"]().unwrap_model()
    printed = capsys.readouterr().err
    assert "Resuming" in printed

    net, data = example["build"]()
    turns = [
        (getattr(torch.optim, kind)(net.get_submodule(part).parameters(), lr=rate), loss)
        for part, kind, rate, loss in PLAIN_LOOPS[name]
    ]
    for _ in range(3):
        for batch in DataLoader(data, 16, shuffle=True):
            for optimizer, loss in turns:
                optimizer.zero_grad()
                loss(net, *(batch.values() if isinstance(batch, dict) else batch)).backward()
                optimizer.step()
    torch.testing.assert_close(trained.state_dict(), net.state_dict(), atol=2e-5, rtol=1e-4)
