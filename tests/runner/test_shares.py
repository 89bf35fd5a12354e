from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.jobs import rl_settings

from rollcall_runner.training.sample import Sample
from rollcall_runner.training.shares import balance, deal


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 100), max_size=40), st.integers(100, 400), st.integers(1, 4))
def test_each_sample_is_packed_once_into_balanced_bins_that_fit(lengths, max_tokens, ranks):
    samples = [Sample.of_reply([0], [0] * length, [], advantage=number) for number, length in enumerate(lengths)]
    bins = balance(samples, max_tokens, ranks)
    sizes = [sum(each.input_length for each in members) for members in bins]
    assert sorted(each.advantage for members in bins for each in members) == list(range(len(lengths)))
    assert len(bins) % ranks == 0
    assert max(sizes, default=0) <= max_tokens
    assert max(sizes, default=0) - min(sizes, default=0) <= max(lengths, default=0)


def test_a_replica_gets_only_its_own_samples_and_none_of_their_text():
    samples = [Sample.of_reply([number], [0] * 5, [], advantage=number % 4) for number in range(16)]
    for sample in samples:
        sample.turns = [{"role": "assistant", "content": "words"}]
    shares = deal(samples, rl_settings(global_batch_size=8), replicas=3)
    dealt = [
        [each for bins in (*share.updates, share.forward_only) for its in bins for each in its] for share in shares
    ]
    assert sorted(each.prompt_ids[0] for own in dealt for each in own) == list(range(16))
    assert [len(own) for own in dealt] == [6, 5, 5]
    assert not any(each.turns for own in dealt for each in own)
    assert [len(share.updates) for share in shares] == [2, 2, 2]
