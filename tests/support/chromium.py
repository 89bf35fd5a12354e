"""Headless Chromium, driven over its DevTools pipe."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_OPTIONS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--remote-debugging-pipe"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it does not start as root otherwise
)


class Page:
    def __init__(self, process):
        self._process, self._session, self._count, self._unread, self.events = process, {}, 0, b"", []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")
        self.call("Network.emulateNetworkConditions", offline=True, latency=0, downloadThroughput=0, uploadThroughput=0)

    def call(self, method, **parameters):
        self._count += 1
        message = {"id": self._count, "method": method, "params": parameters} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._read()).get("id") != self._count:
            pass
        assert "result" in answer, answer
        return answer["result"]

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._read()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(it => {expression})")

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def _read(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read(2**20)
            assert more, "Chromium has ended"
            self._unread += more
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]


@contextmanager
def browser_page(profile):
    # Chromium wants its pipe on descriptors 3 and 4.
    command = [
        "sh",
        "-c",
        'exec "$@" 3<&0 4>&1 >/dev/null 2>&1',
        "sh",
        CHROMIUM,
        *_OPTIONS,
        f"--user-data-dir={profile}",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Page(process)
        finally:
            process.terminate()
