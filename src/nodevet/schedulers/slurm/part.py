"""What `serve` and `doctor` need of the `[slurm]` table."""

from nodevet.agent.core import Agent
from nodevet.agent.diagnosis import Remark, RemarkLevel
from nodevet.agent.interfaces import Scheduler
from nodevet.agent.settings import Settings
from nodevet.host import Host
from nodevet.model import one_line
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.diagnosis import examine_config
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.reconciler import SlurmReconciler
from nodevet.schedulers.slurm.state import SlurmError

__all__ = ["SlurmOptions", "examine", "scheduler"]


def scheduler(agent: Agent, options: SlurmOptions) -> Scheduler:
    return SlurmReconciler(agent, options)


async def examine(settings: Settings, options: SlurmOptions) -> list[Remark]:
    host, remarks = Host(), list[Remark]()
    controller = SlurmController(host, settings.agent.node, options)
    try:
        remarks += examine_config(await controller.config(), bool(settings.repair and settings.repair.reboot))
        node = await controller.node()
        shown = f"{controller.name} is {'+'.join(sorted(node.state))}{node.reason and ': '}{node.reason}"
        return [Remark(RemarkLevel.OK, "slurm", one_line(shown)), *remarks]
    except SlurmError as trouble:
        return [Remark(RemarkLevel.PROBLEM, "slurm", str(trouble)), *remarks]
    finally:
        host.close()
