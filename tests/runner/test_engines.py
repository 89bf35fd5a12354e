"""The embedded engine, the weight bucket, and vLLM's replies. tests/e2e/ has the real server."""

import asyncio
import contextlib
import json
import socket
import sys

import pytest
import torch
from tests.support.models import tiny_model
from tests.support.trainers import team
from transformers import AutoModelForCausalLM

from rollcall_runner.rollout.embedded import EmbeddedEngine
from rollcall_runner.rollout.engine import Request, Sampling
from rollcall_runner.rollout.vllm.server import VllmServer
from rollcall_runner.rollout.weight_bucket import WeightBucket
from rollcall_runner.runtime.environment import private_folder
from rollcall_runner.runtime.errors import ChildDied, JobError
from rollcall_runner.runtime.server_requests import get_text

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
PROMPTS = [[5, 6, 7], [9] * 11]


def embedded(folder):
    return EmbeddedEngine(folder, CPU, torch.float32, seed="0")


def generate(engine, prompts, sampling):
    """Eight completions of each."""

    async def run():
        async with engine.connect() as connection:
            connection.begin_sessions(8 * len(prompts), "0")
            requests = [Request(prompts[n // 8], sampling, 0, f"{n:03}") for n in range(8 * len(prompts))]
            return await asyncio.gather(*map(connection.generate, requests))

    completions = asyncio.run(run())
    return [completions[start : start + 8] for start in range(0, len(completions), 8)]


def sampling(temperature=0.6, top_k=0):
    return Sampling(8, 12, temperature, top_p=1.0, top_k=top_k, stop_token_ids=list(range(25)))


def test_embedded_logprobs_are_the_models_at_the_temperature_whatever_its_own_defaults(tmp_path):
    folder = tiny_model(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 2}))
    model = AutoModelForCausalLM.from_pretrained(folder)
    groups = generate(embedded(folder), PROMPTS, sampling())
    assert {completion.truncated for group in groups for completion in group} == {True, False}
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            logits = model(torch.tensor([prompt + completion.ids])).logits[0, len(prompt) - 1 : -1]
            expected = (logits / 0.6).log_softmax(-1)[range(len(logits)), completion.ids]
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert min(completion.ids[:-1], default=25) >= 25
            assert len(completion.ids) == 12 if completion.truncated else completion.ids[-1] < 25


def test_top_k_of_one_is_greedy(model_folder):
    engine = embedded(model_folder)
    groups = [generate(engine, PROMPTS[:1], each)[0] for each in (sampling(top_k=1), sampling(temperature=0))]
    assert [completion.ids for group in groups for completion in group] == [groups[0][0].ids] * 16


def test_a_short_sync_names_the_tensor(model_folder):
    weights = dict(AutoModelForCausalLM.from_pretrained(model_folder).named_parameters())
    del weights["model.layers.1.self_attn.k_proj.weight"]
    with pytest.raises(JobError, match=r"left out 1 tensor.*model.layers.1.self_attn.k_proj.weight"):
        embedded(model_folder).load_weights(weights.items())


def test_transfers_follow_bytes_not_tensors(tmp_path):
    sent = {f"expert.{n}": torch.randn(16, 8).to(torch.bfloat16).T for n in range(128)} | {"odd": torch.randn(3)}
    writer = WeightBucket.create(64 * 256, CPU, tmp_path / "bucket")
    reader = WeightBucket.open(json.loads(json.dumps(writer.handle())))
    buckets_of = [{n: t.clone() for n, t in reader.read(layout)} for layout in writer.buckets_of(sent.items())]
    assert list(map(len, buckets_of)) == [64, 64, 1]
    torch.testing.assert_close(buckets_of[0] | buckets_of[1] | buckets_of[2], sent, atol=0, rtol=0)


# Stands in for vLLM: it loses the race for a port so many times, and then listens.
RACING = """#!{python}
import pathlib, socket, sys, time
starts = pathlib.Path(__file__).with_name("starts")
starts.write_text(starts.read_text() + "x")
server = socket.socket(socket.AF_UNIX)
server.bind(sys.argv[sys.argv.index("--uds") + 1])
if len(starts.read_text()) <= {losses}:
    sys.exit("DistNetworkError: The server socket has failed to listen. name: EADDRINUSE")
server.listen()
time.sleep(60)
"""


@pytest.mark.parametrize("losses", [2, 3])
def test_an_engine_that_loses_its_port_is_started_again_twice(tmp_path, monkeypatch, losses):
    (tmp_path / "starts").touch()
    (tmp_path / "vllm").write_text(RACING.format(python=sys.executable, losses=losses))
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("ROLLCALL_VLLM_PYTHON", str(tmp_path / "vllm"))
    server = VllmServer(tmp_path, [], [], tmp_path, tmp_path / "log", socket_path=tmp_path / "socket")
    with pytest.raises(ChildDied, match="EADDRINUSE") if losses == 3 else contextlib.nullcontext(), server:
        server.process.check()
    assert (tmp_path / "starts").read_text() == "xxx"


MEETING = """#!{python}
import socket, sys
import torch.distributed as dist
import rollcall_runner.rollout.vllm.private
store, _, _ = next(dist.rendezvous("tcp://127.0.0.1:{port}", rank=0, world_size=1))
owner = store.compare_set("owner", "", sys.argv[-1])
if "--uds" in sys.argv:
    server = socket.create_server(sys.argv[sys.argv.index("--uds") + 1], family=socket.AF_UNIX)
else:
    server = socket.create_server(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])))
while True:
    with server.accept()[0] as client:
        if client.recv(4096):
            client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + owner)
"""


@pytest.mark.parametrize("on_tcp", [False, True])
def test_two_jobs_start_engines_at_once_and_each_reaches_its_own(tmp_path, monkeypatch, on_tcp):
    """Both stand-ins pick one port for their workers' store, as two vLLMs can, and a third program has taken it."""
    with contextlib.ExitStack() as cleanup:
        port = cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        (tmp_path / "vllm").write_text(MEETING.format(python=sys.executable, port=port))
        (tmp_path / "vllm").chmod(0o755)
        monkeypatch.setenv("ROLLCALL_VLLM_PYTHON", str(tmp_path / "vllm"))

        def server_of(job):
            private = cleanup.enter_context(private_folder())
            path = None if on_tcp else private / "vllm-0.sock"
            return VllmServer(tmp_path, [job], [], private, tmp_path / f"{job}.log", socket_path=path)

        first, second = server_of("first"), server_of("second")
        first.meanwhile = lambda: cleanup.enter_context(second)
        cleanup.enter_context(first)
        assert [get_text(each.url, 60, each.socket) for each in (first, second)] == ["first", "second"]


def test_a_group_of_its_own_carries_objects_and_the_devices_tensors():
    group, tensor = team().own_group("test", [0], on_device=True), torch.arange(4, device=team().device)
    copy = torch.empty_like(tensor)
    torch.distributed.broadcast_object_list([{"layout": 1}], group=group, group_src=0)
    torch.distributed.broadcast(tensor, group=group, group_src=0)
    torch.distributed.all_gather_into_tensor(copy, tensor, group)
    assert copy.tolist() == [0, 1, 2, 3]
