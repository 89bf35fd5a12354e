"""A stand-in for the runner that keeps its contract, takes milliseconds, and misbehaves on request.

It acts on the words of `rollout.extra-args`, and tells of each start in the run folder's starts.jsonl.
"""
