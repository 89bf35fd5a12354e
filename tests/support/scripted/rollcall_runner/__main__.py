import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from rollcall.spec import EXIT_INTERRUPTED, JobResult, JobSpec, RunFolder
from rollcall.spec.manifest import write_run_manifest
from rollcall.spec.meeting import Meeting

warnings = []
signal.signal(signal.SIGUSR2, lambda *_: warnings.append(True))
folder = RunFolder(Path(sys.argv[1]))
spec = JobSpec.read(folder.spec)
script = dict(word.partition("=")[::2] for word in spec.settings.get("rollout", {}).get("extra-args", ()))
steps = spec.settings.get("steps", 0)
options = dict(word.removeprefix("--").split("=") for word in sys.argv[2:])
node, meeting = int(options.get("node", 0)), Meeting(folder, options["meeting"])


def append(path, row):
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def hold():
    """Until the test makes the file `go`, here or in the runs folder, or a warning comes."""
    deadline = time.monotonic() + 900
    while not (warnings or (folder.root / "go").exists() or (folder.root.parent / "go").exists()):
        if time.monotonic() > deadline:
            sys.exit("nobody let me go")
        if cause := meeting.read("cause"):
            JobResult("failed", cause["error"]).write(folder.result)
            sys.exit(1)
        time.sleep(0.2)


def reward():
    if ":" not in spec.settings.get("reward", ""):
        return 0.5
    sys.path.insert(0, spec.project_dir)
    module, function = spec.settings["reward"].split(":")
    return getattr(importlib.import_module(module), function)("", "")


start = {"time": time.time(), "pid": os.getpid(), "environment": dict(os.environ), "code": __file__}
start |= {"node": node, "address": options.get("address")}
if "data" in spec.settings and (data := Path(spec.project_dir) / spec.settings["data"]["path"]).exists():
    start["data"] = data.read_text()
if "leave-child" in script:
    stubborn = ["sh", "-c", "trap '' TERM; exec sleep 900"]
    start["child"] = subprocess.Popen(stubborn, start_new_session=True).pid
if "import" in script:
    start["imported"] = importlib.import_module(script["import"]).__file__
if folder.start_model.exists():
    start["model"] = (folder.start_model / "trained-by").read_text()
append(folder.root / "starts.jsonl", start)
print(script.get("say", "the scripted runner has started"), flush=True)
if node:
    time.sleep(900)  # as a rank that hangs in a collective would: its supervisor must end it
if "stall" in script:
    sys.exit(EXIT_INTERRUPTED)
if "die" in script:
    os.kill(os.getpid(), signal.Signals[script["die"]])
if "exit" in script:
    sys.exit(int(script["exit"]))
if "fail" in script and not (folder.root / "go").exists():
    JobResult("failed", script["fail"]).write(folder.result)
    sys.exit(1)
first = len(folder.read_metrics())
for step in range(first, steps):
    if script.get("hold") == str(step) and (first < step or step == 0 or "hold-again" in script):
        hold()
    if warnings:
        time.sleep(float(script.get("save-for", 0)))
        print(f"warnings: {len(warnings)}")
        sys.exit(EXIT_INTERRUPTED)
    row = {"step": step, "rollout/reward_mean": reward(), "perf/step_s": 0.01}
    is_rung = step + 1 == spec.provenance.get("rung")
    if "score" in script and (is_rung or step + 1 == steps):
        row["eval/reward_mean"] = spec.settings["lr"] + spec.settings["seed"] / 100
    append(folder.metrics, row)
    if is_rung:
        sys.exit(EXIT_INTERRUPTED)
if "score" in script:
    folder.export.mkdir(parents=True, exist_ok=True)
    (folder.export / "trained-by").write_text(spec.id)
summary = {"steps": steps, "reward_first": reward(), "reward_last": reward(), "ended": time.time()}
JobResult("succeeded", summary=summary | {"peak_vram_estimate_bytes": 3 * 2**29}).write(folder.result)
write_run_manifest(spec, folder, sys.argv, 0, {})
