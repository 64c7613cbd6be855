"""Errors that a user can act on. The command line prints their text, with no traceback."""

import sys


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


class StoreError(NoAnswer):
    """The store can't be used for now; the text says why."""


class NotPermitted(NodevetError):
    """The call is for operators."""

    exit_status = 3


def reason_of(error: Exception) -> str:
    """The error's text, without the number and the file name that an `OSError` would add."""
    return str(getattr(error, "strerror", None) or error)


class needs_extra:
    """A context for importing an optional part. If a package is missing, it says how to install it.

    It is not a `contextmanager`, as the gates import this module and `contextlib` would slow them.
    """

    def __init__(self, name: str, feature: str) -> None:
        self._name = name
        self._feature = feature

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("nodevet"):
            problem = f"{self._feature} needs an optional part ({error.name} is missing)"
            raise BadInput(f"{problem}; {self._advice()}") from None

    def _advice(self) -> str:
        import shlex

        if sys.executable == "/usr/lib/nodevet/bin/python":  # the system's package has every extra, and no pip
            return "the package is damaged, so install it again"
        # Only this Python's pip has nodevet already; another would look for a package of that name in its index.
        return "run " + shlex.join([sys.executable, "-m", "pip", "install", f"nodevet[{self._name}]"])
