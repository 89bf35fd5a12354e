"""Examines this machine and its Slurm for `rollcall doctor`, and proposes runners for them."""
