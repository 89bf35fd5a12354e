runners:
  cpu: { executor: local, launcher: none }
  boxed: { executor: slurm, launcher: enroot, partition: gpu, gpus-per-node: 8 }
