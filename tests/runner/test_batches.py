from hypothesis import given, settings
from hypothesis import strategies as st

from rollcall_runner.training.batches import Trajectory, balance


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 100), max_size=40), st.integers(100, 400), st.integers(1, 4))
def test_each_trajectory_is_packed_once_into_balanced_bins_that_fit(lengths, max_tokens, ranks):
    trajectories = [Trajectory([0], [0] * length, [], advantage=number) for number, length in enumerate(lengths)]
    bins = balance(trajectories, max_tokens, ranks)
    sizes = [sum(map(len, members)) for members in bins]
    assert sorted(each.advantage for members in bins for each in members) == list(range(len(lengths)))
    assert len(bins) % ranks == 0
    assert max(sizes, default=0) <= max_tokens
    assert max(sizes, default=0) - min(sizes, default=0) <= max(lengths, default=0)
