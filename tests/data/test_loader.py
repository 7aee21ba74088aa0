"""Order and randomness as functions of position."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from stoker.data.loader import BatchIndices, SeekableLoader, Shuffle


@pytest.mark.parametrize("size", [1, 7, 2**20 + 3])
def test_a_shuffle_is_a_permutation(size):
    assert np.array_equal(np.sort(Shuffle(size, 1, 0)[np.arange(size)]), np.arange(size))


def test_a_huge_shuffle_needs_no_index_and_differs_by_pass():
    first, second = (Shuffle(10**13, 0, epoch)[np.arange(1000)] for epoch in (0, 1))
    assert len({*first, *second}) == 2000
    assert 0.45 < first.mean() / 10**13 < 0.55


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 70))
def test_spans_are_those_of_walking_through_the_passes(size, window, origin):
    loader, position = SeekableLoader(range(size), 1), origin
    for update in range(40):
        stop = min(position + window, (position // size + 1) * size)
        assert loader.span(update, window, origin) == (position, stop)
        position = stop


@given(st.integers(1, 5), st.integers(1, 4))
def test_an_update_has_the_same_examples_and_noise_however_it_is_dealt(batch_size, ranks):
    def seen(batch_size, ranks):
        loader = SeekableLoader(range(20), batch_size, shuffle=True, seed=5)
        draws = [batch for rank in range(ranks) for batch in loader.batch_indices(23, 35, rank, ranks)]
        return sorted(pair for batch in draws for pair in zip(batch.indices, batch.uniform(1)[:, 0], strict=True))

    assert seen(batch_size, ranks) == seen(12, 1)


def test_noise_is_uniform_and_independent_between_streams():
    batch = BatchIndices(np.arange(5000), np.arange(5000))
    noise = np.hstack([batch.uniform(2), batch.uniform(2, stream=1)])
    assert np.allclose(noise.mean(0), 0.5, atol=0.02)
    assert np.allclose(np.corrcoef(noise.T), np.eye(4), atol=0.05)
