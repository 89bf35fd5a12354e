"""Starts the selected tests' jobs side by side, since most of a job's minutes go to starting."""

import importlib.util
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tests.gpu.cases import CASES, MODELS
from tests.support.models import tiny_model

AT_ONCE = int(os.environ.get("ROLLCALL_TEST_JOBS", len(CASES)))
LIMIT_S = float(os.environ.get("ROLLCALL_TEST_LIMIT_S", 540))  # for all of them together


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: tiny_model(root / name, kind, **shape) for name, (kind, shape) in MODELS.items()}


@pytest.fixture(scope="session")
def started(request, models, tmp_path_factory):
    from tests.gpu.jobs import Job

    tests = [item for item in request.session.items if "started" in item.fixturenames]
    wanted = {item.callspec.params["name"] for item in tests if not _lacked(item.callspec.params["name"])}
    jobs = {n: Job(case, tmp_path_factory.mktemp(n), models[case.model]) for n, case in CASES.items() if n in wanted}
    end = time.monotonic() + LIMIT_S
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {name: pool.submit(job.run, lambda: time.monotonic() > end) for name, job in jobs.items()}
        end = 0


@pytest.fixture
def ended(started, name):
    """Waits for the case's job. Its nodes must have these exit statuses, attempt by attempt: by default, 0."""
    if module := _lacked(name):
        pytest.skip(f"`{module}` is not installed")

    def wait(*statuses):
        job = started[name].result()
        if job.statuses != [[status] * job.case.nodes for status in statuses or [0]]:
            cause = f"{name}: exit {job.statuses} after {job.seconds:.0f} s (None: stopped at the limit of time)"
            pytest.fail(f"{cause}\n{job.log_ends()}", pytrace=False)
        return job

    return wait


def _lacked(name):
    module = CASES[name].needs
    is_elsewhere = module == "dynamo" and "ROLLCALL_DYNAMO_PYTHON" in os.environ
    return module if module and not (is_elsewhere or importlib.util.find_spec(module)) else None
