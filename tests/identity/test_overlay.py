"""A release that changes an overlay's lock repeats no finished work unasked, and changes no queued job."""

import json
from pathlib import Path

import pytest

from rollcall.cluster.state.snapshot import SnapshotFolder

pytestmark = pytest.mark.slow
LOCK = "images/overlay-requirements.txt"


def test_a_new_lock_is_asked_about_and_the_stored_job_keeps_its_own(site):
    site.project.edit("runner: node", "runner: boxed")
    pin = {"digest": "sha256:" + "0" * 64, "architectures": ["x86_64"]}
    site.project.write(
        "images/lock.json", json.dumps({"version": 1, "images": {"docker.io/vllm/vllm-openai:v0.26.0": pin}})
    )
    site.project.write(LOCK, "old==1")
    site.rollcall("submit", "--offline")
    site.finish()
    site.project.write(LOCK, "old==1\nfla-core==0.5.2")
    assert site.states() == ["succeeded"]
    assert "the overlay's lock" in site.rollcall("submit", "--offline", status=1)
    for flag in ("--keep-finished", "--rerun-outdated"):
        site.rollcall("submit", "--offline", flag)
    assert (site.queued(), site.states("*")) == (0, ["succeeded"])
    ((claim, _),) = site.ledger.claims.values()
    assert SnapshotFolder(Path(claim.folder.read().snapshot)).overlay_lock("any").read_text() == "old==1"
