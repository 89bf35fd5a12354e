"""Three real processes over gloo, against one that holds the whole head."""

from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tests.kernels.reference import BF16, FP32, assert_exact, make_case, plain_logp, relative_error, run
from tests.kernels.test_grpo import plain_loss, rl_batch, run_loss
from tests.kernels.test_logp import lift

RANKS = 3


def shard(case, edges, vocab):
    """This rank's rows. Those past the vocabulary are padding, and large enough to swamp any sum that they enter."""
    start, stop = edges[dist.get_rank() : dist.get_rank() + 2]
    weight = torch.cat([case.weight, case.weight.new_full((edges[-1], case.weight.shape[1]), 1e3)])
    bias = torch.cat([case.bias, case.bias.new_full((edges[-1],), 1e3)])
    options = {"tp_group": dist.group.WORLD, "vocab_start_index": start, "global_vocab_size": vocab}
    return replace(case, weight=weight[start:stop], bias=bias[start:stop]), options


def joined(results, vocab):
    for name in ("weight", "bias"):
        parts = [None] * RANKS
        dist.all_gather_object(parts, results[name].cpu())
        whole = torch.cat(parts).to(results[name].device)
        assert not whole[vocab:].any()
        results[name] = whole[:vocab]
    return results


def check_padded_and_uneven_shards(device):
    layouts = [([0, 384, 768, 1152], 1001), ([0, 512, 1024, 1536], 1001), ([0, 1, 700, 1001], None)]
    for edges, size in layouts:
        for dtype, mode, entropy in [(FP32, "fast", False), (FP32, "lean", True), (BF16, "fast", True)]:
            case = make_case(device, dtype, vocab=1001, bias=True, entropy=entropy, temperature=0.6)
            case.targets[:4] = torch.tensor([0, 1000, 384, -100])
            lift(case, [0], [900], 200)
            part, options = shard(case, edges, size)
            assert_exact(case, joined(run(part, mode=mode, **options), 1001))


def check_hidden_gradient_can_stay_partial(device):
    case = make_case(device, FP32, bias=True)
    part, options = shard(case, [0, 200, 400, 700], 700)
    grad = run(part, reduce_hidden_grad=False, **options)["hidden"]
    dist.all_reduce(grad)
    assert relative_error(grad, run(case, plain_logp)["hidden"]) < 1e-5


def check_forward_sends_only_per_token_numbers(device):
    part, options = shard(make_case(device, bias=True, entropy=True), [0, 200, 400, 700], 700)
    with mock.patch("rollcall_kernels.forward.dist", wraps=dist) as spy:
        run(part, **options)
    assert [call.args[1].numel() for call in spy.method_calls] == [19 + 2, 2 * 19]


def check_fused_loss(device):
    case, terms = rl_batch(device, FP32)
    part, options = shard(case, [0, 20, 290, 320], 300)
    expected = run_loss(case, plain_loss, **terms)
    with mock.patch("rollcall_kernels.grpo.CHUNK_STEP", 8):
        for budget in (None, 0, 25_000):  # the last would hold all tokens on the small shards, but not on the large
            for name, value in joined(run_loss(part, memory_budget=budget, **terms, **options), 300).items():
                assert relative_error(value, expected[name]) < 2e-5, name


def check_every_rank_refuses_a_wrong_layout(device):
    part, options = shard(make_case(device, bias=True), [0, 200, 400, 700], 700)
    for change in ({"vocab_start_index": 0}, {"global_vocab_size": 701}):
        with pytest.raises(ValueError, match="cover the vocabulary exactly once"):
            run(part, **options | change)
    part.targets[0] = 700
    with pytest.raises(ValueError, match="One is 700"):
        run(part, **options)


def rank_main(rank, store, device):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), RANKS, rank)
    check_padded_and_uneven_shards(device)
    check_hidden_gradient_can_stay_partial(device)
    check_forward_sends_only_per_token_numbers(device)
    check_fused_loss(device)
    if device == "cpu":  # on a card these are device assertions, which end the process
        check_every_rank_refuses_a_wrong_layout(device)
    dist.destroy_process_group()


@pytest.mark.slow
def test_shards_equal_the_whole(device, tmp_path):
    # Forked ranks skip the interpreter's teardown, in which a gloo thread that still holds a tensor aborts the process.
    torch.multiprocessing.start_processes(rank_main, (tmp_path / "store", device), RANKS, start_method="forkserver")
