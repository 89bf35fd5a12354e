# yaml-language-server: $schema=schemas/runners.json
# Where jobs run. `rollcall doctor` proposes the values for your site.
runners:
  # This machine, with its own Python.
  cpu: { executor: local, launcher: none }
  gpu: { executor: local, launcher: none, gpus-per-node: 1 }

  # Slurm partitions. Jobs run inside the entry's image.
  h100:
    executor: slurm
    launcher: enroot
    partition: h100
    arch: x86_64
    gpus-per-node: 8
    gpu-memory-gib: 80
    host-memory-gib: 2000
  mi300x:
    executor: slurm
    launcher: enroot
    partition: mi300x
    arch: x86_64
    gpus-per-node: 8
    gpu-memory-gib: 192
