"""`main_grad` under the real hook of Megatron-core's DistributedDataParallel."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tests.kernels.reference import FP32, make_case, plain_logp

from rollcall_kernels import linear_logp


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_hook_fires_once_and_nothing_is_lost_or_doubled(monkeypatch, tied):
    ddp = pytest.importorskip("megatron.core.distributed.distributed_data_parallel")
    monkeypatch.setattr(ddp, "is_graph_capturing", lambda: False)
    case = make_case("cpu", FP32)

    def backward(function, weight, **options):
        hidden = weight[case.targets.flip(0)] if tied else case.hidden
        function(hidden, weight, case.targets, **options).backward(case.logp_grad)

    expected, weight = torch.nn.Parameter(case.weight), torch.nn.Parameter(case.weight)
    backward(plain_logp, expected)
    weight.main_grad, weight.grad_added_to_main_grad, bucket = torch.zeros_like(case.weight), False, mock.Mock()
    config = SimpleNamespace(overlap_grad_reduce=True)
    wrapper = SimpleNamespace(param_to_bucket_group={weight: bucket}, ddp_config=config, force_all_reduce=False)
    accumulator = weight.expand_as(weight).grad_fn.next_functions[0][0]
    accumulator.register_hook(ddp.DistributedDataParallel._make_backward_post_hook(wrapper, weight))
    for _ in range(2):
        backward(linear_logp, weight, main_grad=weight.main_grad)
    torch.testing.assert_close(weight.main_grad, 2 * expected.grad, atol=1e-5, rtol=1e-4)
    assert bucket.register_grad_ready.call_count == 2
