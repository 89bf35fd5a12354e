"""Keeps what has been submitted, and says what became of it: the ledger, batches, snapshots and job states."""
