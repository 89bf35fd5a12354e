import base64
import csv
import io
import json
import math
import re

import numpy as np
import pytest
from markdown_it import MarkdownIt
from tests.support.chromium import CHROMIUM, browser_page
from tests.support.runs import KERNEL_GATE, PROVENANCE, kernel_pair, requests, step_rows, write_lines, write_run
from tests.support.sick_runs import ailing
from tests.support.sweeps import SweepProject

from rollcall.cli.main import main
from rollcall.evidence.report.jobs import Job, load
from rollcall.evidence.report.markdown import text
from rollcall.spec import JobResult
from rollcall.spec.serving import ServingSummary

HOSTILE = (
    '=1+1 </pre><script>document.title="x"</script><img src=//e.invalid/a> `a` \\| ![b](c) @me $\\frac{$ \0\ud800 终'
)


def sample(reward, completion):
    return {"step": 23, "messages": [{"content": HOSTILE}], "answer": 4, "completion": completion, "reward": reward}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of every kind of job that there is."""
    runs = tmp_path_factory.mktemp("runs")
    summary = {"peak_vram_estimate_bytes": 20 * 2**30}
    _, fused = kernel_pair(runs, provenance=PROVENANCE | {"gate": KERNEL_GATE}, summary=summary)
    write_lines(fused / "samples/step-000023.jsonl", [sample(0.5, "middling"), sample(1, HOSTILE), sample(0, "worst")])
    diverged = step_rows(9)
    diverged[8] |= {"train/loss": math.nan, "rollout/reward_mean": math.inf}
    write_run(runs / "failed", {"note": HOSTILE}, diverged, status="failed", name="other")
    JobResult("failed", f"{HOSTILE} HF_TOKEN=hf_{'a1' * 17}").write(runs / "failed/result.json")
    write_run(runs / "unfinished", {"note": "plain", "steps": 100}, step_rows(3), status=None, name="other")
    with (runs / "unfinished/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rollout/rew')
    (write_run(runs / "damaged", {}, name="third", key="else") / "metrics.jsonl").write_text('{"step": 0}\nnonsense\n')
    sick = [{"rollout/failed_share": 0} | row for row in ailing("no-updates", 20, first=9)]
    write_run(runs / "sick", {}, sick, name="fourth")
    for seed, router in enumerate(("direct", "hash")):
        files = {"requests.jsonl": requests(np.random.default_rng(seed), time_ratio=1 - seed / 4)}
        write_run(runs / router, {"router": router}, files=files, scenario="replay", name="routers")
    summary = {"output_tokens_per_s_per_gpu": 1543.0, "ttft_p50_s": 0.228, "tpot_p50_s": 0.038, "latency_p99_s": 2.7}
    for tp, conc in ((1, 4), (1, 16), (1, 64), (2, 4), (2, 16), (2, 64)):
        speed = 120 * tp**0.6 / (1 + conc / 24)
        files = {"serving.jsonl": [ServingSummary(conc, conc * speed, speed)]}
        spec = {"scenario": "fixed-seq-len", "name": "", "gpus": tp}
        write_run(runs / f"tp{tp}-{conc}", {"tp": tp, "conc": conc}, (), files, summary=summary, **spec)
    folder = tmp_path_factory.mktemp("report")
    assert main(["report", str(runs), "-o", str(folder)]) == 0
    return folder


@pytest.mark.slow
def test_the_json_has_the_verdict_and_every_job(report):
    found = json.loads((report / "report.json").read_text(), parse_constant=pytest.fail)
    jobs = {job["id"]: job for job in found["jobs"]}
    assert [gate["verdict"] for gate in found["gates"]] == ["pass"]
    assert len(jobs) == 14
    assert [jobs[name]["state"] for name in ("failed", "unfinished", "damaged")] == [
        "failed",
        "unfinished",
        "unreadable",
    ]
    assert "metrics.jsonl:2: this is not JSON" in jobs["damaged"]["note"]
    assert jobs["fused"]["step_s"] == pytest.approx(np.mean([row["perf/step_s"] for row in step_rows(24)[5:]]))
    assert jobs["tp2-4"]["serving"][0]["concurrency"] == 4
    assert jobs["hash"]["latency_p50_s"] == pytest.approx(0.75 * jobs["direct"]["latency_p50_s"], rel=0.1)


@pytest.mark.slow
def test_the_table_has_a_serving_jobs_throughput_and_latencies(report):
    (line,) = [line for line in (report / "report.md").read_text().splitlines() if line.startswith("| tp1-64 ")]
    assert "| 2.7 s | 228 ms | 38 ms | 1,543 |" in line


def test_jobs_that_were_submitted_apart_under_one_label_are_told_apart(tmp_path):
    jobs = [Job("", write_run(tmp_path / name, {"lr": lr}), label="first") for name, lr in (("a", 0.1), ("b", 0.2))]
    load(jobs)
    assert [job.label for job in jobs] == ["first lr=0.1", "first lr=0.2"]


@pytest.mark.slow
def test_a_report_is_a_bundle_that_names_its_runs_and_holds_no_secret(report):
    assert main(["verify", str(report)]) == 0
    runs = json.loads((report / "manifest.json").read_text())["runs"]
    assert runs["unfinished"] is None
    assert (runs["failed"]["return_code"], len(runs["failed"]["manifest_sha256"])) == (1, 64)
    assert not [path.name for path in report.iterdir() if "hf_a1" in path.read_text()]


@pytest.mark.slow
def test_text_stays_text_in_csv_and_markdown(report):
    rows = {row["id"]: row for row in csv.DictReader(io.StringIO((report / "jobs.csv").read_text()))}
    assert rows["failed"]["note"].startswith("'=1+1 ") and rows["failed"]["settings.note"].startswith("'=1+1 ")
    assert (rows["sick"]["symptoms"], rows["fused"]["symptoms"]) == ("no-updates from step 9", "")
    assert float(rows["fused"]["estimated_vram_bytes"]) == 20 * 2**30

    markdown = (report / "report.md").read_text()
    assert (
        markdown.index("✅ pass: kernel gate")
        < markdown.index("| no-updates from step 9 |")
        < markdown.index("### Jobs")
    )
    spans = [span for block in MarkdownIt().enable("table").parse(markdown) for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert sum(HOSTILE.partition(" \0")[0] in span.content for span in spans) >= 3


@pytest.mark.parametrize("value", ["@me", "#12", "www.e.invalid", "http://e.invalid", "_a_", "[+1](b)", "a@b.c", ":x:"])
def test_what_github_would_link_is_fenced(value):
    assert text(value) == f"` {value} `"


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_works_offline_in_a_browser(report, tmp_path):
    with browser_page(tmp_path) as page:
        page.open(report / "report.html")
        assert page.each("h2", "it.textContent.trim()")[0].startswith("pass Kernel gate")
        assert page.each("img", "it.naturalWidth > 0 && it.alt") == [
            *(
                "Reward",
                "Loss",
                "Log-prob gap between trainer and engine",
                "Gradient norm",
                *("Entropy in nats", "Learning rate", "Share of tokens that were clipped"),
                *("Largest ratio to the old weights", "Largest ratio of trainer to engine"),
                "Response length in tokens",
            ),
            *("Replies that were cut", "Prompts whose rewards all tied", "Samples that failed"),
            "Where a step's time goes",
            *("Log-prob device time", "Peak memory against the estimate", "Latency"),
            "Throughput per GPU against speed per user",
        ]
        assert page.each(".completion", "it.textContent.slice(0, 40)") == [HOSTILE[:40], "worst"]
        assert page.evaluate("[document.scripts.length, document.title.startsWith('Rollcall')]") == [1, True]

        (ground,) = page.each(".grounds li", "it.innerText")
        assert "both are clearly lower on the fixed samples" in ground
        assert page.each(".deciding th", "it.innerText") == ["log-prob time or peak VRAM"]
        assert (
            page.evaluate("getComputedStyle(document.querySelector('.deciding')).backgroundColor") != "rgba(0, 0, 0, 0)"
        )
        assert "They decide nothing" in page.each("article", "it.innerText")[0]
        assert page.each("#symptoms th, #jobs .symptom", "it.innerText") == ["no-updates from step 9"] * 2
        for width in (400, 1360):  # a wide table scrolls by itself, and the page does not
            page.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
            assert page.evaluate("document.documentElement.scrollWidth") <= width

        def shown():
            return page.each("#jobs tbody tr:not([hidden])", "it.cells[0].textContent")

        assert set(shown()[:3]) == {"damaged", "failed", "unfinished"} and shown()[3] == "sick"
        for first in ("unfinished", "failed"), ("fused", "native"):
            page.each("#jobs th button", "it.textContent === 'steps' && it.click()")
            assert tuple(shown()[:2]) == first
        page.evaluate("document.getElementById('filter').focus()")
        page.call("Input.insertText", text="router hash")
        assert shown() == ["hash"]

        asked = {each["request"]["url"].partition(":")[0] for each in page.seen("Network.requestWillBeSent")}
        assert asked <= {"file", "data"}
        assert page.seen("Log.entryAdded") + page.seen("Runtime.exceptionThrown") == []


@pytest.mark.slow
def test_many_long_runs_are_drawn_as_a_few_curves_and_a_band(project, tmp_path):
    for number in range(14):
        write_run(tmp_path / f"many/{number}", {"lr": number}, step_rows(450, seed=number))
    assert project.run("report", str(tmp_path / "many")).status == 0
    page = (project.root / "runs/reports/many/report.html").read_text()
    assert "the 10 of 14 arms" in page and "the range of the other 4 jobs" in page


@pytest.mark.slow
def test_a_chart_that_cannot_be_drawn_says_so(project, tmp_path):
    write_run(tmp_path / "run", {}, files={"serving.jsonl": [ServingSummary(1, 1e308, 1e308)]})
    assert project.run("report", str(tmp_path / "run")).status == 0
    assert "It cannot be drawn" in (project.root / "runs/reports/run/report.html").read_text()


@pytest.mark.slow
def test_a_charts_steps_count_from_1(project, tmp_path):
    write_run(tmp_path / "run", {}, [{"step": step, "rollout/reward_mean": 0.1 * step} for step in range(3)])
    assert project.run("report", str(tmp_path / "run")).status == 0
    (svg,) = re.findall('base64,([^"]+)', (project.root / "runs/reports/run/report.html").read_text())
    assert re.findall(r">(\d+)</text>", base64.b64decode(svg).decode()) == ["1", "2", "3"]


@pytest.mark.slow
def test_each_part_of_the_reward_has_a_chart(project, tmp_path):
    rows = [row | {"reward/format": 0.5} for row in step_rows(3)]
    rows[1]['reward/<b>"é'] = 1.0
    write_run(tmp_path / "run", {"steps": 3}, rows)
    assert project.run("report", str(tmp_path / "run")).status == 0
    page = (project.root / "runs/reports/run/report.html").read_text()
    assert "Reward part: format" in page and "Reward part: &lt;b&gt;&#34;é" in page and "part: <b>" not in page


def test_a_report_never_overwrites_what_is_not_a_report(project, tmp_path):
    native, fused = kernel_pair(tmp_path)
    outcome = project.run("report", str(native), "-o", str(fused))
    assert outcome.status == 1
    assert "which is no part of a report" in outcome.err
    assert "is no run folder, and holds none" in project.run("report", str(project.root / "configs")).err


@pytest.mark.slow
def test_a_sweeps_report_shows_jobs_that_wait_and_follows_an_edited_gate(tmp_path):
    def gate(limit):
        require = [{"metric": "rollout/reward_mean", "is": "at-least", "limit": limit}]
        arms = {"baseline": {"seed": 0}, "candidate": {"seed": 1}}
        return {"kind": "metrics", "min-steps": 1, "warm-up": 0, "require": require} | arms

    def reported():
        found = json.loads(project.rollcall("report", "--json"))
        return [each["verdict"] for each in found["gates"]], [job["state"] for job in found["jobs"]]

    project = SweepProject(tmp_path / "project").configure(jobs=2, script=["hold=1"], gate=gate(0.9))
    try:
        project.rollcall("submit")
        project.await_steps(1)
        assert reported() == (["inconclusive"], ["running", "pending"])
        project.finish()
    finally:
        project.clean_up()
    assert "FAIL: rollout/reward_mean at least 0.9" in project.rollcall("compare", "seed=0", "seed=1", status=1)
    project.configure(jobs=2, script=["hold=1"], gate=gate(0.1))
    assert reported() == (["pass"], ["succeeded"] * 2)
