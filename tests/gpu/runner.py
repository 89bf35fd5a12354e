"""`python -m tests.gpu.runner FOLDER`: the real runner, with a case's hook, and all ranks on one card if asked."""

import os

from rollcall_runner import __main__ as runner
from rollcall_runner.runtime.interrupts import exit_soon

ONE_CARD, HOOK = "ROLLCALL_TEST_ONE_CARD", "ROLLCALL_TEST_HOOK"
_run_rank = runner._run_rank


def share_the_card():
    """NCCL refuses two ranks on one device of one host, so each poses as a host, and they talk over loopback."""
    from rollcall_runner.rollout.vllm import server
    from rollcall_runner.runtime import hardware

    os.environ["NCCL_HOSTID"] = f"one-card-{os.getpid()}"
    claim, environment = hardware.claim_device, server.server_environment
    hardware.claim_device = lambda gpus, rank: claim(min(gpus, 1), 0)
    server.server_environment = lambda gpus, folder: environment([0] if gpus else [], folder)


def run_rank(spec, folder, *others):
    """Patches after the fork, since importing the trainer starts CUDA."""
    if os.environ.get(ONE_CARD):
        share_the_card()
    if hook := os.environ.get(HOOK):
        from tests.gpu import hooks

        getattr(hooks, hook)(folder.root.parent, spec)
    return _run_rank(spec, folder, *others)


if __name__ == "__main__":
    runner._run_rank = run_rank
    exit_soon(runner.main())
