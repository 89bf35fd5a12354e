"""What a launcher is given on different nodes, and what the shipped ones call. No container is started here."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollcall.cluster.images import machine
from rollcall.cluster.images.container import Container
from rollcall.cluster.images.preparation import prepare
from rollcall.config.runner import Runner
from rollcall.spec import JobSpec

LAUNCHERS = Path(__file__).parents[2] / "runners"
SPEC = JobSpec("job", "key", "rl", "org/model", "bf16", "vllm", 1, 1, {})


class Node:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        monkeypatch.setattr(machine, "ROOT", folder)
        monkeypatch.setattr("tempfile.tempdir", str(self.put("tmp/file").parent))
        monkeypatch.setattr(os, "environ", {"PATH": f"{folder}/bin:{os.environ['PATH']}", "HOME": str(folder)})

    def put(self, name, text=""):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def container(self, launcher="enroot"):
        runner = Runner("site", {"executor": "slurm", "launcher": launcher})
        script = LAUNCHERS / f"launch_{launcher}.sh"
        return Container("host#team/image:sha256:0", runner, script, self.put("lock"), self.folder / "cache")

    def job(self, launcher="enroot"):
        return self.container(launcher).runner_command(SPEC, self.folder / "job", self.folder / "code", [], [])

    def calls(self, program, command):
        self.put(f"bin/{program}", f'#!/bin/sh\necho "$@" >> {self.folder}/calls')
        subprocess.run(command.arguments, env=command.environment, check=True)
        return (self.folder / "calls").read_text().splitlines()


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


def passed(command):
    return {name: command.environment[name] for name in command.environment["CONTAINER_ENV"].split()}


def mounts(command):
    return {line.split(":")[0]: line.split(":")[2] for line in command.environment["CONTAINER_MOUNTS"].splitlines()}


def test_an_amd_node_gets_its_devices_and_no_nvidia_hook(node):
    assert passed(node.job())["NVIDIA_VISIBLE_DEVICES"] == "all"
    device = node.put("dev/kfd")
    os.environ["ROCR_VISIBLE_DEVICES"] = "2,3"
    assert passed(node.job()).items() >= {"NVIDIA_VISIBLE_DEVICES": "void", "ROCR_VISIBLE_DEVICES": "2,3"}.items()
    assert mounts(node.job())[str(device)] == "rw"


def test_infiniband_is_asked_for_where_enroot_hides_it(node):
    node.put("sys/bus/pci/drivers/mlx5_core/0/infiniband_verbs/uverbs0")
    assert "MELLANOX_VISIBLE_DEVICES" not in passed(node.job())
    node.put("etc/enroot/enroot.conf", "ENROOT_RESTRICT_DEV   y\n")
    assert passed(node.job())["MELLANOX_VISIBLE_DEVICES"] == "all"


def test_compile_caches_are_on_the_nodes_own_disk(node):
    variables = dict(word.split("=", 1) for word in node.job().arguments if "_CACHE_" in word or "_COMPILE_" in word)
    for name in ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "ROLLCALL_COMPILE_WORK"):
        assert Path(variables[name]).is_relative_to(node.folder / "tmp")
        assert mounts(node.job())[variables[name]] == "rw"
    assert variables["ROLLCALL_COMPILE_ARCHIVES"] == str(node.folder / ".compiled" / str(os.getuid()))
    assert mounts(node.job())[variables["ROLLCALL_COMPILE_ARCHIVES"]] == "rw"


def test_the_overlay_gets_the_hosts_index_and_certificates_but_not_its_toolchain(node):
    certificate, token = node.put("ca.pem"), node.put("token")
    node.put(".config/pip/pip.conf", "[global]\nindex_url = https://me:pw@index.example/\nuser = true\ncert = ~/ca.pem")
    harmful = dict.fromkeys(("PIP_REQUIRE_VIRTUALENV", "PIP_USER", "PIP_CONSTRAINT", "CC", "PYTHONHOME"), "1")
    wanted = {"SSL_CERT_FILE": str(certificate), "REQUESTS_CA_BUNDLE": str(certificate), "HF_TOKEN_PATH": str(token)}
    wanted["HUGGING_FACE_HUB_TOKEN"] = "hf_token"
    os.environ |= harmful | wanted
    overlay = node.container().overlay_command(node.folder / "overlay")
    assert (
        passed(overlay).items()
        >= {"PIP_INDEX_URL": "https://me:pw@index.example/", "PIP_CERT": str(certificate)}.items()
    )
    assert "me:pw" not in " ".join(overlay.arguments)
    for command in (overlay, node.job()):
        assert passed(command).items() >= wanted.items()
        assert not command.environment.keys() & harmful.keys(), "pyxis passes on whatever its launcher has"
        assert mounts(command)[str(certificate)] == mounts(command)[str(token)] == "ro"


@pytest.mark.parametrize(("error", "tries"), [("returned error code: 401", 3), ("No space left on device", 1)])
def test_an_import_whose_token_has_expired_goes_on(node, error, tries):
    outputs = []

    def execute(command):
        outputs.append(Path(command.environment["SQUASH_FILE"]))
        outputs[-1].touch(exist_ok=False)
        return int(len(outputs) < 3), error

    problem = prepare(node.container(), SimpleNamespace(announce=id, pause=id, execute=execute), with_overlay=False)
    assert (len(outputs), problem is None) == (tries, tries == 3)


def test_outside_a_job_pyxiss_launcher_uses_enroot_and_leaves_nothing(node):
    os.environ["TMPDIR"] = str(node.folder / "tmp")
    create, start, remove = node.calls("enroot", node.container("pyxis").overlay_command(node.folder / "overlay"))
    assert (create.split()[0], remove.split()[0]) == ("create", "remove")
    assert f"--mount {node.folder}/lock:{node.folder}/lock:none:x-create=auto,rbind,ro" in start
    assert os.listdir(node.folder / "tmp") == ["file"]  # noqa: PTH208


def test_apptainer_pulls_by_digest_and_is_given_the_gpus(node):
    container = node.container("apptainer")
    node.calls("apptainer", container.import_command(container.squash_file))
    pull, start = node.calls("apptainer", node.job("apptainer"))
    assert pull.endswith(f"--arch amd64 {container.squash_file} docker://host/team/image@sha256:0")
    assert container.squash_file.suffix == ".sif"
    assert " --nv " in start
