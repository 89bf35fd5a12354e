"""Serving scenarios in a test's project, and their jobs run in this process."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

from tests.support.project import ENTRY, MASTER

from rollcall.checks.submission import plan_jobs
from rollcall.fit.exposure import tcp_servers
from rollcall.spec import JobResult, RunFolder
from rollcall.sweep.select import Selection
from rollcall_runner import preflight
from rollcall_runner.runtime.private_network import private_network
from rollcall_runner.telemetry.manifest import write_manifest


def write_scenario(project, kind, scenario, runner="cpu", framework="vllm", model="org/tiny"):
    """The scenario is on line 11."""
    head = ENTRY.partition("    rl:")[0].replace("runner: node", f"runner: {runner}").replace("org/tiny", model)
    project.write(
        MASTER, head.replace("framework: vllm", f"framework: {framework}") + f"    {kind}:\n    - {scenario}\n"
    )


def specs(project):
    planned = plan_jobs(project.root, Selection())
    assert planned.jobs, planned.findings
    return [job.spec for job in planned.jobs]


def refusals(project):
    return [problem for spec in specs(project) for problem in preflight.problems(spec)]


def run_here(spec):
    from rollcall_runner.bench.job import run_benchmark

    folder = RunFolder(Path(spec.project_dir, "runs", spec.id))
    folder.logs.mkdir(parents=True, exist_ok=True)
    spec.write(folder.spec)
    network = private_network(servers) if (servers := tcp_servers(spec)) else nullcontext()
    with network, tempfile.TemporaryDirectory() as private:
        summary = run_benchmark(spec, folder, Path(private))
    JobResult("succeeded", summary=summary).write(folder.result)
    write_manifest(spec, folder)
    return folder, summary
