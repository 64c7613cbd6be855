"""Runs the program that sends. In a child, nothing can hang or log a secret, and apprise's memory is given back."""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from nodevet.config import Duration
from nodevet.errors import BadInput, needs_extra
from nodevet.notify.notice import Notice
from nodevet.notify.options import NotifyOptions, Target


@dataclass(frozen=True)
class NotifySetup:
    options: NotifyOptions
    targets: tuple[Target, ...]


@dataclass
class DeliveryError(Exception):
    """A target did not get a notification."""

    reason: str
    permanent: bool = False  # trying again is no use


def prepare(options: NotifyOptions) -> NotifySetup:
    """Reads the secrets, and refuses a URL that could never work. It blocks."""
    targets = options.targets()
    with needs_extra("notify", "notify.urls"):
        if not all(target.webhook for target in targets) and not importlib.util.find_spec("apprise"):
            raise ModuleNotFoundError(name="apprise")
    for target, error in zip(targets, _run(targets, None, Duration(60)), strict=True):
        if error:
            raise BadInput(f"{target.origin}: {error.reason}")
    return NotifySetup(options, targets)


def send(target: Target, notice: Notice, timeout: Duration) -> None:
    """Sends one notification, or raises `DeliveryError`. It blocks."""
    if error := _run([target], notice, timeout)[0]:
        raise error


def _run(targets: Sequence[Target], notice: Notice | None, timeout: Duration) -> list[DeliveryError | None]:
    task = msgspec.json.encode({"targets": targets, "notice": notice, "timeout": float(timeout)})
    command = sys.executable, "-P", "-m", "nodevet.notify.child"
    try:
        done = subprocess.run(command, input=task, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, timeout=timeout)
        return msgspec.json.decode(done.stdout, type=list[DeliveryError | None])
    except subprocess.TimeoutExpired:
        problem = f"no answer within {timeout}"
    except OSError as error:
        problem = f"cannot start the sender: {error.strerror}"
    except msgspec.DecodeError:
        problem = f"the sender ended with the status {done.returncode}"
    return [DeliveryError(problem)] * len(targets)
