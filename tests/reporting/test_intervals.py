"""Intervals, against SciPy's."""

import numpy as np
import pytest
from scipy import stats

from stoker.reporting.intervals import joined, mean_scores


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 30), (30, 30), (2, 30), (811, 1000)])
def test_a_share_gets_wilsons_interval(right, count):
    scores = mean_scores({"exact_match": [100] * right + [0] * (count - right)})
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert scores["exact_match"] == pytest.approx(100 * right / count)
    assert scores["intervals"]["exact_match"] == pytest.approx([100 * expected.low, 100 * expected.high])


def test_any_other_mean_gets_students_interval():
    values = np.random.default_rng(0).normal(size=12)
    assert mean_scores({"reward": values})["intervals"]["reward"] == pytest.approx(
        list(stats.ttest_1samp(values, 0).confidence_interval())
    )


def test_an_interval_in_percent_stays_within_0_and_100():
    assert mean_scores({"ndcg@10": [100, 100, 40]})["intervals"]["ndcg@10"] == [0, 100]
    assert mean_scores({"loss": [0.1, 0.1, 2]})["intervals"]["loss"][0] == 0


def test_one_row_has_a_mean_alone_and_no_rows_have_nothing():
    assert mean_scores({"reward": [0.5], "mae": []}) == {"reward": 0.5}


def test_joining_scores_keeps_the_intervals_of_all():
    scores = joined(mean_scores({"acc1": [0, 100]}), {"loss": 1.0}, mean_scores({"mae": [1, 2]}))
    assert list(scores) == ["acc1", "loss", "mae", "intervals"]
    assert list(scores["intervals"]) == ["acc1", "mae"]
