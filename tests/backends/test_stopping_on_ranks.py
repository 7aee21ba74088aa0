"""What only one rank meets, an error or the end of its time, all ranks save for together."""

import json
from contextlib import suppress
from unittest.mock import patch

import pytest
from rank_models import assert_near, command, final_weights
from toys import assert_identical

from stoker import TrainingError
from stoker.callbacks.progress import StepBar
from stoker.runtime import clock
from stoker.runtime.world import OtherRankError, join_world
from stoker.tasks.pretrain.windows import TokenWindows

pytestmark = pytest.mark.slow


def failing(place, rank, *arguments):
    """Run a command in which one rank fails after four updates."""
    from stoker.cli.main import main

    steps = []
    fetch = TokenWindows.fetch

    def act(here):
        if here == place and join_world().rank == rank and len(steps) == 4:
            raise ZeroDivisionError

    def on_step_end(self, step, logs):
        steps.append(step)
        act("callback")

    def fetching(self, draw):
        act("data")
        return fetch(self, draw)

    with patch.object(StepBar, "on_step_end", on_step_end), patch.object(TokenWindows, "fetch", fetching):
        with suppress(ZeroDivisionError, TrainingError):
            return main([str(argument) for argument in arguments])
        return "raised"


def on_a_clock(seconds_by_rank, *arguments):
    """Run a command whose updates take so long by each rank's own clock. Returns the time taken."""
    now = [0.0]

    def on_train_step_end(self):
        now[0] += seconds_by_rank[join_world().rank] / 2

    with patch.object(clock, "now", lambda: now[0]), patch.object(StepBar, "on_train_step_end", on_train_step_end):
        command(*arguments)
    return now[0]


@pytest.fixture(scope="module")
def noisy(pretrain):
    return [*pretrain, "--dropout", 0.1, "--eval-steps", 4, "--val-fraction", 0.02]


@pytest.fixture(scope="module")
def unbroken(pair, noisy, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    pair(command, *noisy, "--output-dir", run)
    return final_weights(run)


@pytest.mark.parametrize(("place", "rank"), [("callback", 0), ("data", 1)])
def test_an_error_on_one_rank_loses_no_update(pair, noisy, unbroken, tmp_path, place, rank):
    outcomes = pair(failing, place, rank, *noisy, "--output-dir", tmp_path)
    assert (outcomes[rank], outcomes[1 - rank]) == ("raised", 1)
    assert "after step 4" in pair(command, *noisy, "--output-dir", tmp_path)[0]
    assert_identical(final_weights(tmp_path), unbroken)


def reporting_during(exchange, rank):
    world = join_world()
    if world.rank == rank:
        world.report(ZeroDivisionError())
    else:
        with pytest.raises(OtherRankError, match="ZeroDivisionError"):
            getattr(world, exchange)({"on_main": int, "together": int}.get(exchange, [1, 2]))
    return world.gather(world.rank)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("exchange", ["gather", "broadcast", "scatter", "on_main", "together"])
def test_an_error_reaches_the_other_rank_in_whatever_exchange_it_waits(pair, exchange, rank):
    assert list(pair(reporting_during, exchange, rank)) == [[0, 1], [0, 1]]


def test_all_ranks_stop_when_one_is_out_of_time(pair, noisy, unbroken, tmp_path):
    assert pair(on_a_clock, (1, 10), *noisy, "--time-limit", "40s", "--output-dir", tmp_path) == [3, 30]
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
    pair(command, *noisy, "--output-dir", tmp_path)
    assert_identical(final_weights(tmp_path), unbroken)


@pytest.mark.sweep
def test_ranks_keep_one_budget_and_one_process_replays_it(pair, pretrain, tmp_path):
    flags = ["--max-steps", 100, "--time-budget", "100s", "--max-memory-gb", 50]
    seconds = pair(on_a_clock, (8, 1), *pretrain, *flags, "--val-fraction", 0.02, "--output-dir", tmp_path / "run")
    assert 85 <= seconds[0] <= 103
    command("pretrain", "--config", tmp_path / "run" / "config.json", "--output-dir", tmp_path / "one")
    assert_near(final_weights(tmp_path / "run"), final_weights(tmp_path / "one"))
