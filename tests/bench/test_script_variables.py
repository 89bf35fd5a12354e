"""A benchmark script is told where Rollcall has put its model."""

import dataclasses

from tests.support.jobs import small_job

from rollcall_runner.bench.script_variables import variables


def test_a_script_finds_the_hub_cache_under_xdg_cache_home(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HOME", raising=False)
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = {"script": "serve.sh", "workspace": ["benchmarks"], "tp": 1, "isl": 8, "osl": 8, "conc": 1}
    spec = dataclasses.replace(small_job(tmp_path, "some/model"), scenario="fixed-seq-len", settings=settings)
    assert variables(spec)["HF_HUB_CACHE"] == str(tmp_path / "huggingface" / "hub")
