import json
import re
import shutil
import socketserver
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import httpx
import pytest
from tests.support.prometheus import SHIPPED, dashboard_queries, prometheus
from tests.support.runs import step_rows, write_run
from tests.support.sick_runs import ailing

from rollcall.fit.symptoms import Watch
from rollcall.spec import JobSpec, RunFolder
from rollcall_runner.telemetry.monitor import Monitor

needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's prometheus")
ENGINE_METRICS = ("generation_tokens_total", "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


class Engine(BaseHTTPRequestHandler):
    """Stands in for vLLM, whose own names tests/e2e/test_training_vllm.py checks."""

    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write("".join(f'vllm:{name}{{engine="0"}} 3\n' for name in ENGINE_METRICS).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine(tmp_path_factory):
    with socketserver.UnixStreamServer(str(tmp_path_factory.mktemp("s") / "vllm.sock"), Engine) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def job(tmp_path, **monitoring):
    folder = RunFolder(write_run(tmp_path / "runs/job1", {}, status=None, monitoring=monitoring))
    folder.logs.mkdir()
    return JobSpec.read(folder.spec), folder


def metrics_of(row):
    return {name: value for name, value in row.items() if name not in ("step", "version")}


def scraped(folder, name, path="/metrics"):
    (target,) = json.loads((folder.targets / f"job1.{name}.json").read_text())
    return httpx.get(f"http://{target['targets'][0]}{path}", trust_env=False).text


@pytest.mark.slow
@needs_prometheus
def test_promtool_accepts_the_config_and_the_alerts_fire_when_they_should():
    subprocess.run(["promtool", "check", "config", SHIPPED / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)


@pytest.mark.slow
@needs_prometheus
def test_a_real_prometheus_finds_a_job_answers_every_panel_and_loses_the_job_again(tmp_path, engine):
    spec, folder = job(tmp_path, listen="loopback")
    with ExitStack() as running:
        monitor = Monitor(spec, folder, True, running)
        monitor.show_engine(Path(engine.server_address), 0)
        mishaps = {"train/rl_kernel_fallback_count": 1, "rollout/failed_share": 0.1}
        monitor.record(0, metrics_of(step_rows(1)[0]) | mishaps)
        monitor.show_symptoms(Watch(spec, ailing("no-updates", 30, first=9)).episodes)
        subprocess.run(["promtool", "check", "metrics"], input=scraped(folder, "trainer-0"), text=True, check=True)
        with prometheus(tmp_path / "prometheus", tmp_path / "runs") as server:
            for query in dashboard_queries():
                server.until(lambda query=query: server.query(query))
            assert {(each["run"], each["role"]) for each in server.targets()} == {
                ("job1", "trainer"),
                ("job1", "engine"),
            }
            server.until(lambda: len(server.query('ALERTS{alertstate="firing"}')) == 2)
            alerts = {each["labels"]["alertname"]: each["annotations"] for each in server.get("alerts")["alerts"]}
            assert set(alerts) == {"RollcallKernelFallback", "RollcallNoUpdates"}
            assert alerts["RollcallNoUpdates"]["summary"] == "job1: no-updates from step 9"
            for name in set(re.findall(r"rollcall_\w+", (SHIPPED / "alerts.yml").read_text())):
                assert server.query(name), name
            running.close()
            server.until(lambda: not server.targets())


def test_only_the_engines_metrics_get_out_and_a_dead_engine_shows(tmp_path, engine):
    spec, folder = job(tmp_path, listen="loopback")
    with ExitStack() as running:
        Monitor(spec, folder, False, running).show_engine(Path(engine.server_address), 1)
        assert [path.name for path in folder.targets.iterdir()] == ["job1.engine-1.json"]
        assert "rollcall_engine_up 1.0" in scraped(folder, "engine-1", "/sleep?level=2")
        assert set(engine.asked) == {"/metrics"}
        Path(engine.server_address).unlink()
        assert "rollcall_engine_up 0.0" in scraped(folder, "engine-1")
    assert not list(folder.targets.iterdir())


def test_without_a_port_the_last_values_are_still_kept(tmp_path):
    spec, folder = job(tmp_path, listen="none")
    with ExitStack() as running:
        Monitor(spec, folder, True, running).record(6, {"rollout/reward_mean": 0.25})
        assert not folder.targets.exists()
    snapshot = (folder.logs / "prometheus-trainer-0.txt").read_text()
    assert "rollcall_rollout_reward_mean 0.25" in snapshot and "rollcall_steps_done 7.0" in snapshot


def test_a_target_that_cannot_be_written_does_not_stop_the_job(tmp_path, caplog):
    spec, folder = job(tmp_path, listen="loopback")
    folder.targets.write_text("a file in the folder's place")
    with ExitStack() as running:
        Monitor(spec, folder, True, running).record(0, {"train/loss": 1.0})
    assert "the job goes on without them" in caplog.text
