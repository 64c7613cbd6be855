"""A node on a made-up clock, so that a policy test reads as a timeline."""

from datetime import UTC, datetime, timedelta

import msgspec

from nodevet import policy
from nodevet.config import Duration
from nodevet.model import Device, Finding, Mode, Occurrence, Outcome, Remedy
from nodevet.policy import CheckPolicy, CheckReport, Now, Plan, Record

START = datetime(2026, 3, 2, 11, tzinfo=UTC)
GPU0, GPU1 = "gpu:0000:3b:00", "gpu:0000:5e:00"


def finding(outcome, subject="node", code="", remedy="none", uuid=None, **others):
    device = uuid and Device(uuid, {GPU0: 0, GPU1: 1}.get(subject))
    return Finding(
        subject, Outcome(outcome), code, f"{subject} {code or outcome}", Remedy(remedy), device=device, **others
    )


def ok(subject="node", **others):
    return finding("pass", subject, **others)


def fail(subject="node", code="broken", remedy="investigate", **others):
    return finding("fail", subject, code, remedy, **others)


def warn(subject="node", code="broken", **others):
    return finding("warn", subject, code, **others)


def unknown(subject="node"):
    return finding("unknown", subject)


def logged(node, finding, **how):
    return msgspec.structs.replace(finding, occurrence=Occurrence(node.now.time, **how))


class Sourced(CheckPolicy, kw_only=True):
    watches: str = ""

    @property
    def source(self):
        return self.watches


def terms(every=30, fail_for=0, fail_after=1, recover_after=1, source="", **others):
    spans = {"every": Duration(every), "fail_for": Duration(fail_for)}
    return Sourced(**spans, fail_after=fail_after, recover_after=recover_after, watches=source, **others)


def deep(**others):
    return terms(groups=("deep",), **others)


class Node:
    def __init__(self, *, boot_grace=0, mode="enforce", **checks):
        self.plan = Plan("gpu017", checks, Mode(mode), boot_grace)
        self.record, self.events = Record(), []
        self.second = self.booted = self.boots = self.skew = 0

    def at(self, second):
        assert second >= self.second
        self.second = second
        return self

    @property
    def now(self):
        uptime = self.second - self.booted
        return Now(START + timedelta(seconds=self.second + self.skew), uptime, f"boot-{self.boots}", uptime)

    def apply(self, function, *args):
        before = msgspec.json.encode(self.record)
        record, events = function(self.record, self.plan, self.now, *args)
        assert msgspec.json.encode(self.record) == before, "the policy must be pure"
        self.record = record
        self.events += events
        return self.verdict.state

    def sees(self, check, *findings):
        return self.apply(policy.observe, CheckReport(check, findings))

    def waits(self):
        return self.apply(policy.advance)

    def reboots(self):
        self.boots, self.booted = self.boots + 1, self.second
        return self.restarts()

    def restarts(self):
        self.record = msgspec.json.decode(msgspec.json.encode(self.record.durable()), type=Record)
        return self.waits()

    def reloads(self, **checks):
        self.plan = msgspec.structs.replace(self.plan, checks=checks)
        return self.waits()

    def reports(self, finding):
        return self.apply(policy.report, finding, "root")

    def clears(self, *words):
        return self.apply(policy.clear, words, "root")

    def silences(self, check, seconds, code="", subject=""):
        return self.apply(policy.silence, check, self.now.time + timedelta(seconds=seconds), "root", "", code, subject)

    def maintains(self, seconds):
        return self.apply(policy.maintain, self.now.time + timedelta(seconds=seconds), "root")

    @property
    def verdict(self):
        return policy.verdict(self.record, self.plan)

    @property
    def fault(self):
        (fault,) = self.verdict.faults
        return fault

    @property
    def history(self):
        return [event.type for event in self.events if event.type != "action"]

    def may_start(self, gpus=None):
        return policy.may_start(self.verdict, gpus)
