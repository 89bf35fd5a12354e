"""Queues jobs, starts them on their nodes, and says what became of them."""
