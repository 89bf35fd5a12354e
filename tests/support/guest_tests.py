"""A pytest plugin: tests marked `guest` run in the qemu guest, and are reported here as if they had run here.

One guest works through them while the other tests run here. With no other tests, two guests share them: that is faster
than one guest with two processors.
"""

import json
import sys

import pytest
from tests.support.guest import EXCHANGE, Guest, in_guest, why_no_guest
from tests.support.slurm import why_no_slurm

REPORTS = "reports.jsonl"
TIMEOUT_S = {"guest": 600, "long": 3600}


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take many minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "guest: starts Slurm or enroot, so it runs in the qemu guest")
    config.addinivalue_line("markers", "long(modules): takes many minutes; in the guest, `modules` are compiled")
    config.pluginmanager.register(Reporter(config) if in_guest() else Delegator())


def pytest_collection_modifyitems(config, items):
    for item in items if not config.getoption("long") else ():
        if item.get_closest_marker("long") and not item.get_closest_marker("guest"):
            item.add_marker(pytest.mark.skip(reason="`make test-serving` or `make test-gpu` runs it"))
    for item in filter(lambda item: item.get_closest_marker("guest"), items):
        item.add_marker(pytest.mark.timeout(timeout_s(item)))
        too_long = item.get_closest_marker("long") and not config.getoption("long")
        if reason := why_no_guest() or why_no_slurm() or (too_long and "`make test-cluster` runs it"):
            item.add_marker(pytest.mark.skip(reason=reason))
    items.sort(key=lambda item: bool(_is_delegated(item)))


def timeout_s(item):
    return TIMEOUT_S["long" if item.get_closest_marker("long") else "guest"]


class Reporter:
    def __init__(self, config):
        self._config = config

    def pytest_runtest_logreport(self, report):
        fields = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with (EXCHANGE / REPORTS).open("a") as file:
            file.write(json.dumps(fields) + "\n")


class Delegator:
    def __init__(self):
        self._guests = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if item is item.session.items[0]:
            self._boot(list(filter(_is_delegated, item.session.items)), guests=2 if _is_delegated(item) else 1)
        if not _is_delegated(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # what the test before this one left set up for it
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_unconfigure(self):
        for guest, _ in self._guests.values():
            guest.close()

    def _boot(self, items, guests):
        for own in filter(None, (items[number::guests] for number in range(guests))):
            modules = [name for item in own for mark in item.iter_markers("long") for name in mark.args]
            # Most of pytest's start-up is finding plugins and rewriting their assertions.
            options = ["--long", "--disable-plugin-autoload", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
            guest = Guest([sys.executable, "-m", "pytest", *options, *(item.nodeid for item in own)], modules)
            lines = guest.lines(REPORTS, patience_s=max(map(timeout_s, own)) + 120)
            self._guests |= dict.fromkeys(own, (guest, lines))

    def _reports(self, item):
        guest, lines = self._guests[item]
        for line in lines:
            report = item.config.hook.pytest_report_from_serializable(config=item.config, data=json.loads(line))
            if isinstance(report.longrepr, list):  # a skip's place and reason, which JSON has made a list
                report.longrepr = tuple(report.longrepr)
            yield report
            if (report.nodeid, report.when) == (item.nodeid, "teardown"):
                return
        problem = f"The guest ended or hung before it finished this test:\n{guest.last_words()}"
        yield pytest.TestReport(item.nodeid, item.location, {}, "failed", problem, "call")


def _is_delegated(item):
    return item.get_closest_marker("guest") and not item.get_closest_marker("skip")
