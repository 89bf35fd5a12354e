"""Judges a candidate against its baseline. Each kind of gate has a module."""
