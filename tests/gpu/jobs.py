"""Runs one case as a job, in processes of its own, on real GPUs where there are enough."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import time

import psutil
import torch
from tests.e2e.test_training_vllm import PYTHON, name_the_cpu_build_vllm
from tests.gpu.cases import COMMON, ROOT
from tests.gpu.runner import HOOK, ONE_CARD
from tests.support.jobs import run_folder, small_job

ON_CPU = bool(os.environ.get("ROLLCALL_TEST_ON_CPU"))  # gloo and vLLM's CPU build, to work on these tests
DYNAMO_PYTHON = os.environ.get("ROLLCALL_DYNAMO_PYTHON")
# No group of samples ties, so every step has a gradient.
REWARD = "import zlib\ndef letters(completion, answer):\n    return zlib.crc32(completion.encode()) / 2**32\n"
_ONE_CARD_VARIABLES = {ONE_CARD: "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}


class Job:
    def __init__(self, case, project, model):
        self.case, self.project = case, project
        self.shares_a_card = not ON_CPU and torch.cuda.device_count() < case.gpus
        layout = {"cpu_ranks": case.gpus} if ON_CPU else {"gpus": case.gpus}
        settings = COMMON | case.settings | ({"routing-replay": False} if ON_CPU else {})
        spec = small_job(project, model, "bf16", rollout=self._rollout(), **layout, **settings)
        (project / "my_reward.py").write_text(REWARD)
        self.folder = run_folder(project / "run", dataclasses.replace(spec, nodes=case.nodes, framework=case.framework))
        self._variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
        self._variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", HOOK: case.hook or ""}
        if ON_CPU:
            alias = name_the_cpu_build_vllm(project / "alias")["PYTHONPATH"]
            self._variables["PYTHONPATH"] += os.pathsep + alias
            self._variables |= {"ROLLCALL_VLLM_PYTHON": str(PYTHON), "TORCH_COMPILE_DISABLE": "1"}
        if case.framework == "dynamo-vllm" and DYNAMO_PYTHON:
            self._variables["ROLLCALL_VLLM_PYTHON"] = DYNAMO_PYTHON
        self.statuses, self.seconds = [], 0.0  # for each attempt, each node's exit status

    def run(self, is_over):
        """Runs the job, and once more if its hook has killed it."""
        began = time.monotonic()
        self._attempt("first", is_over)
        if (self.project / "killed").exists():
            self._attempt("second", is_over)
        self.seconds = time.monotonic() - began
        return self

    def log_ends(self):
        logs = [*sorted(self.project.glob("*.log")), *sorted(self.folder.logs.glob("*.log"))]
        return "\n".join(f"--- {path}\n{_end_of(path)}" for path in logs)

    def _rollout(self):
        if self.case.rollout.get("engine") == "embedded":
            return self.case.rollout
        if ON_CPU:
            return self.case.rollout | {"engine": "vllm", "enforce-eager": True, "offload": "never"}
        # vLLM then does not measure the card, which other jobs use.
        flags = ["--kv-cache-memory-bytes", "64M", "--max-num-seqs", "16", "--max-num-batched-tokens", "512"]
        if self.shares_a_card:
            flags += ["--worker-cls", "tests.gpu.shared_card.OnOneCard", "--disable-custom-all-reduce"]
        else:
            flags += ["--worker-cls", "tests.gpu.shared_card.BesideOtherJobs"]
        small = {"engine": "vllm", "enforce-eager": True, "gpu-memory-utilization": 0.02, "extra-args": flags}
        return small | self.case.rollout

    def _attempt(self, name, is_over):
        nodes = [self._start(name, node) for node in range(self.case.nodes)]
        while any(node.poll() is None for node in nodes) and not is_over():
            time.sleep(0.5)
        self.statuses.append([node.poll() for node in nodes])
        for node in (node for node in nodes if node.poll() is None):
            for process in [*psutil.Process(node.pid).children(recursive=True), node]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()

    def _start(self, attempt, node):
        argv = [sys.executable, "-m", "tests.gpu.runner", str(self.folder.root)]
        variables = self._variables | (_ONE_CARD_VARIABLES if self.shares_a_card else {})
        if self.case.nodes > 1:
            argv += [f"--meeting={attempt}", "--address=127.0.0.1", f"--node={node}"]
            variables["NCCL_HOSTID"] = f"node-{node}"
            if not (ON_CPU or self.shares_a_card):
                cards = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(self.case.gpus)))
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(cards.split(",")[node :: self.case.nodes])
        with (self.project / f"{attempt}-node-{node}.log").open("w") as log:
            return subprocess.Popen(argv, env=variables, stdout=log, stderr=subprocess.STDOUT, cwd=self.project)


def _end_of(path):
    return "\n".join(line[:240] for line in path.read_text(errors="replace").splitlines()[-30:])
