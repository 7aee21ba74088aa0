"""`pretrain --weights`: sources are drawn in their shares, in an order that only the seed decides, and scored apart."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from toys import rows_of

from stoker.data.loader import SeekableLoader
from stoker.data.text.options import TextOptions
from stoker.data.text.token_file import TokenFile
from stoker.runtime.errors import InputError
from stoker.tasks.pretrain.mixture import MixedWindows, open_mixture
from stoker.tasks.pretrain.windows import TokenWindows

BLOCK = 4
SPAN = 100_000
"""The ids of source n count up from n times this."""


def mixed_loader(sizes, weights, batch_size=64, seed=0):
    files = [TokenFile(np.arange(size * BLOCK + 1) + n * SPAN, "", None, []) for n, size in enumerate(sizes)]
    windows = [TokenWindows(file, BLOCK, for_training=True, start_token=False) for file in files]
    return SeekableLoader(MixedWindows(windows, [weight / sum(weights) for weight in weights]), batch_size, seed=seed)


def first_ids(loader, start, stop, rank=0, ranks=1):
    """By position, the first id of its window."""
    found = {}
    for batch in loader.batch_indices(start, stop, rank, ranks):
        found.update(
            zip(batch.positions.tolist(), loader.examples.fetch(batch)["input_ids"][:, 0].tolist(), strict=True)
        )
    return found


@pytest.mark.parametrize("weights", [(1, 1, 1), (0.7, 0.25, 0.05), (1, 0, 9), (3, 1, 0)])
def test_the_tokens_drawn_follow_the_weights_within_one_percent(weights):
    loader = mixed_loader((5000, 30, 7000), weights)
    for start in (0, 10**9 * len(loader.examples) + 17):
        drawn = Counter(first // SPAN for first in first_ids(loader, start, start + 5000).values())
        assert [drawn[source] / 5000 for source in range(3)] == pytest.approx(
            np.divide(weights, sum(weights)), rel=0.01
        )


def test_the_order_is_the_seeds_on_any_number_of_ranks_and_from_any_position():
    whole = first_ids(mixed_loader((300, 20), (2, 1)), 0, 300)
    loader = mixed_loader((300, 20), (2, 1), batch_size=7)
    resumed = {position: first for rank in range(3) for position, first in first_ids(loader, 111, 300, rank, 3).items()}
    assert resumed == {position: whole[position] for position in range(111, 300)}
    assert first_ids(mixed_loader((300, 20), (2, 1), seed=1), 0, 300) != whole


def test_a_source_gives_all_its_windows_before_it_repeats_one():
    small = [first - SPAN for first in first_ids(mixed_loader((300, 20), (2, 1)), 0, 300).values() if first >= SPAN]
    assert sorted(small[:20]) == list(range(0, 20 * BLOCK, BLOCK)) != small[:20]


@pytest.fixture
def sources(tmp_path, write_rows):
    batch = np.random.default_rng(0)
    (tmp_path / "code").mkdir()
    (tmp_path / "news.txt").write_text("".join(batch.choice(list("abcdefgh"), 4000)))
    for split, count in {"train": 20, "dev": 3, "test": 3}.items():
        letters = "XYZ" if split == "test" else "01"
        rows = [{"text": "".join(batch.choice(list(letters), 15))} for _ in range(count)]
        write_rows(tmp_path / "code" / f"{split}.jsonl", rows)
    return [tmp_path / "news.txt", tmp_path / "code"]


@pytest.fixture
def command(small, sources):
    return ["pretrain", *sources, *small[3:], "--weights", 1, 3]


@pytest.mark.slow
def test_each_source_has_its_validation_loss_and_the_run_keeps_the_account(cli, command, sources, tmp_path):
    run = tmp_path / "run"
    planned = cli(*command, "--output-dir", run, "--dry-run").err
    assert not run.exists()
    said = cli(*command, "--output-dir", run).err

    kept = json.loads((run / "summary.json").read_text())["data"]
    assert "[code] Test split, kept out of training and validation: test.jsonl" in "\n".join(kept)
    # 80 windows are drawn, 60 of them from the 19 that code has.
    assert "[code] 75.0% of the mixture, from 320 tokens: each is seen 3.2 times." in kept
    assert all(line in text for line in kept for text in (planned, said, (run / "log.txt").read_text()))
    last = rows_of(run)[-1]
    alone = cli("evaluate", run / "final", sources[1] / "dev.jsonl", "--block-size", 16, "--json")
    assert last["eval/loss/code"] == pytest.approx(json.loads(alone.out)["loss"], rel=0.02)
    assert last["eval/loss/code"] < last["eval/loss/news"]
    assert last["eval/loss"] == pytest.approx(0.25 * last["eval/loss/news"] + 0.75 * last["eval/loss/code"])


@pytest.mark.slow
def test_a_mixture_resumes_exactly_and_can_be_inspected_without_its_text(cli, command, sources, tmp_path):
    run = tmp_path / "run"
    cli(*command, "--output-dir", run, "--save-steps", 10)
    losses = [row["train/loss"] for row in rows_of(run)]
    for name in ("checkpoint-20", "final"):
        shutil.rmtree(run / name)
    (run / "summary.json").unlink()
    assert "weights: was" in cli(*command, "--weights", 1, 1, "--output-dir", run, status=2).err
    assert "after step 10" in cli(*command, "--output-dir", run).err
    assert [row["train/loss"] for row in rows_of(run)] == losses

    forked = cli("pretrain", *sources, "--fork", run, "--max-steps", 21, "--output-dir", tmp_path / "fork")
    assert "Give --weights again" in forked.err
    assert "eval/loss/news" not in rows_of(tmp_path / "fork")[-1]
    sources[0].unlink()
    shown = cli("inspect", run, "--step", 3).out
    assert (shown.count("news.txt"), shown.count("train.jsonl:") > 2) == (1, True)


@pytest.mark.slow
def test_resuming_from_the_folder_alone_does_not_apply_the_data_flags_again(cli, command, sources, tmp_path):
    run = tmp_path / "run"
    flags = ["--exclude", "dev.jsonl", "--val-fraction", 0.2]
    cli(*command, *flags, "--output-dir", run, "--time-limit", "0.001s")
    sources[0].unlink()
    said = cli("pretrain", "--output-dir", run).err
    assert "Resuming" in said and "token files" not in said and "no effect" not in said


def test_no_source_trains_on_what_another_holds_out(tmp_path, sources):
    inputs = [str(tmp_path), str(sources[0])]
    options = TextOptions(exclude=["code"])
    (tmp_path / "more.txt").write_text("abc " * 3000)
    with pytest.raises(InputError, match=r"share .*news\.txt.*holds out"):
        open_mixture(inputs, [1, 1], [], options, tmp_path / ".held")
    mixture = open_mixture(inputs, [1, 1], [], replace(options, val_fraction=0), tmp_path / ".whole")
    assert len(mixture.sources["news"].train) == 4000


def test_there_must_be_a_weight_for_each_input(cli, command, tmp_path):
    assert (
        "one number for each of the 2 inputs"
        in cli(*command, "--weights", 1, "--output-dir", tmp_path / "run", status=2).err
    )
