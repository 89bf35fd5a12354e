import os
import random

import pytest
from tests.support.past_sweeps import write_entry

from rollcall.cluster.state import excerpt
from rollcall.cluster.state.excerpt import Excerpt, ledger_for
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.names import give_name
from rollcall.cluster.state.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Has 40 entries: new and repeated jobs, retries, a teammate's sweeps, and entries that only move jobs."""
    monkeypatch.setattr(excerpt, "FEW_ENTRIES", 5)
    store, dice, known = Store(tmp_path), random.Random(0), []
    for number in range(1, 41):
        is_sweep = number % 7 != 0
        new = [f"{dice.getrandbits(48):012x}" for _ in range(2 * is_sweep)]
        jobs = new + dice.sample(known, min(len(known), number % 3))
        queued = [job for job in jobs if job in new or dice.random() < 0.6]
        write_entry(store, number, jobs * is_sweep, new, queued, os.getuid() + (number == 39), retry=number == 40)
        known += new
    give_name(store, "beef", "sweep-12", 1e9 + 12)
    return store


def seen(ledger, targets):
    return [(ledger.jobs[job], ledger.claims[job][0].folder.name) for job in ledger.select(targets)]


def test_an_excerpt_says_of_its_jobs_what_the_whole_ledger_does(store):
    whole = Ledger(store)
    words = [*whole.sweeps, *whole.jobs, *(job[:5] for job in whole.jobs), "beef"]
    for targets in [[], ["sweep-2", "beef", words[-3]], *([word] for word in words)]:
        part = ledger_for(store, targets)
        assert isinstance(part, Excerpt) and len(part.jobs) < len(whole.jobs) / 2
        assert seen(part, targets) == seen(whole, targets)
    assert list(ledger_for(store, [], last_sweeps=3).sweeps)[-3:] == list(whole.sweeps)[-3:]
    assert seen(ledger_for(store, ["tiny-*"]), ["tiny-*"]) == seen(whole, ["tiny-*"])


def test_it_reads_no_entry_from_before_its_jobs_and_reads_on(store):
    (store.ledger / "00000001.json").write_text("damaged")
    part = ledger_for(store, ["sweep-39"])
    job = part.select(["sweep-39"])[0]
    write_entry(store, 41, [], [], [job])
    part.read_on()
    assert (part.damaged, part.claims[job][0].folder.name) == ([], f"b{41:011x}")


@pytest.mark.parametrize("harm", ["damaged", "gap", "newest removed", "number taken again"])
def test_harm_on_its_way_is_left_to_the_whole_ledger(store, harm):
    entry = store.ledger / f"{30 if harm in ('damaged', 'gap') else 40:08}.json"
    entry.write_text("{") if harm == "damaged" else entry.unlink()
    os.utime(store.ledger / "00000039.json", (1e9, 1e9))
    if harm == "number taken again":
        assert Ledger(store).append([], [], None)
    assert not isinstance(ledger_for(store, ["sweep-12"]), Excerpt)
