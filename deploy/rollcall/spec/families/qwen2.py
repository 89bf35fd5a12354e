"""Describes Qwen2 and Qwen2.5."""

from __future__ import annotations

from rollcall.spec.families.family import Config, Family


def read(config: Config) -> Family:
    return Family(qkv_bias=True)
