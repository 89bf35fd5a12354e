import pytest

from rollcall.cluster.state.failures import classify


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "gpu-memory"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", "host-memory"),
        ("DefaultCPUAllocator: can't allocate memory", "host-memory"),
        ("OSError: [Errno 122] Disk quota exceeded", "disk"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "time-out"),
        ("CUDA error: uncorrectable ECC error encountered", "node"),
        ("torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp", "nccl"),
    ],
)
def test_a_failure_is_shown_by_its_line(line, kind):
    failure = classify("It ended.", f"before\n{line}\nafter\n", "other")
    assert (failure.kind, failure.lines) == (kind, [line])
    assert failure.advice


def test_the_first_cause_beats_its_consequence():
    assert classify("", "NCCL error: remote process exited\nCUDA out of memory", "other").kind == "gpu-memory"


def test_an_unknown_failure_shows_the_end_of_the_log():
    failure = classify("It ended.", "\n".join(map(str, range(100))), "other")
    assert (failure.kind, failure.lines[-1], len(failure.lines)) == ("other", "99", 12)
