"""Reads the configuration into the agent's options and its checks."""

import contextlib
import re
import socket
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

from nodevet.agent.check_tables import read_checks
from nodevet.agent.handle import NodeSettings
from nodevet.agent.site_rules import find_site_rules
from nodevet.api import last_good
from nodevet.api.endpoint import Endpoint, Tls, configured, default_endpoint
from nodevet.api.hub_access import FleetOptions, read_options
from nodevet.checks import Check
from nodevet.checks.defaults import DEFAULTS
from nodevet.checks.script import CommandLine
from nodevet.config import Document, Duration, OptionError, Table, decode, suggest
from nodevet.config.document import AGENT_TABLES
from nodevet.config.files import Contents, recording
from nodevet.config.groups import Group
from nodevet.errors import BadInput
from nodevet.host import allocation, virtual
from nodevet.model import Mode, Remedy
from nodevet.policy import Plan

if TYPE_CHECKING:
    from nodevet.notify.options import NotifyOptions
    from nodevet.notify.sending import NotifySetup


class AgentOptions(Struct, frozen=True, kw_only=True):
    node: str = field(default_factory=lambda: socket.gethostname().partition(".")[0])
    endpoint: Endpoint = field(default_factory=default_endpoint)
    listen: Endpoint | None = None
    guest_endpoint: Endpoint | None = None
    state_dir: Path = field(default_factory=last_good.default_state_dir)
    root: Path = Path("/")
    driver_root: Path | None = None
    mode: Mode = Mode.ENFORCE
    default_checks: bool = True
    boot_grace: Duration = Duration(300)
    operator_group: Group | None = None
    mirror: Path | None = None
    volatile_state: bool | None = None
    nfd_file: Path | None = None
    history_for: Duration = Duration(90 * 86400)
    history_events: int = 100_000

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]{1,253}", self.node):
            raise OptionError("node", f"{self.node!r} is not a node's name")
        if self.listen and self.listen.path:
            raise OptionError("listen", "must be IP:PORT; the socket's path is agent.endpoint")
        if self.guest_endpoint and not self.guest_endpoint.path.startswith("/"):
            raise OptionError("guest_endpoint", "must be a socket's absolute path")
        if self.history_events < 10:
            raise OptionError("history_events", "must be at least 10")


class MetricsOptions(Struct, frozen=True):
    endpoint: Endpoint = Endpoint(host="127.0.0.1", port=9477)
    plain_http: bool = False

    def __post_init__(self) -> None:
        if self.endpoint.path:
            raise OptionError("endpoint", "must be IP:PORT")

    @property
    def needs_tls(self) -> bool:
        local = self.endpoint.host in ("localhost", "::1") or re.fullmatch(r"127(\.\d+){3}", self.endpoint.host)
        return not (local or self.plain_http)


class RepairOptions(Struct, frozen=True, kw_only=True):
    reset_gpu: bool = True
    reboot: bool = True
    reset_command: CommandLine | None = None  # None is our own reset, in `agent/reset/`
    reboot_command: CommandLine | None = None
    idle_command: CommandLine | None = None
    before: CommandLine | None = None
    timeout: Duration = Duration(600)
    every: Duration = Duration(30)

    def __post_init__(self) -> None:
        if self.every < 0.05:
            raise OptionError("every", "must be at least 0.05s")

    @property
    def allowed(self) -> list[Remedy]:
        return [remedy for remedy in (Remedy.RESET_GPU, Remedy.REBOOT) if getattr(self, remedy)]


class ActiveTestOptions(Struct, frozen=True, kw_only=True):
    every: Duration | None = None  # None tests no idle node
    idle_for: Duration = Duration(300)
    new_nodes: bool = False
    retry_after: Duration = Duration(60)

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 1:
            raise OptionError("every", "must be at least 1s; leave it out to turn the periodic tests off")
        for name in ("idle_for", "retry_after"):
            if getattr(self, name) < 0.05:
                raise OptionError(name, "must be at least 0.05s")


class Settings(Struct, frozen=True, dict=True):
    """The whole configuration of an agent."""

    agent: AgentOptions
    checks: dict[str, Check]
    tls: Tls | None = None
    metrics: MetricsOptions | None = None
    files: tuple[Path, ...] = ()
    repair: RepairOptions | None = None
    schedulers: dict[str, Any] = {}  # the options of each scheduler that is turned on
    fleet: FleetOptions | None = None
    notify: "NotifyOptions | None" = None
    notify_setup: "NotifySetup | None" = None  # `notify` with its secrets, which only `serve` reads
    tests: ActiveTestOptions = ActiveTestOptions()
    unconfigured: frozenset[str] = frozenset()  # the default checks that have no table
    contents: Contents = {}  # of every file that was read for these settings

    @property
    def plan(self) -> Plan:
        return Plan(
            node=self.agent.node,
            checks=self.checks,
            mode=self.agent.mode,
            boot_grace=self.agent.boot_grace,
            confined=allocation.confined(),
            may_move=not self.tests.new_nodes and virtual.is_virtual(self.agent.root),
            tests_new_nodes=self.tests.new_nodes,
            unconfigured=self.unconfigured,
            has_hub=bool(self.fleet),
            site_rules=self._site_rules,
        )

    @cached_property
    def _site_rules(self) -> tuple[str, ...]:
        return find_site_rules(self.checks.values())

    @cached_property
    def for_schedulers(self) -> NodeSettings:
        return NodeSettings(
            node=self.agent.node,
            observing=self.agent.mode is Mode.OBSERVE,
            socket=self.agent.endpoint.path,
            deep_checks=frozenset(name for name, check in self.checks.items() if check.deep),
            writes_nfd_file=bool(self.agent.nfd_file),
            repairs=bool(self.repair),
            reboots=bool(self.repair and self.repair.reboot),
            has_reboot_command=bool(self.repair and self.repair.reboot_command),
        )


TableReader = Callable[[Table], object]


def load(file: Path | None, schedulers: Mapping[str, TableReader] | None = {}, **overrides: object) -> Settings:
    """Reads the configuration. `overrides` are keys of `[agent]`, and `schedulers` has a reader for each scheduler.

    A job's guard gives None. It then ignores those tables, and after a mistake gets the last good settings.
    """
    try:
        return read(file, schedulers, overrides)
    except BadInput:
        if schedulers is None and (saved := load_last_good(file, schedulers, **overrides)):
            return saved
        raise


def load_last_good(
    file: Path | None, schedulers: Mapping[str, TableReader] | None, **overrides: object
) -> Settings | None:
    """Reads the copy of the configuration that this user's agent saved, if there is one."""
    for copy in last_good.find(file):
        with contextlib.suppress(BadInput):
            return read(file, schedulers, overrides, copy)
    return None


def read(
    file: Path | None,
    schedulers: Mapping[str, TableReader] | None,
    overrides: Mapping[str, object],
    copy: Contents | None = None,
    running_as: str = "",
) -> Settings:
    """Reads the configuration from the disk or a `copy`. The checks are those of the node `running_as`, if given."""
    with recording(copy) as contents:
        return replace(_read(file, schedulers, overrides, running_as), contents=contents)


def _read(
    file: Path | None, schedulers: Mapping[str, TableReader] | None, overrides: Mapping[str, object], running_as: str
) -> Settings:
    document, known = Document.load(file), (*AGENT_TABLES, *(schedulers or ()), "hub")
    for name in document.unknown_keys(known) if schedulers is not None else ():
        belongs = "; it belongs under [agent]" if name in AgentOptions.__struct_fields__ else ""
        raise document.error(name, f"unknown table{belongs or '; ' + suggest(name, known)}")
    agent = decode(document.table("agent"), AgentOptions)
    given = [("endpoint", configured(document)), *overrides.items()]
    agent = replace(agent, **{key: value for key, value in given if value})
    if not agent.root.is_dir():
        raise document.table("agent").error("root", f"{agent.root} is not a folder")
    tls = decode(document.table("tls"), Tls) if "tls" in document.values else None
    metrics = decode(document.table("metrics"), MetricsOptions) if "metrics" in document.values else None
    if not tls and (agent.listen or agent.endpoint.host):
        key = "listen" if agent.listen else "endpoint"
        raise document.table("agent").error(key, "TCP needs a [tls] table with ca, cert and key")
    if not tls and metrics and metrics.needs_tls:
        advice = "beyond loopback it needs a [tls] table, or plain_http = true"
        raise document.table("metrics").error("endpoint", advice)
    chosen = {name: read(document.table(name)) for name, read in (schedulers or {}).items() if name in document.values}
    repair = decode(document.table("repair"), RepairOptions) if "repair" in document.values else None
    if repair and not (chosen or repair.idle_command or schedulers is None):
        raise document.table("repair").error("idle_command", "with no scheduler, this must say when the node is idle")
    fleet = read_options(document.table("fleet")) if "fleet" in document.values else None
    if fleet and any(each.host for each in fleet.endpoint) and not (fleet.cert or fleet.token_file):
        advice = "over TCP it needs cert or token_file; `nodevet hub credentials` makes them"
        raise document.table("fleet").error("endpoint", advice)
    node, observing = running_as or agent.node, agent.mode is Mode.OBSERVE
    checks = read_checks(document.table("checks"), node, defaults=agent.default_checks, observing=observing)
    notify, tests = _read_notify(document), decode(document.table("tests"), ActiveTestOptions)
    files, unconfigured = tuple(document.files), frozenset(DEFAULTS.keys() - document.table("checks").values.keys())
    return Settings(
        agent, checks, tls, metrics, files, repair, chosen, fleet, notify, tests=tests, unconfigured=unconfigured
    )


def _read_notify(document: Document) -> "NotifyOptions | None":
    if "notify" not in document.values:
        return None
    from nodevet.notify.options import NotifyOptions

    return decode(document.table("notify"), NotifyOptions)
