import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from report_runs import data_of, state_of, write_run

from stoker.reporting.charts import thinned
from stoker.reporting.history import Series

HOSTILE = "</script><img src=x onerror=alert(1)><a href='https:x'>{{7*7}}%{y}"
QUIET = [
    "--no-first-run",
    *(f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")),
]


@pytest.fixture
def report(cli, tmp_path):
    def write(*runs):
        cli("report", *runs, "--output", tmp_path / "page.html")
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return write


def curves_of(page, quantity="loss"):
    return next(chart["curves"] for chart in data_of(page)["charts"] if chart["quantity"] == quantity)


def words_of(page):
    return page[page.index("<body>") : page.index("<script")]


@pytest.mark.parametrize("count", [101, 1000, 99_991])
def test_thinning_keeps_the_ends_and_every_lone_peak(count):
    values = np.random.default_rng(0).normal(size=count)
    peaks = np.arange(3, count, count // 7)
    values[peaks] = 50 * (-1) ** np.arange(len(peaks))
    kept = thinned(Series(np.arange(count, dtype=float), values), 100)
    assert len(kept.steps) <= 100
    assert {0, count - 1, *peaks} <= set(kept.steps)
    assert (kept.values == values[kept.steps.astype(int)]).all()


def test_a_long_run_keeps_its_spike_in_the_curve_and_the_heat_map(report, tmp_path):
    blocks = [{"step": step, "grad_norm_block_3": 70.0 if step == 12_345 else 1.0} for step in range(1, 20_001)]
    losses = [9.0 if step == 12_345 else 2.0 for step in range(1, 20_001)]
    page = report(write_run(tmp_path / "run", losses, rows=blocks))
    raw, heat = curves_of(page)[0], data_of(page)["runs"][0]["maps"][0]
    assert len(raw["y"]) <= 3000
    assert (raw["x"]["step"][raw["y"].index(9.0)], raw["x"]["time"][raw["y"].index(9.0)]) == (12_345, 6172.5)
    assert (heat["blocks"], max(heat["z"][0]), len(heat["z"][0])) == ([3], 70.0, 400)
    assert "--step 12345" in page


def test_a_run_in_progress_with_a_torn_line_and_gaps_is_drawn(cli, tmp_path):
    run = write_run(tmp_path / "run", [3.0, None, 1.0], rows=[[1], {"step": 4, "train/loss": "high"}], events=[7])
    (run / "summary.json").unlink()
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\xff\n{"step": 5, "train/lo')
    assert cli("report", run).out.strip() == str(run / "report.html")
    (curve,) = curves_of((run / "report.html").read_text(encoding="utf-8"))
    assert (curve["x"]["step"], curve["y"]) == ([1, 3], [3.0, 1.0])


def test_comparison_has_only_the_settings_that_differ_and_tells_like_names_apart(report, tmp_path):
    runs = [write_run(tmp_path / str(lr) / "run", [2.0], config={"learning_rate": lr, "seed": 5}) for lr in (1, 2)]
    words = words_of(report(*runs, runs[0]))
    assert all(text in words for text in ("learning_rate", "1/run", "2/run", "Comparison of 2 runs"))
    assert "seed" not in words
    assert "Warning" not in words


@pytest.mark.parametrize(
    ("changed", "warning", "absent"),
    [("val", "validation data", "tokenizers"), ("tokenizer", "tokenizers", "validation data")],
)
def test_comparison_warns_of_unlike_scores(report, tmp_path, changed, warning, absent):
    other = write_run(tmp_path / "b", [2.0], config={"fingerprints": {"val": "v", "tokenizer": "t", changed: "x"}})
    words = words_of(report(write_run(tmp_path / "a", [2.0]), other))
    assert f"The {warning} differ" in words
    assert f"The {absent} differ" not in words


def test_neighbouring_skips_are_one_event(report, tmp_path):
    events = [{"kind": "skip", "step": step, "reason": "left out"} for step in (4, 5, 6, 9)]
    marks = data_of(report(write_run(tmp_path / "run", [2.0] * 10, events=events)))["runs"][0]["marks"]
    assert marks["text"] == ["skip at 4-6: No update: left out.", "skip at 9: No update: left out."]


def test_of_many_classes_the_weakest_are_shown(report, tmp_path):
    run, classes = write_run(tmp_path / "run", [2.0]), [f"kind-{number}." for number in range(2000)]
    details = {"classes": classes, "confusion": None, "recall": [100 - n / 20 for n in range(2000)], "mistakes": []}
    (run / "classification.json").write_text(json.dumps({"format_version": 1, "step": 1, **details}))
    words = words_of(report(run))
    assert [name for name in classes if name in words] == classes[-24:]


def text_of(page):
    return " ".join(re.sub(r"<[^>]*>", " ", words_of(page)).split())


def write_classes(run, step, **details):
    picture = io.BytesIO()
    Image.new("RGB", (224, 160)).save(picture, "JPEG")
    thumbnail = base64.b64encode(picture.getvalue()).decode()
    mistake = {"source": "a.jpg", "label": "cat", "predicted": "dog", "probability": 0.9, "thumbnail": thumbnail}
    mistake |= details.pop("mistake", {})
    usual = {"classes": ["cat", "dog"], "confusion": [[1, 2], [0, 17]], "recall": [33.3, 100], "mistakes": [mistake]}
    (run / "classification.json").write_text(json.dumps({"format_version": 1, "step": step, **usual, **details}))


SCORED = {
    "first_evaluation": {"step": 0, "loss": 3.5, "acc1": 11.0},
    "best_evaluation": {"step": 2, "loss": 1.25, "acc1": 90.0},
    "last_evaluation": {"step": 3, "loss": 1.75, "acc1": 70.0},
}


def test_scores_classes_and_samples_are_of_the_best_step_beside_those_before(report, tmp_path):
    events = [{"kind": "sample", "step": n, "prompt": "Q", "text": f"A{n}", "expected": "gold"} for n in (0, 2, 3)]
    run = write_run(tmp_path / "run", [3.0, 2.0, 1.0], summary=SCORED, events=events)
    write_classes(run, 2, baseline={"acc1": 85.0}, commonest="dog")
    text = text_of(report(run))
    assert "Scores of step 2 , the model in best/ validation loss 1.25 3.5 before training" in text
    assert "90.0% 11.0% before training 85.0% by always answering dog" in text
    assert "Samples step 2 Q generated A2 expected gold before training A0 Other evaluations step 3" in text
    assert "Confusion at step 2" in text


def test_the_headline_is_of_the_saved_model_with_the_test_split_beside_it(cli, report, tmp_path):
    saved = {"closing_evaluation": {"step": 2, "acc1": 87.0, "count": 9}, "test_evaluation": {"step": 2, "acc1": 84.0}}
    run = write_run(tmp_path / "run", [3.0, 2.0, 1.0], summary=SCORED | saved)
    for runs in ([run], [run, write_run(tmp_path / "other")]):
        text = text_of(report(*runs))
        assert "87.0% 84.0% on the test split" in text
        assert "90.0%" not in text
    assert re.search(r"Saved model: +top-1 accuracy 87, .*\nTest split: +top-1 accuracy 84,", cli("inspect", run).out)
    assert json.loads(cli("inspect", run, "--json").out).items() >= saved.items()


@pytest.mark.parametrize("home", ["/srv/Private Person/work", "C:\\Users\\Private Person\\work"])
def test_a_page_holds_no_absolute_path(report, tmp_path, home):
    def path(*parts):
        return ("/" if home.startswith("/") else "\\").join([home, *parts])

    config = {"train_file": [path("my rows.csv")], "model": path("a", "best"), "val_file": ["https://u:key@h/v?k=key"]}
    summary = {
        "data": [f"Training: {path('my rows.csv')} (2 kB), and/or '/mnt/Private/more.csv'."],
        "error": f"Cannot read {path('gone.txt')}: it is not there.",
        "best_evaluation": {"step": 1, f"loss/{path('my rows.csv')}": 1.0},
    }
    events = [
        {"kind": "failure", "step": 1, "message": f"{tmp_path / 'a' / 'checkpoint-1'} is damaged."},
        {"kind": "sample", "step": 1, "prompt": path("cat.txt"), "text": "#!/usr/bin/env sh"},
    ]
    rows = [{"step": step, f"eval/loss/{path('my rows.csv')}": 1.0} for step in (1, 2)]
    run = write_run(tmp_path / "a", [2.0, 1.0], config=config, summary=summary, events=events, rows=rows)
    write_classes(run, 1, mistake={"source": path("photos", "a.jpg")})
    other = {"model": path("b", "best"), "train_file": ["/tmp/stoker-abcd_123/data.jsonl"]}
    for runs in ([run], [run, write_run(tmp_path / "b", config=other)]):
        page = report(*runs)
        own = words_of(page) + json.dumps(data_of(page))
        assert [text for text in ("Private", "Person", str(tmp_path), "key@", "=key", "abcd_123") if text in own] == []
        assert "Training: my rows.csv (2 kB), and/or &#39;more.csv&#39;." in own
        assert all(text in own for text in ("Cannot read gone.txt:", "#!/usr/bin/env sh", "a.jpg"))
    assert "train_file my rows.csv data in memory model a/best b/best" in text_of(page)


@pytest.mark.parametrize("inside", ["a", "b/logs"])
def test_a_comparison_is_written_into_neither_run(cli, tmp_path, monkeypatch, inside):
    runs = [write_run(tmp_path / name, [2.0]) for name in "ab"]
    (tmp_path / "b" / "logs").mkdir()
    before = [state_of(run) for run in runs]
    monkeypatch.chdir(tmp_path / inside)
    assert cli("report", *runs).out.splitlines()[-1] == str(tmp_path / "report.html")
    assert [state_of(run) for run in runs] == before


def test_by_default_only_a_page_of_stokers_is_replaced(cli, tmp_path, monkeypatch):
    runs = [write_run(tmp_path / name, [2.0]) for name in "ab"]
    monkeypatch.chdir(tmp_path)
    cli("report", *runs)
    cli("report", *runs)
    (tmp_path / "report.html").write_text("<h1>Sales</h1>")
    assert "--output" in cli("report", *runs, status=2).err
    assert (tmp_path / "report.html").read_text() == "<h1>Sales</h1>"


def test_several_labels_per_image_have_scores_and_no_matrix(report, tmp_path):
    run = write_run(tmp_path / "run", [2.0])
    scores = {"precision": [50, None], "f1": [40, 0], "support": [3, 17]}
    write_classes(run, 1, confusion=None, mistake={"label": ["cat", "dog"], "predicted": []}, **scores)
    page = report(run)
    assert "recall precision F1 examples cat 33% 50% 40% 3 dog 100% 0% 17" in text_of(page)
    assert "label cat, dog model nothing" in text_of(page)
    assert 'src="data:image/jpeg;base64,' in page


@pytest.mark.parametrize("kind", ["diverged", "worse", "overfit"])
def test_a_run_with_a_verdict_has_no_green_badge(cli, report, tmp_path, kind):
    run = write_run(tmp_path / "run", [2.0], summary={"verdict": {"kind": kind, "message": "Lower --lr."}})
    valid = write_run(tmp_path / "valid", [2.0])
    for runs in ([run], [run, valid]):
        words = words_of(report(*runs))
        assert "Lower --lr." in words
        assert words.count("status finished") == len(runs) - 1
    assert "Lower --lr." in cli("inspect", run).out


def test_the_data_is_told_and_its_sources_share_a_chart(report, tmp_path):
    rows = [{"step": n, "eval/loss/my_news": n, "eval/loss/code": 2 * n} for n in (1, 2)] + [
        {"step": 2, "eval/once": 1}
    ]
    summary = {"data": ["Took 2 files."], "best_evaluation": {"step": 2, "loss/my_news": 2.0}}
    page = report(write_run(tmp_path / "run", [2.0, 1.0], rows=rows, summary=summary))
    curves = curves_of(page, "validation loss by source")
    assert {curve["source"]: curve["y"] for curve in curves} == {"my_news": [1, 2], "code": [2, 4]}
    assert all(words in text_of(page) for words in ("Took 2 files.", "loss on my_news 2"))
    assert "once" not in [chart["quantity"] for chart in data_of(page)["charts"]]


def test_output_never_replaces_a_file_of_another_kind(cli, tmp_path):
    run = write_run(tmp_path / "run", [2.0])
    assert "not an HTML file" in cli("report", run, "--output", run / "metrics.jsonl", status=2).err
    assert json.loads((run / "metrics.jsonl").read_text())["step"] == 1


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def opened(browser, report, tmp_path):
    """Opens the report of some runs. The test fails on any error in the page, and on any request that it makes."""
    page, trouble, address = browser.new_page(offline=True), [], (tmp_path / "page.html").as_uri()
    page.set_default_timeout(120_000)
    page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url == address or sent.url.startswith("data:") or trouble.append(sent.url))

    def open_report(*runs):
        report(*runs)
        page.goto(address)
        page.wait_for_selector("body[data-drawn=step]")
        return page

    yield open_report
    page.close()
    assert trouble == []


def drawn_charts(page):
    """The titles of the charts, every one of which must have a line, a point or a map in it."""
    assert page.locator(".plot:not(:has(.js-line, .point, .hm image))").count() == 0
    return set(page.locator("figure:has(.plot) figcaption").all_inner_texts())


@pytest.mark.sweep
def test_pretraining_report_is_drawn(opened, pretrain_run):
    page = opened(pretrain_run)
    assert {"Loss", "Learning rate", "Tokens per second", "CPU Memory Used"} <= drawn_charts(page)
    assert page.locator("#blocks .hm image").count() == 3
    best = json.loads((pretrain_run / "summary.json").read_text())["best_evaluation"]["step"]
    shown, *others = page.locator("#samples .step").all_text_contents()
    assert (shown, {shown, *others}) == (f"step {best}", {"step 12", "step 8", "step 4"})


@pytest.mark.sweep
def test_keywords_report_is_drawn(opened, keywords_run):
    page = opened(keywords_run)
    assert {"Loss", "Keyword coverage"} <= drawn_charts(page)
    assert ", " in page.locator("#samples .prompt").first.inner_text()
    assert " saw a " in page.locator("#samples .expected").first.inner_text()


@pytest.mark.sweep
def test_classifier_report_is_drawn(opened, classify_run):
    page, details = opened(classify_run), json.loads((classify_run / "classification.json").read_text())
    assert {"Loss", "Top-1 accuracy", "Images per second"} <= drawn_charts(page)
    cells = page.locator(".confusion .right, .confusion .wrong").all_inner_texts()
    assert [int(cell or 0) for cell in cells] == np.ravel(details["confusion"]).tolist()
    widths = page.locator(".mistakes img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == len(details["mistakes"]) > 0
    assert all(widths)
    assert page.locator("[onclick]").count() == 0


@pytest.mark.sweep
def test_comparison_is_drawn_against_tokens_and_time(opened, pretrain_run, keywords_run):
    page = opened(pretrain_run, keywords_run)
    assert "tokenizers differ" in " ".join(page.locator(".caution").all_inner_texts())
    rows = [json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]) for run in (pretrain_run, keywords_run)]
    for axis, tag in (("tokens", "train/tokens"), ("time", "time")):
        page.check(f"input[value={axis}]")
        page.wait_for_selector(f"body[data-drawn={axis}]")
        ends = page.locator(".plot").first.evaluate("plot => plot.data.map(trace => trace.x.at(-1))")
        assert ends[:4:2] == pytest.approx([row[tag] for row in rows])
    assert "Loss" in drawn_charts(page)


@pytest.mark.sweep
def test_axes_have_no_half_steps_and_no_scores_below_zero(opened, tmp_path):
    rows = [{"step": step, "eval/exact_match": 0.0} for step in (0, 3)]
    page = opened(write_run(tmp_path / "run", [3.0, 2.0, 1.0], rows=rows))
    assert set(page.locator(".xtick text").all_text_contents()) == {"0", "1", "2", "3"}
    scores = page.locator("figure:has-text('Exact match') .plot")
    assert scores.evaluate("plot => plot.layout.yaxis.range[0]") == 0


@pytest.mark.sweep
def test_text_from_users_stays_text(opened, tmp_path):
    events = [
        {"kind": "sample", "step": 1, "prompt": HOSTILE, "text": HOSTILE + "\udc80", "expected": HOSTILE},
        {"kind": "failure", "step": 1, "message": HOSTILE},
    ]
    hostile = write_run(
        tmp_path / "<a href='https:x'>y",
        [2.0, 1.0],
        config={HOSTILE: HOSTILE},
        summary={
            "status": "failed",
            "error": HOSTILE,
            "blocks": [HOSTILE],
            "data": [HOSTILE],
            "verdict": {"kind": HOSTILE, "message": HOSTILE},
            "best_evaluation": {"step": 1, f"loss/{HOSTILE}": 1.0},
        },
        events=events,
        rows=[
            {"step": n, HOSTILE: 1.0, "eval/loss": 1.0, f"eval/loss/{HOSTILE}": 1.0, "grad_norm_block_0": 1.0}
            for n in (1, 2)
        ],
    )
    page = opened(hostile, write_run(tmp_path / "nothing logged yet"))
    assert page.locator("body img, a[href], svg a").count() == 0
    assert page.locator("#samples .prompt").inner_text() == HOSTILE
    assert "<a href='https:x'>y" in page.locator(".legendtext").all_text_contents()

    page = opened(hostile)
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    assert page.locator("body img, a[href], svg a").count() == 0
    assert HOSTILE in page.locator(".legendtext").all_text_contents()
