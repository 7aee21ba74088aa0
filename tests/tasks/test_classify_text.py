"""`stoker classify` on tables of text, with a tiny encoder."""

import csv
import io
import json
import random
import shutil

import numpy as np
import pytest
import torch
from encoder_samples import COLOURS, THINGS, write_encoder

import stoker
from stoker.data.readers import ReadOptions
from stoker.models.encoder.tokens import Tokens
from stoker.registry import open_model
from stoker.runtime.errors import InputError
from stoker.runtime.weights import read_weights
from stoker.settings import ModelUseSettings
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.head import HeadSolver, cross_validate, fit_temperature
from stoker.tasks.classify.labels import LabelledSet
from stoker.tasks.classify.scores import ClassLoss, NumberLoss, evaluation_of, score_logits
from stoker.tasks.classify.task import _holds_texts
from stoker.tasks.classify.texts import recipe
from stoker.tasks.classify.texts.data import key_of, read_data, row_store
from stoker.tasks.classify.texts.openings import telling_opening

TEAMS = {"lamp": "lights", "chair": "seats", "bed": "=beds"}


def tickets(count=120, seed=0):
    draw = random.Random(seed)
    things = [list(TEAMS)[number % 3] for number in range(count)]
    return [{"text": " ".join([thing, *draw.sample(COLOURS, 3), thing]), "label": TEAMS[thing]} for thing in things]


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_table(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def classify(encoder, tmp_path):
    def run(rows, name="run", **flags):
        flags = {"model": encoder, "precision": "fp32", "log_to": "csv"} | flags
        return stoker.classify(rows, output_dir=tmp_path / name, **flags)

    return run


@pytest.fixture(scope="module")
def solved(encoder, tmp_path_factory):
    """A run with no flags on few rows, two of which have the wrong label."""
    folder = tmp_path_factory.mktemp("solved")
    rows = tickets()
    rows[3]["label"] = rows[5]["label"] = "seats"
    table = write_table(folder / "tickets.csv", rows)
    return stoker.classify(table, model=encoder, output_dir=folder / "run", log_to="csv")


def read(tmp_path, rows, **flags):
    settings = ClassifySettings.from_values({"data_path": write_table(tmp_path / "rows.csv", rows), **flags})
    read_options = ReadOptions.from_settings(settings)
    return *read_data(settings, read_options), "\n".join(read_options.report.lines())


def test_few_rows_all_go_into_the_head_and_are_scored_out_of_fold(solved):
    assert solved.scores["count"] == 120
    assert solved.scores["acc1"] == pytest.approx(100 * 118 / 120)
    evaluated = stoker.evaluate(solved.best, tickets(30, seed=1))
    assert evaluated["acc1"] == 100
    assert evaluated.keys() == solved.scores.keys()
    assert evaluated["intervals"].keys() == {"acc1", "balanced_acc", "f1"}


def test_wrong_labels_are_listed_with_their_places(solved):
    suspects = read_table((solved.path / "suspect_labels.csv").read_text())
    found = {(row["place"].rpartition(", ")[2], row["label"], row["prediction"]) for row in suspects}
    assert found == {("line 5", "seats", "lights"), ("line 7", "seats", "'=beds")}


def test_predict_keeps_every_row_and_column(solved, cli, tmp_path):
    texts = ["lamp red blue pink lamp", "", "bed red blue pink bed", "lamp chair bed"]
    table = write_table(
        tmp_path / "new.csv", [{"id": f"={n}", "Text": text, "split": "test"} for n, text in enumerate(texts)]
    )
    rows = read_table(cli("predict", solved.path, table).out)
    assert list(rows[0]) == ["id", "Text", "split", "prediction", "probability"]
    assert [row["prediction"] for row in rows[:3]] == ["lights", "", "'=beds"]
    assert [row["id"] for row in rows] == ["'=0", "'=1", "'=2", "'=3"]

    between = (float(rows[0]["probability"]) + float(rows[3]["probability"])) / 2
    sure = read_table(cli("predict", solved.path, table, "--min-probability", between).out)
    assert (sure[0]["prediction"], sure[3]["prediction"], sure[3]["probability"]) == (
        "lights",
        "",
        rows[3]["probability"],
    )

    taken = write_table(tmp_path / "taken.csv", [{"text": "lamp", "prediction": "mine"}])
    assert "would be overwritten" in cli("predict", solved.path, taken, status=2).err
    assert stoker.predict(solved.path, [texts[0]])[0]["prediction"] == "lights"


def test_a_blank_text_that_is_served_gets_no_label(solved):
    lamp, blank = open_model(ModelUseSettings(model=str(solved.best))).classify(["lamp red blue pink lamp", " "])
    assert (lamp["label"], blank) == ("lights", {"label": None, "probability": None})


def test_labels_that_nothing_predicts_score_as_chance_and_promise_nothing(classify):
    draw = random.Random(0)
    rows = [{"text": " ".join(draw.sample(COLOURS + THINGS, 4)), "label": draw.choice("ab")} for _ in range(40)]
    scores = classify(rows * 3 + [row | {"text": row["text"].upper() + "!"} for row in rows]).scores
    assert scores["acc1"] < 70
    assert [each["min_probability"] for each in scores["thresholds"]] == [None, None]


def test_tuning_holds_out_texts_with_all_their_copies(classify):
    result = classify(tickets(60) * 2, max_steps=3)
    rows = row_store(result.path / "data").read()
    assert len(rows.val) == 24
    assert {row.labels for row in rows.val} == {(name,) for name in TEAMS.values()}
    assert set(map(key_of, rows.val)).isdisjoint(map(key_of, rows.train))
    again = stoker.evaluate(result.best, [{"text": row.text, "label": row.labels[0]} for row in rows.val])
    assert again["loss"] == pytest.approx(result.scores["loss"], abs=1e-5)
    assert result.scores["acc1"] >= result.scores_before["acc1"]


def test_several_tables_are_one_data_set(classify, encoder, cli, tmp_path):
    first = write_table(tmp_path / "may.csv", tickets(30))
    others = [{"Label": "rugs", "Text": f"rug {colour} rug"} for colour in COLOURS]
    second = write_table(tmp_path / "june.csv", others)
    assert classify([first, second]).scores["count"] == 38
    cli("classify", first, second, "--model", encoder, "--output-dir", tmp_path / "typed")
    assert stoker.predict(tmp_path / "typed", ["rug red rug"])[0]["prediction"] == "rugs"


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_tuning_that_loses_to_the_head_is_news(classify, capsys):
    result = classify(tickets(), max_steps=2, learning_rate=0.1)
    summary = json.loads((result.path / "summary.json").read_bytes())
    assert summary["last_evaluation"]["acc1"] < 0.9 * result.scores["acc1"]
    assert "verdict" not in summary
    assert "Tuning did not beat the fitted head" in capsys.readouterr().err


def test_several_labels_from_columns_of_zeros_and_ones(classify):
    draw = random.Random(0)
    chosen = [[thing for thing in TEAMS if draw.random() < 0.5] for _ in range(150)]
    rows = [
        {"id": number, "text": " ".join([*things, draw.choice(COLOURS)])}
        | {thing: int(thing in things) for thing in TEAMS}
        for number, things in enumerate(chosen)
    ]
    result = classify(rows)
    assert result.scores["f1"] > 85
    [answer] = stoker.predict(result.best, [{"text": "lamp bed red"}])
    assert sorted(answer["prediction"].split(";")) == ["bed", "lamp"]


def test_a_number_is_predicted_in_its_own_units(classify):
    from scipy import stats

    prices = {"lights": 1e5, "seats": 3e5, "=beds": 9e5}
    rows = [{"text": row["text"], "price": prices[row["label"]] + 100.5 * n} for n, row in enumerate(tickets())]
    result = classify(rows)
    predicted = np.array([row["prediction"] for row in stoker.predict(result.best, rows)])
    labels = np.array([row["price"] for row in rows])
    scores = stoker.evaluate(result.best, rows)
    assert scores["mae"] == pytest.approx(np.abs(predicted - labels).mean(), rel=1e-3)
    assert scores["mae"] < scores["baseline"]["mae"] / 4
    assert scores["pearson"] == pytest.approx(stats.pearsonr(predicted, labels)[0], abs=1e-4)
    assert scores["spearman"] == pytest.approx(stats.spearmanr(predicted, labels)[0], abs=1e-3)


def test_long_documents_are_read_to_their_end(classify, capsys, tmp_path):
    rows = [row | {"text": "a " * 76 + row["text"]} for row in tickets(45)]
    result = classify(rows)
    assert result.scores["acc1"] > 90
    assert "first 40 tokens. For longer texts use `stoker predict`" in capsys.readouterr().err
    assert "first 40 tokens" in (stoker.export(result.best, tmp_path / "folder") / "README.md").read_text()
    assert classify(rows, "cut", windows=1).scores["acc1"] < 60
    assert "45 of 45 texts are cut at 40 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(("place", "opening"), [(5, 128), (200, 256), (550, None)])
def test_an_opening_is_enough_only_where_it_holds_what_tells_the_label(place, opening):
    draw = np.random.default_rng(0)
    ids, labels = draw.integers(10, 40, (400, 600), dtype=np.int32), draw.integers(2, size=(400, 1))
    ids[:, place : place + 5] = labels ^ (draw.random((400, 1)) < 0.1)
    tokens = Tokens(ids.ravel(), np.full(400, 600), np.zeros(400, int))
    assert telling_opening(tokens, labels.astype(float), 512) == opening
    assert telling_opening(tokens, draw.permutation(labels).astype(float), 512) is None


def sheet(labels, name="team"):
    return [
        {"ticket_id": 7000 + n, "created": f"2024-03-0{n % 3 + 1}", "message": f"My order number {n} has not come."}
        | {name: label}
        for n, label in enumerate(labels)
    ]


def test_a_title_is_read_with_the_text_unless_it_recurs(tmp_path):
    rows = sheet(["Billing", "Shipping"] * 10)
    assert read(tmp_path, [row | {"Title": f"Lost {n}"} for n, row in enumerate(rows)])[0].text_field == "Title,message"
    assert read(tmp_path, [row | {"title": "Order"} for row in rows], label_field="team")[0].text_field == "message"


def test_a_spreadsheet_needs_no_flags(tmp_path):
    settings, rows, notes = read(tmp_path, sheet(["Billing", "billing ", "", "Shipping"] * 5))
    assert (settings.text_field, settings.label_field, settings.regression) == ("message", "team", False)
    assert {row.labels for row in rows.train} == {("Billing",), ("Shipping",)}
    assert "5 rows without a label" in notes
    assert "'ticket_id', 'created'" in notes


@pytest.mark.parametrize(
    ("name", "labels", "is_number"),
    [
        ("stars", [1, 2, 3, 4, 5] * 6, False),
        ("label", ["0.0", "1.0"] * 15, False),
        ("category", list(range(100, 130)) * 3, False),
        ("price", [f"${1000 + 7.25 * n:,.2f}" for n in range(30)], True),
        ("weight", [f"{n},5" for n in range(30)], True),
        ("minutes", list(range(30)) * 2, None),
        ("section", [1.1, 1.2, 2.1] * 10, None),
    ],
)
def test_numbers_are_classes_or_amounts_or_the_user_is_asked(tmp_path, name, labels, is_number):
    if is_number is None:
        with pytest.raises(InputError, match=r"--regression .* --no-regression"):
            read(tmp_path, sheet(labels, name))
    else:
        assert read(tmp_path, sheet(labels, name))[0].regression == is_number


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (sheet(["a"] * 9), "only the label 'a'"),
        (sheet([""] * 9, "label"), "has both a text and a label"),
        (sheet(["a;b", "a", "b;c"] * 3), "--label-separator ';'"),
        (sheet(["a", "b", "#N/A"] * 3), "line 4.*missing value"),
        (sheet([f"answer {n}" for n in range(9)], "label"), "stoker finetune"),
        ([row | {"priority": "low"} for row in sheet(["a", "b"] * 5)], "'team', 'priority'.*--label-field"),
        ([row | {"reply": row["message"]} for row in sheet(["a", "b"] * 5)], "--text-field message,reply"),
    ],
)
def test_a_table_that_cannot_be_learnt_from_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, rows)


@pytest.mark.parametrize(
    ("columns", "holds_texts"),
    [
        ({"comment": "The lamp number {} came broken."}, True),
        ({"product": "desk lamp {}"}, True),
        ({"comment": "The lamp number {} came broken.", "attachment": "scan{}.png"}, True),
        ({"path": "missing/{}.jpg", "caption": "A photo of the lamp number {}."}, False),
        ({"id": "here{}", "caption": "A photo of the lamp number {}."}, False),
        ({"photo": "0a3f{}"}, False),
    ],
)
def test_a_table_shows_whether_it_holds_texts_or_names_images(tmp_path, columns, holds_texts):
    (tmp_path / "train").mkdir()
    for number in range(6):
        (tmp_path / "train" / f"here{number}.jpg").touch()
    rows = [{name: cell.format(n) for name, cell in columns.items()} | {"label": "ab"[n % 2]} for n in range(6)]
    assert _holds_texts(ClassifySettings(data_path=(str(write_table(tmp_path / "rows.csv", rows)),))) == holds_texts


def overlapping_classes(count, seed=0):
    """Features whose true logits are three times the first four of them."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 8, generator=generator)
    return features, (3 * features[:, :4]).softmax(1).multinomial(1, generator=generator)[:, 0]


def test_the_solved_head_is_that_of_scikit_learn():
    from sklearn.linear_model import LogisticRegression, Ridge

    features, labels = overlapping_classes(300)
    features = features * torch.arange(1, 9) + 5
    penalty = 0.05 * features.var(0, correction=0).sum().item()
    head = HeadSolver(features, ClassLoss(), 4).fit(labels).weights()
    expected = LogisticRegression(C=1 / penalty, tol=1e-8, max_iter=5000).fit(features.double(), labels)
    np.testing.assert_allclose(head["weight"], expected.coef_, atol=0.02)

    numbers = 1000 * features[:, 0] + 50
    head = HeadSolver(features, NumberLoss(1000), 1).fit(numbers).weights()
    np.testing.assert_allclose(head["weight"][0], Ridge(penalty / 2).fit(features, numbers).coef_, atol=2)


def test_a_rows_own_label_has_no_part_in_its_out_of_fold_prediction():
    features = torch.randn(60, 300, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(60) % 2
    fitted = cross_validate(features, labels, labels, torch.arange(60) // 12, ClassLoss(), 2)
    assert ((features @ fitted.weight.T + fitted.bias).argmax(1) == labels).float().mean() > 0.95
    assert (fitted.out_of_fold.argmax(1) == labels).float().mean() < 0.7
    assert fitted.out_of_fold.softmax(1).amax(1).mean() < 0.7


def test_the_temperature_recovers_true_probabilities():
    features, labels = overlapping_classes(5000)
    assert fit_temperature(7.5 * features[:, :4], labels, ClassLoss()) == pytest.approx(2.5, rel=0.05)


def test_the_interval_of_a_mean_over_classes_is_as_wide_as_a_rare_class_makes_it():
    labelled = LabelledSet(names=list(map(str, range(200))), labels=np.repeat([0, 1], [190, 10]), classes=("a", "b"))
    draw = np.random.default_rng(0)
    covered = 0
    for _ in range(40):
        is_right = draw.random(200) < np.where(labelled.labels, 0.9, 0.99)
        logits = torch.eye(2)[np.where(is_right, labelled.labels, 1 - labelled.labels)]
        low, high = score_logits(logits, labelled, ClassLoss(False)).intervals(2)["balanced_acc"]
        covered += low <= 94.5 <= high
    assert covered >= 36


def test_a_weak_model_gets_the_threshold_of_a_lower_accuracy():
    labels = np.array([0] * 186 + [1] * 14 + [0, 1] * 100)
    labelled = LabelledSet(names=[""] * 400, labels=labels, classes=("a", "b"))
    logits = torch.tensor([[2.0, 0.0]] * 200 + [[0.1, 0.0]] * 200)
    thresholds = evaluation_of(score_logits(logits, labelled, ClassLoss()), labelled).scores["thresholds"]
    assert [(each["accuracy"], each["answered"]) for each in thresholds] == [(95, 0), (99, 0), (90, 50)]


def test_thresholds_hold_on_new_rows():
    new_features, new_labels = overlapping_classes(100_000, seed=100)
    best = (3 * new_features[:, :4]).softmax(1).max(1)
    reached = []
    for seed in range(20):
        features, labels = overlapping_classes(600, seed)
        labelled = LabelledSet(names=[""] * 600, labels=labels.numpy(), classes=tuple("abcd"))
        scores = evaluation_of(score_logits(3 * features[:, :4], labelled, ClassLoss()), labelled).scores
        answered = best.values >= scores["thresholds"][0]["min_probability"]
        reached.append((best.indices == new_labels)[answered].float().mean().item())
    assert np.mean(np.array(reached) >= 0.95) >= 0.8
    assert min(reached) > 0.93
    assert np.mean(reached) < 0.98


@pytest.mark.sweep
@pytest.mark.parametrize("is_pair", [False, True])
def test_sentence_transformers_and_onnx_give_the_calibrated_probabilities(classify, tmp_path, is_pair):
    import onnxruntime
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

    rows = tickets(60)
    if is_pair:
        rows = [{"text1": row["text"], "text2": "red", "label": row["label"]} for row in rows]
    result = classify(rows, max_steps=4, **({"text_field": "text1,text2"} if is_pair else {}))
    texts = [(row["text1"], row["text2"]) if is_pair else row["text"] for row in rows[:6]]
    answers = stoker.predict(result.final, rows[:6])

    folder = stoker.export(result.final, tmp_path / "folder")
    names = json.loads((folder / "config.json").read_bytes())["id2label"]
    session = onnxruntime.InferenceSession(stoker.export(result.final, tmp_path / "model.onnx"))
    encoded = Tokenizer.from_str(session.get_modelmeta().custom_metadata_map["tokenizer"]).encode_batch(texts)
    parts = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {each.name: np.array([getattr(row, parts[each.name]) for row in encoded]) for each in session.get_inputs()}
    for logits in (SentenceTransformer(str(folder)).encode(texts), session.run(["logits"], inputs)[0]):
        best = torch.from_numpy(logits).softmax(1).max(1)
        assert [names[str(number)] for number in best.indices.tolist()] == [row["prediction"] for row in answers]
        assert best.values.tolist() == pytest.approx([row["probability"] for row in answers], abs=1e-4)


@pytest.mark.sweep
def test_a_sentence_encoder_scores_a_pair_by_its_cosine(classify, encoder, tmp_path, capsys):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(encoder)).save(str(tmp_path / "sentences"))
    pairs = [(a["text"], b["text"]) for a, b in zip(tickets(60), sorted(tickets(60, seed=1), key=str), strict=True)]
    rows = [
        {"text_a": a, "text_b": b, "score": len({*a.split()} & {*b.split()}) + n / 99} for n, (a, b) in enumerate(pairs)
    ]
    result = classify(rows, model=tmp_path / "sentences", max_steps=4)
    assert result.scores["mae"] <= result.scores_before["mae"] + 1e-6

    folder = stoker.export(result.final, tmp_path / "folder")
    first, second = (SentenceTransformer(str(folder)).encode(list(side)) for side in zip(*pairs, strict=True))
    line = json.loads((folder / "cosine_head.json").read_bytes())
    expected = line["slope"] * (first * second).sum(1) + line["intercept"]
    assert line["slope"] > 0
    for told in (capsys.readouterr().err, (folder / "README.md").read_text()):
        assert "slope * cosine + intercept" in told
    assert [row["prediction"] for row in stoker.predict(result.final, rows)] == pytest.approx(expected, abs=1e-3)


class Stop(stoker.Callback):
    def on_batch_begin(self, global_step, local_step, logs):
        if self.trainer.steps_done == 3:
            raise RuntimeError("stopped")


@pytest.mark.sweep
def test_a_stopped_run_continues_without_its_files_and_its_base_model(classify, encoder, tmp_path, cli):
    whole = classify(tickets(), "whole", max_steps=6)
    table = write_table(tmp_path / "tickets.csv", tickets())
    base = shutil.copytree(encoder, tmp_path / "base")
    with pytest.raises(RuntimeError, match="stopped"):
        classify(table, max_steps=6, model=base, save_steps=2, callbacks=[Stop()])
    table.unlink()
    shutil.rmtree(base)
    resumed = stoker.classify(output_dir=tmp_path / "run")
    torch.testing.assert_close(*(stoker.load_model(run.final).state_dict() for run in (resumed, whole)), atol=0, rtol=0)
    assert "tickets.csv, line" in cli("inspect", resumed.path, "--step", 5).out


@pytest.mark.sweep
def test_on_much_text_a_cpu_tunes_the_upper_layers_and_resumes_bit_for_bit(classify, encoder, monkeypatch):
    monkeypatch.setattr(recipe, "_SLOW_EPOCH", 0)
    flags = {"max_steps": 4, "save_steps": 2, "precision": "int8"}
    whole = classify(tickets(), **flags)
    start, end = (read_weights(folder / "model.safetensors") for folder in (encoder, whole.final))
    changed = [name for name in start if name in end and not torch.equal(start[name], end[name])]
    assert changed
    assert all(name.startswith("encoder.layer.1.") for name in changed)

    cut = whole.path.with_name("cut")
    shutil.copytree(whole.path, cut, ignore=shutil.ignore_patterns("final", "checkpoint-4"))
    resumed = classify(tickets(), "cut", **flags)
    torch.testing.assert_close(read_weights(resumed.final / "model.safetensors"), end, rtol=0, atol=0)
    with pytest.raises(InputError, match="leaves none of the encoder's 2"):
        classify(tickets(), "none", frozen_layers=2)


@pytest.mark.parametrize("flag", [{"head_first": True}, {"frozen_layers": 1}, {"token_dropout": 0.2}])
def test_a_flag_of_tuning_is_refused_beside_a_frozen_backbone(classify, flag):
    with pytest.raises(InputError, match="is for tuning, and --freeze-backbone"):
        classify(tickets(), freeze_backbone=True, **flag)


def test_token_dropout_asks_for_tuning_on_few_rows_too(classify, capsys):
    classify(tickets(30), token_dropout=0.2, dry_run=True)
    said = capsys.readouterr()
    assert "--num-epochs" in said.out + said.err
    assert "Only the head is fitted" not in said.out + said.err


def test_predictions_in_8_bits_are_near_the_exact_ones(solved):
    exact, rounded = (stoker.predict(solved.best, tickets(9, 1), precision=name) for name in ("fp32", "int8"))
    assert [row["prediction"] for row in rounded] == [row["prediction"] for row in exact]
    assert 0 < max(abs(a["probability"] - b["probability"]) for a, b in zip(exact, rounded, strict=True)) < 0.05


def test_a_continued_model_is_not_scored_on_rows_that_it_was_tuned_on(classify):
    first = classify(tickets(), "first", max_steps=2)
    second = classify(tickets() + tickets(60, seed=1), "second", model=first.path, freeze_backbone=True)
    trained, scored = row_store(first.path / "data").read().train, row_store(second.path / "data").read().val
    assert scored
    assert set(map(key_of, scored)).isdisjoint(map(key_of, trained))


@pytest.mark.sweep
def test_a_short_budget_does_not_begin_to_tune(classify, monkeypatch, capsys):
    monkeypatch.setattr("stoker.runner.device.peak_flops", lambda *_: 1e5)
    result = classify(tickets(300), time_budget="10m")
    assert "--time-budget is too short for tuning" in capsys.readouterr().err
    assert result.finished
    assert result.scores["count"] == 300


@pytest.mark.sweep
def test_the_report_shows_texts_as_text_and_no_paths(solved, tmp_path):
    page = stoker.report(solved.path, output=tmp_path / "report.html").read_text(encoding="utf-8")
    for title in ("Labels that are probably wrong", "Worst confusions", "How much it can answer"):
        assert title in page
    assert str(solved.path.parent) not in page


@pytest.mark.sweep
def test_a_dry_run_writes_nothing(classify, tmp_path):
    assert not classify(tickets(), dry_run=True).finished
    assert not classify(tickets(300), dry_run=True).finished
    assert not (tmp_path / "run").exists()
