"""Describes Llama, and models in its layout, such as SmolLM2."""

from __future__ import annotations

from rollcall.spec.families.family import Config, Family


def read(config: Config) -> Family:
    return Family()
