"""The agent's last verdict, in a file beside its socket, so that its faults count for everybody while it is away."""

import contextlib
import os
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nodevet.api import privacy, wire
from nodevet.config.document import DEFAULT_FILE
from nodevet.model import HoldKind, Severity, State, Verdict
from nodevet.runtime.digest import sha256_hex
from nodevet.runtime.files import write_atomically

SUFFIX = ".verdict"
MAX_SIZE = 16 * 2**20
CAP_STANDS = 20.0  # seconds after the hub's last answer; enough for an agent's restart


class LastVerdict(msgspec.Struct, frozen=True):
    """What anybody may ask the agent, and digests of the paths by which a gate can tell whose verdict it is."""

    verdict: Verdict
    uid: int
    confined: bool
    config: tuple[str, ...]
    state_dir: tuple[str, ...]

    @property
    def has_other_rights(self) -> bool:
        """Whether the agent's checks may fail for us only because we are another user."""
        return os.geteuid() not in (0, self.uid)

    def has_config(self, config: Path | None) -> bool:
        return not set(self.config).isdisjoint(_digests(config or DEFAULT_FILE))

    def has_state_dir(self, folder: Path) -> bool:
        return not set(self.state_dir).isdisjoint(_digests(folder))

    def standing(self) -> Verdict:
        """The verdict as it counts now: a silence or a hold may have ended, and nothing is starting any more."""
        now, verdict = datetime.now(UTC), self.verdict
        silences = tuple(silence for silence in verdict.silences if silence.until > now)
        unsilenced = (f for f in verdict.faults if not any(s.covers(f.check, f.subject, f.code) for s in silences))
        ended = {fault: replace(fault, silenced=False) for fault in unsilenced}
        maintenance = verdict.maintenance if verdict.maintenance and verdict.maintenance.until > now else None
        over = HoldKind.MAINTENANCE if verdict.maintenance and not maintenance else None
        holds = tuple(hold for hold in verdict.holds if hold.until > now and hold.kind is not over)
        closed = (maintenance and not maintenance.admits_jobs) or any(not hold.admits_jobs for hold in holds)
        return replace(
            verdict,
            state=State.DEGRADED if verdict.state is State.PENDING and not closed else verdict.state,
            holds=holds,
            faults=tuple(ended.get(fault, fault) for fault in verdict.faults),
            silences=silences,
            maintenance=maintenance,
            waiting_for=(),
        )


class LastVerdictWriter:
    """Keeps the file beside each of an agent's sockets."""

    def __init__(self, sockets: list[str], config: Path | None, state_dir: Path, confined: bool) -> None:
        self._paths = [Path(socket + SUFFIX) for socket in sockets]
        self._whose = confined, _digests(config or DEFAULT_FILE), _digests(state_dir)

    def write(self, verdict: Verdict) -> bool:
        """Writes the files, and returns whether all went well. It blocks."""
        faults = tuple(fault for fault in verdict.faults if fault.severity is Severity.CRITICAL)
        public = privacy.public_verdict(replace(verdict, faults=faults, checks=()))
        data, written = msgspec.json.encode(LastVerdict(public, os.geteuid(), *self._whose)), True
        for path in self._paths:
            try:
                write_atomically(path, data, 0o644, sync=False)  # the verdict waits; the store outlasts a power cut
            except (OSError, ValueError):
                written = False
                with contextlib.suppress(OSError):
                    path.unlink()  # it may hold a fault that has cleared
        return written

    def touch(self) -> None:
        """Dates the files anew, which keeps their capped faults capped. It blocks."""
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.utime(path)


def read_all(sockets: Iterable[str]) -> dict[str, LastVerdict]:
    """The last verdict of each agent that has left one, by its socket."""
    found = {}
    for socket in filter(None, sockets):
        path = Path(socket + SUFFIX)
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            if path.is_file() and (status := path.stat()).st_size <= MAX_SIZE:
                last = wire.from_json(path.read_bytes(), LastVerdict)
                found[socket] = last if abs(time.time() - status.st_mtime) < CAP_STANDS else _without_cap(last)
    return found


def _without_cap(last: LastVerdict) -> LastVerdict:
    """A node whose agent stays away can't ask the hub, so it decides alone."""
    if not (capped := [fault for fault in last.verdict.faults if fault.capped]):
        return last
    faults = tuple(replace(fault, capped=False) for fault in last.verdict.faults)
    verdict = replace(last.verdict, state=State.UNHEALTHY, would_be=None, reason=capped[0].message, faults=faults)
    return replace(last, verdict=verdict)


def _digests(path: Path) -> tuple[str, ...]:
    # Both, since a push may point a link at a new release, and two links may lead to one file.
    return tuple(sha256_hex(os.fsencode(form(path)))[:16] for form in (os.path.abspath, os.path.realpath))
