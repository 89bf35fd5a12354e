"""Measures `rollcall report` on a large gated sweep of synthetic runs. Run: python -m benchmarks.report_speed"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.chromium import CHROMIUM, browser_page
from tests.support.runs import KERNEL_GATE, PROVENANCE, fixed_samples, step_rows, write_run

from rollcall.fit.symptoms import SYMPTOMS_FILE, SYMPTOMS_VERSION


def make_runs(runs: Path, jobs: int, steps: int) -> None:
    for number in range(jobs):
        pair, fused = divmod(number, 2)
        settings = {"logp": "fused" if fused else "native", "lr": (1 + pair // 5) * 1e-7, "seed": pair % 5}
        files, provenance = {"fixed-samples.json": fixed_samples(seed=pair)}, PROVENANCE | {"gate": KERNEL_GATE}
        files[SYMPTOMS_FILE] = {"version": SYMPTOMS_VERSION, "episodes": []}
        write_run(runs / f"{number:012x}", settings, step_rows(steps, bool(fused), pair), files, provenance=provenance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="make the runs here, or use those that are")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:  # Chromium writes as it ends
        folder = (args.keep or Path(temporary)).resolve()
        runs, page = folder / "runs", folder / "report/report.html"
        if not runs.exists():
            make_runs(runs, args.jobs, args.steps)
        size = sum(path.stat().st_size for path in runs.glob("*/metrics.jsonl"))
        print(f"{len(list(runs.iterdir())):,} jobs, {size / 2**20:,.0f} MiB of metrics")
        for _ in range(3):
            started = time.perf_counter()
            command = [sys.executable, "-m", "rollcall", "report", f"{runs}/", "-o", str(page.parent)]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                sys.exit("rollcall report failed")
            seconds, busy = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
            print(f"report: {seconds:.1f} s ({busy:.1f} s of CPU), {usage.ru_maxrss / 1024:.0f} MiB at most")
        print(f"page: {page.stat().st_size / 2**20:.1f} MiB")
        if CHROMIUM:
            with browser_page(Path(temporary) / "profile") as browser:
                started = time.perf_counter()
                browser.open(page)
                rows = len(browser.each("#jobs tbody tr", "it.offsetHeight"))
                print(f"Chromium lays out {rows:,} rows in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
