"""What the configuration tells the policy."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

from msgspec import Struct, field

from nodevet.config import Duration
from nodevet.model import DEEP, Mode, Remedy, Severity
from nodevet.policy.codes import CodeSeverity, CodeTable

_STRENGTH = {remedy: rank for rank, remedy in enumerate(Remedy)}


def strength(remedy: Remedy) -> int:
    return _STRENGTH[remedy]


class CheckPolicy(Struct, kw_only=True):
    """How the findings of one check are judged."""

    groups: tuple[str, ...] = ("host",)
    """The groups that it is in. A `deep` check never runs on a timer; every other is also in `prolog` and `epilog`."""
    every: Duration = Duration(30)
    """The time between runs."""
    fail_after: int = 2
    """Tries, a second apart, that must all fail."""
    fail_for: Duration = Duration(0)
    """How long a failure must last before it counts."""
    recover_after: int = 3
    """Passes in a row that clear a fault, counted at most once each `every`."""
    severity: Severity = Severity.CRITICAL
    """What a `fail` opens. A `warn` opens a warning."""
    codes: CodeTable = field(default_factory=CodeTable)
    """[For single codes](configuration.md#severity-by-code): `critical`, `warning` or `ignore`, in place of that."""
    remedy: Remedy | None = None
    """Replaces the remedy of its failures, and with it what clears them."""
    shared: bool | None = None
    """Whether it watches something that other nodes use too. By default, true for network file systems."""
    evict: bool = False
    """Whether its faults evict jobs whatever their remedy, where the scheduler's `evict` is on."""
    cap: bool = True
    """With `false`, its faults stop work however many nodes are out. See [the cap](cap.md)."""
    mode: Mode = Mode.ENFORCE
    """With `observe`, its faults are recorded and shown, but stop no work."""

    loads_gpus: ClassVar[bool] = True  # as a test; a site's own script may

    @property
    def deep(self) -> bool:
        return DEEP in self.groups

    @property
    def can_be_critical(self) -> bool:
        return self.severity is Severity.CRITICAL or CodeSeverity.CRITICAL in self.codes.values()

    @property
    def observes(self) -> bool:
        return self.mode is Mode.OBSERVE

    @property
    def source(self) -> str:
        """What the check watches. Under another name, a check with the same source is the same check."""
        return ""


class KnownCheck(Struct, frozen=True, omit_defaults=True):
    """A check's configuration, as far as it identifies the check and decides what its faults do."""

    source: str = ""
    severity: Severity = Severity.CRITICAL
    remedy: Remedy | None = None
    shared: bool | None = None
    mode: Mode = Mode.ENFORCE
    deep: bool = False
    evict: bool = False
    codes: dict[str, CodeSeverity] = {}
    cap: bool = True
    site_rules: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.source.partition(" ")[0]


class Plan(Struct, frozen=True, dict=True):
    """The node's checks by name, and the settings that apply to all of them."""

    node: str
    checks: Mapping[str, CheckPolicy]
    mode: Mode = Mode.ENFORCE
    boot_grace: float = 0.0
    confined: bool = False  # the agent has only some of the node's GPUs
    waits: bool = True  # false for a single run with no agent, which can't wait for a failure in a log to pass
    may_move: bool = False  # a virtual machine, which a boot may put on other hardware that needs no test
    tests_new_nodes: bool = False
    unconfigured: frozenset[str] = frozenset()  # the default checks that the site has no table for
    has_hub: bool = False
    site_rules: tuple[str, ...] = ()  # globs of `CODE MESSAGE`: what only the site's own kernel rules call critical

    @cached_property
    def gpu_tests(self) -> list[str]:
        """The tests that load GPUs, and the site's own deep checks, which may."""
        return [name for name, check in self.checks.items() if check.deep and check.loads_gpus]

    def observes(self, check: str) -> bool:
        return self.mode is Mode.OBSERVE or (check in self.checks and self.checks[check].observes)

    @cached_property
    def known_checks(self) -> dict[str, KnownCheck]:
        return {
            name: KnownCheck(
                source=check.source,
                severity=check.severity,
                remedy=check.remedy,
                shared=check.shared,
                mode=check.mode,
                deep=check.deep,
                evict=check.evict,
                codes=dict(check.codes),
                cap=check.cap,
                site_rules=self.site_rules if check.source.startswith(("kernel_log", "gpu")) else (),
            )
            for name, check in self.checks.items()
        }
