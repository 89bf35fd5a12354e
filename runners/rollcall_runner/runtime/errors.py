"""Defines failures that the runner explains in words, beside the user's mistakes of `rollcall.spec.UserError`."""


class JobError(Exception):
    """The job cannot go on, for a cause that the message gives in full; no traceback is shown."""


class NotFinite(JobError):
    """A loss or gradient is not finite. Every trainer rank raises this at the same point."""


class ChildDied(BaseException):
    """A server of the job ended. It is raised wherever the main thread is, so no `except Exception` may catch it."""
