"""One damaged file in a stored project of tests/formats. Commands still answer, and other jobs keep their results."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from random import Random
from unittest import mock

from tests.properties.mutations import mutate_bytes, mutate_lines, mutate_tree
from tests.properties.target import REPOSITORY, Target, rollcall

from rollcall.api import submitting
from rollcall.cluster.host import slurm
from rollcall.evidence.report import page

_WORDS = [word.encode() for word in (*'",:{}[]-.\n', "null", "NaN", "e999", "\\ud83d", "\\u0000")]
_SAMPLE = REPOSITORY / "tests/formats/0.2-dev"
# These are about all jobs, so one damaged file must not stop them.
_FOR_ALL = {
    "status": ["*"],
    "sweeps": [],
    "usage": [],
    "report": ["*"],
    "clean": ["--dry-run", "--finished"],
}
COMMANDS = (*_FOR_ALL, "submit", "job")


@contextlib.contextmanager
def _stand_ins() -> Iterator[None]:
    """Slurm's queue is empty. The charts would take a second each time, and the preflight reads no state."""
    with (
        mock.patch.object(slurm, "ask", lambda *_: "ClusterName = test\n"),
        mock.patch.object(page, "draw_charts", lambda _: []),
        mock.patch.object(submitting, "refusals", lambda *_, **__: []),
    ):
        yield


class _Stored(Target):
    """An input's name is a command and a file, since all commands together take a quarter of a second."""

    patterns: tuple[str, ...]

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.root = shutil.copytree(_SAMPLE, folder / "project")
        paths = sorted(path for pattern in self.patterns for path in self.root.glob(f"runs/{pattern}"))
        files = {path.relative_to(self.root).as_posix(): path.read_bytes() for path in paths}
        self.seeds = [(f"{command} {name}", content) for name, content in files.items() for command in COMMANDS]
        with _stand_ins():
            self._sound = {job["id"]: job for job in json.loads(rollcall(self.root, "status", "--json", "*").out)}
        assert sum(job["state"] == "succeeded" for job in self._sound.values()) > 1, self._sound

    def mutate(self, name: str, content: bytes, random: Random) -> bytes:
        lines = content.splitlines() if name.endswith(".jsonl") else [content]
        try:
            number, choice = random.randrange(len(lines)), random.random()
            if choice < 0.85:
                lines[number] = json.dumps(mutate_tree(json.loads(lines[number]), random)).encode()
                return b"".join(line + b"\n" for line in lines)
        except (ValueError, RecursionError):  # it is no JSON any more
            choice = random.random()
        return mutate_lines(content, random) if choice > 0.95 else mutate_bytes(content, random, _WORDS)

    def check(self, name: str, content: bytes) -> None:
        command, file = name.split(" ")
        path = self.root / file
        whole, times = path.read_bytes(), path.stat()
        own = [job_id for job_id in self._sound if job_id in file]
        named = own or [job_id for job_id in self._sound if job_id.encode() in whole]
        path.write_bytes(content)
        try:
            with _stand_ins():
                if self._others_keep_results(file, own, named):
                    self._answers(command, file, named)
        finally:
            path.write_bytes(whole)
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    def _others_keep_results(self, file: str, own: list[str], named: list[str]) -> bool:
        """Returns False for a shared file of a newer format, which may know of jobs that we would queue again."""
        listing = rollcall(self.root, "status", "--json", "*")
        if "format is newer" in listing.err and file in listing.err and not own:
            return False
        assert listing.out, listing.err
        jobs = {job["id"]: job for job in json.loads(listing.out)}
        for job_id, sound in self._sound.items():
            if sound["summary"] and job_id not in own:
                job = jobs.get(job_id, {})
                assert job.get("summary") == sound["summary"], f"{job_id} has lost its result"
                assert job["state"] == sound["state"] or job_id in named, f"{job_id} is {job['state']}"
        return True

    def _answers(self, command: str, file: str, named: list[str]) -> None:
        if command in _FOR_ALL:
            outcome = rollcall(self.root, command, *_FOR_ALL[command])
            is_newer = "format is newer" in outcome.err and ".state" in file
            assert outcome.out or is_newer, f"`{command}` has given up on all jobs: {outcome.err}"
        elif command == "submit":
            rollcall(self.root, "submit", "--dry-run", "--offline", "--keep-finished", "*-cpu-*")
        for job_id in named if command == "job" else ():
            for each in ("status", "samples", "logs"):
                rollcall(self.root, each, job_id)
            rollcall(self.root, "verify", str(self.root / "runs" / job_id))


class QueueState(_Stored):
    """The ledger, batches, halvings, names and the like, which many jobs share."""

    patterns = (".resolved.json", ".state/**/*.json")


class RunFolders(_Stored):
    """A job's spec, result, metrics, samples and manifest, and its supervisor's notes."""

    patterns = (
        *("[0-9a-f]*/*.json", "[0-9a-f]*/*.jsonl", "*/samples/*-000000.jsonl"),
        *("*/logs/*.jsonl", "*/logs/attempts/claims/1", "*/checkpoints/*/progress.json"),
    )
