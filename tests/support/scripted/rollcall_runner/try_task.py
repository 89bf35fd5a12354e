"""The scripted jobs have no task to try."""

print([])
