"""What the `[slurm]` table turns on. For `doctor`, it finds settings that would lose jobs or keep a node out."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from nodevet.agent.handle import Integration, NodeSettings, Remark, RemarkLevel
from nodevet.host import Host
from nodevet.model import one_line
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.reconciler import SlurmReconciler
from nodevet.schedulers.slurm.state import SlurmError

NO_LIMIT = 65534  # how Slurm shows a timeout that is not set
HOOK_TIMEOUT = 45  # seconds


async def examine(settings: NodeSettings, options: SlurmOptions) -> list[Remark]:
    remarks: list[Remark] = []
    with contextlib.closing(Host()) as host:
        controller = SlurmController(host, settings.node, options)
        try:
            remarks += examine_config(await controller.config(), settings.reboots)
            node = await controller.node()
        except SlurmError as error:
            return [Remark(RemarkLevel.PROBLEM, "slurm", str(error)), *remarks]
    shown = f"{controller.name} is {'+'.join(sorted(node.state))}{node.reason and ': '}{node.reason}"
    return [Remark(RemarkLevel.OK, "slurm", one_line(shown)), *remarks]


def examine_config(config: Mapping[str, str], reboots: bool) -> Iterator[Remark]:
    """Judges what `state.parse_config` gives. `reboots` says whether the agent may ask Slurm for a reboot."""

    def value(key: str) -> str:
        return config.get(key.lower(), "").lower()

    def number(key: str) -> int:
        return int(match[0]) if (match := re.match(r"\d{1,18}", value(key))) else 0

    prolog, states = value("Prolog"), value("HealthCheckNodeState")
    limit_key = "PrologTimeout" if value("PrologTimeout") else "PrologEpilogTimeout"
    limit = number(limit_key) if number(limit_key) < NO_LIMIT else 0
    problems = {
        "SchedulerParameters": prolog
        and "nohold_on_prolog_fail" not in value("SchedulerParameters")
        and "a job whose Prolog fails is held until somebody releases it; add nohold_on_prolog_fail",
        "RequeueExitHold": _includes(value("RequeueExitHold"), 75)
        and "a job that the node failed is held; move 75 to RequeueExit",
        "RebootProgram": reboots and not value("RebootProgram") and "it is not set, so repair cannot reboot the node",
    }
    warnings = {
        "Prolog": not prolog and "there is none, so a job can start on a bad node; see `nodevet slurm install`",
        "Epilog": not value("Epilog") and "there is none, so what a job broke is found only by the next round",
        "PrologFlags": prolog
        and not re.search("alloc|contain", value("PrologFlags"))
        and "a job starts before its other nodes have been checked; add Alloc",
        limit_key: prolog
        and (
            (not limit and "there is no limit, so a Prolog that hangs holds its job for ever; set 120")
            or (limit <= HOOK_TIMEOUT and f"a hook may take {HOOK_TIMEOUT}s, and be ended with `Prolog error`; set 120")
        ),
        "RequeueExit": not _includes(value("RequeueExit"), 75)
        and "it lacks 75, so a job that `nodevet run` sends elsewhere is lost",
        "ResumeTimeout": reboots
        and 0 < number("ResumeTimeout") < 600
        and "a reboot that takes longer loses its drain; set it above your longest boot",
        "JobRequeue": value("JobRequeue") in ("0", "no")
        and "it is off, so a job that meets a bad node is lost unless it has --requeue",
        "HealthCheckProgram": not value("HealthCheckProgram")
        and "there is none, so nothing checks the node as slurmd starts, or while the agent is down",
        "HealthCheckInterval": value("HealthCheckProgram")
        and not number("HealthCheckInterval")
        and "it is 0, so the health check never runs; set 300",
        "HealthCheckNodeState": re.search("nondrained_idle|_only", states)
        and not re.search(r"\b(any|idle)\b", states)
        and "the health check skips drained nodes, so it cannot resume one while the agent is down; set ANY",
    }
    for level, found in ((RemarkLevel.PROBLEM, problems), (RemarkLevel.WARNING, warnings)):
        yield from (Remark(level, f"slurm.conf {key}", str(message)) for key, message in found.items() if message)


def _includes(codes: str, code: int) -> bool:
    """Whether a list of exit codes, such as `1-9,75`, includes this one."""
    return any(int(low) <= code <= int(high or low) for low, high in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", codes))


INTEGRATION = Integration(SlurmOptions, SlurmReconciler, examine)
