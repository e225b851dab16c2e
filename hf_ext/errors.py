"""Failures that reach the user as one message, without a traceback."""


class RunError(Exception):
    """The run cannot go on: a full disk, a diverged loss, a failed push."""

    exit_status = 1


class UserError(RunError):
    """A bad recipe or bad data. The message says where, what, and what to do."""

    exit_status = 2
