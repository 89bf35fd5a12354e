"""Gives a job its processes: ranks, nodes, signals, ports, child processes and the device."""
