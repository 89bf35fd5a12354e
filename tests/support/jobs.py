"""Job specs for the runner's tests, with the schema's defaults, and a way to run them as the launcher does."""

import json
import subprocess
import sys
from importlib import resources

from tests.support.forks import Fork

from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.settings import RlSettings

SCHEMA = json.loads((resources.files("rollcall") / "config/schemas/rl-settings.schema.json").read_text())
SMALL = {
    "data": {"path": "prompts.jsonl"},
    "reward": "my_reward:letters",
    "steps": 3,
    "prompts-per-step": 2,
    "samples-per-prompt": 4,
    "max-prompt-len": 64,
    "max-response-len": 8,
    "lr": 1e-2,
    "rollout": {"engine": "embedded"},
}
REWARD = "def letters(completion, answer):\n    return sum('a' <= c <= 'z' for c in completion) / 8\n"


def _filled(schema, *layers):
    settings = {}
    for key, setting in schema["properties"].items():
        given = [layer[key] for layer in layers if key in layer]
        if "properties" in setting and (given or "default" in setting):
            settings[key] = _filled(setting, *given)
        elif given or "default" in setting:
            settings[key] = given[-1] if given else setting["default"]
    return settings


def small_settings(**changes):
    """`max_response_len=4` sets `max-response-len`."""
    settings = _filled(SCHEMA, SMALL, {name.replace("_", "-"): value for name, value in changes.items()})
    return {"global-batch-size": settings["prompts-per-step"] * settings["samples-per-prompt"]} | settings


def rl_settings(**changes):
    return RlSettings(small_settings(**changes))


def small_job(project, model, precision="fp32", gpus=0, **changes):
    """A job on eight prompts, whose reward is the share of lower-case letters."""
    project.mkdir(exist_ok=True)
    rows = [{"prompt": f"Say word {'x' * number}{number}.", "answer": str(number)} for number in range(8)]
    (project / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (project / "my_reward.py").write_text(REWARD)
    return JobSpec(
        id="test",
        key=f"tiny-{precision}-cpu-vllm",
        scenario="rl",
        model=str(model),
        precision=precision,
        framework="vllm",
        gpus=gpus,
        nodes=1,
        settings=small_settings(**changes),
        project_dir=str(project),
        origin="configs/test-master.yaml:9",
    )


def run_folder(root, spec):
    root.mkdir(exist_ok=True)
    folder = RunFolder(root)
    spec.write(folder.spec)
    return folder


def fork_runner(folder, arguments=()):
    """For a job on the CPU. Unlike `start_runner`'s, it has imported torch before the runner sets anything up."""
    return Fork("rollcall_runner", folder.root, *arguments)


def start_runner(folder, env=None, arguments=()):
    argv = [sys.executable, "-m", "rollcall_runner", str(folder.root), *arguments]
    return subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
