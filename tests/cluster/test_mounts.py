"""What a job's container may write to."""

import dataclasses

import pytest

from rollcall.cluster.images.container import Container
from rollcall.config.runner import Runner
from rollcall.spec import JobSpec


@pytest.mark.parametrize(("listen", "is_mounted"), [(None, False), ("none", False), ("node", True)])
def test_only_a_job_that_serves_metrics_gets_the_shared_targets_folder(tmp_path, monkeypatch, listen, is_mounted):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    (lock := tmp_path / "lock").touch()
    runner = Runner("site", {"executor": "slurm", "launcher": "enroot"})
    container = Container("registry#image:sha256:0", runner, tmp_path / "launch.sh", lock, tmp_path / "cache")
    spec = JobSpec("job", "key", "rl", "org/model", "bf16", "vllm", 1, 1, {})
    spec = dataclasses.replace(spec, monitoring={"listen": listen} if listen else {})
    command = container.runner_command(spec, tmp_path / "job", tmp_path / "code", [], [])
    assert ("/.targets:rw" in command.environment["CONTAINER_MOUNTS"]) == is_mounted
