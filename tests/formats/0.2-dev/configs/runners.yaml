runners:
  cpu: { executor: local, launcher: none }
  site: { executor: slurm, launcher: none, gpus-per-node: 8, max-submit: 2, gpu-hour-budget: 10, on-sweep-end: tell.sh }
