"""No secret reaches a log, a state file or a command's output."""

import os

import pytest
from tests.support.sweeps import SLURM

from rollcall.cluster.host.masked_log import masked_log
from rollcall.spec.masking import Masker

SECRETS = {"JUDGE_API_KEY": "k3y-of-the-judge-0123", "GRADER": "named-by-the-runner-4567"}
LEAK = "import os\ndef score(c, a):\n    print(os.environ['JUDGE_API_KEY'], flush=True)\n    exit(os.environ['GRADER'])"


@pytest.fixture
def queued(site, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    site.project.write("rewards.py", LEAK)
    site.configure(SLURM | {"env": ["GRADER"]}, reward="rewards:score")
    site.rollcall("submit")
    return site


def leaked(text):
    return [name for name, value in SECRETS.items() if value in text]


@pytest.mark.slow
def test_what_a_job_prints_is_masked_in_every_file(queued):
    assert queued.start_task(1).wait(100) == 1
    files = [path for path in queued.project.runs.rglob("*") if path.is_file()]
    holders = [path.name for path in files if leaked(path.read_text(errors="replace"))]
    assert holders == ["starts.jsonl"], "the scripted runner's own record of its variables"
    assert queued.rollcall("status", status=1).count("*" * 20) == 2


def test_the_unmasked_log_of_a_lost_job_is_masked_when_it_is_shown(queued):
    batch = next(queued.project.runs.glob(".state/batches/*"))
    (batch / "0.log").write_text("".join(f"{'.' * 385} {value}\n" for value in SECRETS.values()))
    queued.end(1, "FAILED")
    for command, status in ((["status"], 1), (["status", "--json"], 1), (["logs"], 0)):
        output = queued.rollcall(*command, status=status)
        assert "*" * 10 in output and not any(value[:10] in output for value in SECRETS.values())


@pytest.mark.parametrize("before", [0, 2**16 - 5, 2**20 + 2**16 - 5])
def test_a_secret_is_masked_across_the_reads_of_a_long_line(tmp_path, before):
    with masked_log(tmp_path / "log", Masker(SECRETS)) as pipe:
        pipe.write(b"." * before + os.fsencode(SECRETS["JUDGE_API_KEY"]) + b" end")
    assert (tmp_path / "log").read_text() == "." * before + "*" * len(SECRETS["JUDGE_API_KEY"]) + " end"


def test_the_end_of_a_secret_is_masked_where_a_read_ends_after_its_first_word(tmp_path):
    first, secret = "first-word-0123456789", "first-word-0123456789:hunter2"
    before = 2**16 - len(first)
    with masked_log(tmp_path / "log", Masker({"JUDGE_API_KEY": secret})) as pipe:
        pipe.write(b"." * before + secret.encode())
    assert (tmp_path / "log").read_text().lstrip(".") == "*" * len(secret)
