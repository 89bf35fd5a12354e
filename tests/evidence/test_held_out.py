"""Whether one arm learns better than another: over seeds, by one reward, and without the samples that failed."""

import csv
import dataclasses
import io
import json

import numpy as np
import pytest
from scipy import stats
from tests.support.runs import PROVENANCE, evaluation, requests, step_rows, write_run

from rollcall.evidence.gates.judge import judge_gate
from rollcall.evidence.report import page
from rollcall.evidence.run import Run

PAIRED = {"kind": "paired", "baseline": {"lr": 1}, "candidate": {"lr": 2}}
SIZES = {"prompts-per-step": 5, "samples-per-prompt": 2}


def higher(metric):
    return PAIRED | {"kind": "metrics", "min-steps": 6, "require": [{"metric": metric, "is": "higher"}]}


def arm(root, lr, evaluations, settings=None, edit=lambda rows: None, before=None, **spec):
    """A run for each seed. An evaluation is its rows, or how many of 200 problems are right."""
    folders = []
    for seed, rows in enumerate(evaluations):
        rows = evaluation(range(rows)) if isinstance(rows, int) else rows
        steps = [{"step": step, "rollout/reward_mean": lr + seed / 100 * lr} for step in range(6)]
        counted = [row["reward"] for row in rows if row["reward"] is not None]
        steps[-1] |= {"eval/reward_mean": sum(counted) / len(counted)}
        steps[-1] |= {"eval/failures": sum("failure" in row for row in rows)}
        edit(steps)
        files = {"samples/eval-000006.jsonl": rows} | ({"samples/eval-000000.jsonl": before} if before else {})
        own = {"lr": lr, "seed": seed, "reward": "math"} | SIZES | (settings or {})
        folders.append(write_run(root / f"{lr}-{seed}", own, steps, files, **spec))
    return folders


def conditions(report):
    return {each.name: each for each in report.comparisons[0].conditions}


@pytest.mark.parametrize("gate", [PAIRED, higher("eval/reward_mean")], ids=["paired", "metrics"])
@pytest.mark.parametrize(
    ("right", "verdict"),
    [
        ([98, 98, 120], "inconclusive"),
        ([120, 122, 124], "pass"),
        ([80, 78, 76], "fail"),
        ([101, 101, 101], "inconclusive"),
        ([180, 180], "inconclusive"),
        ([20], "inconclusive"),
    ],
)
def test_a_gain_must_hold_over_three_seeds_and_over_problems(tmp_path, gate, right, verdict):
    report = judge_gate(gate, arm(tmp_path, 1, [100] * len(right)) + arm(tmp_path, 2, right))
    assert (report.verdict, "it takes 3 seeds" in report.reason) == (verdict, len(right) < 3)


def test_the_p_over_seeds_is_students_and_candidates_share_the_risk(tmp_path):
    folders = arm(tmp_path, 1, [100, 104, 98]) + arm(tmp_path, 2, [120, 135, 125])
    p = stats.ttest_rel([120, 135, 125], [100, 104, 98]).pvalue
    assert conditions(judge_gate(PAIRED, folders))["accuracy"].values["p_corrected"] == pytest.approx(p)
    folders += arm(tmp_path, 3, [100] * 3)
    report = judge_gate(PAIRED | {"candidate": {"lr": [2, 3]}}, folders)
    assert conditions(report)["accuracy"].values["p_corrected"] == pytest.approx(2 * p)


@pytest.mark.parametrize("gate", [PAIRED, higher("eval/reward_mean")], ids=["paired", "metrics"])
def test_copies_of_a_problem_count_once(tmp_path, gate):
    def with_copies(right):
        rows = evaluation(right, problems=40)
        return [rows + [rows[0] | {"prompt_index": 40 + n} for n in range(160)]] * 3

    report = judge_gate(gate, arm(tmp_path, 1, with_copies(range(1, 21))) + arm(tmp_path, 2, with_copies(range(21))))
    assert report.verdict == "inconclusive"
    assert any("0.5 → 0.525" in each.figures.replace("0.500", "0.5") for each in conditions(report).values())


def test_problems_pair_across_system_prompts_and_differ_by_their_own(tmp_path):
    def prompted(right, text):
        rows = evaluation(range(right))
        own = [{"role": "system", "content": row["messages"][0]["content"]} for row in rows[:50]]
        systems = own + [{"role": "system", "content": text}] * 150
        asked = [[{"role": "user", "content": "Go"}]] * 50 + [row["messages"] for row in rows[50:]]
        return [row | {"messages": [a, *b]} for row, a, b in zip(rows, systems, asked, strict=True)]

    folders = []
    for lr, text in ((1, "Be brief."), (2, "Think.")):
        folders += arm(tmp_path, lr, [prompted(60 * lr, text)] * 3, {"data": {"system-prompt": text}})
    gate = PAIRED | {"candidate": {"lr": 2, "data": {"system-prompt": "Think."}}}
    report = judge_gate(gate, folders)
    assert (report.verdict, conditions(report)["outcomes"].values["problems"]) == ("pass", 200)


@pytest.mark.parametrize("gate", [PAIRED, higher("eval/reward_mean")], ids=["paired", "metrics"])
@pytest.mark.parametrize("written", [None, 0.0], ids=["today", "release"])
@pytest.mark.parametrize("reward", [-1.0, 1.0])
def test_an_arm_neither_wins_nor_loses_by_failing(tmp_path, gate, written, reward):
    def scored(failed):
        return [evaluation(range(200), failed=failed, reward=reward, failed_reward=written)] * 3

    failing = arm(tmp_path, 2, scored(range(100)))
    report = judge_gate(gate, arm(tmp_path, 1, scored(())) + failing)
    assert report.verdict == "inconclusive"
    assert report.reason.startswith("failed samples: held-out 0 → 300; the most in candidate 2-2: 100 of 200")
    assert Run(failing[0]).column("eval/reward_mean")[-1] == reward


@pytest.mark.parametrize(("right", "verdict"), [(140, "pass"), (108, "inconclusive")])
def test_a_few_failed_samples_are_shown_and_a_gain_must_hold_whatever_they_hide(tmp_path, right, verdict):
    candidate = [evaluation(range(right), failed=range(8))] * 3
    report = judge_gate(PAIRED, arm(tmp_path, 1, [100] * 3) + arm(tmp_path, 2, candidate))
    found = conditions(report)
    assert (report.verdict, found["accuracy"].values["finding"]) == (verdict, "significantly better")
    assert found["accuracy"].values["candidate"] == pytest.approx((right - 8) / 192)
    assert found["failed samples"].values["held_out"] == {"baseline": 0, "candidate": 24}


@pytest.mark.parametrize("gate", [PAIRED, higher("rollout/reward_mean")], ids=["paired", "metrics"])
def test_an_outage_in_the_baselines_training_is_no_win(tmp_path, gate):
    baseline = arm(tmp_path, 1, [100] * 3, edit=lambda steps: steps[2].update({"rollout/environment_failures": 4}))
    report = judge_gate(gate, baseline + arm(tmp_path, 2, [150] * 3))
    assert (report.verdict, "4 of 60 training samples" in report.reason) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("row", "settings", "mean"),
    [
        ({"reward": 0.0, "failure": "no"}, {}, -1.0),
        ({"reward": 0.0, "failure": "no"}, {"resample-tied": 1}, None),
        ({"reward": None, "failure": "no"}, {}, -0.6),
        ({"reward": -0.6, "prompt": "the failure was in a draw that was dropped"}, {"resample-tied": 1}, -0.6),
    ],
)
def test_the_releases_training_means_lose_their_failed_samples(tmp_path, row, settings, mean):
    steps = [{"step": 0, "rollout/reward_mean": -0.6, "rollout/reward_failures": 4}]
    folder = write_run(tmp_path / "run", SIZES | settings, steps, {"samples/step-000000.jsonl": [row]})
    assert Run(folder).column("rollout/reward_mean").tolist() == [mean]


@pytest.mark.parametrize(
    ("gate", "common", "hashes", "words"),
    [
        (PAIRED, None, "aa", "held-out scores are of different rewards, math against mine:kind"),
        (higher("eval/reward_mean"), None, "aa", "math against mine:kind. Give both arms one `eval.reward`."),
        (higher("rollout/reward_mean"), "math", "aa", "training scores are of different rewards"),
        (PAIRED, "mine:judge", "ab", "two versions of mine:judge"),
        (PAIRED, "math", "aa", "significantly better"),
    ],
)
def test_only_scores_of_one_reward_are_compared(tmp_path, gate, common, hashes, words):
    folders = []
    for lr, reward, scorer in zip((1, 2), ("math", "mine:kind"), hashes, strict=True):
        settings = {"reward": reward} | ({"eval": {"reward": common}} if common else {})
        provenance = PROVENANCE | {"reward": reward, "eval_reward": scorer}
        folders += arm(tmp_path, lr, [80 * lr] * 3, settings, provenance=provenance)
    report = judge_gate(gate | {"candidate": {"lr": 2, "reward": "mine:kind"}}, folders)
    assert words in report.reason
    assert report.verdict == ("pass" if words == "significantly better" else "inconclusive")


def test_a_replay_counts_copies_once_and_cannot_pass_on_what_many_failures_left(tmp_path):
    def judged(name, edit):
        folders = []
        for lr in (1, 2):
            records = requests(np.random.default_rng(0), prompts=25, repeats=1)
            files = {"requests.jsonl": [dataclasses.replace(each, **edit(lr, n)) for n, each in enumerate(records)]}
            folders.append(write_run(tmp_path / name / str(lr), {"lr": lr}, files=files, scenario="replay"))
        return judge_gate(PAIRED, folders)

    assert judged("distinct", lambda lr, n: {"score": lr - 1.0}).verdict == "pass"
    assert judged("copies", lambda lr, n: {"score": lr - 1.0, "input_sha256": str(n % 2)}).verdict == "inconclusive"
    report = judged("failing", lambda lr, n: {"score": lr - 1.0} if n > 4 else {"error": "too long"})
    assert (report.verdict, report.reason) == ("inconclusive", "requests: 5 → 5 of 25 failed")


@pytest.fixture
def reported(project, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "draw_charts", lambda content: [])  # they would take a second each time

    def run():
        outcome = project.run("report", str(tmp_path / "made"), "-o", str(tmp_path / "report"))
        assert outcome.status == 0, outcome.err
        return {"out": outcome.out} | {path.name: path.read_text() for path in (tmp_path / "report").iterdir()}

    return run


def test_the_held_out_line_covers_all_seeds_and_corrects_for_every_arm(reported, tmp_path):
    before = evaluation(range(100))
    arm(tmp_path / "made", 20, [140, 98, 98], before=before)
    arm(tmp_path / "made", 19, [140, 141, 142], before=before)
    for lr in range(10):
        arm(tmp_path / "made", lr, [120], before=before)
    lucky, sound, single, *rest = json.loads((files := reported())["report.json"])["learning"]
    assert (lucky["jobs"], lucky["change"]["finding"]) == (["20-0", "20-1", "20-2"], "no significant difference")
    assert sound["change"]["finding"] == "significantly better"
    assert sound["change"]["p_corrected"] == pytest.approx(12 * stats.ttest_1samp([40, 41, 42], 0).pvalue)
    assert (single["jobs"], len(rest)) == (["9-0"], 7)
    assert "lr=20: 3 seeds, 200 held-out prompts, before and after 6 steps: accuracy 0.500 → 0.560" in files["out"]
    assert "significantly better in this run, which another seed may not repeat" in files["out"]


def test_every_form_of_the_report_counts_what_has_no_score(reported, tmp_path):
    def edit(steps):
        steps[1] |= {"rollout/reward_failures": 3, "rollout/environment_failures": 4}
        steps[-1] |= {"eval/truncated_share": 0.375}

    summary = {"dropped_prompts": 41, "eval_trained_problems": 17}
    last = evaluation(range(200), failed=range(23))
    arm(tmp_path / "made", 1, [last], edit=edit, before=evaluation(range(50)), summary=summary)
    files = reported()
    counts = {"failed_samples": 7, "eval_failed_samples": 23, "eval_truncated_share": 0.375} | summary
    (job,), (row,) = json.loads(files["report.json"])["jobs"], csv.DictReader(io.StringIO(files["jobs.csv"]))
    assert {name: job[name] for name in counts} == {name: float(row[name]) for name in counts} == counts
    assert "| 37.5% | 7 | 23 | 41 | 17 |" in files["report.md"]
    assert all(f'data-value="{count}"' in files["report.html"] for count in counts.values())
    assert "1 job dropped 41 training prompts" in files["out"]
    assert "7 samples of 1 job failed in training" in files["out"]
    assert "inconclusive, since over 5% of an evaluation's samples failed; 23 failed samples" in files["out"]


def test_a_damaged_job_spoils_only_its_own_row_comparison_and_seed(reported, tmp_path):
    gate = PAIRED | {"candidate": {"lr": [2, 3]}}
    for lr in (1, 2, 3):
        spec = {"provenance": PROVENANCE | {"gate": gate}, "before": evaluation(range(50))}
        *_, last = arm(tmp_path / "made", lr, [100, 100, 100] if lr == 1 else [140, 142, 144], **spec)
    (whole,) = json.loads(reported()["report.json"])["gates"]
    assert whole["verdict"] == "pass"
    for name in ("metrics.jsonl", "result.json", "samples/eval-000006.jsonl"):
        content = (last / name).read_text()
        (last / name).write_text(content[: len(content) // 2])
        found = json.loads((files := reported())["report.json"])
        sound, spoilt = found["gates"][0]["comparisons"]
        assert (sound, spoilt["verdict"]) == (whole["comparisons"][0], "inconclusive")
        assert f"3-2/{name}" in spoilt["conditions"][0]["figures"]
        assert [job["id"] for job in found["jobs"] if name in job["note"]] == ["3-2"]
        assert "lr=3: 2 of 3 seeds" in files["out"]
        (last / name).write_text(content)


def test_outdated_results_are_shown_as_such_and_pass_no_gate(project, reported, tmp_path):
    of_the_release = PROVENANCE | {"gate": PAIRED, "submitted_with": ["rollcall", "submit"]}
    folders = [
        arm(tmp_path / "made", lr, [70 * lr] * 3, before=evaluation(()), provenance=of_the_release) for lr in (1, 2)
    ]
    found = json.loads(reported()["report.json"])
    reason = "the built-in rewards misjudged some replies (since corrected)"
    assert {(job["state"], job["note"]) for job in found["jobs"]} == {("outdated", reason)}
    assert [job["eval_reward"] for job in found["jobs"]] == [0.35] * 3 + [0.7] * 3
    assert [each["change"]["finding"] for each in found["learning"]] == ["inconclusive"] * 2
    assert (found["gates"][0]["verdict"], reason in found["gates"][0]["reason"]) == ("inconclusive", True)
    for arms in (folders, folders[::-1]):
        outcome = project.run("compare", *(",".join(map(str, runs)) for runs in arms))
        assert outcome.out.splitlines()[-1].startswith("INCONCLUSIVE: current runs: baseline")

    for lr in (1, 2):
        for folder in arm(tmp_path, lr, [70 * lr] * 3, provenance=PROVENANCE | {"gate": PAIRED}):
            folder.rename(tmp_path / "made" / f"anew-{folder.name}")
    assert json.loads(reported()["report.json"])["gates"][0]["verdict"] == "pass"


def test_no_file_of_a_report_holds_a_secret_or_is_more_readable_than_its_runs(project, reported, tmp_path, monkeypatch):
    secrets = {"JUDGE_API_KEY": 'k3y<&>"|secret`value', "JUDGE_LOGIN": "sesame-sesame-sesame"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    told = "401 for " + " and ".join(secrets.values())
    row = {"step": 5, "messages": [{"content": told}], "answer": told, "completion": "x" * 985 + told * 40, "reward": 1}
    spec = {"provenance": PROVENANCE | {"gate": PAIRED, "runner": {"env": ["JUDGE_LOGIN"]}}, "error": told}
    for lr in (1, 2):
        settings, files = {"lr": lr, "note": told}, {"samples/step-000005.jsonl": [row]}
        last = write_run(tmp_path / f"made/{lr}", settings, step_rows(6), files, status="failed", **spec)
    files = reported()
    assert all("401 for ****" in files[name] for name in ("report.html", "report.md", "jobs.csv", "report.json", "out"))
    assert not [name for name, text in files.items() if "k3y" in text or "sesame" in text]
    assert "sesame" not in project.run("compare", str(last.with_name("1")), str(last)).out

    (tmp_path / "report").chmod(0o755)
    last.chmod(0o700)
    reported()
    assert (tmp_path / "report").stat().st_mode & 0o777 == 0o700


def arm_of_length(root, lr, right_by_step, peak_at_end=1):
    folders = []
    for seed in range(3):
        rows = [{"step": step, "perf/peak_vram_bytes": 1} for step in range(max(right_by_step))]
        rows[-1]["perf/peak_vram_bytes"] = peak_at_end
        for done, right in right_by_step.items():
            rows[done - 1]["eval/reward_mean"] = right / 200
        files = {f"samples/eval-{done:06}.jsonl": evaluation(range(right)) for done, right in right_by_step.items()}
        settings = {"lr": lr, "seed": seed, "reward": "math", "steps": len(rows)} | SIZES
        folders.append(write_run(root / f"{lr}-{seed}", settings, rows, files))
    return folders


UNEQUAL = {"baseline": {"lr": 1, "steps": 6}, "candidate": {"lr": 2, "steps": 10}, "warm-up": 2}


@pytest.mark.parametrize(
    ("last", "verdict", "says"),
    [
        ({}, "fail", "0.45 → 0.15"),
        ({"last": 4}, "pass", "0.45 → 0.75"),
        ({"last": 1}, "pass", "0.5 → 0.8"),
        ({"last": 5}, "inconclusive", "6 and 10, of 7 needed"),
    ],
)
def test_arms_of_unequal_length_are_paired_by_number_or_from_their_ends(tmp_path, last, verdict, says):
    runs = arm_of_length(tmp_path, 1, {2: 0, 4: 80, 6: 100}) + arm_of_length(
        tmp_path, 2, {4: 20, 6: 40, 8: 140, 10: 160}
    )
    report = judge_gate(higher("eval/reward_mean") | UNEQUAL | last, runs)
    assert report.verdict == verdict
    assert says in " ".join(each.figures for each in conditions(report).values())


def test_a_limit_holds_in_the_steps_that_the_baseline_lacks(tmp_path):
    runs = arm_of_length(tmp_path, 1, {6: 100}) + arm_of_length(tmp_path, 2, {10: 100}, peak_at_end=3)
    require = [{"metric": "perf/peak_vram_bytes", "is": "at-most", "limit": 2}]
    assert judge_gate(higher("") | UNEQUAL | {"require": require}, runs).verdict == "fail"
