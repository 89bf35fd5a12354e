"""Turns messages into token ids, and replies into text."""
