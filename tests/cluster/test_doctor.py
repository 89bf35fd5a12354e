import json
import shutil
import subprocess

import pytest
import yaml
from tests.support.sweeps import SLURM

from rollcall.cluster.doctor import site_checks


def program(site, name, output):
    (site.slurm / name).write_text(f"#!/bin/sh\necho '{output}'\n")
    (site.slurm / name).chmod(0o755)


def checks(site, subject, status=0):
    found = json.loads(site.rollcall("doctor", "--json", status=status))["checks"]
    return [(check["level"], check["text"]) for check in found if check["subject"] == subject]


def test_the_proposed_runners_can_be_submitted_to(site):
    site.configure(SLURM)
    proposed = yaml.safe_load(site.rollcall("doctor").partition("# Proposed")[2].partition("\n")[2])["runners"]
    assert set(proposed) == {"cpu", "gpu"}
    site.configure(proposed["gpu"] | {"launcher": "none"})
    site.rollcall("submit")
    assert "--gres=gpu:h100:1\n" in site.script(1)


@pytest.mark.parametrize(
    ("change", "text"), [({"partition": "a100"}, "no partition a100"), ({"gpus-per-node": 16}, "have 8")]
)
def test_a_runner_that_does_not_fit_the_site_is_a_problem(site, change, text):
    site.configure(SLURM | change)
    ((level, found),) = checks(site, "runner site", status=1)
    assert level == "problem"
    assert text in found


def test_enroots_temp_folder_on_nfs_is_warned_of(site, monkeypatch, tmp_path):
    site.configure(SLURM | {"launcher": "enroot"})
    for name in ("enroot", "mksquashfs", "unsquashfs", "squashfuse"):
        program(site, name, "4.1.2")
    (tmp_path / "mounts").write_text(f"/dev/root / ext4 rw 0 0\nserver:/home {tmp_path} nfs4 rw 0 0\n")
    monkeypatch.setattr(site_checks, "MOUNT_TABLE", tmp_path / "mounts")
    monkeypatch.setenv("ENROOT_TEMP_PATH", str(tmp_path / "enroot"))
    level, text = checks(site, "enroot")[-1]
    assert level == "warning"
    assert "nfs4" in text
    assert "ENROOT_TEMP_PATH at a node-local disk" in text
    assert not any(str(site.project.runs) in text for _, text in checks(site, "shared files"))


@pytest.mark.skipif(not shutil.which("mksquashfs"), reason="needs squashfs-tools")
@pytest.mark.parametrize(("cuda", "level"), [("12.4", "warning"), ("12.10", "ok")])
def test_the_driver_is_held_against_the_imported_image(site, tmp_path, cuda, level):
    site.configure(SLURM | {"launcher": "mine.sh"})
    program(site, "enroot", "")
    program(site, "nvidia-smi", f"| NVIDIA-SMI 550.54  Driver Version: 550.54  CUDA Version: {cuda} |")
    (tmp_path / "image/etc").mkdir(parents=True)
    (tmp_path / "image/etc/environment").write_text("NVIDIA_REQUIRE_CUDA=cuda>=12.9 brand=tesla,driver>=535\n")
    (images := site.project.runs / ".cache/images").mkdir(parents=True)
    subprocess.run(["mksquashfs", tmp_path / "image", images / "a.sqsh", "-quiet", "-no-progress"], check=True)
    assert checks(site, "GPU driver")[-1][0] == level
