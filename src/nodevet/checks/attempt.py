"""Makes one try of a check, under its deadline, and makes the findings safe to store and show."""

import asyncio
import logging
import math
from collections import Counter
from typing import Self

from msgspec.structs import asdict, replace

from nodevet.checks.base import Check, skipped, unknown
from nodevet.host import Host, Hung, Unreadable
from nodevet.host.workload import TERM_GRACE
from nodevet.model import MAX_EVIDENCE, Better, Device, Finding, Measurement, Outcome, Subject, as_code, one_line
from nodevet.policy.opening import class_of

MAX_FINDINGS = 256  # that are polled
MAX_OCCURRENCES = 4096  # of each class
LATE, STALLED = 0.8, 0.25  # of the timeout: a try that took that long, with the agent stalled that long, proves no hang
OVERRUN = 1.0  # seconds past its deadline for a check to turn a hang into a finding
log = logging.getLogger(__name__)


async def attempt(check: Check, host: Host) -> list[Finding]:
    """Tries a check once. It never raises and always gives a finding: a broken check is `unknown`."""
    with _StallMeter(check.timeout / 10) as meter:
        findings = await _run(check, host)
    if meter.elapsed >= check.timeout * LATE and meter.stalled >= check.timeout * STALLED:
        # The answer may have come in time, with nobody there to take it.
        why = f"no answer within {check.timeout}, but the agent itself was stalled for {meter.stalled:.1f}s"
        doubted = [each for each in findings if each.outcome is Outcome.FAIL and check.may_be_timeout(each)]
        return [unknown(each.subject, why) if each in doubted else each for each in findings]
    return findings


async def _run(check: Check, host: Host) -> list[Finding]:
    try:
        host = host.within(timeout := check.timeout + host.workload.sustain)
        host.term_grace = TERM_GRACE if check.deep else 0.0
        async with asyncio.timeout(timeout + host.term_grace + OVERRUN):
            result = await check.run(host)
        findings = [result] if isinstance(result, Finding) else list(result)
        return [sanitize(finding) for finding in _within_limits(findings)] or [skipped("nothing to check")]
    except (Hung, TimeoutError):
        problem = f"no answer within {check.timeout}"
    except Unreadable as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
    except (Exception, SystemExit) as error:
        log.debug("a %s check crashed", check.kind, exc_info=True)
        problem = f"the check crashed: {error!r}"
    return [unknown(Subject.NODE, one_line(problem))]


def _within_limits(findings: list[Finding]) -> list[Finding]:
    """Cuts each class of finding by itself, so that a storm of one hides no other. Occurrences keep their order."""
    if len(findings) <= MAX_FINDINGS:
        return findings
    counts: Counter[object] = Counter()
    polled, occurrences = [], []
    for finding in findings:
        counts[kind := class_of(finding)] += 1
        if not finding.occurrence:
            polled.append((list(Outcome).index(finding.outcome), -counts[kind], finding))
        elif counts[kind] <= MAX_OCCURRENCES:
            occurrences.append(finding)
    polled.sort(key=lambda entry: entry[:2], reverse=True)  # the worst outcome first, and then its classes in turn
    return [*occurrences, *(finding for *_, finding in polled[:MAX_FINDINGS])]


def sanitize(finding: Finding) -> Finding:
    """The finding with its texts cut to length, and with no control characters."""
    lines = finding.evidence[:MAX_EVIDENCE].splitlines()
    return replace(
        finding,
        subject=one_line(str(finding.subject)),
        code=as_code(finding.code),
        message=one_line(str(finding.message)),
        device=finding.device and _sanitize_device(finding.device),
        evidence="\n".join(one_line(line, MAX_EVIDENCE) for line in lines),
        measurements=tuple(_sanitize_measurement(each) for each in finding.measurements if math.isfinite(each.value)),
    )


def _sanitize_measurement(measurement: Measurement) -> Measurement:
    texts = {"name": one_line(measurement.name, 64), "unit": one_line(measurement.unit, 24)}
    texts["setup"] = one_line(measurement.setup, 200)
    better = Better(measurement.better) if measurement.better else None  # a plug-in may give the plain word
    return replace(measurement, value=float(measurement.value), better=better, **texts)


def _sanitize_device(device: Device) -> Device:
    texts = {name: one_line(value, 96) for name, value in asdict(device).items() if isinstance(value, str)}
    numbered = device.index is not None and 0 <= device.index < 65536
    return replace(device, index=device.index if numbered else None, **texts)


class _StallMeter:
    """Adds up how late a timer fires while the block runs, as the agent was stopped, swapped out or starved."""

    def __init__(self, step: float) -> None:
        self.elapsed = 0.0
        self.stalled = 0.0
        self._step = step  # a block shorter than this costs no wake-up
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> Self:
        self._began = self._loop.time()
        self._timer = self._loop.call_later(self._step, self._tick)
        return self

    def _tick(self) -> None:
        self._count_delay()
        self._timer = self._loop.call_later(self._step, self._tick)

    def _count_delay(self) -> None:
        if (late := self._loop.time() - self._timer.when()) > self._step / 2:  # less is an ordinary busy moment
            self.stalled += late

    def __exit__(self, *_: object) -> None:
        self._count_delay()
        self._timer.cancel()
        self.elapsed = self._loop.time() - self._began
