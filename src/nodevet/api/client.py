"""A small, typed, blocking client of the agent."""

import asyncio
import os
import ssl
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from concurrent.futures import Future
from datetime import datetime
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpclib.client import Channel
from grpclib.config import Configuration
from grpclib.const import Cardinality, Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from msgspec import Struct
from msgspec.structs import replace

from nodevet.api import gate
from nodevet.api.endpoint import Endpoint, Tls, discover
from nodevet.api.protobuf import from_message, to_message
from nodevet.api.v1 import agent_pb2 as pb
from nodevet.errors import BadInput, NodevetError, NotPermitted, TimedOut, Unreachable
from nodevet.model import (
    ActiveTestProgress,
    ActiveTestReport,
    Blame,
    Culprit,
    Event,
    Remedy,
    Severity,
    Subject,
    Verdict,
)
from nodevet.policy import may_start

__all__ = ["BadInput", "Change", "Client", "NotPermitted", "TimedOut", "Tls", "Unreachable", "may_start"]

T = TypeVar("T")
_SERVICE = pb.DESCRIPTOR.services_by_name["Agent"]
_LOOPS: dict[int, asyncio.AbstractEventLoop] = {}
_ERRORS: dict[Status, type[NodevetError]] = {
    Status.INVALID_ARGUMENT: BadInput,
    Status.RESOURCE_EXHAUSTED: BadInput,
    Status.PERMISSION_DENIED: NotPermitted,
    Status.UNAUTHENTICATED: NotPermitted,
    Status.DEADLINE_EXCEEDED: TimedOut,
}


class Change(Struct, frozen=True):
    """What an operator's call did, and the verdict after it."""

    verdict: Verdict
    events: tuple[Event, ...] = ()


class _TestsReply(Struct):
    progress: ActiveTestProgress | None = None
    report: ActiveTestReport | None = None


class _File(Struct):
    name: str
    data: bytes


class Client:
    """A client of one agent. Threads may share it.

    Calls raise `Unreachable`, `TimedOut`, `NotPermitted` or `BadInput`. If you give no `endpoint`, it finds the user's
    agent or the system's. `HOST:PORT` needs `tls`.
    """

    def __init__(
        self,
        endpoint: str | os.PathLike[str] | None = None,
        *,
        tls: Tls | None = None,
        timeout: float = gate.QUICK_TIMEOUT,
    ) -> None:
        self.endpoint = discover() if endpoint is None else Endpoint.parse(endpoint)
        self.timeout = timeout
        if self.endpoint.host and not tls:
            raise BadInput(f"{self.endpoint} is a TCP endpoint, which needs a TLS certificate, its key and a CA")
        self._context = tls.context(server=False) if tls and self.endpoint.host else None
        self._channels: set[Channel] = set()

    def verdict(self) -> Verdict:
        return self._call("GetVerdict", {}, Verdict, self.timeout)

    def run(
        self, checks: Iterable[str] = (), groups: Iterable[str] = (), *, timeout: float | None = gate.FRESH_TIMEOUT
    ) -> Verdict:
        """Runs those checks and groups afresh, or every quick check if you name none."""
        return self._call("RunChecks", {"checks": _names(checks), "groups": _names(groups)}, Verdict, timeout)

    def test(
        self,
        checks: Iterable[str] = (),
        *,
        seconds: float = 0,
        on_progress: Callable[[ActiveTestProgress], object] = lambda progress: None,
    ) -> ActiveTestReport:
        """Runs those tests, or all, once the node's jobs have ended. `seconds` makes it a burn-in."""
        for reply in self._stream("RunTests", {"checks": _names(checks), "seconds": float(seconds)}, _TestsReply, None):
            if reply.report:
                return reply.report
            if reply.progress:
                on_progress(reply.progress)
        raise Unreachable(f"lost the agent at {self.endpoint} before the tests had ended")

    def measurements(self) -> ActiveTestReport:
        """Returns every check's latest measurements, and the outliers among them."""
        return self._call("GetMeasurements", {}, ActiveTestReport, self.timeout)

    def watch(self) -> Iterator[Verdict]:
        """Yields the current verdict, then each new one."""
        return self._stream("WatchVerdicts", {}, Verdict, None)

    def events(self, after: int | None = None) -> Iterator[Event]:
        """Yields every event after the one with this id, then each new one.

        0 starts at the oldest event. None gives only new ones.
        """
        return self._stream("WatchEvents", {"after": after}, Event, None)

    def history(self, since: datetime | None = None, until: datetime | None = None) -> Iterator[Event]:
        """Yields the stored events, oldest first. A time with no zone is local."""
        span = {"since": since and since.astimezone(), "until": until and until.astimezone()}
        return self._stream("GetHistory", span, Event, self.timeout)

    def report(
        self,
        message: str,
        *,
        subject: str = Subject.NODE,
        code: str = "reported",
        severity: Severity = Severity.CRITICAL,
        remedy: Remedy = Remedy.INVESTIGATE,
    ) -> Change:
        """Opens a fault that only an operator can clear."""
        request = {"message": message, "subject": subject, "code": code, "severity": severity, "remedy": remedy}
        return self._call("Report", request, Change, self.timeout)

    def clear(
        self, *matching: str, all: bool = False, reason: str = "", forget: bool = False, verify: bool = False
    ) -> Change:
        """Clears each fault that has all of `matching` among its check, subject and code.

        Hardware that is still gone opens its fault again, unless `forget` accepts the loss. With `verify`, the faults
        stay open until the checks and the tests have passed.
        """
        if verify:  # an agent that has no measurements would ignore `verify`, and clear outright
            self.measurements()
        request = {"matching": matching, "all": all, "reason": reason, "forget": forget, "verify": verify}
        return self._call("Clear", request, Change, self.timeout)

    def silence(
        self, check: str, until: datetime | None, *, reason: str = "", code: str = "", subject: str = ""
    ) -> Change:
        """Keeps the check's faults, or those with this code and subject, from stopping work. None ends the silence."""
        request = {"check": check, "until": until and until.astimezone(), "reason": reason}
        method = "SilenceFaults" if code or subject else "Silence"
        return self._call(method, {**request, "code": code, "subject": subject}, Change, self.timeout)

    def maintenance(self, until: datetime | None, *, reason: str = "") -> Change:
        """Keeps work out and pauses the quick checks until then. None ends it.

        It returns once the agent has let go of the GPUs.
        """
        request = {"until": until and until.astimezone(), "reason": reason}
        return self._call("SetMaintenance", request, Change, self.timeout)

    def blame(self, since: datetime, until: datetime | None = None, gpus: Iterable[str | int] | None = None) -> Blame:
        """Says whether a critical fault overlapped a job. If you give no `until`, the checks run afresh first."""
        span = {"since": since.astimezone(), "until": until and until.astimezone()}
        listed = None if gpus is None else ",".join(map(str, gpus))
        answer = self._call("GetBlame", {**span, "gpus": listed}, Blame, gate.FRESH_TIMEOUT)
        if answer.culprit is Culprit.NODE and not answer.nodes:  # from an agent of 0.1.0
            return replace(answer, nodes=(answer.node,))
        return answer

    def labels(self) -> dict[str, str]:
        return self._call("GetLabels", {}, dict[str, dict[str, str]], self.timeout)["labels"]

    def evidence(self) -> dict[str, bytes]:
        """Returns raw files by name, such as the kernel's latest lines."""
        files = self._stream("GetEvidence", {}, _File, self.timeout)
        return {file.name: file.data for file in files}

    def close(self) -> None:
        """Ends the streams that are still open."""
        for channel in list(self._channels):
            _loop().call_soon_threadsafe(channel.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: dict[str, Any], kind: type[T], timeout: float | None) -> T:
        (reply,) = self._stream(method, request, kind, timeout)
        return reply

    def _stream(self, method: str, request: dict[str, Any], kind: type[T], timeout: float | None) -> Iterator[T]:
        replies = self._exchange(method, request, timeout)
        _next(replies)  # a stream begins now, and not when it is first read
        return (from_message(reply, kind) for reply in iter(lambda: _next(replies), None))

    async def _exchange(
        self, name: str, request: dict[str, Any], timeout: float | None
    ) -> AsyncGenerator[Message | None, None]:
        """Makes one call, with `timeout` for each reply. Yields None once the agent accepts it, then the replies."""
        method, where = _SERVICE.methods_by_name[name], self.endpoint
        types = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        pings = Configuration(  # so that a stream notices an agent that has frozen
            _keepalive_time=max(self.timeout, 1.0),
            _keepalive_timeout=max(self.timeout, 1.0),
            _http2_max_pings_without_data=0,
            _http2_min_sent_ping_interval_without_data=0.5,
        )
        if where.path:
            channel = Channel(path=where.path, config=pings)
        else:
            channel = Channel(where.host, where.port, ssl=self._context, config=pings)
        self._channels.add(channel)
        cardinality = Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
        timeout, message_timeout = (None, timeout) if method.server_streaming else (timeout, None)
        try:
            async with channel.request(f"/{_SERVICE.full_name}/{name}", cardinality, *types, timeout=timeout) as stream:
                async with asyncio.timeout(self.timeout):
                    await stream.send_message(to_message(request, types[0]), end=True)
                    await stream.recv_initial_metadata()  # the agent sends it at once, so a frozen one shows
                yield None
                while (reply := await asyncio.wait_for(stream.recv_message(), message_timeout)) is not None:
                    yield reply
        except GRPCError as error:
            if error.status is Status.UNIMPLEMENTED:
                raise Unreachable(f"the agent at {where} is too old for this; upgrade it") from None
            raise _ERRORS.get(error.status, Unreachable)(error.message or error.status.name) from None
        except TimeoutError:
            raise TimedOut(f"the agent at {where} did not answer in time") from None
        except ssl.SSLError as error:
            raise NotPermitted(f"TLS with {where} failed: {getattr(error, 'verify_message', error.reason)}") from None
        except PermissionError:
            raise NotPermitted(f"this user may not open {where}") from None
        except (FileNotFoundError, ConnectionRefusedError):
            advice = "start one with `nodevet serve`, or use `nodevet check`"
            raise Unreachable(f"no agent listens at {where}; {advice}") from None
        except (OSError, StreamTerminatedError, ProtocolError) as error:
            hint = "; does it trust this client's certificate?" if where.host else ""
            raise Unreachable(f"lost the agent at {where}: {getattr(error, 'strerror', None) or error}{hint}") from None
        finally:
            self._channels.discard(channel)
            channel.close()


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _next(replies: AsyncGenerator[Message | None, None]) -> Message | None:
    async def step() -> Message | None:
        return await anext(replies, None)

    # The coroutine is made in the loop's thread: here, a Ctrl-C could leave it unawaited, and Python would warn.
    loop, started = _loop(), SimpleQueue[Future[Message | None]]()
    loop.call_soon_threadsafe(lambda: started.put(asyncio.run_coroutine_threadsafe(step(), loop)))
    return started.get().result()


def _loop() -> asyncio.AbstractEventLoop:
    """Returns this process's event loop, which has a thread of its own: the caller may be running another loop."""
    made = asyncio.new_event_loop() if os.getpid() not in _LOOPS else None
    if made and _LOOPS.setdefault(os.getpid(), made) is made:
        threading.Thread(target=made.run_forever, daemon=True).start()
    return _LOOPS[os.getpid()]
