"""For `doctor`: finds the settings of Slurm that would lose jobs or keep a node out."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from nodevet.agent.handle import NodeSettings, Remark, RemarkLevel
from nodevet.host import Host
from nodevet.model import one_line
from nodevet.schedulers.slurm import install, state
from nodevet.schedulers.slurm.ask import TIMEOUT
from nodevet.schedulers.slurm.conf_lines import PROLOG_LIMIT, PROLOG_LIMIT_WITH_POWER_SAVING
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.state import SlurmError


async def examine(settings: NodeSettings, options: SlurmOptions) -> list[Remark]:
    remarks: list[Remark] = []
    with contextlib.closing(Host()) as host:
        controller = SlurmController(host, settings.node, options)
        try:
            remarks += examine_config(config := await controller.config(), settings.reboots)
            for key, path in install.missing_hooks(config).items():
                remarks.append(Remark(RemarkLevel.PROBLEM, f"slurm.conf {key}", f"{path} is missing on this node"))
            node = await controller.node()
        except SlurmError as error:
            return [Remark(RemarkLevel.PROBLEM, "slurm", str(error)), *remarks]
    shown = f"{controller.name} is {'+'.join(sorted(node.state))}{node.reason and ': '}{node.reason}"
    return [Remark(RemarkLevel.OK, "slurm", one_line(shown)), *remarks]


def examine_config(config: Mapping[str, str], reboots: bool) -> Iterator[Remark]:
    """Judges what `state.parse_config` gives. `reboots` says whether the agent may ask Slurm for a reboot."""

    def value(key: str) -> str:
        return config.get(key.lower(), "").lower()

    prolog, states = value("Prolog"), value("HealthCheckNodeState")
    limit_key, saves_power = state.prolog_limit_key(config), state.saves_power(config)
    limit, advised = state.number_in(config, limit_key), PROLOG_LIMIT_WITH_POWER_SAVING if saves_power else PROLOG_LIMIT
    # From 23.11 the drain outlasts the timeout, and the agent resumes the node when it is back and well.
    loses_drain = (state.find_release(value("SLURM_VERSION")) or (0, 0)) < (23, 11)
    problems = {
        "SchedulerParameters": prolog
        and "nohold_on_prolog_fail" not in value("SchedulerParameters")
        and "a job whose Prolog fails is held until somebody releases it; add nohold_on_prolog_fail",
        "RequeueExitHold": state.includes_code(value("RequeueExitHold"), 75)
        and "a job that the node failed is held; take 75 out",
        "RebootProgram": reboots and not value("RebootProgram") and "it is not set, so repair cannot reboot the node",
    }
    warnings = {
        "Prolog": not prolog and "there is none, so a job can start on a bad node; see `nodevet slurm install`",
        "Epilog": not value("Epilog")
        and "there is none, so a job that `nodevet run` sends elsewhere is lost; see `nodevet slurm install`",
        "PrologFlags": prolog
        and not re.search("alloc|contain", value("PrologFlags"))
        and "a job starts before its other nodes have been checked; add Alloc",
        limit_key: prolog
        and (
            (not limit and f"there is no limit, so a Prolog that hangs holds its job for ever; set {advised}")
            or (limit <= TIMEOUT and f"a hook may take {TIMEOUT}s, and be ended with `Prolog error`; set {advised}")
            or (saves_power and limit < advised and f"a job can wait only so long for the node it woke; set {advised}")
        ),
        "RequeueExit": state.includes_code(value("RequeueExit"), 75)
        and "it requeues for ever a job that always exits 75; take 75 out, as our Epilog does this with a cap",
        "ResumeTimeout": reboots
        and loses_drain
        and 0 < state.number_in(config, "ResumeTimeout") < 600
        and "a reboot that takes longer loses its drain; set it above your longest boot",
        "SlurmctldParameters": saves_power
        and "idle_on_node_suspend" not in value("SlurmctldParameters")
        and "drain" not in value("SuspendExcStates")
        and "a drained node is powered down, and then no agent can resume it; "
        "add idle_on_node_suspend if it wakes as a new machine, or else set SuspendExcStates=DRAIN",
        "JobRequeue": value("JobRequeue") in ("0", "no")
        and "it is off, so a job that meets a bad node is lost unless it has --requeue",
        "HealthCheckProgram": not value("HealthCheckProgram")
        and "there is none, so nothing checks the node as slurmd starts, or while the agent is down",
        "HealthCheckInterval": value("HealthCheckProgram")
        and not state.number_in(config, "HealthCheckInterval")
        and "it is 0, so the health check never runs; set 300",
        "HealthCheckNodeState": re.search("nondrained_idle|_only", states)
        and not re.search(r"\b(any|idle)\b", states)
        and "the health check skips drained nodes, so it cannot resume one while the agent is down; set ANY",
    }
    for level, found in ((RemarkLevel.PROBLEM, problems), (RemarkLevel.WARNING, warnings)):
        yield from (Remark(level, f"slurm.conf {key}", str(message)) for key, message in found.items() if message)
