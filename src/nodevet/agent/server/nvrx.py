"""`nvhcd.HealthCheckService`, for NVRx. Its client takes an error, silence or a long reply for health."""

import asyncio
import contextlib
import json
import logging
import re
from collections.abc import Container, Sequence

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.runner import known_groups
from nodevet.api import nvhcd_pb2 as pb
from nodevet.api import privacy
from nodevet.api.serving import callers
from nodevet.api.serving.grpc import Service
from nodevet.model import DEEP, Scope, Severity, one_line

DEADLINE = 40.0  # the client gives up at 60 s
MAX_LISTED = 10  # the launcher logs the whole reply
log = logging.getLogger(__name__)


class NvrxService(Service):
    descriptor = pb.DESCRIPTOR.services_by_name["HealthCheckService"]

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._quiet_until = 0.0

    async def RunHealthCheck(self, request: pb.HealthCheckRequest) -> pb.HealthCheckResponse:
        agent, now = self._agent, asyncio.get_running_loop().time()
        await agent.pace(callers.CURRENT.get())
        groups = named_groups(request.args, known_groups(agent.settings.checks))
        runs = agent.pool.start(agent.pool.select(groups=groups))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DEADLINE):
                for done in runs.values():
                    await done.wait()
        # A slow check that waited behind its own earlier run is not hung, if that run has ended meanwhile.
        late = [agent.pool.runners.get(name) for name, done in runs.items() if not done.is_set()]
        reply = self._reply([runner.name for runner in late if runner and runner.finished < now])
        if now >= self._quiet_until:  # anyone may call, so not every call is logged
            self._quiet_until = now + 1
            log.info(
                "NVRx (%s) asked for %s: %s", callers.CURRENT.get().id, ",".join(groups), reply.error or "may start"
            )
        return reply

    def _reply(self, unfinished: Sequence[str]) -> pb.HealthCheckResponse:
        verdict, plan = privacy.public_verdict(self._agent.ledger.verdict), self._agent.ledger.plan
        gpus = () if self._agent.withholds_gpus else None  # those that count: the caller's were well when it got them
        grave = [f for f in verdict.faults if f.stops_work and (gpus is None or f.scope is Scope.NODE)]
        failures = {fault.check: fault.message for fault in reversed(grave)}
        if not failures and (pending := policy.obstacle(verdict, gpus)):
            failures["pending"] = pending
        silenced = {silence.check for silence in verdict.silences}
        for name in unfinished:  # a hang is a failure, of this call at least
            terms = plan.checks.get(name)
            decisive = terms and terms.severity is Severity.CRITICAL and not terms.fail_for
            if decisive and not plan.observes(name) and name not in silenced:
                failures.setdefault(name, f"no result within {DEADLINE:g}s")
        failed = sorted(failures)[:MAX_LISTED]
        output = {
            "fail_count": len(failed),  # the releases disagree on which of these two they read
            "failed_checks": failed,
            "node": verdict.node,
            "state": verdict.state,
            "remedy": verdict.remedy,
            "warnings": sorted({fault.check for fault in verdict.faults if fault not in grave})[:MAX_LISTED],
        }
        error = "; ".join(one_line(f"{name}: {failures[name]}", 200) for name in failed)
        return pb.HealthCheckResponse(
            success=not failed, exit_code=int(bool(failed)), output=json.dumps(output), error=error
        )


def named_groups(args: Sequence[str], known: Container[str]) -> list[str]:
    """The groups after `--group`. What we don't know is ignored, and never makes a node unhealthy."""
    groups, listing = [], False
    for word in (word for arg in args for word in re.split(r"[=,\s]+", arg.lower())):
        if word.startswith("-"):
            listing = word in ("--group", "--groups")
        elif listing and word in known and word != DEEP:
            groups.append(word)
    return list(dict.fromkeys(groups)) or ["epilog"]
