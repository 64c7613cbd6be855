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


class extra:
    """Around the import of an optional part. Not a `contextmanager`: the gates import this module."""

    def __init__(self, name: str, feature: str) -> None:
        self._advice = f"{feature} needs an optional part: pip install 'nodevet[{name}]'"

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("nodevet"):
            raise BadInput(f"{self._advice} ({error.name} is missing)") from None
