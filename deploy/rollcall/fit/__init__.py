"""Judges alike on the login node and in the job what cannot run or fit. It needs only the standard library."""
