"""vLLM's `--worker-cls` for a card that other jobs use too, and perhaps the engine's other workers."""

import os

from vllm.v1.worker.gpu_worker import Worker


class BesideOtherJobs(Worker):
    def sleep(self, *args, **kwargs):
        try:
            super().sleep(*args, **kwargs)
        except AssertionError as error:  # its last act is to ask whether the whole card has more memory free
            if "Memory usage increased" not in str(error):
                raise


class OnOneCard(BesideOtherJobs):
    def init_device(self):
        os.environ["NCCL_HOSTID"] = f"one-card-{os.getpid()}"
        self.local_rank = 0
        super().init_device()
