import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.jobs import rl_settings

from rollcall_runner.training.batches import MicroBatch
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


def group(prompt, prompt_length, replies):
    return [Sample.of_reply([prompt] * prompt_length, [0] * length, [], advantage=1.0) for length in replies]


def packed_sizes(bins):
    return [len(MicroBatch.of(its, torch.device("cpu"), longest_shared=math.inf).tokens) for its in bins if its]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.integers(50, 200), st.lists(st.integers(1, 300), min_size=1, max_size=9)), max_size=5),
    st.integers(500, 2000),
    st.integers(1, 4),
)
def test_bins_that_share_prompts_fit_and_hold_each_sample_once(groups, max_tokens, ranks):
    samples = [each for number, its in enumerate(groups) for each in group(number, *its)]
    bins = balance(samples, max_tokens, ranks, math.inf)
    assert sorted(id(each) for its in bins for each in its) == sorted(map(id, samples))
    assert len(bins) % ranks == 0
    assert max(packed_sizes(bins), default=0) <= max_tokens


def test_siblings_are_cut_apart_only_to_fit_or_to_keep_replicas_busy():
    samples = group(0, 4096, [256] * 16)
    assert packed_sizes(balance(samples, 8192, 1, math.inf)) == [4095 + 16 * 256]
    assert packed_sizes(balance(samples, 8000, 1, math.inf)) == [4095 + 8 * 256] * 2
    assert packed_sizes(balance(samples, 8192, 4, math.inf)) == [4095 + 4 * 256] * 4


def test_short_prompts_are_packed_as_if_none_were_shared():
    samples = group(0, 64, [5] * 8) + group(1, 128, [600] * 8)
    assert balance(samples, 2000, 2, math.inf) == balance(samples, 2000, 2)
    assert packed_sizes([samples]) == [sum(each.input_length for each in samples)]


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
