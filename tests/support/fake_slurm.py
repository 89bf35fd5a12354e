"""Stand-ins for Slurm's commands, in a folder. fake_slurm.sh says what they do."""

import os
import subprocess
from pathlib import Path


class FakeSlurm:
    prefix = ()

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name in ("sbatch", "squeue", "sinfo", "scontrol", "scancel", "srun", "sacct"):
            (folder / name).symlink_to(Path(__file__).with_suffix(".sh"))
        for name in ("queue", "calls"):
            (folder / name).touch()
        self.environment = {"FAKE_SLURM": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}

    def run(self, *command):
        return subprocess.check_output([*map(str, command)], env=os.environ | self.environment, text=True)

    def queue(self):
        return self.run("squeue").splitlines()
