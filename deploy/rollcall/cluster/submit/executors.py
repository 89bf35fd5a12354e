"""Hands a batch to submitit's Slurm executor, or to the local queue that feeds its local executor."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollcall.cluster.host import slurm
from rollcall.cluster.node.deadline import base_warning_s
from rollcall.cluster.node.task import run_slurm_job
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.host_code import copy_host_code, host_code
from rollcall.cluster.submit.exclusion import why_exclusive
from rollcall.cluster.submit.resources import gpu_options
from rollcall.spec import staged

if TYPE_CHECKING:
    import submitit

_TASK_PICKLE = "task.pkl"
# A site's wrapper may print further lines, or the number alone as --parsable does.
_JOB_ID = re.compile(r"Submitted batch job (\d+)|^\s*(\d+)(?:;\S+)?\s*$", re.MULTILINE)
_TIMED_OUT = (124, -9)  # how `timeout` ends
_SCHEDULER_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SUBMITIT_")
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_USER_DEFAULTS = ("account", "partition", "qos", "reservation", "wckey")


def start_detached(folder: BatchFolder, module: str) -> None:
    """Runs `module` on the batch in a session of its own, so that closing the shell does not end it."""
    copy_host_code(folder.store)
    with folder.queue_log.open("ab") as log:
        subprocess.Popen(
            [sys.executable, "-m", module, str(folder.path)],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join([str(host_code(folder.store)), *_inherited_python_path()]),
            },
            cwd=folder.path,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def queue_jobs(folder: BatchFolder, batch: Batch, importer: str | None, judge: str | None) -> str:
    """Queues the batch, and returns its Slurm id. It waits for `importer` to end, and for `judge` to succeed."""
    options = _job_options(folder, batch)
    conditions = [options.get("dependency"), importer and f"afterany:{importer}", judge and f"afterok:{judge}"]
    if any(conditions):
        options["dependency"] = ",".join(filter(None, conditions))
    if judge:  # by default, Slurm keeps a job whose dependency has failed pending for ever
        options["kill-on-invalid-dep"] = "yes"
    return queue_call(folder, folder.path, options, run_slurm_job, batch.runner.python)


def queue_helper(
    batch_folder: BatchFolder, batch: Batch, folder: Path, options: dict[str, Any], function: Callable[[str], None]
) -> str:
    """Queues a job that needs no GPU. If sbatch refuses it, it tries once more in the form that other sites need."""
    try:
        return queue_call(batch_folder, folder, options, function, batch.runner.python)
    except slurm.SlurmError:
        if batch.runner.import_partition:  # a QOS may be for the GPUs' partition alone
            other = {name: value for name, value in options.items() if name != "qos"}
        else:  # many sites refuse a job without a GPU
            other = options | gpu_options(batch.runner, min(batch.gpus, 1))
        if other == options:
            raise
        return queue_call(batch_folder, folder, other, function, batch.runner.python)


def trial(options: dict[str, Any]) -> str | None:
    """Returns sbatch's refusal of a job with these options, if any. Nothing is queued."""
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    with _submitting_environment(options):
        try:
            slurm.ask("sbatch", "--test-only", *flags, "--wrap=true")
        except slurm.SlurmError as error:
            return str(error)
    return None


def queue_call(
    batch: BatchFolder, folder: Path, options: dict[str, Any], function: Callable[[str], None], python: str | None
) -> str:
    """Has Slurm call `function` with the batch's path. Its script and logs go to `folder`."""
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    copy_host_code(batch.store)
    folder.mkdir(exist_ok=True)
    with staged(folder / _TASK_PICKLE) as partial:  # a feeder's runs share it
        submitit.helpers.DelayedSubmission(function, str(batch.path)).dump(partial)
    # submitit prints sbatch's refusal as well as raising it.
    with _submitting_environment(options), contextlib.redirect_stderr(io.StringIO()):
        try:
            return _executor(batch, folder, options, python).submit(function, str(batch.path)).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            if getattr(error.__cause__, "returncode", None) in _TIMED_OUT:
                raise slurm.no_answer("sbatch") from error
            raise slurm.SlurmError(" ".join(str(error).split())) from error


def sbatch_script(folder: BatchFolder, batch: Batch) -> str:
    executor = _executor(folder, folder.path, _job_options(folder, batch), batch.runner.python)
    return executor._make_submission_file_text(executor._submitit_command_str, "")


def _job_options(folder: BatchFolder, batch: Batch) -> dict[str, Any]:
    options = {
        "job-name": slurm.job_name(folder.name, batch.title),
        "time": batch.minutes,
        "requeue": True,
        **batch.sbatch,
    }
    options["nodes"] = batch.specs[0].nodes
    if why_exclusive(batch.specs[0], batch.runner):
        options["exclusive"] = "user"
    if len(batch.specs) > 1:
        throttle = f"%{batch.runner.max_parallel}" if batch.runner.max_parallel else ""
        options["array"] = f"0-{len(batch.specs) - 1}{throttle}"
    return options


def _executor(batch: BatchFolder, folder: Path, options: dict[str, Any], python: str | None) -> submitit.SlurmExecutor:
    import submitit

    class Executor(submitit.SlurmExecutor):
        @classmethod
        def affinity(cls) -> int:
            return 2  # a dry run writes scripts where there is no Slurm

        def _make_submission_command(self, submission_file_path: Path) -> list[str]:
            # submitit would wait for ever. This limit also holds for an sbatch that outlives its submitter.
            return ["timeout", "--kill-after=5", str(slurm.TIMEOUT_S), "sbatch", str(submission_file_path)]

        @staticmethod
        def _get_job_id_from_submission_command(string: bytes | str) -> str:
            if not (ids := _JOB_ID.findall(answer := os.fsdecode(string))):
                raise slurm.SlurmError(f"sbatch named no job in its answer: {answer.strip()!r}")
            return "".join(max(reversed(ids), key=lambda found: bool(found[0])))

    in_array = "array" in options
    slurm_id = "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}" if in_array else "${SLURM_JOB_ID}"
    log = str(folder / ("%a.log" if in_array else "0.log"))
    srun_options = ["--output", log, "--open-mode=append"]
    if "cpus-per-task" in options:  # srun does not inherit it
        srun_options.append(f"--cpus-per-task={options['cpus-per-task']}")
    if options.get("nodes", 1) > 1:  # a supervisor that dies must not leave the other nodes waiting
        srun_options.append("--kill-on-bad-exit=1")
    options = options | {"output": log, "chdir": str(folder), "export": "ALL", "ntasks-per-node": 1}
    executor = Executor(folder, python=shlex.quote(python or sys.executable))
    executor.update_parameters(
        signal_delay_s=base_warning_s(options["time"]),
        wckey=None,
        stderr_to_stdout=True,
        additional_parameters={name.replace("-", "_"): value for name, value in options.items()},
        setup=[
            f"export PYTHONPATH={shlex.quote(str(host_code(batch.store)))}${{PYTHONPATH:+:$PYTHONPATH}}",
            # submitit writes a pickle for each task, and names it only after sbatch has answered. One pickle that
            # each job links for itself is quicker, and is there even if the submitter was killed in between.
            f'ln -sf {_TASK_PICKLE} "{slurm_id}_submitted.pkl"',
        ],
        srun_args=srun_options,
    )
    return executor


@contextlib.contextmanager
def _submitting_environment(options: dict[str, Any]) -> Iterator[None]:
    """Hides the variables that would override the script: an enclosing job's, and defaults that the runner sets."""
    kept = {*_SITE_VARIABLES, *(f"SBATCH_{name.upper()}" for name in _USER_DEFAULTS if name not in options)}
    before = dict(os.environ)
    for name in before:
        if name.startswith(_SCHEDULER_PREFIXES) and name not in kept:
            del os.environ[name]
    if inherited := _inherited_python_path():
        os.environ["PYTHONPATH"] = os.pathsep.join(inherited)
    try:
        yield
    finally:
        os.environ.update(before)


def _inherited_python_path() -> list[str]:
    """Returns PYTHONPATH as absolute paths, since jobs start in another folder. Each run of a feeder repeats one."""
    parts = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return list(dict.fromkeys(str(Path(part).absolute()) for part in parts))
