"""Release 0.1 counted a failed sample as a reward of 0. This takes such samples out of its metrics' means again."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollcall.evidence.columns import Column
from rollcall.evidence.objects import read_rows
from rollcall.spec.lookup import setting_of


def samples_per_step(settings: Mapping[str, Any]) -> int:
    """Returns the number of samples in a step, or 0 where the settings do not tell."""
    prompts, samples = setting_of(settings, "prompts-per-step"), setting_of(settings, "samples-per-prompt")
    return prompts * samples if isinstance(prompts, int) and isinstance(samples, int) and prompts < 2**31 else 0


def counted_as_zero(samples: Path) -> bool:
    """Says whether the file is of that release: today's rows hold the prompt, and no reward beside a failure."""
    for _, row in read_rows(samples):
        if row.get("failure") or "prompt" in row:
            return row.get("reward") is not None and "prompt" not in row
    return True


def training_means(means: Column, failed: np.ndarray, settings: Mapping[str, Any]) -> Column:
    """Takes the failed samples out of each step's mean reward.

    With `resample-tied` the count covers draws that the mean does not, so such a step's mean is unknown.
    """
    samples = 0 if setting_of(settings, "resample-tied") else samples_per_step(settings)
    with np.errstate(all="ignore"):
        rescored = np.where(failed > 0, means.data * samples / (samples - failed), means.data)
    return np.ma.MaskedArray(rescored, np.ma.getmaskarray(means) | ((failed > 0) & (failed >= samples)))


def held_out_mean(mean: float, failed: float, samples: Path) -> Any:
    count = sum(1 for _ in read_rows(samples))
    return mean * count / (count - failed) if count > failed else np.ma.masked
