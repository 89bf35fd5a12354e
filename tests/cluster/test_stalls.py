import pytest

from rollcall.cluster.node import stalls
from rollcall.spec import RunFolder


class Job:
    """On a clock of the test's own."""

    def __init__(self, root, monkeypatch):
        self.folder, self.now = RunFolder(root), 0.0
        monkeypatch.setattr(stalls, "time", self)
        self.grow("metrics.jsonl")  # by an earlier attempt
        self.watch = stalls.StallWatch(self.folder, minutes=20)

    def monotonic(self):
        return self.now

    def grow(self, name):
        path = self.folder.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write("more\n")

    def stalls_within(self, minutes):
        for _ in range(minutes * 12):
            self.now += 5
            if self.watch.stalled_s():
                return True
        return False


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


def test_the_first_step_gets_an_hour_more(job):
    assert not job.stalls_within(79)
    assert job.stalls_within(2)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("metrics.jsonl", True), ("checkpoints/.partial/0", True), ("logs/vllm-1.log", True), ("logs/job.log", False)],
)
def test_what_counts_as_progress(job, name, counts):
    job.grow("metrics.jsonl")
    assert not job.stalls_within(15)
    job.grow(name)
    assert job.stalls_within(15) != counts


def test_a_job_with_long_pauses_gets_three_times_the_longest(job):
    for _ in range(2):
        job.grow("metrics.jsonl")
        assert not job.stalls_within(15)
    job.grow("metrics.jsonl")
    assert not job.stalls_within(44)
    assert job.stalls_within(3)


def test_time_in_suspension_does_not_count(job):
    job.grow("metrics.jsonl")
    assert not job.stalls_within(1)
    job.now += 86400
    assert not job.stalls_within(1)
