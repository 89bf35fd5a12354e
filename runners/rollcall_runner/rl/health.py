"""Watches a job's steps for symptoms, records them, and says when `stop-on` ends the job."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from rollcall.fit.symptoms import STOP_SIGN, SYMPTOMS, SYMPTOMS_FILE, SYMPTOMS_VERSION, Episode, Row, Watch
from rollcall.spec import JobSpec, RunFolder, write_json
from rollcall.spec.claims import claimed

log = logging.getLogger(__name__)


class Health:
    def __init__(self, spec: JobSpec, folder: RunFolder, rows: Iterable[Row]) -> None:
        """Replays the `rows` of earlier steps, so that a resumed job finds the symptoms an unbroken one would."""
        self._settings, self._folder, self._watch = spec.rl, folder, Watch(spec, rows)
        self.episodes = self._watch.episodes
        self._write()

    def add(self, row: Row) -> None:
        self._watch.add(row)
        before, self.episodes = self.episodes, self._watch.episodes
        known = {(each.symptom, each.first_step) for each in before}
        for each in self.episodes:
            if (each.symptom, each.first_step) not in known:
                log.warning("%s", _in_full(each))
        if self.episodes != before:
            self._write()

    def reason_to_stop(self, steps_done: int) -> str | None:
        """Says why `stop-on` ends the job after this step, or returns None.

        Only a symptom of this very step counts, so a retry goes on once the cause is gone. The last step never stops a
        job.
        """
        for each in self.episodes if steps_done < self._settings.steps else ():
            if each.symptom in self._settings.stop_on and each.last_step == steps_done:
                return f"{STOP_SIGN} after step {steps_done}, for {_in_full(each)}"
        return None

    def _write(self) -> None:
        record = {"version": SYMPTOMS_VERSION, "episodes": [*map(vars, self.episodes)]}
        with claimed(self._folder):
            write_json(self._folder.root / SYMPTOMS_FILE, record)


def _in_full(episode: Episode) -> str:
    return f"{episode.text}: {episode.figures}. {SYMPTOMS[episode.symptom].advice}"
