"""Measures both log-prob paths on the same samples, for the kernel gate."""
