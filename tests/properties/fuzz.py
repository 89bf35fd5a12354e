"""Fuzzes one of Rollcall's parsers with atheris. It goes on after a crash, and keeps an input for each kind."""

from __future__ import annotations

import argparse
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["rollcall", "rollcall_runner"]):
    from tests.properties.target import TARGETS, Target, opened, write

HANG_S = 20  # of CPU time for one input
MOST_BYTES = 2**16
MOST_MEMORY = 4 * 2**30


class Hang(BaseException):
    """No handler of the product's catches it."""


class Campaign:
    def __init__(self, target: Target, folder: Path, seconds: float) -> None:
        self.target, self.folder, self.seconds = target, folder, seconds
        self.names = {name for name, _ in target.seeds}
        self.executions, self.crashes, self.start = 0, set(), time.process_time()

    def mutate(self, data: bytes, most_bytes: int, seed: int) -> bytes:
        """libFuzzer's own mutation learns from the comparisons that an input has met."""
        random = Random(seed)
        # The corpus drops a seed whose code another has reached, and no mutation would find its file again.
        name, content = (random.random() < 0.7 and self.parts(data)) or random.choice(self.target.seeds)
        if random.random() < 0.2:
            content = atheris.Mutate(content, len(content) + 64)
        else:
            content = self.target.mutate(name, content, random)
        return joined(name, content)[:most_bytes]

    def execute(self, data: bytes) -> None:
        if parts := self.parts(data):
            self.executions += 1
            signal.setitimer(signal.ITIMER_PROF, HANG_S)
            try:
                self.target.check(*parts)
            except (Exception, Hang) as error:
                self.keep(data, error)
            signal.setitimer(signal.ITIMER_PROF, 0)
        if time.process_time() - self.start > self.seconds:
            print(
                f"{self.executions:,} executions, and {len(self.crashes)} kinds of crash in {self.folder}.", flush=True
            )
            shutil.rmtree(self.target.folder)
            os._exit(bool(self.crashes))  # libFuzzer takes any other way out for a crash

    def parts(self, data: bytes) -> tuple[str, bytes] | None:
        name, _, content = data.partition(b"\n")
        return (text, content) if (text := name.decode(errors="replace")) in self.names else None

    def keep(self, data: bytes, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if "/rollcall" in frame.filename or "/targets/" in frame.filename][-1]
        kind = f"{type(error).__name__}-{Path(own.filename).stem}-{own.lineno}"
        if kind not in self.crashes:
            self.crashes.add(kind)
            write(self.folder / "crashes" / f"{kind}.input", data)
            trace = "".join(traceback.format_exception(error))
            write(self.folder / "crashes" / f"{kind}.txt", trace.encode(errors="backslashreplace"))


def joined(name: str, content: bytes) -> bytes:
    return f"{name}\n".encode() + content


def raise_hang(*_: object) -> None:
    raise Hang


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path, help="for the corpus and the crashes; a later run goes on from it")
    parser.add_argument("--seconds", type=float, default=180, help="of CPU time (default: 180)")
    args = parser.parse_args()
    folder = args.folder.resolve() / args.target
    folder.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    signal.signal(signal.SIGPROF, raise_hang)
    with (
        atheris.instrument_imports(include=["rollcall", "rollcall_runner"]),
        opened(args.target, Path(tempfile.mkdtemp(prefix="rollcall-fuzz-"))) as target,
    ):
        for number, seed in enumerate(target.seeds):
            write(folder / "corpus" / f"seed-{number}", joined(*seed))
        target.check(*target.seeds[0])  # imports take long, and are no part of the budget
        campaign = Campaign(target, folder, args.seconds)
        options = [f"-max_len={MOST_BYTES}", f"-artifact_prefix={folder}/", "-timeout=300", "-rss_limit_mb=0"]
        atheris.Setup([sys.argv[0], *options, str(folder / "corpus")], campaign.execute, custom_mutator=campaign.mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
