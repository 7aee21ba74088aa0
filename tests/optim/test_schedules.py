"""The named schedules give the rates that arithmetic does."""

import json

import pytest
import torch
from hypothesis import given, strategies as st

from stoker.optim.build import build_optimizer
from stoker.optim.schedules import SCHEDULE_NAMES, get_scheduler, lr_factor


def optimizer_at(rate):
    return build_optimizer(torch.nn.Linear(1, 1), "sgd", learning_rate=rate)


def applied_rates(schedule, steps):
    rates = []
    for _ in range(steps):
        rates.append(schedule.optimizer.param_groups[0]["lr"])
        schedule.optimizer.step()
        schedule.step()
    return rates


@pytest.mark.parametrize(
    ("name", "after_warmup"),
    [
        ("WarmupConstant", [1, 1, 1, 1, 1, 1]),
        ("WarmupLinear", [1, 0.75, 0.5, 0.25, 0, 0]),
        ("warmupcosine", [1, 0.85355, 0.5, 0.14645, 0, 0]),
        ("warmupcosinewithhardrestarts", [1, 0.5, 1, 0.5, 0, 0]),
        ("WARMUPSTABLEDECAY", [1, 1, 0.83333, 0.41667, 0, 0]),
    ],
)
def test_rates_through_warmup_decay_and_past_the_end(name, after_warmup):
    rates = applied_rates(get_scheduler(name, optimizer_at(1.0), 4, 8), 10)
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, *after_warmup], abs=1e-5)


def test_a_constant_rate_has_no_warmup():
    assert applied_rates(get_scheduler("constantlr", optimizer_at(2.0), 4, 8), 10) == [2.0] * 10


def test_decay_ends_on_the_lowest_rate():
    schedule = get_scheduler("warmuplinear", optimizer_at(10.0), 0, 2, min_lr_ratio=0.2)
    assert applied_rates(schedule, 4) == pytest.approx([10, 6, 2, 2])


@given(st.sampled_from(SCHEDULE_NAMES), st.integers(0, 60), st.integers(0, 40), st.integers(0, 40), st.floats(0, 1))
def test_the_rate_never_passes_the_peak_and_is_above_zero_within_the_run(name, step, warmup, total, floor):
    factor = lr_factor(name, step, warmup, total, floor)
    assert 0 <= factor <= 1
    assert factor > 0 or step >= total


def test_seeking_and_restoring_both_continue_the_schedule():
    unbroken, sought, restored = (get_scheduler("warmupcosine", optimizer_at(1.0), 2, 9) for _ in range(3))
    applied_rates(unbroken, 4)
    sought.seek(4)
    restored.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    restored.optimizer.load_state_dict(unbroken.optimizer.state_dict())
    assert applied_rates(unbroken, 5) == applied_rates(sought, 5) == applied_rates(restored, 5)


def test_an_unknown_name_is_a_value_error_that_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"constantlr, warmupconstant, .* warmupstabledecay"):
        get_scheduler("cosine", optimizer_at(1.0), 0, 1)
