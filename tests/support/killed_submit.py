"""`python killed_submit.py PROJECT ROUNDS`: kills `rollcall submit` at random points, and submits again each time.

Each round submits seven new jobs, and prints one JSON line. Forking saves a hundred start-ups of Python.
"""

import itertools
import json
import os
import random
import re
import signal
import sys
import threading
import time

import submitit  # noqa: F401

import rollcall.cli.submit  # noqa: F401
from rollcall.cli.main import main
from rollcall.cluster.host.processes import running_arguments

EFFECTS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.symlink", "subprocess.Popen"}
JOBS = 7


def submit(project, round_number, kill_at=None, delay_s=0.0):
    """Dies at, or `delay_s` after, its `kill_at`th touch of the state folder or of sbatch. Gives how many it made."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        with os.fdopen(reading) as pipe:
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), int(pipe.read() or 0)
    count = itertools.count(1)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def hook(event, arguments):
        touch = event in EFFECTS and re.search(r"\.state/(batches/\w+/?(\.|task|\d)|ledger/\.)", repr(arguments))
        if touch and next(count) == kill_at:
            threading.Timer(delay_s, die).start() if delay_s else die()

    os.dup2(2, 1)
    sys.addaudithook(hook)
    seeds = list(range(round_number * JOBS, (round_number + 1) * JOBS))
    status = main(["-C", project, "submit", "--set", f"seed={seeds}"])
    if kill_at:
        die()  # the delay was longer than what was left to do
    os.write(writing, str(next(count) - 1).encode())
    os._exit(status)


def play(project, rounds):
    chance = random.Random(0)
    submit(project, 0)  # takes the snapshot
    _, touches = submit(project, 1)
    for number in range(2, rounds + 2):
        delay_s = chance.choice([0.0, chance.uniform(0.001, 0.03)])
        killed, _ = submit(project, number, chance.randint(1, touches), delay_s)
        # While an orphaned sbatch still runs, its jobs rightly count as being submitted.
        while any(".submission_file" in word for word in running_arguments()):
            time.sleep(0.01)
        print(json.dumps({"killed": killed == -signal.SIGKILL, "status": submit(project, number)[0]}), flush=True)


if __name__ == "__main__":
    play(sys.argv[1], int(sys.argv[2]))
