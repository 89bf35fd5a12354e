"""What Slurm's commands print. Whatever a site's wrapper prints around the rows, each row is still read rightly."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from random import Random
from unittest import mock

from tests.properties.mutations import mutate_bytes, mutate_lines
from tests.properties.target import Target

from rollcall.cluster.doctor import proposals
from rollcall.cluster.host import slurm
from rollcall.cluster.host.site import Site

_ANSWERS = {
    "squeue": "tiny@rollcall-0a1b|3|41_3|RUNNING|1-02:03:04|None\nmy|job|N/A|7+1|PENDING|UNLIMITED|Nodes are DOWN",
    "sinfo": "h100*|224|2048000|2-00:00:00|gpu:h100:8(S:0-1)\nmig|64+|512000+|infinite|gpu:a100_1g.10gb:7,shard:8",
    "node": "CPUEfctv=220 CPUTot=224 NodeAddr=n1-ib RealMemory=2048000 MemSpecLimit=8000 Partitions=h100,all",
    "config": "ClusterName = east\nMaxArraySize = 1001\nPrivateData = jobs\nSchedulerParameters = max_array_tasks=50",
}
_WORDS = [word.encode() for word in (*"|:,-_+*=\n", "N/A", "gpu:", "(null)", "n/a", "UNLIMITED", "0", "COMPLETED")]
_JOB = slurm.Queued("a|b@rollcall-ffff", 12, "99_12", "PENDING", "30:00", "Resources")
_KIND = slurm.NodeKind("known", False, 32, 64000, (("gpu:l4", 2),), 90)


class SlurmOutput(Target):
    seeds = [(name, answer.encode()) for name, answer in _ANSWERS.items()]  # noqa: RUF012

    def mutate(self, name: str, content: bytes, random: Random) -> bytes:
        if random.random() < 0.2:
            return mutate_lines(content, random, [seed for _, seed in self.seeds])
        return mutate_bytes(content, random, _WORDS)

    def check(self, name: str, content: bytes) -> None:
        answers = _ANSWERS | {name: content.decode(errors="replace")}
        answers["squeue"] += "\n" + "|".join(map(str, _JOB)) + "\n"
        answers["sinfo"] += "\nknown|32|64000|1:30:00|gpu:l4:2\n"
        with _answering(answers):
            jobs, site = slurm.queue([0]), Site(ask=True)
            assert jobs[-1] == _JOB and slurm.batch_of(jobs[-1].name) == "ffff"
            assert [job[:5] for job in jobs] == _split_rows(answers["squeue"])
            assert slurm.node_kinds()[-1] == _KIND or "known" in answers["node"]
            assert slurm.own_address() and slurm.own_state() != ""
            assert site.array_size >= 1
            if name in ("sinfo", "node"):
                with mock.patch.object(proposals, "allows_private_networks", lambda: True):
                    assert proposals.proposed_runners(self.folder)


@contextlib.contextmanager
def _answering(answers: dict[str, str]) -> Iterator[None]:
    def ask(*command: str) -> str:
        return next((answers[word] for word in command if word in answers), "")

    with mock.patch.object(slurm, "ask", ask), mock.patch.dict(os.environ, SLURM_JOB_ID="1", SLURMD_NODENAME="n1"):
        yield


def _split_rows(listing: str) -> list[tuple[object, ...]]:
    """Reads squeue's rows without a pattern. A job's name may hold the separator."""

    def is_of(text: str, characters: str) -> bool:
        return bool(text) and not text.strip(characters)

    digits, capitals, rows = "0123456789", "ABCDEFGHIJKLMNOPQRSTUVWXYZ_", []
    for cells in (line.split("|") for line in listing.split("\n")):
        for at in reversed(range(1, len(cells) - 4)):
            task, slurm_id, state, left = cells[at : at + 4]
            is_task = task == "N/A" or (is_of(task, digits) and len(task) < 19)
            if is_task and is_of(slurm_id, f"{digits}_+") and is_of(state, capitals):
                rows.append(("|".join(cells[:at]), 0 if task == "N/A" else int(task), slurm_id, state, left))
                break
    return rows
