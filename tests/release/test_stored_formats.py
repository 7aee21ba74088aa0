"""What each release stored still opens and resumes. The folders under stored/ are never edited."""

import json
from pathlib import Path

import pytest
from toys import rows_of

KINDS = ["pretrain", "keywords", "classify"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_opens_and_resumes_to_the_same_losses(cli, expected, kind):
    run = Path(f"{kind}-run")
    assert json.loads(cli("inspect", run, "--json").out)["step"] == 3
    assert "after step 3" in cli(*expected[kind]["command"].split(), "--output-dir", run).err
    assert [row["train/loss"] for row in rows_of(run)] == pytest.approx(expected[kind]["losses"], rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_model_scores_as_it_did(cli, expected, kind):
    data = expected[kind]["command"].split()[1]
    scores = json.loads(cli("evaluate", f"{kind}-model", data, "--json", "--precision", "fp32").out)
    assert scores["loss"] == pytest.approx(expected[kind]["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["pretrain-run/config.json", "corpus/meta.json"])
def test_a_format_from_the_future_is_refused(cli, expected, name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format_version": 99}))
    refusal = cli(*expected["pretrain"]["command"].split(), "--output-dir", "pretrain-run", status=2)
    assert "Upgrade stoker" in refusal.err
