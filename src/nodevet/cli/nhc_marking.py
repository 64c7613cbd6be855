"""Joins `nodevet nhc` to the Slurm integration. Neither may import the other."""

import os
from pathlib import Path

from nodevet.host import Host
from nodevet.nhc.call import Variables
from nodevet.nhc.marking import MarkingFailed


async def mark_in_slurm(host: Host, variables: Variables, name: str, failure: str | None) -> str | None:
    from nodevet.schedulers.slurm import nhc_marks
    from nodevet.schedulers.slurm.controller import SlurmController
    from nodevet.schedulers.slurm.options import SlurmOptions
    from nodevet.schedulers.slurm.state import SlurmError

    folder, conf = os.path.dirname(variables.get("SLURM_SCONTROL")), variables.get("SLURM_CONF")
    options = SlurmOptions(bin_dir=Path(folder) if folder else None, conf=Path(conf) if conf else None)
    theirs = variables.get("SLURM_SC_OFFLINE_ARGS" if failure else "SLURM_SC_ONLINE_ARGS").split()[1:]
    controller = SlurmController(host, name, options)
    try:
        step = nhc_marks.decide(await controller.node(), failure or "", variables.is_on("IGNORE_EMPTY_NOTE"))
        if step.changes:
            await controller.update(*(theirs or step.changes[:1]), *step.changes[1:])
    except SlurmError as error:
        raise MarkingFailed(str(error)) from None
    return step.why or None
