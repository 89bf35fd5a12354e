"""Random histories of shells, supervisors and two Slurm clusters that share one runs folder.

Rollcall's own submit, retry, cancel and supervisor run on real files. Each process is a thread, and only one runs at a
time: it gives way around each write of a record and each Slurm command, so a seed fixes the whole history. A killed
process is never resumed, so none of its clean-up runs. Slurm and the runner are simulated.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from rollcall.cluster import feeding
from rollcall.cluster.advance import advance
from rollcall.cluster.feeding import queue_missing
from rollcall.cluster.host import processes, records, slurm
from rollcall.cluster.node import attempt, supervisor
from rollcall.cluster.state import batch_views, lease, ledger
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.entries import JobInfo
from rollcall.cluster.state.halvings import record_halving
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit import cancelling, executors
from rollcall.cluster.submit.retrying import RETRIED, retry
from rollcall.cluster.submit.submission import Submission
from rollcall.config.runner import Runner
from rollcall.spec import EXIT_INTERRUPTED, JobResult, JobSpec, RunFolder, UserError, claims
from rollcall.sweep.identity import Identity

STEPS = 8
JOBS = [JobInfo(name, "key", "", STEPS, name) for name in ("one", "two")]
CLUSTERS = ("east", "west")


class _Over(BaseException):
    """Unwinds a thread once its history has been judged."""


class Process:
    def __init__(self, world, host, cluster, work, variables=()):
        self.world, self.host, self.cluster, self.environment = world, host, cluster, dict(variables)
        self.pid, self.runs = len(world.processes) + 1, world.runs
        self.is_alive, self.is_frozen, self.is_orphan, self.has_returned = True, False, False, False
        self.handlers, self.lease, self.turns, self.has_runner = {}, None, 0, False
        self._go = threading.Lock()
        self._go.acquire()
        threading.Thread(target=self._run, args=(work,), daemon=True).start()
        world.processes.append(self)

    def resume(self, turns):
        self.world.current, self.turns, os.environ = self, turns, self.environment
        self._go.release()
        self.world.back.acquire()

    def give_way(self):
        self.world.ticks += 3
        self.turns -= 1
        if self.turns <= 0 and not self.world.is_over:
            self.world.back.release()
            self._go.acquire()
        if self.world.is_over:
            raise _Over

    def _run(self, work):
        self._go.acquire()
        try:
            self.give_way()
            work()
        except (_Over, SystemExit, slurm.SlurmError, cancelling.NotStopped):
            pass
        except BaseException as error:
            has_moved = self.runs != self.world.runs and isinstance(error, OSError | UserError)
            if not (has_moved or self.world.is_over):
                self.world.crashes.append(error)
        self.is_alive, self.has_returned = False, True
        self.world.back.release()


@dataclass
class Task:
    cluster: str
    name: str
    array: int
    index: int
    call: object
    folder: Path
    state: str = "PENDING"
    restarts: int = 0
    process: Process | None = None

    @property
    def id(self):
        return f"{self.array}_{self.index}"

    def signal(self, number):
        if self.process and number in self.process.handlers:
            self.process.handlers[number](number, None)
        elif self.process:
            self.process.is_alive = False


class World:
    jobs, clusters = JOBS, CLUSTERS

    def __init__(self, folder, seed, patch):
        self.random, self.project, self.runs = random.Random(seed), folder, folder / "runs"
        (self.runs / ".state/snapshots/code").mkdir(parents=True)
        self.fault_rate = self.random.choice([0, 0.15, 0.4])
        self.processes, self.tasks, self.crashes, self.story, self.results = [], [], [], [], []
        self.current, self.is_over, self.ticks, self.skipped_s = None, False, 0, 0
        self.back = threading.Lock()
        self.back.acquire()
        self._install(patch)

    def live(self, events):
        kinds = {self.advance: 16, self.start_task: 6, self.open_shell: 5, self.kill: 1, self.lose_node: 3}
        kinds |= {self.pass_time: 4, self.warn: 0.5, self.damage: 0.7, self.rename: 0.15}
        self.open_shell(self._submit)
        for event in self.random.choices(list(kinds), list(kinds.values()), k=events):
            event()

    def settle(self):
        """Slurm is honest again, all that lives runs to its end, and the user submits once on each cluster."""
        self.fault_rate = 0
        self._drain()
        for cluster in self.clusters:
            Process(self, "login-1", cluster, self._submit)
            self._drain()
        states = []
        Process(self, "login-1", "east", lambda: states.extend(job_states(self._ledger(), self.jobs)))
        self._drain()
        return [state.state for state in states]

    def steps(self, job):
        return [row["step"] for row in RunFolder(self.runs / job.id).read_metrics()]

    def close(self):
        self.is_over = True
        for process in self.processes:
            if not process.has_returned:
                process.resume(0)
        shutil.rmtree(self.project)

    # What can happen.

    def advance(self):
        if process := self._pick(each for each in self.processes if each.is_alive and not each.is_frozen):
            self._resume(process, self.random.choice([1, 2, 3, 5, 8, 13]))

    def open_shell(self, command=None):
        jobs = self.random.sample(self.jobs, self.random.randint(1, len(self.jobs)))
        commands = [self._submit, self._submit, self._retry, self._cancel, self._advance]
        command, cluster = command or self.random.choice(commands), self.random.choices(self.clusters, (4, 1))[0]
        shell = Process(self, self.random.choice(["login-1", "login-2"]), cluster, lambda: command(jobs))
        self.story.append(f"{shell.pid}: {command.__name__} {[job.id for job in jobs]} on {cluster}")
        self._resume(shell, self.random.choice([6, 12, 40]))

    def start_task(self, task=None):
        if task := task or self._pick(each for each in self.tasks if each.state == "PENDING"):
            ids = {"ARRAY_JOB_ID": task.array, "ARRAY_TASK_ID": task.index, "RESTART_COUNT": task.restarts}
            variables = {f"SLURM_{name}": str(value) for name, value in ids.items()}
            if not task.folder.exists():
                task.state = "FAILED"
                return
            node = self.random.choice(["node-1", "node-2"])
            task.state, task.process = "RUNNING", Process(self, node, task.cluster, task.call, variables)
            self.story.append(f"{task.process.pid}: task {task.id} of {task.name}")
            self._resume(task.process, self.random.choice([2, 6, 12, 14]))

    def kill(self):
        if process := self._pick(each for each in self.processes if each.is_alive):
            process.is_alive = False
            self.story.append(f"{process.pid} is killed")
            self._reap()

    def lose_node(self):
        """Slurm gives a job up or requeues it, though it may be frozen, or run on with or without its supervisor."""
        if task := self._pick(each for each in self.tasks if each.state == "RUNNING"):
            process, task.process = task.process, None
            task.state, task.restarts = self.random.choice(["PENDING", "NODE_FAIL", "forgotten"]), task.restarts + 1
            process.is_frozen = self.random.random() < 0.7
            process.is_orphan = process.has_runner and self.random.random() < 0.7
            self.story.append(f"{process.pid} is cut off: {task.state}, {process.is_frozen=}, {process.is_orphan=}")

    def pass_time(self):
        self.skipped_s += 400
        for path in self.runs.glob("*/logs/attempts/claims/*"):
            os.utime(path, (0, path.stat().st_mtime - 400))
        for process in self.processes:
            if process.is_alive and process.lease and not (process.is_frozen or process.is_orphan):
                with contextlib.suppress(OSError):
                    process.lease.now()
            process.is_frozen = process.is_frozen and self.random.random() < 0.75
        self.story.append("time passes")

    def warn(self):
        if task := self._pick(each for each in self.tasks if each.state == "RUNNING"):
            self.story.append(f"{task.process.pid} is warned")
            task.signal(signal.SIGUSR2)
            self._reap()

    def damage(self):
        pattern = self.random.choice(
            [".state/ledger/*", ".state/ledger/*", "*/attempt.json", ".state/*/*/receipt.json"]
        )
        if path := self._pick(sorted(self.runs.glob(pattern))):
            path.write_text(self.random.choice(["", "{", '{"version": 1}']))
            if "ledger" in pattern and self.random.random() < 0.5:
                path.unlink()
            self.story.append(f"{path.relative_to(self.runs)} is {'damaged' if path.exists() else 'removed'}")

    def rename(self):
        self.runs = self.runs.rename(self.runs.with_name(f"{self.runs.name}+"))
        self.story.append("the runs folder is renamed")

    # The user's commands.

    def _submit(self, jobs=None):
        ledger, jobs = self._ledger(), jobs or self.jobs
        identity = Identity({"scenario": "rl"}, dict.fromkeys(("key", "name", "runner"), ""), {}, {}, {}).fields()
        known = {"settings": {"steps": STEPS, "rollout": {"engine": "embedded"}}, "provenance": {"identity": identity}}
        specs = [JobSpec(job.id, job.key, "rl", "org/model", "bf16", "vllm", 0, 1, **known) for job in jobs]
        snapshot = str(ledger.store.snapshots / "code")
        batch = Batch(
            Runner("site", {"executor": "slurm", "launcher": "none"}), 60, specs, {}, str(self.project), snapshot, {}
        )
        queue_missing(Submission(ledger, jobs, [batch], RETRIED, ledger.site))

    def _retry(self, jobs):
        ledger = self._ledger()
        if jobs := [job for job in jobs if job.id in ledger.jobs]:
            queue_missing(retry(ledger, jobs, self.project)[0])

    def _advance(self, jobs):
        advance(self._ledger(), jobs)

    def _cancel(self, jobs):
        ledger = self._ledger()
        cancelling.cancel(ledger, [job for job in jobs if job.id in ledger.jobs], now=self.random.random() < 0.5)

    def _ledger(self):
        return Ledger(Store(self.current.runs))

    # Slurm and the runner.

    def _command(self, act, lie):
        """It may fail before or after its effect, or give `lie` without having any."""
        self.current.give_way()
        fault = self.random.random() < self.fault_rate and self.random.choice(["refuses", "hangs", "lies", "lies"])
        answer = lie if fault in ("refuses", "lies") else act()
        self.story += [f"{self.current.pid}: Slurm {fault}"] if fault else []
        self.current.give_way()
        if fault in ("refuses", "hangs"):
            raise slurm.SlurmError(fault)
        return answer

    def _sbatch(self, batch, folder, options, function, python):
        def accept():
            last = int(options.get("array", "0-0").partition("-")[2])
            place = (self.current.cluster, options["job-name"], array)
            self.tasks += [Task(*place, i, lambda: function(str(batch.path)), folder) for i in range(last + 1)]
            return str(array)

        array = self.ticks
        folder.mkdir(exist_ok=True)
        return self._command(accept, str(array))

    def _ask(self, program, *words):
        options = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
        ids = [word for word in (*words, options.get("jobs", "")) if word[:1].isdigit()]

        def act():
            tasks = [each for each in self.tasks if each.cluster == self.current.cluster and each.state != "forgotten"]
            tasks = [
                each
                for each in tasks
                if options.get("name", each.name) == each.name and (not ids or {each.id, str(each.array)} & {*ids})
            ]
            if words == ("show", "config"):
                return f"ClusterName = {self.current.cluster}\n"
            if program == "squeue":
                rows = (f"{each.name}|{each.index}|{each.id}|{each.state}|1:00|None" for each in tasks)
                return "".join(each.state for each in tasks) if ids else "\n".join(rows)
            if words[:1] == ("update",):  # a feeder's next run may start at any time
                return ""
            for task in (each for each in tasks if each.state in ("PENDING", "RUNNING")):
                if program == "scontrol":
                    task.state, task.restarts, task.process = "PENDING", task.restarts + 1, None
                else:
                    task.state = task.state if "signal" in options else "CANCELLED"
                    task.signal(signal.SIGUSR2 if "signal" in options else signal.SIGTERM)
            return ""

        return self._command(act, "")

    def _run_runner(self, command, project, log, watch):
        """Like the real one, it checks its claim before each write. Each of its steps is a checkpoint."""
        process, folder, signals = self.current, RunFolder(Path(command.arguments[3])), []
        status, process.has_runner, rung = 0, True, JobSpec.read(folder.spec).provenance.get("rung")
        try:
            for step in range(len(folder.read_metrics()), STEPS + 1):
                process.give_way()
                if not process.is_orphan:
                    watch(SimpleNamespace(send_signal=signals.append))
                claims.require_claim(folder)
                if signals or step == rung:
                    status = EXIT_INTERRUPTED
                    break
                if step < STEPS:
                    with folder.metrics.open("a") as file:
                        file.write(json.dumps({"step": step, "eval/reward_mean": len(folder.root.name)}) + "\n")
                elif not folder.result.exists():
                    JobResult("succeeded").write(folder.result)
                    self.results.append(folder.root.name)
        except claims.Superseded:
            status = claims.EXIT_SUPERSEDED
        finally:
            process.has_runner = False
        process.is_alive = not process.is_orphan
        process.turns *= process.is_alive
        process.give_way()
        return status, ""

    def _install(self, patch):
        def paused(write):
            def pausing(*arguments):
                self.current.give_way()
                done = write(*arguments)
                self.current.give_way()
                return done

            return pausing

        def sleep(seconds):
            self.ticks += 30
            self.current.turns = 0
            self.current.give_way()

        def birth(pid):
            process = self.processes[pid - 1]
            return "born" if process.is_alive and not process.is_orphan else None

        clock = SimpleNamespace(sleep=sleep, monotonic=lambda: self.ticks, time=time.time, strftime=time.strftime)
        own = {"uname": lambda: SimpleNamespace(nodename=self.current.host), "getpid": lambda: self.current.pid}
        patch(os, "environ", os.environ)
        patch(os, "urandom", self.random.randbytes)
        patch(os, "fsync", lambda descriptor: None)
        patch(signal, "signal", lambda number, handler: self.current.handlers.update({number: handler}))
        patch(processes, "os", SimpleNamespace(getuid=os.getuid, **own))
        patch(processes, "_birth", birth)
        patch(processes, "_is_hidden", lambda pid: False)
        patch(batch_views, "running_arguments", set)
        for module in (batch_views, ledger):
            patch(module, "time", SimpleNamespace(time=lambda: time.time() + self.skipped_s))
        patch(supervisor, "time", clock)
        patch(cancelling, "time", clock)
        patch(records, "create_atomically", paused(records.create_atomically))
        patch(records, "write_atomically", paused(records.write_atomically))
        patch(lease.Lease, "keep_alive", lambda its: setattr(self.current, "lease", its))
        patch(attempt, "close_bundle", lambda spec, folder, *_: folder.manifest.touch())
        patch(supervisor, "run_to_the_end", self._run_runner)
        patch(executors, "queue_call", self._sbatch)
        patch(slurm, "ask", self._ask)

    def _drain(self):
        for _ in range(200):
            for task in [each for each in self.tasks if each.state == "PENDING"]:
                self.start_task(task)
            for process in [each for each in self.processes if each.is_alive and not each.is_frozen]:
                self._resume(process, 8)
            self.pass_time()
            if not any(each.is_alive for each in self.processes) and all(t.state != "PENDING" for t in self.tasks):
                return
        raise AssertionError("a process never ends")

    def _resume(self, process, turns):
        if process.is_alive:
            process.resume(turns)
        self._reap()

    def _reap(self):
        for task in self.tasks:
            if task.state == "RUNNING" and not task.process.is_alive:
                task.state = "COMPLETED"

    def _pick(self, choices):
        return self.random.choice(choices) if (choices := list(choices)) else None


class Race(World):
    """Its jobs are the arms of a halving, and a longer name scores higher. The feeder runs among them."""

    jobs = tuple(JobInfo(name, "key", "", STEPS, name) for name in ("x", "xx", "xxx"))
    rungs = (3, 6)
    clusters = ("east", "east")  # an arm that another cluster has lost is waited for until it is retried there

    def __init__(self, folder, seed, patch):
        super().__init__(folder, seed, patch)
        patch(feeding, "time", supervisor.time)

    def start_task(self, task=None):
        """A feeder's next run is minutes later than the start of the one before."""
        running = {each.name for each in self.tasks if each.state == "RUNNING" and each.name.startswith("feed-")}
        task = task or self._pick(each for each in self.tasks if each.state == "PENDING")
        if task and task.name not in running:
            super().start_task(task)

    def settle(self):
        """A batch whose ledger entry is lost has no feeder, so its arms need another submission when they pause."""
        super().settle()
        return super().settle()

    def rename(self):
        """A submission that is under way would begin a second runs folder, without the halving."""

    def _submit(self, jobs=None):
        record_halving(Store(self.current.runs), {"at": self.rungs}, [[job.id] for job in self.jobs])
        super()._submit(jobs)
