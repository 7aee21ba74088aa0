"""`report` ranks only what can be compared, and draws whichever tables a run holds."""

import html
import re

import pytest
from report_runs import write_run

from stoker.run.tables import MOST_ROWS, Piece, Table, differences, read_tables, store_tables


def scored(path, scores, criteria=(), **config):
    summary = {"closing_evaluation": {"step": 1, **scores}, "criteria": criteria}
    return write_run(path, [2.0], summary=summary, config=config)


def ranks_in(printed):
    return re.findall(r"^  (\d) +(\S+)", printed, re.MULTILINE)


def test_runs_are_ranked_in_the_direction_of_their_score(cli, tmp_path):
    runs = [scored(tmp_path / name, {"loss": loss}) for name, loss in {"a": 2.0, "b": 1.0, "c": 3.0}.items()]
    outcome = cli("report", *runs, "--output", tmp_path / "page.html")
    assert ranks_in(outcome.out) == [("1", "b"), ("2", "a"), ("3", "c")]
    assert outcome.out.splitlines()[-1] == str(tmp_path / "page.html")
    assert "1 of 3 by loss" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "other",
    [
        {"fingerprints": {"val": "other", "tokenizer": "t"}},
        {"fingerprints": {"val": "v", "tokenizer": "other"}},
        {"fingerprints": {}},
        {"job": "keywords"},
    ],
)
def test_a_run_that_was_scored_otherwise_is_not_ranked(cli, tmp_path, other):
    runs = [scored(tmp_path / name, {"loss": loss}) for name, loss in {"a": 2.0, "b": 3.0}.items()]
    printed = cli(
        "report", scored(tmp_path / "odd", {"loss": 0.1}, **other), *runs, "--output", tmp_path / "p.html"
    ).out
    assert ranks_in(printed) == [("1", "a"), ("2", "b")]
    assert re.search(r"Not ranked.*\n.*\n +odd +0\.1000", printed)


def test_a_score_of_text_ranks_runs_with_different_tokenizers_and_a_small_lead_is_doubted(cli, tmp_path):
    runs = [
        scored(
            tmp_path / name,
            {"loss": loss, "exact_match": share, "intervals": {"exact_match": [share - 9, share + 9]}},
            [["exact_match", "max", "rows"], ["loss", "min", name]],
            fingerprints={"val": name, "tokenizer": name},
        )
        for name, loss, share in [("a", 1.0, 70.0), ("b", 2.0, 75.0)]
    ]
    printed = cli("report", *runs, "--output", tmp_path / "page.html").out
    assert ranks_in(printed) == [("1", "b"), ("2", "a")]
    assert "75.0% (66.0 to 84.0)" in printed
    assert "The lead of b over a may be chance" in printed


def test_differences_are_marked_by_word_and_in_chinese_by_character():
    assert differences("to Rome on Monday", "to Paris on Monday", "added") == [
        Piece("to "),
        Piece("Rome", "added"),
        Piece(" on Monday"),
    ]
    assert differences("今天天气好", "今天天气差", "missing") == [Piece("今天天气"), Piece("好", "missing")]


def test_a_table_replaces_its_namesake_and_keeps_its_first_rows(tmp_path):
    store_tables(tmp_path, [Table("A", [{"n": 0}]), Table("B", [{"n": 0}])])
    store_tables(tmp_path, [Table("A", [{"n": n} for n in range(1000)])])
    assert [(table.title, len(table.rows)) for table in read_tables(tmp_path)] == [("A", MOST_ROWS), ("B", 1)]


def test_the_report_draws_a_table_as_text_and_without_the_runs_paths(cli, tmp_path):
    run = write_run(tmp_path / "run", [2.0], config={"train_file": ["/home/ann/rows.csv"]})
    markup = "<img src=x onerror=alert(1)>"
    row = {"place": "/home/ann/rows.csv, line 3", "expected": f"{markup} one", "prediction": f"{markup} two"}
    store_tables(run, [Table(markup, [row], markup, ("expected", "prediction"))])
    cli("report", run)
    page = (run / "report.html").read_text(encoding="utf-8")
    assert f"{html.escape(markup)} <del>one</del>" in page
    assert f"{html.escape(markup)} <ins>two</ins>" in page
    assert markup not in page
    assert "rows.csv, line 3" in page and "/home/ann" not in page
