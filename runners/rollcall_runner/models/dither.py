"""Rounds merged weights to bf16 without bias.

An adapter's update is mostly far under half the distance between two bf16 numbers, so rounding to the nearest would
give the frozen weight back. Instead each weight has a fixed random threshold, and rounds away from zero with the
probability that keeps its mean exact. The thresholds depend only on the tensor's name and the place in it, so every
layout, a resumed job and `rollcall export` round alike.
"""

from __future__ import annotations

import hashlib

import numpy as np


def dither_keys(name: str, rows: range, columns: range) -> tuple[np.ndarray, np.ndarray]:
    """Gives a key for each row and column. The upper half of their 32-bit product is a weight's threshold."""

    def keys(axis: str, places: range) -> np.ndarray:
        stream = hashlib.shake_128(f"{name}/{axis}".encode()).digest(4 * places.stop)
        return np.frombuffer(stream, "<i4")[places.start :].copy()

    return keys("rows", rows) | 1, keys("columns", columns)  # an odd factor keeps the product uniform


def to_bf16(exact: np.ndarray, row_keys: np.ndarray, column_keys: np.ndarray) -> np.ndarray:
    """Rounds a matrix of fp32 numbers, and gives the result's bits. What bf16 holds exactly stays as it is."""
    dither = (row_keys[:, None] * column_keys).view(np.uint32) >> 16
    return ((exact.view(np.uint32) + dither) >> 16).astype(np.uint16)
