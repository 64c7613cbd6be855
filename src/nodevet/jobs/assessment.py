"""What is known of the node without asking its agent."""

from dataclasses import dataclass, field, replace

from msgspec import structs

from nodevet import policy
from nodevet.api.job_gpus import JobGpus
from nodevet.jobs.answers import Obstacle
from nodevet.model import Fault, Outcome, Refused, Severity, Spell, Verdict
from nodevet.policy.admission import affects


@dataclass(frozen=True)
class SourcedVerdict:
    """A verdict, and where it comes from."""

    verdict: Verdict
    confined: bool  # it numbers the GPUs within an allocation
    file: str | None = None  # where an agent that is away has left it; None if its checks ran here
    moments: tuple[Spell, ...] = ()  # of errors that end a job and leave the node in


@dataclass(frozen=True)
class Assessment:
    """Several verdicts, all of which count."""

    sources: tuple[SourcedVerdict, ...] = ()
    overdue: str | None = None  # which check has not answered in time
    trouble: str | None = None  # what could not be read
    only_scripts: bool = False
    fail_for: dict[str, float] = field(default_factory=dict)  # how long each check must fail before a job is ended
    unconfirmed: frozenset[str] = frozenset()  # the checks that have not failed for that long, or only once

    @property
    def doubt(self) -> str | None:
        """Why this may not be the whole truth."""
        results = (result for source in self.sources for result in source.verdict.checks)
        unknown = (f"{result.name}: {result.message}" for result in results if result.outcome is Outcome.UNKNOWN)
        return self.overdue or next(unknown, self.trouble)

    @property
    def failing(self) -> set[str]:
        """The checks that ran here, and whose faults stop work, or would without observe mode."""
        faults = (f for source in self.sources if not source.file for f in source.verdict.faults)
        return {f.check for f in faults if f.severity is Severity.CRITICAL and not f.silenced}

    def confirmed(self) -> "Assessment":
        """The assessment without the failures that may be a blip."""

        def filtered(source: SourcedVerdict) -> SourcedVerdict:
            faults = tuple(f for f in source.verdict.faults if source.file or f.check not in self.unconfirmed)
            return replace(source, verdict=structs.replace(source.verdict, faults=faults))

        return replace(self, sources=tuple(map(filtered, self.sources)), overdue=None)

    def find_obstacle(self, gpus: JobGpus) -> Obstacle | None:
        for source in self.sources:
            if isinstance(answer := policy.admit(source.verdict, gpus.as_seen(source.confined)), Refused):
                origin = f" (the agent is away, and this is its last verdict, in {source.file})" if source.file else ""
                return Obstacle(answer.reason + origin)
        return Obstacle(self.overdue) if self.overdue else None

    def faults(self, gpus: JobGpus) -> list[Fault]:
        """The faults that keep a job with these GPUs from starting, shared ones too."""
        return [f for source in self.sources for f in policy.obstacles(source.verdict, gpus.as_seen(source.confined))]

    def critical_faults(self, gpus: JobGpus) -> list[Fault]:
        """Like `faults`, with those that are observed or silenced."""
        faults = ((source, f) for source in self.sources for f in source.verdict.faults)
        return [f for source, f in faults if f.severity is Severity.CRITICAL and _concerns(source, f, gpus)]

    def moments(self, gpus: JobGpus) -> list[Spell]:
        """The errors that end a job with these GPUs, and leave the node in."""
        return [spell for source in self.sources for spell in source.moments if _concerns(source, spell, gpus)]


def _concerns(source: SourcedVerdict, fault: Fault | Spell, gpus: JobGpus) -> bool:
    return affects(fault, policy.subjects_of(source.verdict, gpus.as_seen(source.confined)))
