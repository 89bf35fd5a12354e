"""Runs the rules over a project and turns what they find into findings."""
