"""Holds the use cases, which the command line and `rollcall.Project` both call. None of them prints or prompts."""
