"""The interfaces that a kind of check implements, and the functions that make its findings."""

import os
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, dataclass_transform, runtime_checkable

import msgspec
from msgspec import StructMeta

from nodevet.checks.notes import Notes
from nodevet.config import Duration
from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.model import Finding, Outcome, Remedy, Subject
from nodevet.policy.plan import CheckPolicy
from nodevet.runtime.digest import sha256_hex

if TYPE_CHECKING:
    from nodevet.host.nvml.readings import GpuReading

Findings = Finding | Sequence[Finding]


class _KeywordsOnly(StructMeta):
    """Lets a kind declare its options in any order."""

    def __new__(mcls, name: str, bases: tuple[type, ...], body: dict[str, Any], **options: Any) -> "_KeywordsOnly":
        return super().__new__(mcls, name, bases, body, **{"kw_only": True, **options})


@dataclass_transform(kw_only_default=True)
class Check(CheckPolicy, metaclass=_KeywordsOnly, dict=True, tag_field="kind"):
    """The base of every kind of check. A kind is a subclass with a `tag`, whose fields are its options."""

    timeout: Duration = Duration(5)
    """The deadline for one try."""
    hosts: str = ""
    """Runs only on these nodes, such as `gpu[001-064]`."""
    enabled: bool = True
    """`false` turns it off."""

    runs_in_maintenance: ClassVar[bool] = False

    async def run(self, host: Host) -> Findings:
        """Observes, and returns at least one finding for each subject. An exception makes the check `unknown`."""
        raise NotImplementedError

    def may_be_timeout(self, finding: Finding) -> bool:
        """Whether this failure could come from a missed deadline, and so proves nothing if the agent was stalled."""
        return not finding.occurrence and finding.remedy not in (Remedy.RESET_GPU, Remedy.REBOOT, Remedy.REPLACE)

    def cleared(self, subject: str, *, forget: bool) -> None:
        """Updates the notes after an operator cleared a subject's faults. With `forget`, it is no longer expected."""
        self.notes.rises.pop(subject, None)
        if forget:
            self.notes.forget(subject)

    async def release(self) -> None:
        """Lets go of whatever it holds open between runs. A later `run` takes it up again."""

    async def evidence(self, host: Host) -> bytes:
        """Raw text for `nodevet bundle`, at most 2 MiB."""
        return b""

    @cached_property
    def identity(self) -> str:
        """The check's name in the configuration, which the runner sets."""
        return str(id(self))

    @cached_property
    def neighbours(self) -> "list[Check]":
        """The node's checks, for the few kinds that look at the same thing from two sides."""
        return []

    def same_as(self, other: "Check") -> bool:
        """Whether a reload may keep `other` running in its place."""
        return self == other

    def parts(self, name: str, node: str, observing: bool) -> "dict[str, Check]":
        """The checks that its table stands for, by name. This may read files, and raise `BadInput`."""
        return {name: self}

    def adopt_options(self, others: "Collection[Check]") -> None:
        """Takes over what the node's other checks say about things that it sees too, once all have been read."""

    def known_codes(self) -> set[str] | None:
        """The codes that it can give, for `doctor`, with `xid-N` for any number. None if there is no such list."""
        _, listed, codes = (self.__doc__ or "").partition("Codes: `")
        return set(re.findall(r"`([\w.-]+)`", f"`{codes}")) if listed else None

    def labels(self) -> dict[str, str]:
        """The facts about the node by which a scheduler could place work."""
        return {}

    def gpu_readings(self) -> "Sequence[GpuReading]":
        """What it last read from the GPUs that answer, for the node's facts."""
        return ()

    def devices_in_use(self) -> bool:
        """Whether it last saw work on the devices, which keeps the deep group from running."""
        return False

    def driver_missing(self) -> bool:
        """Whether its devices' driver is not there, or has not been seen since the start. It may yet be installed."""
        return False

    async def preflight(self, host: Host) -> str:
        """Tells `doctor` what would keep this check from running. The manual fixes "" as the answer for nothing."""
        return ""

    @cached_property
    def notes(self) -> Notes:
        """What this check remembers between runs. The agent stores it with the faults."""
        return Notes()

    @property
    def source(self) -> str:
        """What the check watches. By default, its kind and a digest of its own options, which may hold a secret."""
        options = [getattr(self, name) for name in self.__struct_fields__ if name not in Check.__struct_fields__]
        return f"{self.kind} {sha256_hex(msgspec.json.encode(options, enc_hook=str))[:24]}"

    @property
    def has_generous_timeout(self) -> bool:
        """Whether runs seldom come near `timeout`, so that `doctor` need not warn that it is long."""
        return False

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class StreamCheck(Check):
    """A kind that reads a stream, such as a log. Each `run` reads on from where the last one stopped.

    The agent runs it as soon as there is data, and a gate waits briefly until that data has been judged.
    """

    async def wait_for_data(self) -> None:
        """Returns when there is something to read. It is called between runs, and is cancelled before the next."""
        raise NotImplementedError

    def has_unread(self) -> bool:
        """Whether there is data that no `run` has read yet. It must not block."""
        raise NotImplementedError

    def has_backlog(self) -> bool:
        """Whether the latest `run` stopped before the end of the stream."""
        return False


@runtime_checkable
class Watching(Protocol):
    """A polled kind that also hears events, so that a poll need not wait for its timer.

    It may also have `heard(host)`, which gives the occurrences that are known as soon as `watch` has returned.
    """

    async def watch(self, host: Host) -> None:
        """Returns when an event calls for a poll. It goes on while `run` works."""


class HostPath(str):
    """An absolute path of the host, which lies under `agent.root`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        if not isinstance(value, str) or not value.startswith("/"):
            raise BadInput(f"{value!r} is not an absolute path")
        return cls(os.path.normpath("/" + value.lstrip("/")))


def passed(subject: str, message: str = "") -> Finding:
    return Finding(subject, Outcome.PASS, message=message)


def warned(subject: str, code: str, message: str, remedy: Remedy = Remedy.NONE) -> Finding:
    return Finding(subject, Outcome.WARN, code, message, remedy)


def failed(subject: str, code: str, message: str, remedy: Remedy = Remedy.INVESTIGATE) -> Finding:
    """A finding that stops new work. The message gives the thing, what was seen and what was expected."""
    return Finding(subject, Outcome.FAIL, code, message, remedy)


def lost(finding: Finding, when: bool = True) -> Finding:
    """Marks a finding about hardware that is expected only because it was seen before."""
    return msgspec.structs.replace(finding, lost=when)


def unknown(subject: str, message: str) -> Finding:
    """A finding that the check could not tell. It is neither a reason to drain nor a pass."""
    return Finding(subject, Outcome.UNKNOWN, message=message)


def skipped(message: str, subject: str = Subject.NODE) -> Finding:
    """A finding that the check does not apply here."""
    return Finding(subject, Outcome.SKIP, message=message)
