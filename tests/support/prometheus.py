"""A real Prometheus on loopback, run from the shipped config, and the shipped dashboard's queries."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

SHIPPED = Path(__file__).parents[2] / "deploy/monitoring"


def dashboard_queries():
    panels = json.loads((SHIPPED / "grafana-dashboard.json").read_text())["panels"]
    return [target["expr"].replace("$run", ".*") for panel in panels for target in panel["targets"]]


class Prometheus:
    def __init__(self, address, process):
        self._client, self._process = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False), process

    def get(self, route, **parameters):
        return self._client.get(route, params=parameters).raise_for_status().json()["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def targets(self):
        return [target["labels"] for target in self.get("targets")["activeTargets"]]

    def until(self, condition, patience_s=60):
        deadline = time.monotonic() + patience_s
        while True:
            assert self._process.poll() is None, "Prometheus has ended; see prometheus.log"
            assert time.monotonic() < deadline, "gave up waiting for Prometheus"
            try:
                if found := condition():
                    return found
            except httpx.HTTPError:  # it is still starting
                pass
            time.sleep(0.1)


@contextmanager
def prometheus(folder, runs):
    """Only the intervals and the runs folder differ from what is shipped."""
    shutil.copytree(SHIPPED, folder)
    config = folder / "prometheus.yml"
    config.write_text(config.read_text().replace("15s", "500ms").replace("../../runs", str(runs)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}", f"--web.listen-address={address}"]
    with (
        (folder / "prometheus.log").open("w") as log,
        subprocess.Popen(["prometheus", *options], stderr=log) as process,
    ):
        try:
            yield Prometheus(address, process)
        finally:
            process.kill()
