"""A real Slurm inside a sandbox: one controller, and two nodes with two declared dummy GPUs each.

It is the one that .ci/install-slurm unpacks, because older ones cannot run without a cgroup plugin.
"""

import os
import re
import subprocess
import time
from pathlib import Path

from tests.support.sweeps import wait_for

INSTALLED = Path(__file__).parents[2] / ".tools" / "slurm"
ACCOUNTING = INSTALLED.with_name("accounting")
NODES = ("n1", "n2")
_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
PluginDir={installed}/plugins
AuthType=auth/munge
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu
MaxArraySize={array_size}
MaxJobCount=50000
MinJobAge=3600
MessageTimeout=60
KillWait=20
# With 2, a node that a test takes down may come back by itself before the test resumes it.
ReturnToService=1
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821 CPUs=4 RealMemory=4096 Gres=gpu:dummy:2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822 CPUs=4 RealMemory=4096 Gres=gpu:dummy:2
PartitionName=gpu Nodes=n1,n2 Default=YES MaxTime=600
PartitionName=cpu Nodes=n1 MaxTime=30
PartitionName=closed Nodes=n1,n2 State=DOWN
"""
_ACCOUNTED = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStoragePass=/run/munge.socket
AccountingStorageEnforce=associations,limits
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=graceful Nodes=n1 GraceTime=120
PartitionName=urgent Nodes=n1 PriorityTier=2
"""
_DBD_CONFIG = """
AuthType=auth/munge
AuthInfo=socket=/run/munge.socket
DbdHost=localhost
SlurmUser=root
PidFile=/run/slurmdbd.pid
PluginDir={installed}/plugins:{accounting}/plugins
MessageTimeout=60
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
_DATABASE = "--no-defaults --user=root --skip-grant-tables --datadir=/run/database --socket=/run/database/socket"
_DATABASE += " --bind-address=127.0.0.1 --innodb-log-file-size=8M --innodb-buffer-pool-size=64M"


def why_no_accounting():
    return None if (ACCOUNTING / "complete").exists() else "needs the slurmdbd that .ci/install-accounting unpacks"


def why_no_slurm():
    return None if (INSTALLED / "complete").exists() else "needs the Slurm that .ci/install-slurm unpacks"


class Slurm:
    """Jobs in the partition `closed` stay pending. `accounted` adds slurmdbd, and the partition `urgent`."""

    def __init__(self, sandbox, folder, array_size=1001, nodes=NODES, environment=None, accounted=False):
        self.sandbox, self.prefix, self.folder = sandbox, sandbox.prefix, folder
        folder.mkdir(parents=True, exist_ok=True)
        config = _CONFIG.format(installed=INSTALLED, array_size=array_size)
        (folder / "slurm.conf").write_text(config + (_ACCOUNTED if accounted else ""))
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (folder / "gres.conf").write_text("AutoDetect=off\nName=gpu Type=dummy File=/run/gpu[0-1]\n")
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": os.environ["PATH"]} | (environment or {})
        self.environment["PATH"] = f"{INSTALLED / 'bin'}:{ACCOUNTING / 'bin'}:{self.environment['PATH']}"
        self.run(
            "sh",
            "-c",
            "umask 077; head -c 64 /dev/urandom > /run/munge.key; mknod /run/gpu0 c 1 3; mknod /run/gpu1 c 1 5",
        )
        munge_files = [f"--{name}-file=/run/munge.{name}" for name in ("key", "pid", "seed", "log")]
        self.run("munged", "--force", "--socket=/run/munge.socket", *munge_files)
        if accounted:
            self._start_accounting()
        self.start_controller()
        for node in nodes:
            self._start(node, "slurmd", "-D", "-N", node, "-d", INSTALLED / "bin" / "slurmstepd")
        try:
            wait_for(lambda: self._idle_nodes() >= set(nodes), "Slurm's nodes")
        except AssertionError as error:
            raise AssertionError("\n".join(log.read_text()[-3000:] for log in folder.glob("*.log"))) from error

    def run(self, *command):
        return self.sandbox.run(*command, env=os.environ | self.environment)

    def queue(self, fields="%i", *options):
        return self.run("squeue", "--noheader", "--array", f"--format={fields}", *options).splitlines()

    def hurry(self, jobs):
        """Slurm holds a requeued job back for two minutes. This waits for the requeues, and cuts that short."""
        wait_for(lambda: set(jobs) <= set(self.queue("%i", "--states=PENDING")), "the requeues")
        wait_for(lambda: "COMPLETING" not in self.queue("%T"), "the old attempts' ends")
        time.sleep(2)  # a node refuses a job that starts in the second in which it ended
        for job in jobs:
            self.run("scontrol", "update", f"JobId={job}", "StartTime=now")

    def start_controller(self):
        self._start("slurmctld", "slurmctld", "-D")

    def kill_controller(self):
        self.run("sh", "-c", "kill -KILL $(cat /run/slurmctld.pid)")

    def succeeds(self, *command):
        done = subprocess.run([*self.prefix, *command], env=os.environ | self.environment, capture_output=True)
        return done.returncode == 0

    def _start_accounting(self):
        (self.folder / "slurmdbd.conf").write_text(_DBD_CONFIG.format(installed=INSTALLED, accounting=ACCOUNTING))
        (self.folder / "slurmdbd.conf").chmod(0o600)
        self.run("mkdir", "/run/database")
        server = ["mariadbd", *_DATABASE.split(), f"--lc-messages-dir={ACCOUNTING / 'share'}"]
        # slurmdbd keeps its associations through stored procedures, which need the system's tables.
        tables = "create database mysql;\nuse mysql;\n" + (ACCOUNTING / "share/mariadb_system_tables.sql").read_text()
        self.sandbox.run(*server, "--bootstrap", input=tables, env=os.environ | self.environment)
        self._start("mariadbd", *server)
        wait_for(lambda: "ready for connections" in (self.folder / "mariadbd.log").read_text(), "the database")
        self._start("slurmdbd", "slurmdbd", "-D")
        log = self.folder / "slurmdbd.log"
        wait_for(lambda: re.search(r"version \S+ started|fatal|error: mysql", log.read_text()), "slurmdbd")
        assert "started" in log.read_text(), log.read_text()
        self.run("sacctmgr", "--immediate", "add", "cluster", "test")

    def _start(self, name, *command):
        self.sandbox.start(*command, log=self.folder / f"{name}.log", env=os.environ | self.environment)

    def _idle_nodes(self):
        command = [*self.sandbox.prefix, "sinfo", "--noheader", "--Node", "--format=%N %T"]
        done = subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True)
        idle = {line.split()[0] for line in done.stdout.splitlines() if line.endswith(" idle")}
        return idle if done.returncode == 0 else set()
