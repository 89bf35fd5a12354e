"""Nothing that a reward does harms the job, or another sample."""

import asyncio
import os

import psutil
import pytest
from tests.support.rewards import attempt, outcomes, scorer_for

pytestmark = pytest.mark.slow
# Each runs its completion as code, which may wait in `meet` for other calls.
ACTING = """
import asyncio, ctypes, os, pathlib, signal, subprocess, sys, time
HERE = pathlib.Path(__file__).parent

def meet(name, count):
    (HERE / f"met-{name}").touch()
    while len(list(HERE.glob("met-*"))) < count:
        time.sleep(0.01)

def plain(completion, answer):
    exec(completion)
    return os.getpid()

now = most = 0
async def awaited(completion, answer):
    global now, most
    now += 1
    most = max(most, now)
    try:
        await asyncio.sleep(99 if completion == "sleep" else 0.05)
    finally:
        now -= 1
    exec(completion)
    return most
"""


def test_a_plain_reward_may_do_as_it_likes(tmp_path, capfd):
    harmless = [
        "asyncio.run(asyncio.sleep(0))",
        "signal.signal(signal.SIGALRM, signal.SIG_DFL); signal.setitimer(signal.ITIMER_REAL, 0.05)",
        "time.sleep(0.1); print('said aloud'); assert not sys.stdin.read()",
        "os.kill(0, signal.SIGUSR2)",
        "os.fork()",
    ]
    fatal = {
        "sys.exit(3)": "called sys.exit(3)",
        "raise KeyboardInterrupt": "raised KeyboardInterrupt",
        "os.fork() and os._exit(4); time.sleep(99)": "died (exit status 4)",
        "ctypes.string_at(0)": "killed by SIGSEGV",
        "os.kill(0, signal.SIGTERM)": "killed by SIGTERM",
    }
    with scorer_for(tmp_path, ACTING, reward="own:plain") as scorer:
        (pid,) = set(outcomes(scorer, *harmless))
        *failures, last = outcomes(scorer, *fatal, "pass")
    assert pid != os.getpid() and not psutil.pid_exists(int(last))
    assert all(cause in said for cause, said in zip(fatal.values(), failures, strict=True)), failures
    assert "said aloud" in capfd.readouterr().err


def test_a_time_out_ends_even_a_call_into_c_with_its_children(tmp_path, capfd):
    stuck = "(HERE / 'child').write_text(str(subprocess.Popen(['sleep', '99']).pid)); 9 ** 9 ** 9 ** 2"
    with scorer_for(tmp_path, ACTING, reward="own:plain", reward_timeout=0.5) as scorer:
        first, late, after = outcomes(scorer, "pass", stuck, "pass")
        assert "took over 0.5 s" in late and "Raise `reward-timeout`" in late
        assert not psutil.pid_exists(int(first)) and psutil.pid_exists(int(after))
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert "in plain" in capfd.readouterr().err


def test_plain_calls_run_side_by_side_while_the_jobs_loop_goes_on(tmp_path):
    async def score(scorer):
        scores = asyncio.gather(*(scorer.score(attempt(f"meet({n}, 4)")) for n in (0, 1, 2, 0, 1)))
        while len(list(tmp_path.glob("met-*"))) < 3:
            await asyncio.sleep(0.01)
        (tmp_path / "met-the-job").touch()
        return await scores

    with scorer_for(tmp_path, ACTING, reward="own:plain", reward_concurrency=3, reward_timeout=30) as scorer:
        scorer.start(steps=1)
        assert len({each.value for each in asyncio.run(score(scorer))}) == 3


def test_async_calls_run_side_by_side_and_only_the_guilty_one_fails(tmp_path):
    with scorer_for(tmp_path, ACTING, reward="own:awaited", reward_concurrency=5, reward_timeout=0.5) as scorer:
        assert max(outcomes(scorer, *["pass"] * 12)) == 5
        faults = {
            "sleep": "took over",
            "sys.exit(3)": "sys.exit(3)",
            "os._exit(4)": "status 4",
            "while 1: 0": "took over",
        }
        for fault, cause in faults.items():
            guilty, innocent = outcomes(scorer, fault, "pass")
            assert cause in guilty and isinstance(innocent, float)


def test_a_job_that_ends_leaves_no_worker(tmp_path):
    async def give_up(scorer):
        scoring = asyncio.ensure_future(scorer.score(attempt("meet(os.getpid(), 2)")))
        while not (scoring.done() or list(tmp_path.glob("met-*"))):
            await asyncio.sleep(0.01)

    with scorer_for(tmp_path, ACTING, reward="own:plain") as scorer:
        asyncio.run(give_up(scorer))
    (met,) = tmp_path.glob("met-*")
    assert not psutil.pid_exists(int(met.name.removeprefix("met-")))


def test_math_runs_beside_the_job(tmp_path):
    with scorer_for(tmp_path) as scorer:
        assert outcomes(scorer, r"\boxed{4.0}", "5") == [1, 0]
