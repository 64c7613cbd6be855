"""Tells the resource manager how a run of `nodevet nhc` went. Trouble here never changes the exit status."""

import asyncio
import contextlib
import os
import random
import shlex
from pathlib import Path

from nodevet.host import Host, Hung
from nodevet.nhc.call import Variables
from nodevet.nhc.voice import Voice

PATIENCE = 20.0  # seconds, apart from the checks' own


async def mark(host: Host, variables: Variables, voice: Voice, message: str) -> None:
    """`message` is "" for a run that passed."""
    node, which = variables.get("HOSTNAME"), "OFFLINE" if message else "ONLINE"
    own = variables.get(f"{which}_NODE")
    stock = f"{variables.get('HELPERDIR')}/node-mark-{which.lower()}"
    if variables.get("NHC_RM") == "slurm" and own in ("", stock):
        await _mark_in_slurm(host, variables, voice, message)
        return
    try:
        argv = ["/bin/bash", "-c", f'{own or shlex.quote(stock)} "$@"', "nhc", node, *filter(None, [message])]
        done = await host.within(PATIENCE).run(argv, variables.environment)
        voice.write(done.stdout + done.stderr)
    except (Hung, OSError) as error:
        voice.warning(f"{own or stock} failed:  {error or 'no answer'}")


async def _mark_in_slurm(host: Host, variables: Variables, voice: Voice, message: str) -> None:
    from nodevet.schedulers.slurm import nhc_marks
    from nodevet.schedulers.slurm.controller import SlurmController
    from nodevet.schedulers.slurm.options import SlurmOptions
    from nodevet.schedulers.slurm.state import SlurmError

    folder, conf = os.path.dirname(variables.get("SLURM_SCONTROL")), variables.get("SLURM_CONF")
    options = SlurmOptions(bin_dir=Path(folder) if folder else None, conf=Path(conf) if conf else None)
    theirs = variables.get("SLURM_SC_OFFLINE_ARGS" if message else "SLURM_SC_ONLINE_ARGS").split()[1:]
    # Slurm usually knows a node by its short name, and tells a HealthCheckProgram which.
    full = variables.get("HOSTNAME")
    names = [*dict.fromkeys(filter(None, (variables.get("SLURMD_NODENAME"), full, full.partition(".")[0])))]
    problem = "no answer"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            for attempt, name in enumerate(names * 2):
                await asyncio.sleep(random.uniform(0.2, 2) * (attempt == len(names)))
                controller = SlurmController(host, name, options)
                try:
                    step = nhc_marks.decide(await controller.node(), message, variables.is_on("IGNORE_EMPTY_NOTE"))
                    if step.changes:
                        await controller.update(*(theirs or step.changes[:1]), *step.changes[1:])
                except SlurmError as trouble:
                    problem = str(trouble)
                else:
                    if step.why:
                        voice.log(f"{variables.get('NAME')}:  {step.why}")
                    return
    voice.warning(f"Slurm was not told:  {problem}")
