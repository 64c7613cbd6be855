"""Errors that a user can act on. The command line prints their text, with no traceback."""


class NodevetError(Exception):
    exit_status = 2


class BadInput(NodevetError, ValueError):
    """Bad usage, configuration or input."""


class NoAnswer(NodevetError):
    exit_status = 3


class Unreachable(NoAnswer):
    """No agent listens at the endpoint, or the connection broke."""


class TimedOut(NoAnswer):
    """The agent did not answer in time."""


class NotPermitted(NodevetError):
    """The call is for operators."""

    exit_status = 3
