"""Compares a check's measurements, has a suspect measured again, and turns outliers into findings."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime

from msgspec.structs import asdict, replace

from nodevet.agent.ledger import Ledger
from nodevet.agent.measurements import MAX_MEASUREMENTS, SAVE_EVERY, Measurements
from nodevet.checks import Check, unknown
from nodevet.host import Host, Hung, hardware, rdma
from nodevet.host.workload import HOT
from nodevet.model import ComparedMeasurement, Comparison, Device, Finding, Norm, Outcome, Subject, one_line
from nodevet.policy import outliers
from nodevet.policy.effect import is_problem

MAX_RUNS = 3  # the second may show a new suspect
_UNJUDGED = Outcome.SKIP, Outcome.UNKNOWN
AskPeers = Callable[[Collection[str]], Awaitable[Mapping[str, Norm]]]


class Comparer:
    def __init__(
        self, ledger: Ledger, measurements: Measurements, peers: Callable[[], AskPeers | None] = lambda: None
    ) -> None:
        self.measurements = measurements
        self.gpus: dict[str, Device] = {}  # by subject, as the driver has just listed them; only with no agent
        self._ledger = ledger
        self._peers = peers
        self._norms: dict[str, tuple[float, asyncio.Future[Mapping[str, Norm]]]] = {}  # by check, with the time

    async def judge(
        self, check: Check, host: Host, findings: list[Finding], again: Callable[[], Awaitable[list[Finding]]]
    ) -> list[Finding]:
        """The findings of a try, with an outlier's in place of its pass. `again` makes the run that confirms one."""
        name, problems = check.identity, list[Finding]()
        stored = self.measurements.of_check(name).latest
        known = earlier = [each for each in stored if each.comparison is Comparison.OUTLIER]
        faults = self._ledger.record.faults.values()
        faulty = {each.subject for each in faults if each.code == outliers.OUTLIER and name in each.findings}
        owed = [each for each in known if each.subject in faulty]
        chosen = host.workload.gpus
        spared = [each for each in stored if chosen is not None and each.subject not in chosen]
        for run in range(1, MAX_RUNS + 1):
            latest = outliers.confirm(earlier, await self._compare(check, host, findings, known, spared))
            measured = {(each.subject, each.name) for each in latest}
            # A subject that was bad and now gives no number has not thereby passed.
            missed = [each for each in owed if outliers.is_bad(each) and (each.subject, each.name) not in measured]
            if run == MAX_RUNS or not any(each.comparison is Comparison.SUSPECT for each in latest):
                break
            problems += filter(is_problem, findings)  # a wrong answer needs no second failure
            earlier = owed = [*latest, *missed]
            findings = await again()
        findings = add_problems(findings, [*problems, *outliers.to_findings(latest, under_load=check.deep)])
        passing = {finding.subject for finding in findings if finding.outcome is Outcome.PASS}
        blanket = passing == {Subject.NODE}  # a pass of the node alone speaks for every subject
        findings += [
            unknown(each.subject, f"{each.name} was not measured again; {outliers.describe(each)} before")
            for each in missed
            if each.subject in passing or blanket
        ]
        kept = {(each.subject, each.name): each for each in (*spared, *missed, *latest)}
        well = passing - {finding.subject for finding in findings if finding.outcome is not Outcome.PASS}
        await self.measurements.put(name, list(kept.values()), well, at_once=check.deep)
        return [replace(finding, measurements=()) for finding in findings]

    async def _compare(
        self,
        check: Check,
        host: Host,
        findings: Sequence[Finding],
        known: Sequence[ComparedMeasurement],
        spared: Sequence[ComparedMeasurement],
    ) -> list[ComparedMeasurement]:
        placed = await self._place(check.identity, host, findings)
        # A GPU that is tested alone may be new, and have no past. Its siblings' last values then stand in.
        subjects = {each.subject for each in placed}
        everyone = [*placed, *(each for each in spared if each.subject not in subjects)]
        past = self.measurements.of_check(check.identity).past
        accepted = {identity for identity, baseline in past.items() if baseline.accepted}
        peers = await self._find_norms(check, {outliers.group_of(each) for each in placed if each.better})
        values = {identity: baseline.value for identity, baseline in past.items()}
        return outliers.compare(everyone, peers, values, accepted, known)[: len(placed)]

    async def _place(self, check: str, host: Host, findings: Sequence[Finding]) -> list[ComparedMeasurement]:
        """The findings' measurements, each with the device or the hardware that it is of."""
        findings = [each for each in findings if each.measurements and each.outcome not in _UNJUDGED]
        # A script may have recorded a GPU with no product.
        devices = self._ledger.record.devices | self.gpus
        products = [device.product for subject, device in devices.items() if Subject.is_gpu(subject)]
        node, is_mixed = hardware.describe(host, products), len(set(products)) > 1
        boards = await _find_boards(host) if any(each.subject.startswith("ib:") for each in findings) else {}
        now, placed = datetime.now(UTC).replace(microsecond=0), {}
        for finding in findings:
            device = _identify(finding, devices)
            # Among mixed models, a GPU of no known model has no siblings. CUDA and NVML number those differently.
            unnamed = f"{finding.subject} of {node}" if is_mixed and finding.subject.startswith("gpu:") else node
            model = one_line(device.product or boards.get(finding.subject) or unnamed, 200)
            for each in finding.measurements:
                if host.workload.sustain >= HOT:
                    each = replace(each, setup=f"{each.setup}, burn-in".lstrip(", "))
                placed[finding.subject, each.name] = ComparedMeasurement(
                    **asdict(each),
                    node=self._ledger.plan.node,
                    check=check,
                    subject=finding.subject,
                    model=model,
                    uuid=device.uuid,
                    time=now,
                )
        return list(placed.values())[:MAX_MEASUREMENTS]

    async def _find_norms(self, check: Check, groups: Collection[str]) -> Mapping[str, Norm]:
        """The peers' norms. A quick check never waits for the hub, and asks it seldom."""
        if not (groups and (ask := self._peers())):
            return {}
        if check.deep:
            return await ask(groups)
        now = asyncio.get_running_loop().time()
        asked_at, answer = self._norms.get(check.identity, (-math.inf, None))
        norms = answer.result() if answer and answer.done() and not answer.cancelled() else {}
        if now - asked_at > SAVE_EVERY:
            self._norms[check.identity] = now, asyncio.ensure_future(ask(groups))
        return norms


def add_problems(findings: Sequence[Finding], bad: Sequence[Finding]) -> list[Finding]:
    """Adds bad findings to a try's. Each takes the place of its subject's pass, and keeps that one's device."""
    devices = {finding.subject: finding.device for finding in findings if finding.device}
    given = {(finding.subject, finding.code) for finding in findings if is_problem(finding)}
    added = {(f.subject, f.code): replace(f, device=f.device or devices.get(f.subject)) for f in bad}
    subjects = {finding.subject for finding in bad}
    kept = [finding for finding in findings if finding.outcome is not Outcome.PASS or finding.subject not in subjects]
    return [*kept, *(finding for key, finding in added.items() if key not in given)]


def _identify(finding: Finding, devices: Mapping[str, Device]) -> Device:
    """The finding's device. What a script leaves out is taken from the known device with that slot or UUID."""
    given = finding.device or Device("")
    uuid = given.uuid or finding.subject.partition(":")[2]
    same = (device for device in devices.values() if uuid and device.uuid == uuid and device.product)
    known = next(same, None) or devices.get(finding.subject) or given
    return Device(given.uuid or known.uuid, product=given.product or known.product)


async def _find_boards(host: Host) -> dict[str, str]:
    with contextlib.suppress(OSError, Hung):
        ports = await rdma.ports(host.within(5), counters=False)
        return {f"ib:{port.device}/{port.number}": port.board for port in ports}
    return {}
