import asyncio

import pytest
from machine import brief, run

from nodevet.checks import Check, failed, passed
from nodevet.checks.attempt import MAX_FINDINGS
from nodevet.config import Duration
from nodevet.host import Hung, Unreadable


class Given(Check, tag="given"):
    result: object = None

    async def run(self, host):
        if isinstance(self.result, BaseException):
            raise self.result
        return await self.result() if callable(self.result) else self.result


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (ValueError("oops"), "the check crashed: ValueError('oops')"),
        (SystemExit(1), "the check crashed: SystemExit(1)"),
        (None, "the check crashed: TypeError"),
        (["fine"], "the check crashed: AttributeError"),
        (Unreadable("no such source"), "no such source"),
        (PermissionError(13, "Permission denied", "/x"), "/x: Permission denied"),
        (Hung(""), "no answer within 0.01s"),
        (lambda: asyncio.Event().wait(), "no answer within 0.01s"),
    ],
)
def test_a_broken_check_is_unknown(result, message):
    [finding] = run(Given(result=result, timeout=Duration(0.01)))
    assert finding.outcome == "unknown"
    assert finding.message.startswith(message)


def test_no_findings_is_a_skip():
    assert brief(run(Given(result=[]))) == ["skip node"]


def test_a_failure_is_not_lost_among_too_many_passes():
    findings = run(Given(result=[*(passed(f"disk:{n}") for n in range(1000)), failed("disk:last", "bad", "bad")]))
    assert (len(findings), findings[0].subject) == (MAX_FINDINGS, "disk:last")


def test_text_is_made_safe():
    [finding] = run(Given(result=failed("a\nb", "Bad Thing!", "\x1b[31mred\x1b[0m\nline")))
    assert (finding.subject, finding.code, finding.message) == ("a b", "bad-thing", "red line")
