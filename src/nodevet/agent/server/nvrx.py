"""`nvhcd.HealthCheckService`, for NVRx. Its client takes an error, silence or a long reply for health."""

import asyncio
import contextlib
import json
import logging
import re
from collections.abc import Container, Sequence
from functools import partial

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.overdue import overdue_checks
from nodevet.agent.runner import known_groups
from nodevet.api import nvhcd_pb2 as pb
from nodevet.api import privacy
from nodevet.api.job_gpus import JobGpus, has_device_nodes
from nodevet.api.serving import callers
from nodevet.api.serving.grpc import Service
from nodevet.host import Hung, file_probes
from nodevet.model import DEEP, Refused, one_line

DEADLINE = 40.0  # the client gives up at 60 s
READ_WITHIN = 3.0  # seconds for the caller's environment
MAX_LISTED = 10  # the launcher logs the whole reply
log = logging.getLogger(__name__)


class NvrxService(Service):
    """Tells a launcher whether it may train on this node, with its own GPUs."""

    descriptor = pb.DESCRIPTOR.services_by_name["HealthCheckService"]

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._quiet_until = 0.0

    async def RunHealthCheck(self, request: pb.HealthCheckRequest) -> pb.HealthCheckResponse:
        agent, now = self._agent, asyncio.get_running_loop().time()
        await agent.pace(callers.CURRENT.get())
        await agent.holds.make_way(await self._callers_gpus())
        groups = named_groups(request.args, known_groups(agent.settings.checks))
        names = agent.pool.select(groups=groups)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DEADLINE):
                await agent.pool.run(names)
                await agent.pool.read_backlogs(names)
        gpus = await self._callers_gpus()
        await agent.holds.make_way(gpus)
        reply = self._reply(gpus, overdue_checks(agent.pool, agent.ledger, names, now))
        if reply.success:
            agent.holds.note_admission(callers.CURRENT.get().pid, gpus)
        if now >= self._quiet_until:  # anyone may call, so not every call is logged
            self._quiet_until = now + 1
            log.info(
                "NVRx (%s) asked for %s: %s", callers.CURRENT.get().id, ",".join(groups), reply.error or "may start"
            )
        return reply

    async def _callers_gpus(self) -> list[str] | None:
        """The GPUs that the caller's environment names, since its request doesn't. None means all."""
        agent, process = self._agent, f"/proc/{callers.CURRENT.get().pid}"
        verdict = agent.ledger.verdict
        if policy.obstacles(verdict) == policy.obstacles(verdict, ()) and not any(h.subjects for h in verdict.holds):
            return None  # they make no difference
        probe = partial(agent.host.within(READ_WITHIN).probe, process)
        try:
            text = (await probe(file_probes.read_bytes, f"{process}/environ")).decode(errors="replace")
            variables = {name: value for name, _, value in (entry.partition("=") for entry in text.split("\0"))}
            devices = await probe(file_probes.list_folder, f"{process}/root/dev") if has_device_nodes(variables) else []
        except (Hung, OSError):
            return None
        gpus = JobGpus.from_environment(variables, devices).as_seen(agent.ledger.plan.confined)
        # Our device plugin sets this variable in each container that it gives a GPU.
        return [] if gpus is None and agent.withholds_gpus and "NVIDIA_VISIBLE_DEVICES" not in variables else gpus

    def _reply(self, gpus: list[str] | None, overdue: Sequence[str]) -> pb.HealthCheckResponse:
        verdict = privacy.public_verdict(self._agent.ledger.verdict)
        grave = policy.obstacles(verdict, gpus)
        failures = {fault.check: fault.message for fault in reversed(grave)}
        counted = self._agent.holds.counts_placed  # a launcher is inside its job, which a refusal could end
        if not failures and isinstance(answer := policy.admit(verdict, gpus, counted=counted), Refused):
            failures["pending"] = answer.reason
        for name in overdue:  # a hang is a failure, of this call at least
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
