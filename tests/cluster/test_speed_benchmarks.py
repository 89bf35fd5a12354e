"""The launcher's benchmarks still run. Their times are not judged."""

import sys

import pytest
from benchmarks import status_speed, submit_speed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("benchmark", "last_row"), [(submit_speed, "submitit "), (status_speed, "finished, --json")])
def test_a_benchmark_reaches_its_last_row(monkeypatch, capsys, benchmark, last_row):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--jobs", "2", "--repeats", "1"])
    benchmark.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith(last_row)
