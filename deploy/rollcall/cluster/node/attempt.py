"""Runs one attempt at a job on its first node: claims the run folder, runs the runner and records the outcome."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from rollcall.cluster.host import slurm
from rollcall.cluster.host.processes import host_name
from rollcall.cluster.host.tails import progress, steps_done
from rollcall.cluster.node.attempt_record import AttemptRecord
from rollcall.cluster.node.causes import explain_failure
from rollcall.cluster.node.charges import Charges
from rollcall.cluster.node.follower import dismiss_followers
from rollcall.cluster.node.launching import enter, runner_command
from rollcall.cluster.node.run_spec import write_spec, write_with_lineage, write_with_verdict
from rollcall.cluster.node.stalls import StallWatch, explain_stall
from rollcall.cluster.node.supervisor import OutOfTime, Stopped, Supervisor, insist
from rollcall.cluster.node.takeover import Takeover, is_entitled
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.failures import Failure, FailureKind, classify, failure
from rollcall.cluster.state.halvings import Halvings
from rollcall.cluster.state.lease import Lease
from rollcall.cluster.state.outcomes import clear_outcome, has_succeeded, read_attempt, result_hash
from rollcall.cluster.state.snapshot import SnapshotFolder
from rollcall.evidence.bundles.closing import close_bundle, withdraw_targets
from rollcall.spec import EXIT_INTERRUPTED, JobResult, UserError, discard
from rollcall.spec.claims import CLAIM_VARIABLE, claimed, fence_off_predecessors
from rollcall.spec.masking import Masker
from rollcall.spec.meeting import Meeting
from rollcall.sweep.readers import make_folder

MOST_STALLS = 3  # attempts in a row that may end without a new step
_LOCAL_REQUEUE_STATUS = 144  # submitit's local controller starts such a task again


class _Stalled(Exception):
    """The job has stopped making progress. The argument is its Failure."""


class _AtRung(Exception):
    """The job may not go on before its halving's arms have been ranked."""


class Attempt:
    """Supervises a job on its first node, which alone writes the job's state."""

    def __init__(self, batch_folder: BatchFolder, index: int, slurm_id: str | None, name: str) -> None:
        self._batch_folder, self._store, self._slurm_id = batch_folder, batch_folder.store, slurm_id
        self._batch = batch_folder.read()
        self._spec = self._batch.specs[index]
        self._folder = self._store.run(self._spec.id)
        make_folder(self._folder.root, self._spec.provenance.get("readers"))
        self._log = self._store.log(self._spec.id)
        self._meeting = Meeting(self._folder, name)
        self._status: int | None = None
        minutes = self._batch.minutes if slurm_id else None
        self._supervisor = Supervisor(self._spec, self._folder, self._log, minutes, self._cancellation)
        self.pause, self.execute = self._supervisor.pause, self._supervisor.execute
        self._record = AttemptRecord(self._folder)
        self._charges = Charges(self._store, self._batch)
        enter(self._batch, self._folder.root)

    def run(self) -> None:
        lease = None
        try:
            if self._batch.after and not self._batch_folder.may_start():
                sys.exit(f"The gate of {self._batch.after.name} has not passed, though Slurm has started this job.")
            on_slurm = bool(self._slurm_id)
            if lease := Lease.take(self._folder, lambda: is_entitled(self._batch_folder, self._spec.id), on_slurm):
                lease.keep_alive()
                os.environ[CLAIM_VARIABLE] = lease.name
                if self._take_over(lease):
                    fence_off_predecessors(self._folder, self._record.require_claim)
                    with claimed(self._folder, self._record.require_claim):
                        self._attempt(lease)
        finally:
            if lease and lease.is_held():
                withdraw_targets(self._spec, self._folder)
            if self._spec.nodes > 1 and self._batch_folder.path.exists():
                self._meeting.post("over")
            if lease:
                lease.release()

    def _take_over(self, lease: Lease) -> bool:
        """Waits until every earlier attempt has left the run folder. Returns whether this one may go on."""
        takeover = self._record.takeover = Takeover(self._folder, lease)
        try:
            while not takeover.is_clear():
                self.pause()
        except Stopped:
            return False
        except OutOfTime:
            if self._supervisor.may_go_on():
                self._queue_again()
            return False
        return True

    def _attempt(self, lease: Lease) -> None:
        problem = self._begin(lease)
        try:
            problem = problem or self._work()
            absent = dismiss_followers(self._meeting, self._spec.nodes, self.pause)
        except _AtRung:
            return self._leave_queue()
        except Stopped:
            return self._stop()
        except OutOfTime:
            return self._requeue("time-out", "")
        self._record.require_claim()
        if problem and absent:
            silence = f"Node {', '.join(map(str, absent))} of the job stopped answering."
            self._supervisor.note(silence)
            return self._requeue("node", f" {silence}")
        return self._finish(problem)

    def announce(self, stage: str) -> None:
        self._supervisor.note(stage)
        self._save(stage=stage)

    def _begin(self, lease: Lease) -> Failure | None:
        """Records the attempt, and returns a failure if the budget has no room for it."""
        self._record.require_claim()
        earlier, kept, problem = read_attempt(self._folder.root), None, None
        batch_folder = self._batch_folder
        if not has_succeeded(self._folder, earlier):
            kept = clear_outcome(self._folder, keep_model=earlier.get("batch") != batch_folder.name)
            problem = self._charges.begin(earlier, self._folder)
            self._spec = write_with_verdict(batch_folder, self._spec, self._batch.after)
        self._log.touch()
        own = {"claim": lease.number, "slurm_id": self._slurm_id, "log_start": self._log.stat().st_size}
        self._record.begin(batch_folder.name, earlier, **own, **self._charges.fields)
        if kept:
            self._supervisor.note(f"the model that was trained before is kept in {kept}")
        self._supervisor.note(f"starting on {host_name()}{f' as Slurm job {self._slurm_id}' if self._slurm_id else ''}")
        return problem

    def _find_rung(self) -> Failure | None:
        """Tells the runner after which step to evaluate, save and stop."""
        halvings, job_id = Halvings(self._store), self._spec.id
        if not halvings.knows(job_id):  # it would otherwise run to its end, unranked
            return failure("halving", "The record of this job's halving, in the runs folder's .state, is lost.")
        if (halving := halvings.of(job_id)) and not halving.may_run(job_id):
            raise _AtRung
        rung = halving.rung_of(job_id) if halving else None
        self._spec = write_spec(self._batch_folder, self._spec, rung=rung)
        self._save(rung=rung)
        return None

    def _work(self) -> Failure | None:
        if self._has_succeeded() and self._folder.manifest.exists():
            return None
        try:
            if not self._has_succeeded():
                self._spec = write_with_lineage(self._batch_folder, self._spec)
                if self._batch.pauses and (lost := self._find_rung()):
                    return lost
                self._meeting.post("begun")
            command = runner_command(self._store, self._batch, self._spec, self._meeting, 0, self)
            if isinstance(command, Failure):
                return command
            self._save(stage=None)
            watch = StallWatch(self._folder, self._batch.runner.stall_minutes)
            self._supervisor.watchdog = lambda: self._watch_for_stall(watch)
            status, output = self.execute(command, can_save=True)
            self._status = status
        except _Stalled as stall:
            self._record.require_claim()
            if self._has_succeeded():
                return None
            discard(self._folder.result)  # it could only tell of being ended
            return stall.args[0]
        except (UserError, OSError) as error:
            return classify(str(error), "", "launch")
        finally:
            self._supervisor.watchdog = None
        if self._has_succeeded():
            return None
        if status == EXIT_INTERRUPTED and steps_done(self._folder.metrics) == self._record.fields.get("rung"):
            raise _AtRung
        # Some sites signal every process of a job, so a failure after the warning may be the warning's doing.
        if status == EXIT_INTERRUPTED or self._supervisor.warned:
            raise OutOfTime
        return explain_failure(self._spec, self._folder, self._meeting, self._batch.project, status, output)

    def _watch_for_stall(self, watch: StallWatch) -> None:
        if idle_s := watch.stalled_s():
            raise _Stalled(explain_stall(self._spec, self._meeting, idle_s))

    def _finish(self, problem: Failure | None) -> None:
        if problem:
            problem = Failure(*Masker(os.environ).json(list(problem)))
        if problem and not self._folder.result.exists():
            JobResult("failed", "\n".join((problem.message, *problem.lines))).write(self._folder.result)
        step, reward = progress(self._folder.metrics)
        self._charges.end(self._supervisor.left_s)
        self._supervisor.note(f"failed ({problem.kind})" if problem else "succeeded")
        lock = SnapshotFolder(Path(self._batch.snapshot)).overlay_lock(self._spec.image)
        close_bundle(self._spec, self._folder, self._status, lock)
        self._record.fields["result"] = result_hash(self._folder.result.read_bytes())
        self._save(state="failed" if problem else "succeeded", failure=problem, step=step, reward=reward)
        if problem:
            sys.exit(1)  # submitit would report any returned value as a success

    def _leave_queue(self) -> None:
        """Ends this batch's part in the job. If its arm is to go on, it is queued in a new one."""
        step = steps_done(self._folder.metrics)
        self._charges.end(self._supervisor.left_s)
        self._supervisor.note(f"paused after {step} steps, until the arms are ranked")
        self._save(state="paused", paused_at=step, failure=None)

    def _stop(self) -> None:
        self._charges.end(self._supervisor.left_s)
        self._supervisor.note("stopped by a signal" if self._cancellation() is None else "cancelled")
        self._save(state="stopped")
        sys.exit(128 + signal.SIGTERM)

    def _requeue(self, kind: FailureKind, why: str) -> None:
        is_cancelled = self._cancellation() is not None
        if self._has_succeeded():
            return self._finish(None)
        discard(self._folder.result)
        step, furthest = steps_done(self._folder.metrics), self._record.fields["furthest_step"]
        stalls = 0 if step > furthest else self._record.fields["stalls"] + 1
        if stalls >= MOST_STALLS and not is_cancelled:
            return self._finish(failure(kind, f"{stalls} attempts in a row ended without a new step.{why}"))
        if not self._supervisor.may_go_on():
            return self._stop()
        if over_budget := self._charges.end(self._supervisor.left_s, again=True):
            return self._finish(over_budget)
        self._supervisor.note(f"requeueing after {step} steps")
        self._save(state="requeued", stalls=stalls, furthest_step=max(step, furthest))
        try:
            self._queue_again()
        except slurm.SlurmError as error:
            self._finish(failure("stopped", f"The job could not be requeued: {error}"))
        return None

    def _queue_again(self) -> None:
        if not (slurm_id := self._slurm_id):
            sys.exit(_LOCAL_REQUEUE_STATUS)
        insist(lambda: slurm.ask("scontrol", "requeue", slurm_id))

    def _cancellation(self) -> bool | None:
        self._record.require_claim()
        return self._batch_folder.cancelled().get(self._spec.id)

    def _has_succeeded(self) -> bool:
        return has_succeeded(self._folder, {})

    def _save(self, **fields: object) -> None:
        self._record.save(**fields, **self._charges.fields)
