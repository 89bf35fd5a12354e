"""Runs the `sft` scenario: the loop of `rl`, with written replies in place of an engine."""
