"""What a stored fault does under today's configuration: its severity, its remedy, and what clears it."""

from typing import NamedTuple

from msgspec.structs import replace

from nodevet.model import AGENT, OPERATOR, ClearsOn, Fault, Finding, Mode, Outcome, Remedy, Scope, Severity, Subject
from nodevet.policy.codes import CodeSeverity, escalate, find_severity
from nodevet.policy.plan import CheckPolicy, KnownCheck, Plan, strength
from nodevet.policy.proof import proves_hardware
from nodevet.policy.record import Record, TrackedFault

CLEARS_ON_REPAIR = {
    Remedy.RESET_GPU: ClearsOn.RESET,
    Remedy.REBOOT: ClearsOn.REBOOT,
    Remedy.REPLACE: ClearsOn.REPLACEMENT,
}
_UNCONFIGURED = KnownCheck()


class Effect(NamedTuple):
    """A fault as the verdict shows it, and the finding that decides that."""

    fault: Fault
    finding: Finding
    counts: bool  # else it is remembered, but neither shown nor acted on


def effect_of(record: Record, plan: Plan, tracked: TrackedFault) -> Effect:
    """The worst of what each check makes of the fault, so that one check's silence or severity hides nothing."""
    effects = [effect_by_check(record, plan, tracked, check) for check in tracked.findings]
    if len(effects) == 1:
        return effects[0]
    worst = max(effects, key=_rank)
    detailed = next((each.fault for each in (worst, *effects) if each.fault.evidence), worst.fault)
    cappable = worst.fault.cappable and all(e.fault.cappable for e in effects if e.counts and e.fault.stops_work)
    fault = replace(worst.fault, message=detailed.message, evidence=detailed.evidence, cappable=cappable)
    return worst._replace(fault=fault)


def effects(record: Record, plan: Plan) -> list[tuple[TrackedFault, Effect]]:
    return [(tracked, effect_of(record, plan, tracked)) for tracked in record.faults.values()]


def open_faults(record: Record, plan: Plan) -> dict[str, Fault]:
    """The faults that count, by key."""
    return {tracked.key: effect.fault for tracked, effect in effects(record, plan) if effect.counts}


def effect_by_check(record: Record, plan: Plan, tracked: TrackedFault, check: str) -> Effect:
    """What one check makes of the fault. A check that was removed keeps its last configuration."""
    stored = tracked.findings[check]
    options = options_of(record, check)
    finding = escalate(options.codes, stored.finding)
    shared = finding.shared if options.shared is None else options.shared
    remedy = remedy_of(finding, options)
    if shared and remedy in CLEARS_ON_REPAIR and check not in (OPERATOR, AGENT) and not is_permanent(finding):
        remedy = Remedy.INVESTIGATE  # no repair of this node mends a file server
    device_only = Subject.abilities(tracked.subject).allocatable and remedy is not Remedy.REBOOT
    urgent = remedy in CLEARS_ON_REPAIR and not finding.lets_jobs_finish  # even once repairs have been given up
    evicts = not shared and (options.evict or urgent)
    clears_on = _clears_on(check, finding, remedy)
    if tracked.repaired:
        clears_on = ClearsOn.VERIFICATION
    elif tracked.outlived_repairs and clears_on is not ClearsOn.REPLACEMENT:
        remedy, clears_on = Remedy.INVESTIGATE, ClearsOn.OPERATOR
    critical, observed = is_critical(finding, options), Mode.OBSERVE in (plan.mode, options.mode)
    silenced = record.is_silenced(check, stored.finding)
    cappable = critical and options.cap and check not in (OPERATOR, AGENT)
    cappable = cappable and not proves_hardware(stored.finding, options)
    fault = Fault(
        check=check,
        subject=tracked.subject,
        code=tracked.code,
        severity=Severity.CRITICAL if critical else Severity.WARNING,
        scope=Scope.DEVICE if device_only else Scope.NODE,
        remedy=remedy,
        message=finding.message,
        since=stored.since,
        clears_on=clears_on,
        shared=shared,
        observed=observed,
        silenced=silenced,
        capped=cappable and record.cap.keeps_in and not (observed or silenced),
        cappable=cappable,
        secondary=finding.secondary,
        evicts=evicts,
        uuid=tracked.uuid,
        evidence=finding.evidence,
    )
    return Effect(fault, finding, stored.counts and not is_ignored(finding, options))


def options_of(record: Record, check: str) -> KnownCheck:
    return record.checks.get(check) or record.removed_checks.get(check, _UNCONFIGURED)


def is_critical(finding: Finding, options: CheckPolicy | KnownCheck) -> bool:
    """Whether the finding opens a critical fault: by the severity of its code if that is set, or else its check's."""
    if severity := find_severity(options.codes, finding):
        return severity is CodeSeverity.CRITICAL and is_failure(escalate(options.codes, finding))
    return options.severity is Severity.CRITICAL and is_failure(finding)


def is_ignored(finding: Finding, options: CheckPolicy | KnownCheck) -> bool:
    """Whether the site ignores the finding's code, or no longer makes a fault of this job's error."""
    severity = find_severity(options.codes, finding)
    return severity is CodeSeverity.IGNORE or (not severity and finding.remedy is Remedy.RESTART_JOB)


def is_in_view(fault: Fault, record: Record, plan: Plan) -> bool:
    """Whether the agent judges the fault's subject.

    The kernel's log tells of every device, but an agent inside an allocation judges only those that it can see.
    """
    if not plan.confined or fault.scope is Scope.NODE or fault.check == OPERATOR:
        return True
    kind = Subject.device_kind(fault.subject)
    indexed = (subject for subject, device in record.devices.items() if device.index is not None)
    visible = [subject for subject in indexed if Subject.device_kind(subject) is kind]
    return not visible or fault.subject in visible


def is_problem(finding: Finding) -> bool:
    """Whether the finding says that something is wrong with the node, and not with a job."""
    return finding.outcome in (Outcome.WARN, Outcome.FAIL) and finding.remedy is not Remedy.RESTART_JOB


def is_failure(finding: Finding) -> bool:
    """Whether the finding is a failure that is known to hold now."""
    unconfirmed = finding.occurrence and finding.occurrence.unconfirmed
    return finding.outcome is Outcome.FAIL and is_problem(finding) and not unconfirmed


def is_permanent(finding: Finding) -> bool:
    """Whether the finding tells of damage that outlasts a reboot, and that no later poll would find again."""
    return bool(finding.occurrence and (finding.occurrence.survives_reboot or finding.remedy is Remedy.REPLACE))


def lifetime(finding: Finding) -> float:
    """Seconds after which a warning from a log expires, or 0. A failure never does, whatever its severity."""
    return finding.occurrence.lasts if finding.occurrence and not is_failure(finding) else 0.0


def remedy_of(finding: Finding, options: CheckPolicy | KnownCheck) -> Remedy:
    """The remedy for a finding: the check's configured one for a failure, or else the finding's own.

    A configured remedy can't make a reboot the proof that permanent damage is mended.
    """
    if not options.remedy or finding.outcome is not Outcome.FAIL:
        return finding.remedy
    return finding.remedy if is_permanent(finding) and options.remedy is not Remedy.REPLACE else options.remedy


def _clears_on(check: str, finding: Finding, remedy: Remedy) -> ClearsOn:
    if check in (OPERATOR, AGENT):
        return ClearsOn.OPERATOR
    if remedy in CLEARS_ON_REPAIR or not (occurrence := finding.occurrence):
        return CLEARS_ON_REPAIR.get(remedy, ClearsOn.PASSES)
    if occurrence.recovers:
        return ClearsOn.RECOVERY
    if occurrence.cleared_by:
        return ClearsOn.PASSES
    if lifetime(finding):
        return ClearsOn.EXPIRY
    return ClearsOn.OPERATOR if occurrence.survives_reboot else ClearsOn.REBOOT


def _rank(effect: Effect) -> tuple[object, ...]:
    fault = effect.fault
    critical = fault.severity is Severity.CRITICAL
    return (
        effect.counts,
        fault.stops_work,
        fault.capped,
        critical and not fault.silenced,
        is_failure(effect.finding),
        critical,
        fault.evicts,
        strength(fault.remedy),
    )
