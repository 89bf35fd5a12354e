"""A job's compile caches come from an earlier job of the same user and kind, or else start empty."""

import dataclasses
import errno
import logging
import os
import random
import shutil
import signal
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollcall.cluster.images.compile_folders import compile_folders
from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.spec import JobSpec
from rollcall.spec.compiled import ARCHIVES_VARIABLE, WORK_VARIABLE
from rollcall_runner.runtime import compile_archive, compile_cache
from rollcall_runner.runtime.compile_cache import compile_caches, keep_compiled, lasting_path

SPEC = JobSpec("job", "key", "rl", "org/model", "bf16", "vllm", 0, 1, {})
SLURM = Runner("site", {"executor": "slurm", "launcher": "none"})
as_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder to another user")


class Site:
    def __init__(self, folder, monkeypatch):
        self.folder, self.store, self._monkeypatch = folder, Store(folder / "runs"), monkeypatch
        self.archives = self.store.own_compiled
        monkeypatch.setattr(compile_cache, "LINKS", folder)
        monkeypatch.setattr(compile_cache, "log", logging.getLogger("test"))
        monkeypatch.setattr(compile_cache.importlib.metadata, "distributions", lambda name: [])  # it takes 20 ms
        self.move()

    def move(self, runner=SLURM, **variables):
        """Goes to a new node, and takes the variables that its host side gives."""
        (node := self.folder / os.urandom(4).hex()).mkdir()
        self._monkeypatch.setattr("tempfile.tempdir", str(node))
        self._monkeypatch.setattr(os, "environ", {"PATH": f"{self.folder}:{os.defpath}"} | variables)
        os.environ |= {name: str(path) for name, path in compile_folders(self.store, runner, "image").items()}

    def job(self, compiles=(), spec=SPEC, has_stepped=True):
        """Returns the files that the job found."""
        with compile_caches(spec, 0):
            top = Path(os.environ["TRITON_CACHE_DIR"]).parent
            found = {name: (top / name).read_text() for name in compile_archive.listing(top)}
            for name in compiles:
                (top / name).parent.mkdir(parents=True, exist_ok=True)
                (top / name).write_text(f"{top}/{name}")
            if has_stepped:
                keep_compiled()
        return found


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path, monkeypatch)


def test_another_node_finds_the_files_at_the_paths_that_they_hold(site):
    unfinished = ["triton/k/tmp.pid_1_a/x", "inductor/.1.2.tmp", "vllm/gpu_p2p_access_cache_for_0,1.json"]
    assert site.job(["triton/k/group", *unfinished]) == {}
    assert not list(Path(os.environ[WORK_VARIABLE]).glob("*/*"))
    site.move()
    assert site.job(["vllm/model"]) == {"triton/k/group": f"{os.environ['TRITON_CACHE_DIR']}/k/group"}
    (archive,) = site.archives.iterdir()
    before = archive.stat().st_ino
    assert site.job().keys() == {"triton/k/group", "vllm/model"} and archive.stat().st_ino == before


def test_other_images_and_gpus_have_their_own(site):
    def with_gpus(*names):
        (site.folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {' '.join(names)}")
        (site.folder / "nvidia-smi").chmod(0o755)
        site.move()

    spec = dataclasses.replace(SPEC, gpus=1)
    first = [("H100,1", "a", 0), ("H100,1", "b", 0), ("A100,1", "a", 0), ("H100,2", "a", 0)]
    for gpus, image, is_warm in (*first, ("H100,1 H100,1", "a", 1), ("H100,1 A100,1", "a", 0)):
        with_gpus(gpus)
        assert len(site.job(["vllm/model"], dataclasses.replace(spec, image_digest=image))) == is_warm
    assert len(list(site.archives.iterdir())) == 4


def test_jobs_on_one_node_share_no_folder_and_a_killed_one_leaves_nothing_to_load(site):
    site.job(["vllm/index"])
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with compile_caches(SPEC, 0):
                Path(os.environ["VLLM_CACHE_ROOT"], "index").write_text("")
                os.write(writer, b".")
                signal.pause()
        finally:
            os._exit(1)
    os.close(writer)
    os.read(reader, 1)
    os.close(reader)
    try:
        assert site.job(["vllm/other"]) == {}
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    assert site.job() == {"vllm/index": f"{os.environ['VLLM_CACHE_ROOT']}/index"}


def test_a_damaged_archive_gives_all_of_its_bytes_or_none(site):
    site.job(["triton/a", "vllm/b"])
    (archive,), whole, chance = site.archives.iterdir(), site.job(), random.Random(0)
    data, outcomes = archive.read_bytes(), []
    for at in chance.sample(range(len(data)), 40):
        archive.write_bytes(data[:at] + (bytes([data[at] ^ 255]) + data[at + 1 :]) * (at % 4 > 0))
        outcomes.append(site.job())
        assert outcomes[-1] in ({}, whole)
    assert {} in outcomes


def test_a_job_that_fails_before_its_first_step_keeps_nothing_and_its_retry_is_cold(site):
    site.job(["vllm/a"])
    with pytest.raises(SystemExit), compile_caches(SPEC, 0):
        raise SystemExit  # a cancelled job says nothing of the archive
    assert site.job(["vllm/b"], has_stepped=False).keys() == {"vllm/a"}
    assert site.job() == {}


@pytest.mark.parametrize("fault", ["full", "nearly full", "too large"])
def test_a_full_disk_costs_only_the_archive(site, monkeypatch, caplog, fault):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    site.job(["vllm/a"])
    with monkeypatch.context() as patch:
        patch.setattr(*{
            "full": (zipfile.ZipFile, "write", fail),
            "nearly full": (shutil, "disk_usage", lambda _: SimpleNamespace(free=1000)),
            "too large": (compile_archive, "MOST_BYTES", 1),
        }[fault])  # fmt: skip
        site.job(["vllm/b"])
    assert "not kept for later jobs" in caplog.text and not list(site.archives.glob(".*"))
    assert list(site.job()) == ["vllm/a"] * (fault != "too large")


def test_old_archives_and_a_killed_writers_file_go(site):
    for name, days in (("old.zip", 15), ("used.zip", 13), (".a.partial", 2), (".b.partial", 0)):
        (site.archives / name).touch()
        os.utime(site.archives / name, (time.time() - days * 86400,) * 2)
    site.job(["vllm/a"])
    assert sorted(path.name for path in site.archives.glob("[!v]*")) == [".b.partial", "used.zip"]


@pytest.mark.parametrize("how", ["opened", "linked", pytest.param("taken", marks=as_root)])
@pytest.mark.parametrize("is_after_the_hosts_check", [False, True])
def test_nothing_is_loaded_from_a_folder_that_another_user_could_have_written(site, how, is_after_the_hosts_check):
    site.job(["vllm/a"])
    site.move()
    if how == "opened":
        site.archives.chmod(0o770)
    elif how == "linked":
        site.archives.symlink_to(site.archives.rename(site.folder / "elsewhere"))
    else:
        os.chown(site.archives, 54321, -1)
    if not is_after_the_hosts_check:
        site.move()
    assert site.job() == {}


@as_root
def test_links_in_a_folder_of_another_users_are_not_followed(site):
    os.chown(Path(shutil.copytree(site.archives, site.folder / f"rollcall-links-{os.getuid()}")), 54321, -1)
    with compile_caches(SPEC, 0):
        assert "rollcall-links" not in os.environ["TRITON_CACHE_DIR"]


def test_the_users_own_caches_and_a_local_runners_stay_but_inductors_is_private(site):
    local = Runner("here", {"executor": "local", "launcher": "none"})
    for runner, own in ((SLURM, {"VLLM_CACHE_ROOT": "/mine"}), (local, {})):
        site.move(runner, **own)
        assert ARCHIVES_VARIABLE not in os.environ
        assert Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parents[1].stat().st_mode & 0o077 == 0
    assert "TRITON_CACHE_DIR" not in os.environ


def test_a_view_of_a_model_has_one_path_for_each_config(site):
    paths = []
    for number, config in enumerate(("{}", "{}", "[]")):
        (view := site.folder / f"private-{number}/model").mkdir(parents=True)
        (view / "config.json").write_text(config)
        with compile_caches(SPEC, 0):
            paths.append(lasting_path(view, view.parent))
            assert paths[-1].resolve() == view and lasting_path(site.folder, view.parent) == site.folder
    assert paths[0] == paths[1] != paths[2]
