"""Turns jobs into batches and queues them; cancels and retries them; checks the site."""
