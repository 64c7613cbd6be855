"""Turns the result of a line into findings. Their messages are public, and their evidence has NHC's full text."""

import re

from msgspec.structs import replace

from nodevet.checks import failed, passed, unknown, warned
from nodevet.model import Finding, Subject
from nodevet.nhc.call import NO_FORK, Failure, Message, find_signal
from nodevet.nhc.session import LineResult

_TRIES_TO_FORK = re.compile(r"^\S+: (?:line \d+: )?fork: retry", re.MULTILINE)


def of_result(result: LineResult, where: str, output: str, *, only_die_counts: bool) -> list[Finding]:
    """The line's findings. One that is broken, killed or can't fork is `unknown`, where NHC would drain the node."""
    if (result.failures or result.status) and NO_FORK.search(output):
        return [unknown(Subject.NODE, f"{where} could not start a process")]
    if real := [each for each in result.failures if each.code != "nhc-syntax" and not _find_own_error(each, result)]:
        return [
            replace(failed(each.subject, each.code, _public(each.message)), shared=each.shared, evidence=each.message)
            for each in {(each.subject, each.code): each for each in reversed(real)}.values()
        ]
    if result.failures:
        first = result.failures[0]
        why = _find_own_error(first, result)
        return [_unknown(Message(first.message, f"{where}: {why}") if why else first.message)]
    if result.status:
        return [_of_status(result, where, output, only_die_counts)]
    if result.unknowns:
        return [_unknown(result.unknowns[0])]
    if result.warnings:
        warning = result.warnings[0]
        return [replace(warned(result.subject, "nhc-warning", _public(warning)), evidence=warning)]
    return [passed(result.subject)]


def of_timeout(seconds: object, where: str, output: str) -> Finding:
    if _TRIES_TO_FORK.search(output):  # bash spends 15 seconds on trying again
        return unknown(Subject.NODE, f"{where} could not start a process")
    return failed(Subject.NODE, "nhc-timeout", f"{where} timed out after {seconds}")


def _of_status(result: LineResult, where: str, output: str, only_die_counts: bool) -> Finding:
    status = result.status
    if status in (126, 127):
        return unknown(Subject.NODE, f"cannot run {where}: a check or program is missing, or not executable")
    if status == 2 and re.search("syntax error|unexpected EOF", output):
        return unknown(Subject.NODE, f"cannot run {where}: it has a syntax error")
    if (number := find_signal(status)) and not result.timed_out:
        return unknown(Subject.NODE, f"{where} was ended by signal {number}")
    if only_die_counts:
        return warned(Subject.NODE, "nhc-warning", f"{where} returned {status}, which with NHC_CHECK_ALL is no failure")
    return failed(Subject.NODE, "nhc-failed", f"{where} returned {status}")


def _find_own_error(failure: Failure, result: LineResult) -> str | None:
    # A site's function passes a kill on with `die $?`. A built-in's status is a count.
    number = find_signal(result.returned or failure.status)
    if number and failure.code == "nhc-failed" and not result.timed_out:
        return f"a process was ended by signal {number}"
    return failure.inconclusive


def _unknown(message: Message) -> Finding:
    return replace(unknown(Subject.NODE, _public(message)), evidence=message)


def _public(message: Message) -> str:
    return message.public.replace(":  ", ": ")
