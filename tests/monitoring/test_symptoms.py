import dataclasses
import json
import math
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from tests.support.jobs import SCHEMA
from tests.support.prometheus import SHIPPED
from tests.support.runs import step_rows, write_run
from tests.support.sick_runs import AILMENTS, HEALTHY, ONSET, SICK, ailing, noticed, simulated

from rollcall.cluster.state.failures import classify
from rollcall.evidence.symptoms import in_words, symptoms_in
from rollcall.fit.symptoms import SYMPTOMS, SYMPTOMS_FILE, Watch
from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.lineage import Link
from rollcall_runner.rl.step_log import StepLog
from rollcall_runner.runtime.failures import DeferredFailures
from rollcall_runner.telemetry.monitor import Monitor


def named(rows, link=None, **settings):
    provenance = {"lineage": [dataclasses.asdict(link)]} if link else {}
    spec = JobSpec("job", "key", "rl", "model", "bf16", "vllm", 1, 1, settings, provenance=provenance)
    return in_words(Watch(spec, rows).episodes)


@pytest.mark.parametrize("symptom", SYMPTOMS)
def test_each_symptom_has_its_first_step_and_ends_when_the_run_recovers(symptom):
    assert named(ailing(symptom, 30, first=9)) == f"{symptom} from step 9"
    assert named(ailing(symptom, 40, first=9, last=30)) == f"{symptom} in steps 9-30"
    assert named(ailing(symptom, 30, first=9, last=10)) == ""


@pytest.mark.slow
def test_healthy_noisy_runs_seldom_raise_an_alarm_and_sick_ones_soon_do():
    rng = np.random.default_rng(0)
    runs = [simulated(rng, 200, **options) for options in HEALTHY.values() for _ in range(10)]
    assert sum(bool(Watch(*run).episodes) for run in runs) <= 1
    for title, (symptom, options) in SICK.items():
        onset = options.get("onset", ONSET)
        found = [noticed(*simulated(rng, onset + 25, **options), symptom) for _ in range(10)]
        assert sum(bool(each and each[0] >= onset and abs(each[1] - onset) <= 3) for each in found) >= 8, title


def test_a_relapse_keeps_the_first_episode_and_the_latest():
    rows = [row | {"train/grad_norm": float(row["step"] % 100 < 80)} for row in step_rows(300)]
    assert named(rows) == "no-updates in steps 81-100, no-updates from step 281"


def test_a_kl_term_does_not_hide_that_the_reward_gives_no_gradient():
    rows = [row | {"rollout/tied_groups": 8} for row in step_rows(12)]
    assert (named(rows), named(rows, **{"kl-coef": 0.1})) == ("", "no-updates from step 1")


def test_older_samples_may_have_a_wider_gap():
    rows = ailing("logprob-gap-growing", 30, first=9)
    assert named([row | {"rollout/staleness": int(row["step"] >= 8)} for row in rows]) == ""


def test_a_parents_sickness_is_not_its_childs_but_its_level_counts_while_the_reward_is_the_same():
    rows = ailing("reward-collapsed", 30, first=9)
    assert named(rows, Link("extended", "p", 20)) == "reward-collapsed from step 9"
    assert named(rows, Link("branched", "p", 8, ["lr 1 → 2"], ["lr"])) == "reward-collapsed from step 9"
    assert named(rows, Link("continued", "p", 8, ["mine.py changed"])) == ""
    assert named(ailing("no-updates", 30, first=9, last=20), Link("continued", "p", 20, ["mine.py changed"])) == ""


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e308, None, "text"])
def test_a_value_that_is_no_usable_number_tells_nothing(value):
    rows = ailing("reward-collapsed", 30, first=9)
    rows[4] = dict.fromkeys(rows[4], value) | {"step": 4}
    assert named(rows) == "reward-collapsed from step 9"


def test_the_setting_and_the_alerts_have_the_definitions_names_and_advice():
    assert SCHEMA["properties"]["stop-on"]["items"]["enum"] == [*SYMPTOMS] == [*AILMENTS]
    rules = {rule["alert"]: rule for rule in yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]}
    for name, symptom in SYMPTOMS.items():
        rule = rules[f"Rollcall{name.title().replace('-', '')}"]
        assert rule["expr"] == f'rollcall_symptom_first_step{{symptom="{name}"}} > 0'
        assert rule["annotations"]["summary"] == f"{{{{ $labels.run }}}}: {name} from step {{{{ $value }}}}"
        assert rule["annotations"]["description"] == symptom.advice


@pytest.mark.parametrize("record", [None, "", "[]", '{"version": 1, "episodes": [{"symptom": 1}]}'])
def test_a_run_without_a_sound_record_is_judged_from_its_metrics(tmp_path, record):
    write_run(tmp_path, {}, ailing("no-updates", 30, first=9))
    if record is not None:
        (tmp_path / SYMPTOMS_FILE).write_text(record)
    assert in_words(symptoms_in(tmp_path)) == "no-updates from step 9"


def attempt(folder, rows, first=0):
    """Logs steps as the loop does. Returns the failure that would make it save and stop, if there is one."""
    team = SimpleNamespace(is_first=True, failures=DeferredFailures())
    start = SimpleNamespace(path=folder.checkpoints, steps_done=first)
    with ExitStack() as cleanup, team.failures.held():
        monitor = Monitor(JobSpec.read(folder.spec), folder, True, cleanup)
        log = StepLog(team, folder, start, monitor, SimpleNamespace(write=lambda *_: None))
        for row in rows[first:]:
            log.write(row["step"], {name: value for name, value in row.items() if "/" in name}, [])
            if team.failures.first:
                break
    return team.failures.first


@pytest.mark.slow
def test_a_job_records_exports_and_stops_on_a_symptom_and_a_retry_goes_on_once_the_cause_is_gone(tmp_path):
    folder = RunFolder(write_run(tmp_path / "job", {"steps": 30, "stop-on": ["no-updates"]}, status=None))
    folder.logs.mkdir()
    sick = [row | AILMENTS["replies-cut"] for row in ailing("no-updates", 30, first=9)]
    message = attempt(folder, sick).message
    assert message.startswith("`stop-on` stopped the job after step 18, for no-updates from step 9: ")
    assert classify(message, "", "other").kind == "sick" and len(folder.read_metrics()) == 18
    recorded = json.loads((folder.root / SYMPTOMS_FILE).read_text())["episodes"]
    assert [(each["symptom"], each["first_step"]) for each in recorded] == [("replies-cut", 1), ("no-updates", 9)]
    assert 'first_step{symptom="no-updates"} 9.0' in (folder.logs / "prometheus-trainer-0.txt").read_text()

    assert "after step 19, for no-updates from step 9" in attempt(folder, sick, first=18).message
    assert attempt(folder, step_rows(30), first=19) is None
    assert in_words(symptoms_in(folder.root)) == "replies-cut in steps 1-19, no-updates in steps 9-19"
    assert 'first_step{symptom="no-updates"} 0.0' in (folder.logs / "prometheus-trainer-0.txt").read_text()
    assert attempt(folder, ailing("no-updates", 30, first=21)) is None  # it is noticed at the last step
