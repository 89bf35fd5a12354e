"""Runs engines that turn prompt ids into completion ids and log-probs."""
