"""The gRPC service `nodevet.v1.Agent`."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from enum import StrEnum
from functools import lru_cache, partial
from typing import TypeVar

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.api import privacy
from nodevet.api.protobuf import time_of, to_message
from nodevet.api.serving import callers
from nodevet.api.serving.grpc import Service
from nodevet.api.v1 import agent_pb2 as pb
from nodevet.config import suggest
from nodevet.errors import BadInput
from nodevet.host import Hung
from nodevet.model import (
    ActiveTestProgress,
    ActiveTestReport,
    Comparison,
    Event,
    Finding,
    Outcome,
    Remedy,
    Severity,
    Subject,
    Verdict,
    as_code,
    one_line,
)

Word = TypeVar("Word", bound=StrEnum)


class AgentService(Service):
    descriptor = pb.DESCRIPTOR.services_by_name["Agent"]

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._ledger = agent.ledger

    async def GetVerdict(self, request: pb.GetVerdictRequest) -> pb.Verdict:
        return _verdict_for_caller(await self._agent.current_verdict())

    async def RunChecks(self, request: pb.RunChecksRequest) -> pb.Verdict:
        return _verdict_for_caller(await self._agent.run_checks(callers.CURRENT.get(), request.checks, request.groups))

    async def WatchVerdicts(self, request: pb.WatchVerdictsRequest) -> AsyncIterator[pb.Verdict]:
        async for verdict in self._ledger.verdicts():
            yield _verdict_for_caller(verdict)

    def WatchEvents(self, request: pb.WatchEventsRequest) -> AsyncIterator[pb.Event]:
        after = request.after if request.HasField("after") else self._ledger.journal.published
        return _events_for_caller(self._ledger.events(after))

    def GetHistory(self, request: pb.GetHistoryRequest) -> AsyncIterator[pb.Event]:
        since = time_of(request.since).timestamp()
        until = time_of(request.until).timestamp() if request.HasField("until") else float("inf")
        return _events_for_caller(self._ledger.journal.read_between(since, until))

    async def GetBlame(self, request: pb.GetBlameRequest) -> pb.Blame:
        until = time_of(request.until) if request.HasField("until") else None
        caller = callers.CURRENT.get()
        await (self._agent.pace(caller) if until else self._agent.run_checks(caller, within=120))
        gpus = [*filter(None, request.gpus.split(","))] if request.HasField("gpus") else None
        return to_message(await self._agent.jobs.blame(caller, time_of(request.since), until, gpus), pb.Blame)

    async def Report(self, request: pb.ReportRequest) -> pb.Change:
        by = await _require_operator("report a fault")
        if not one_line(request.message):
            raise BadInput("a report needs a message that says what is wrong")
        critical = _parse_enum(Severity, request.severity or Severity.CRITICAL) is Severity.CRITICAL
        finding = Finding(
            Subject.parse(request.subject) or Subject.NODE,
            Outcome.FAIL if critical else Outcome.WARN,
            as_code(request.code) or "reported",
            one_line(request.message),
            _parse_enum(Remedy, request.remedy or Remedy.INVESTIGATE),
        )
        return self._change(await self._ledger.apply(partial(policy.report, finding=finding, by=by)))

    async def Clear(self, request: pb.ClearRequest) -> pb.Change:
        by = await _require_operator("clear a fault")
        if bool(request.matching) == request.all:
            raise BadInput("name a fault by its check, subject or code, or ask for all; not both")
        words = tuple(Subject.parse(word) for word in request.matching)
        return self._change(
            await self._agent.clear(words, by, one_line(request.reason), forget=request.forget, verify=request.verify)
        )

    async def Silence(self, request: pb.SilenceRequest) -> pb.Change:
        by = await _require_operator("silence a check")
        check, until, reason = one_line(request.check), time_of(request.until), one_line(request.reason)
        step = partial(policy.silence, check=check, until=until, by=by, reason=reason)
        return self._change(await self._ledger.apply(partial(step, code=request.code, subject=request.subject)))

    async def SilenceFaults(self, request: pb.SilenceRequest) -> pb.Change:
        return await self.Silence(request)

    async def SetMaintenance(self, request: pb.SetMaintenanceRequest) -> pb.Change:
        by = await _require_operator("take the node for maintenance")
        return self._change(await self._agent.maintain(time_of(request.until), by, one_line(request.reason)))

    async def RunTests(self, request: pb.RunTestsRequest) -> AsyncIterator[pb.RunTestsReply]:
        tester, steps = self._agent.tester, asyncio.Queue[ActiveTestProgress | None]()
        by = await tester.name_caller(callers.CURRENT.get())
        run = tester.run(
            request.checks, by=by, reason="asked for", seconds=request.seconds, on_progress=steps.put_nowait
        )
        task = asyncio.create_task(run)
        task.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            while step := await steps.get():
                yield pb.RunTestsReply(progress=to_message(step, pb.ActiveTestProgress))
            yield pb.RunTestsReply(report=to_message(task.result(), pb.ActiveTestReport))
        finally:
            if not task.cancelling():
                task.cancel()

    async def GetMeasurements(self, request: pb.GetMeasurementsRequest) -> pb.ActiveTestReport:
        await self._agent.pace(callers.CURRENT.get())  # there can be thousands
        latest = tuple(self._agent.measurements.latest())
        outliers = tuple(each for each in latest if each.comparison is Comparison.OUTLIER)
        report = ActiveTestReport(nodes=(self._ledger.plan.node,), outliers=outliers, measurements=latest)
        return to_message(report, pb.ActiveTestReport)

    async def GetLabels(self, request: pb.GetLabelsRequest) -> pb.Labels:
        return pb.Labels(labels=self._agent.labels())

    async def GetEvidence(self, request: pb.GetEvidenceRequest) -> AsyncIterator[pb.EvidenceFile]:
        callers.CURRENT.get().require_operator("see raw evidence")
        for name, check in self._agent.settings.checks.items():
            try:
                data = await check.evidence(self._agent.host.new_round().within(5))
            except (OSError, Hung) as error:
                data = f"could not be read: {error}\n".encode(errors="replace")
            if data:
                yield pb.EvidenceFile(name=f"{name}.log", data=data)

    def _change(self, events: Sequence[Event]) -> pb.Change:
        return pb.Change(
            events=[to_message(event, pb.Event) for event in events], verdict=_verdict_for_caller(self._ledger.verdict)
        )


async def _require_operator(to: str) -> str:
    caller = callers.CURRENT.get()
    caller.require_operator(to)
    return await caller.name()


def _verdict_for_caller(verdict: Verdict) -> pb.Verdict:
    return _encode_verdict(verdict, callers.CURRENT.get().operator)


@lru_cache(maxsize=2)
def _encode_verdict(verdict: Verdict, operator: bool) -> pb.Verdict:
    return to_message(verdict if operator else privacy.public_verdict(verdict), pb.Verdict)


async def _events_for_caller(events: AsyncIterator[Event]) -> AsyncIterator[pb.Event]:
    caller = callers.CURRENT.get()
    async for event in events:
        # By its id, a guest has no jobs: many containers share one uid.
        if shown := event if caller.operator else privacy.event_for(caller.id, event):
            yield to_message(shown, pb.Event)


def _parse_enum(kind: type[Word], text: str) -> Word:
    try:
        return kind(text.strip().lower())
    except ValueError:
        raise BadInput(f"unknown {kind.__name__.lower()} {text[:64]!r}; {suggest(text[:64], map(str, kind))}") from None
