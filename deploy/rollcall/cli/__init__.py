"""Parses arguments and prints, with one file for each command. The use cases are in `rollcall.api`."""
