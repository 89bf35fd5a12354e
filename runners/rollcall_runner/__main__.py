"""Runs a run folder's spec.json and records the result. Run: python -m rollcall_runner RUN_FOLDER"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import logging
import os
import socket
from contextlib import ExitStack
from pathlib import Path

from rollcall.fit.exposure import SHARED_NETWORK_VARIABLE, tcp_servers
from rollcall.fit.limits import rank_count, unsupported_job
from rollcall.spec import EXIT_INTERRUPTED, JobResult, JobSpec, RunFolder, UserError, discard
from rollcall.spec.claims import claimed
from rollcall.spec.masking import own_masker
from rollcall.spec.meeting import Meeting
from rollcall.spec.uncopied import check_unchanged
from rollcall_runner.runtime.compile_cache import compile_caches
from rollcall_runner.runtime.environment import log_to_stdout, prepare_environment, private_folder
from rollcall_runner.runtime.errors import ChildDied, JobError
from rollcall_runner.runtime.importing import lasting_objects
from rollcall_runner.runtime.interrupts import TimeWarning, exit_on_termination, exit_soon
from rollcall_runner.runtime.masked_output import mask_own_output
from rollcall_runner.runtime.node import Node, NotMet, Rendezvous
from rollcall_runner.runtime.private_network import private_network
from rollcall_runner.runtime.ranks import Outcome, run_ranks
from rollcall_runner.runtime.stack_dump import answer_when_stalled
from rollcall_runner.tasks.user_reads import note_reads
from rollcall_runner.telemetry.manifest import write_manifest

log = logging.getLogger("rollcall_runner")


def main() -> int:
    time_warning = TimeWarning()
    exit_on_termination()
    args = _arguments()
    folder = RunFolder(args.folder.resolve())
    mask_own_output()
    log_to_stdout()
    try:
        spec = JobSpec.read(folder.spec)
        result = JobResult.read(folder.result) if args.node == 0 and folder.result.exists() else None
        if not 0 <= args.node < spec.nodes or (spec.nodes > 1 and not args.meeting):
            raise UserError(f"This job has {spec.nodes} node(s). Give each its --node, from 0, and the same --meeting.")
    except UserError as error:
        log.error("%s", error)
        return 1
    if args.node:  # only the first node writes the run folder
        result = _run_job(spec, folder, args, time_warning)
        return EXIT_INTERRUPTED if result is None else _exit_status(result)
    if not (result and result.succeeded):
        with claimed(folder):
            discard(folder.result)
        result = _run_job(spec, folder, args, time_warning)
        if result is None:
            log.info("Saved, and stopped on request.")
            return EXIT_INTERRUPTED
        with claimed(folder):
            JobResult(**own_masker().json(dataclasses.asdict(result))).write(folder.result)
    with claimed(folder):
        write_manifest(spec, folder)
    return _exit_status(result)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m rollcall_runner", description="Run one Rollcall job.")
    parser.add_argument("folder", type=Path, help="a run folder that holds spec.json")
    parser.add_argument("--meeting", metavar="NAME", help="the same on every node, and new for every attempt")
    parser.add_argument("--node", type=int, default=0, help="which of the job's nodes this is")
    parser.add_argument("--address", default=socket.gethostname(), help="how the other nodes reach this one")
    return parser.parse_args()


def _exit_status(result: JobResult) -> int:
    if result.error:
        log.error("%s", result.error)
    return 0 if result.succeeded else 1


def _run_job(spec: JobSpec, folder: RunFolder, args: argparse.Namespace, time_warning: TimeWarning) -> Outcome:
    if problems := list(unsupported_job(spec)):
        return _users_mistake(spec, " Also, ".join(problems))
    folder.logs.mkdir(exist_ok=True)
    node = Node(spec, args.node, Meeting(folder, args.meeting) if args.meeting else None)
    prepare_environment(spec.gpus, rank_count(spec), spec.nodes)
    with ExitStack() as cleanup:
        try:
            if not args.node:
                check_unchanged(spec, folder)
            if not spec.setting("script"):  # a script may run in any image
                from rollcall_runner.rollout.vllm.installed import check_packages

                check_packages(spec)
            if (servers := tcp_servers(spec)) and not os.environ.get(SHARED_NETWORK_VARIABLE):
                cleanup.enter_context(private_network(servers))
            rendezvous = node.meet(args.address, folder, warned=lambda: time_warning.received)
        except NotMet:
            return node.failure_elsewhere()
        except UserError as error:
            return node.blame(_users_mistake(spec, str(error)))
        except JobError as error:
            return node.blame(JobResult("failed", str(error)))
        private = cleanup.enter_context(private_folder())
        cleanup.enter_context(compile_caches(spec, args.node))
        run_rank = functools.partial(_run_rank, spec, folder, node, rendezvous, private, time_warning)
        if rank_count(spec) == 1:
            return run_rank(0)
        if spec.gpus == 0:
            with lasting_objects():
                importlib.import_module("rollcall_runner.rl.job")  # once for all ranks; on a GPU it would start CUDA
        return run_ranks(len(node.ranks), run_rank, lambda: time_warning.received, node)


def _run_rank(
    spec: JobSpec,
    folder: RunFolder,
    node: Node,
    rendezvous: Rendezvous | None,
    private: Path,
    time_warning: TimeWarning,
    rank: int,
) -> Outcome:
    if rank:
        log.setLevel(logging.ERROR)
    if node.meeting:
        answer_when_stalled(node.meeting, rank)
    note_reads(spec, folder, rank)
    try:
        if not spec.is_training:
            from rollcall_runner.bench.job import run_benchmark

            return JobResult("succeeded", summary=run_benchmark(spec, folder, private, rank, rendezvous))
        from rollcall_runner.rollout.vllm.early import standing_by

        with standing_by(spec, rank, node.ranks.index(rank), private, folder.logs) as standby:
            with lasting_objects():  # these import torch, which reads the environment once
                from rollcall_runner.rl.job import run_rl
                from rollcall_runner.runtime.hardware import claim_device
                from rollcall_runner.runtime.team import Team
                from rollcall_runner.sft.job import run_sft

            device = claim_device(spec.gpus // spec.nodes, node.ranks.index(rank))
            team = Team(device, rank, rank_count(spec), rendezvous or private, spec.rl.rollout_gpus)
            given = spec, folder, team, private, time_warning
            summary = run_sft(*given) if spec.scenario == "sft" else run_rl(*given, standby)
    except UserError as error:
        return _users_mistake(spec, str(error))
    except (JobError, ChildDied) as error:
        return JobResult("failed", str(error))
    except Exception as error:
        log.exception("Rank %d failed unexpectedly.", rank)
        return JobResult("failed", f"{type(error).__name__}: {error}")
    return None if summary is None else JobResult("succeeded", summary=summary)


def _users_mistake(spec: JobSpec, message: str) -> JobResult:
    return JobResult("failed", f"{spec.origin or spec.key}: {message}")


if __name__ == "__main__":
    exit_soon(main())
