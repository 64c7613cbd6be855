"""One try of a check: under its deadline, whatever it does, and with its text made safe."""

import asyncio
import logging

from msgspec.structs import asdict, replace

from nodevet.checks.base import Check, skipped, unknown
from nodevet.host import Host, Hung, Unreadable
from nodevet.model import MAX_EVIDENCE, Device, Finding, Outcome, Subject, as_code, one_line

MAX_FINDINGS = 256
OVERRUN = 1.0  # seconds past its deadline for a check to turn a hang into a finding
log = logging.getLogger(__name__)


async def attempt(check: Check, host: Host) -> list[Finding]:
    """Never empty, and never raises: a broken check is `unknown`."""
    try:
        async with asyncio.timeout(check.timeout + OVERRUN):
            result = await check.run(host.within(check.timeout))
        findings = [result] if isinstance(result, Finding) else list(result)
        if len(findings) > MAX_FINDINGS:
            findings.sort(key=lambda finding: list(Outcome).index(finding.outcome), reverse=True)
        return [safe(finding) for finding in findings[:MAX_FINDINGS]] or [skipped("nothing to check")]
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


def safe(finding: Finding) -> Finding:
    lines = finding.evidence[:MAX_EVIDENCE].splitlines()
    return replace(
        finding,
        subject=one_line(str(finding.subject)),
        code=as_code(finding.code),
        message=one_line(str(finding.message)),
        device=finding.device and _safe_device(finding.device),
        evidence="\n".join(one_line(line, MAX_EVIDENCE) for line in lines),
    )


def _safe_device(device: Device) -> Device:
    texts = {name: one_line(value, 96) for name, value in asdict(device).items() if isinstance(value, str)}
    numbered = device.index is not None and 0 <= device.index < 65536
    return replace(device, index=device.index if numbered else None, **texts)
