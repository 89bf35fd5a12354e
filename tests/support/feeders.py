"""Plays Slurm's part for a feeder, against the stand-ins for its commands. Its runs are calls in this process."""

import re
from collections import Counter
from contextlib import suppress

from tests.support.sweeps import SLURM

from rollcall.cluster import feeding
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.store import Store


class Killed(BaseException):
    pass


class LimitedSite:
    def __init__(self, site, monkeypatch):
        self.site, self._monkeypatch = site, monkeypatch

    def submit(self, limit, runner=SLURM, status=0, **settings):
        if limit:
            (self.site.slurm / "max-submit").write_text(str(limit))
        self.site.configure(runner, **settings)
        return self.site.rollcall("submit", status=status)

    def rows(self, prefix, state="PENDING"):
        return [row for row in self.site.queue() if row.startswith(prefix) and f"|{state}|" in row]

    def change(self, row, state):
        changed = re.sub(r"\|[A-Z]+\|", f"|{state}|", row)
        self.site.project.write(
            self.site.slurm / "queue", (self.site.slurm / "queue").read_text().replace(row, changed)
        )
        return changed

    def feed(self, row=None):
        """Runs the pending feeder, as Slurm would."""
        (row,) = [row] if row else self.rows("feed-")
        name, _, slurm_id = row.split("|")[:3]
        row, requeues = self.change(row, "RUNNING"), len(self.site.calls("scontrol requeue"))
        with self._monkeypatch.context() as patch, suppress(Killed, SystemExit):
            patch.setenv("SLURM_JOB_ID", slurm_id)
            feeding.run_feeder_job(str(self.site.project.runs / ".state/batches" / name.rpartition("-")[2]))
        self.change(row, "PENDING" if len(self.site.calls("scontrol requeue")) > requeues else "COMPLETED")
        return self.site.output()

    def drain(self, ending="TIMEOUT"):
        """Ends all jobs without a word, again and again. Returns how often each was queued."""
        for _ in range(20):
            for row in self.rows("tiny-"):
                self.change(row, ending)
            if not self.rows("feed-"):
                return Counter(self.site.queued_job_ids())
            self.feed()
        raise AssertionError("the feeder never ends")

    def states(self):
        ledger = Ledger(Store(self.site.project.runs))
        return Counter(state.state for state in job_states(ledger, list(ledger.jobs.values())))
