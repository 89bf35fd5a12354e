"""How a job's vLLM is started: early, on which front end, and again without a shortcut that fails."""

import dataclasses
import json
import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
from tests.support.jobs import rl_settings, small_job

from rollcall.spec.releases import release_of
from rollcall_runner.rollout.vllm import early
from rollcall_runner.rollout.vllm.options import loading_arguments
from rollcall_runner.rollout.vllm.server import VllmServer
from rollcall_runner.rollout.vllm.shortcuts import FORKING, RUST, shortcuts_for

HELP = "#!/bin/sh\nprintf 'Options:\\n  --max-model-len <N>\\nOptions not implemented yet:\\n  --hf-overrides <J>\\n'"
# It has measured at once, and then fails in each shortcut, with vLLM's and PyTorch's words.
MAIN = """
import json, os, pathlib, socket, sys, time
def main():
    with pathlib.Path(sys.argv[2], "starts").open("a") as file:
        print(json.dumps([sys.orig_argv[2], *sys.argv[5:]]), file=file)
    print("GPU KV cache size: 16 tokens", flush=True)
    while not pathlib.Path(sys.argv[2], "trainer-built").exists():
        time.sleep(0.01)
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork":
        sys.exit("RuntimeError: Cannot re-initialize CUDA in forked subprocess.")
    if os.environ.get("VLLM_USE_RUST_FRONTEND") == "1":
        sys.exit("RuntimeError: Process RustFrontend (PID: 7) died with exit code 1")
    server = socket.create_server(sys.argv[4], family=socket.AF_UNIX)
    time.sleep(60)
if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"arguments": ["--max-model-len", "9"]}, None),
        ({"arguments": ["--hf_overrides.a=1"]}, "`--hf-overrides` needs it"),
        ({"arguments": ["--api-server-count=2"]}, "`--api-server-count` needs it"),
        ({"arguments": ["--enable-sleep-mode"]}, "offloading"),
        ({"has_stop_strings": True}, "end at a string"),
        ({"settings": rl_settings(rollout={"router": "random"})}, "guarded"),
        ({"settings": rl_settings(routing_replay=True)}, "routed experts"),
        ({"settings": rl_settings(eval={"data": {"path": "a.jsonl"}, "bad-words": ["a"]})}, "bad-words"),
        ({"VLLM_USE_RUST_FRONTEND": "0"}, "is 0"),
        ({"VLLM_RUST_FRONTEND_PATH": "/no/such/program"}, "has no other"),
    ],
)
def test_the_rust_front_end_serves_only_jobs_that_it_serves_wholly(tmp_path, monkeypatch, caplog, changes, cause):
    (tmp_path / "tokenizer.json").touch()
    (tmp_path / "vllm-rs").write_text(HELP)
    (tmp_path / "vllm-rs").chmod(0o755)
    given = {"settings": rl_settings(), "arguments": [], "has_stop_strings": False}
    given |= {"VLLM_RUST_FRONTEND_PATH": str(tmp_path / "vllm-rs"), "VLLM_USE_RUST_FRONTEND": "1"} | changes
    for name in list(filter(str.isupper, given)):
        monkeypatch.setenv(name, given.pop(name))
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD", raising=False)
    with caplog.at_level("INFO", "rollcall_runner"):
        chosen = shortcuts_for(release_of("0.26.0"), model=tmp_path, on_gpu=True, **given)
    assert chosen[:-2] == ([FORKING] if cause else [FORKING, RUST]) and (cause or "") in caplog.text
    assert not shortcuts_for(release_of("0.36.0"), model=tmp_path, on_gpu=True, **given)


@pytest.mark.parametrize(
    ("changes", "arguments", "waits"),
    [
        ({}, [], False),
        ({"rollout_tp": 2}, [], True),
        ({"rollout": {"router": "random"}}, [], True),
        ({}, ["--enable-sleep-mode"], True),
    ],
)
def test_the_trainer_waits_only_for_an_engine_that_reads_the_free_memory(tmp_path, changes, arguments, waits):
    chosen = shortcuts_for(release_of("0.26.0"), rl_settings(**changes), tmp_path, arguments, True, False)
    server = VllmServer(tmp_path, arguments, [], tmp_path, tmp_path / "vllm.log", shortcuts=chosen)
    server.process = mock.Mock()
    server.wait_until_measured()
    assert server.process.wait_until.called == waits


def test_only_weights_that_a_sync_replaces_are_skipped():
    assert loading_arguments(rl_settings()) == ["--load-format", "dummy"]
    assert not loading_arguments(rl_settings(steps=0))
    assert not loading_arguments(rl_settings(rollout={"extra-args": ["--speculative-config", "{}"]}))


@pytest.fixture
def fake_vllm(tmp_path, monkeypatch):
    (cli := tmp_path / "site/vllm/entrypoints/cli").mkdir(parents=True)
    for name in (cli / "serve.py", *(folder / "__init__.py" for folder in (cli, cli.parent, cli.parents[1]))):
        name.touch()
    (cli / "main.py").write_text(MAIN)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setenv("ROLLCALL_VLLM_PYTHON", sys.executable)
    monkeypatch.setattr(early, "installed_release", lambda _: release_of("0.26.0"))
    for name in ("CUDA_VISIBLE_DEVICES", "VLLM_WORKER_MULTIPROC_METHOD", "VLLM_USE_RUST_FRONTEND"):
        monkeypatch.delenv(name, raising=False)


def test_each_engines_first_rank_starts_it_early_on_its_own_gpus(tmp_path, monkeypatch, fake_vllm):
    started = {}

    class Noted:
        def __init__(self, environment, order, log_file):
            started[log_file.name], self.process = environment["CUDA_VISIBLE_DEVICES"], self

        def stop(self): ...

    monkeypatch.setattr(early, "Standby", Noted)
    job = small_job(tmp_path, tmp_path, gpus=8, rollout={"engine": "vllm"}, rollout_gpus=6, rollout_tp=2)
    for rank in range(8):
        with early.standing_by(dataclasses.replace(job, nodes=2), rank, rank % 4, tmp_path, tmp_path) as standby:
            assert bool(standby) == (rank in (2, 4, 6))
    assert started == {"vllm.log": "2,3", "vllm-1.log": "0,1", "vllm-2.log": "2,3"}


@pytest.mark.slow
def test_the_trainer_is_built_meanwhile_and_a_failed_shortcut_costs_only_a_start(tmp_path_factory, fake_vllm):
    folder = tmp_path_factory.mktemp("v")  # a socket's path is short
    with ExitStack() as cleanup:
        job = small_job(folder, folder, rollout={"engine": "vllm"})
        standby = cleanup.enter_context(early.standing_by(job, 0, 0, folder, folder))
        options = {"socket_path": folder / "s", "standby": standby, "shortcuts": [FORKING, RUST]}
        server = VllmServer(folder, ["--own"], [], folder, folder / "vllm.log", **options)
        server.begin(cleanup)
        server.wait_until_measured()
        (folder / "trainer-built").touch()
        server.wait_until_ready()
    assert not server.process.is_running
    assert list(map(json.loads, (folder / "starts").read_text().splitlines())) == [
        ["rollcall_runner.rollout.vllm.standby", "--own"],
        ["vllm.entrypoints.cli.main", "--own"],
        ["vllm.entrypoints.cli.main", "--generation-config", "vllm", "--disable-uvicorn-access-log", "--own"],
    ]
