"""Judges the config.json of a teacher to distill from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rollcall.fit.limits import Refusal, unsupported_model
from rollcall.spec.families import text_config
from rollcall.spec.settings import RlSettings

# The teacher only reads samples in the trainer, so what is meant for the student or the engine does not bind it.
_NOT_THE_TEACHERS = ("model-config", "eval", "rollout-tp", "routing-replay")


def unsupported_teacher(
    teacher: Mapping[str, Any], student: Mapping[str, Any], settings: RlSettings
) -> Iterator[Refusal]:
    own = RlSettings({key: value for key, value in settings.mapping.items() if key not in _NOT_THE_TEACHERS})
    for setting, cause, fix in unsupported_model(teacher, own):
        # `model-config` does not reach the teacher.
        yield Refusal(
            "teacher" if setting == "model" else setting, cause, "Lower them." if "model-config" in fix else fix
        )
    sizes = text_config(teacher).get("vocab_size"), text_config(student).get("vocab_size")
    if isinstance(sizes[0], int) and isinstance(sizes[1], int) and sizes[0] < sizes[1]:
        cause = f"it has {sizes[0]} tokens, and so cannot score all of the model's {sizes[1]}."
        yield Refusal("teacher", cause, "Choose a teacher with the model's tokenizer.")
