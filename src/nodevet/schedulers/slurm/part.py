"""What `serve` and `doctor` need of the `[slurm]` table."""

from nodevet.agent.core import Agent
from nodevet.agent.diagnosis import Level, Remark
from nodevet.agent.seams import Scheduler
from nodevet.agent.settings import Settings
from nodevet.host import Host
from nodevet.model import one_line
from nodevet.schedulers.slurm.controller import Controller
from nodevet.schedulers.slurm.diagnosis import examine_config
from nodevet.schedulers.slurm.options import Options
from nodevet.schedulers.slurm.reconciler import Reconciler
from nodevet.schedulers.slurm.state import Trouble

__all__ = ["Options", "examine", "scheduler"]


def scheduler(agent: Agent, options: Options) -> Scheduler:
    return Reconciler(agent, options)


async def examine(settings: Settings, options: Options) -> list[Remark]:
    host, remarks = Host(), list[Remark]()
    controller = Controller(host, settings.agent.node, options)
    try:
        remarks += examine_config(await controller.config(), bool(settings.repair and settings.repair.reboot))
        node = await controller.node()
        shown = f"{controller.name} is {'+'.join(sorted(node.state))}{node.reason and ': '}{node.reason}"
        return [Remark(Level.OK, "slurm", one_line(shown)), *remarks]
    except Trouble as trouble:
        return [Remark(Level.PROBLEM, "slurm", str(trouble)), *remarks]
    finally:
        host.close()
