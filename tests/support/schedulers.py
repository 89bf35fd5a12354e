"""Plays random traffic through vLLM's scheduler and ours, which must agree. It needs vLLM's own Python."""

import collections
import json
import random
import sys
import zlib

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from rollcall_runner.rollout.vllm import scheduler as ours

BLOCK, PLACES, LONGEST, STEPS = 16, 16, 150, 400


class Engine:
    """Steps as vLLM's core does, with a model that draws from a hash of the step and the request."""

    def __init__(self, make, config, is_second_runner):
        spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
        self.scheduler = make(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(config.cache_config.num_gpu_blocks, [], [KVCacheGroupSpec(["layer"], spec)]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
            log_stats=True,
        )
        self.scheduler.use_v2_model_runner = is_second_runner
        self.ahead, self.under_way = config.scheduler_config.async_scheduling, collections.deque()
        self.schedules, self.replies, self.ends, self.counts = (
            [],
            collections.defaultdict(list),
            {},
            collections.Counter(),
        )

    def step(self):
        if self.scheduler.has_requests():
            plan = self.scheduler.schedule()
            new = [(each.req_id, each.block_ids, each.num_computed_tokens) for each in plan.scheduled_new_reqs]
            cached = len(self.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)
            known, total = plan.scheduled_cached_reqs, plan.total_num_scheduled_tokens
            columns = known.req_ids, known.new_block_ids, known.num_computed_tokens, known.num_output_tokens
            old = sorted(zip(*columns, strict=True)), known.resumed_req_ids, known.all_token_ids
            self.schedules.append((new, old, plan.num_scheduled_tokens, total, plan.finished_req_ids, cached))
            self.counts["reordered"] += known.req_ids != [each.request_id for each in self._in(known.req_ids)]
            self.counts["held"] += len(self.scheduler.running) == PLACES - 1 and bool(self.scheduler.waiting)
            self.counts["preempted"] += len(plan.preempted_req_ids)
            self.under_way.append((plan, self._sample(list(plan.num_scheduled_tokens)[::-1])))
            if len(self.under_way) <= self.ahead:
                return
        if self.under_way:
            for message in self.scheduler.update_from_output(*self.under_way.popleft()).values():
                for output in message.outputs:
                    self._receive(output)

    def pause(self):
        for request in self.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED):
            self.ends[request.request_id] = "abort"
        self.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        while self.scheduler.has_requests() or self.under_way:
            self.step()
        self.scheduler.set_pause_state(PauseState.UNPAUSED)

    def _in(self, names):
        return [each for each in self.scheduler.running if each.request_id in names]

    def _sample(self, names):
        draws = np.array([zlib.crc32(f"{len(self.schedules)} {name}".encode()) for name in names], np.int64)
        ids = draws % 120
        is_writing = [not self.scheduler.requests[name].is_prefill_chunk for name in names]
        tokens = [[token] * writes for token, writes in zip(ids.tolist(), is_writing, strict=True)]
        logprobs = LogprobsLists(ids[:, None], (-draws[:, None] / 2**30).astype(np.float32), draws % 7)
        return ModelRunnerOutput(names, {name: place for place, name in enumerate(names)}, tokens, logprobs)

    def _receive(self, output):
        assert output.request_id not in self.ends
        self.counts["outputs"] += 1
        columns = [each.ravel().tolist() for each in (output.new_logprobs or ())[:3]]
        self.replies[output.request_id] += zip(output.new_token_ids, *columns, strict=True)
        if output.finished:
            self.ends[output.request_id] = str(output.finish_reason)


def in_waves(kind):
    """vLLM's scheduler, which does not see a queue of several while it has only one place free."""

    class InWaves(kind):
        def schedule(self):
            if len(self.running) < PLACES - 1 or len(self.waiting) < 2:
                return super().schedule()
            queue, self.waiting = self.waiting, type(self.waiting)()
            plan = super().schedule()
            self.waiting.extend(queue)  # after any that it has just preempted
            return plan

    return InWaves


def play(engine, seed):
    rng, names = random.Random(seed), []
    for step in range(STEPS):
        for _ in range(rng.choice([0] * 12 + [1, 4])):
            prompt = [rng.randrange(3)] * rng.randint(1, 70)
            options = {"logprobs": rng.choice([0, None]), "stop": ["x"] * (rng.random() < 0.1)}
            sampling = SamplingParams(max_tokens=rng.randint(1, 140), stop_token_ids=[5], **options)
            sampling.update_from_generation_config({}, eos_token_id=9)
            names.append(str(len(names)))
            hasher = get_request_block_hasher(BLOCK, sha256)
            engine.scheduler.add_request(Request(names[-1], prompt, sampling, None, block_hasher=hasher))
        if names and rng.random() < 0.02:  # a client has gone, and reads no more
            engine.scheduler.finish_requests([gone := rng.choice(names[-4:])], RequestStatus.FINISHED_ABORTED)
            engine.replies[gone], engine.ends[gone] = [], "gone"
        engine.step()
        if step % 133 == 132:
            engine.pause()
    engine.pause()
    assert sorted(engine.ends) == sorted(names)
    return engine.schedules, {name: engine.replies[name] for name in names}, engine.ends


def main(model):
    init_none_hash(sha256)
    batches = SchedulerConfig(
        max_num_seqs=PLACES, max_num_batched_tokens=64, max_model_len=LONGEST, is_encoder_decoder=False
    )
    config = VllmConfig(
        model_config=ModelConfig(model, max_model_len=LONGEST, skip_tokenizer_init=True),
        scheduler_config=batches,
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
    )
    seen = collections.Counter()
    # With few blocks the cache fills first, and with many the places do.
    limits = [(60, 0)] * 10 + [(400, 0), (400, 2 * PLACES), (100, PLACES), *[(400, PLACES)] * 3]
    for kind in (Scheduler, AsyncScheduler):
        config.scheduler_config.async_scheduling = kind is AsyncScheduler
        for seed, (blocks, graph) in enumerate(limits):
            config.cache_config.num_gpu_blocks, config.compilation_config.max_cudagraph_capture_size = blocks, graph
            theirs = in_waves(kind) if graph == PLACES else kind
            stock, lean = (Engine(make, config, is_second_runner=2 < seed < 15) for make in (theirs, ours.create))
            assert play(stock, seed) == play(lean, seed), (theirs, seed)
            assert not lean.scheduler._replies
            seen.update(stock.counts + collections.Counter(stock.ends.values()), our_outputs=lean.counts["outputs"])
            seen["split"] += lean.counts["reordered"]
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
