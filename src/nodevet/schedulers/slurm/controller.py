"""Talks to Slurm's controller through its commands, each under a deadline. A failure raises `SlurmError`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from nodevet.config import Duration
from nodevet.host import Host, Hung
from nodevet.model import one_line
from nodevet.schedulers.slurm import state
from nodevet.schedulers.slurm.command_options import CommandOptions
from nodevet.schedulers.slurm.state import SlurmError, SlurmJob, SlurmNode, SlurmRun

if TYPE_CHECKING:
    from nodevet.schedulers.slurm.options import SlurmOptions

_FOLDERS = ("/usr/bin", "/usr/local/bin", "/opt/slurm/bin", "/usr/local/slurm/bin", "/cm/shared/apps/slurm/current/bin")
_CONF_FOLDERS = ("/etc/slurm", "/run/slurm/conf", "/etc/slurm-llnl")
_FIRST_FILE = 'for file; do if [ -f "$file" ]; then printf %s "$file"; break; fi; done'


class SlurmController:
    def __init__(self, host: Host, name: str, options: "SlurmOptions | CommandOptions") -> None:
        self.name = name
        self._host = host
        self._options = options
        self._installation: tuple[Path, str] | None = None

    def for_node(self, name: str) -> "SlurmController":
        other = SlurmController(self._host, name, self._options)
        other._installation = self._installation
        return other

    async def is_installed(self) -> bool:
        try:
            await self._find_installation(self._host.new_round().within(self._options.timeout))
        except (SlurmError, Hung, OSError):
            return False
        return True

    async def node(self) -> SlurmNode:
        text = await self.run("sinfo", "-h", "-a", "-N", "-n", self.name, "-O", state.NODE_FORMAT)
        return state.parse_node(text, self.name)

    async def comment(self) -> str:
        # Asked by itself, since it is free text, as the reason is.
        text = await self.run("sinfo", "-h", "-a", "-N", "-n", self.name, "-O", "Comment:")
        return text.strip().partition("\n")[0].removeprefix("(null)")

    async def nodes_that_mention(self, word: str) -> list[str]:
        """The nodes that have the word in a feature, or in the first line of their reason or comment."""
        found: set[str] = set()
        for fields in ("Features:|,features_act:|,Reason:", "Comment:"):
            text = await self.run("sinfo", "-h", "-a", "-N", "-O", f"NodeList:|,{fields}")
            found.update(re.findall(rf"^([\w.-]+)\|.*{re.escape(word)}", text, re.MULTILINE))
        return sorted(found)

    async def find_run(self, job: str) -> SlurmRun | None:
        text = await self.run("squeue", "-h", "-a", "-j", job, "-t", "all", "-O", state.RUN_FORMAT)
        return state.parse_run(text, job)

    async def jobs(self) -> list[SlurmJob]:
        states = "RUNNING,SUSPENDED,STOPPED,COMPLETING,CONFIGURING"
        return state.parse_jobs(
            await self.run("squeue", "-h", "-a", "-w", self.name, "-t", states, "-O", state.JOB_FORMAT)
        )

    async def job_gpus(self, job: SlurmJob) -> list[str] | None:
        return state.parse_job_gpus(await self.run("scontrol", "-d", "show", "job", job.id), self.name)

    async def config(self) -> dict[str, str]:
        return state.parse_config(await self.run("scontrol", "show", "config"))

    async def update(self, *changes: str) -> None:
        await self.run("scontrol", "update", f"nodename={self.name}", *changes)

    async def requeue(self, job: str, *, hold: bool = False) -> None:
        # A heterogeneous job goes as a whole.
        await self.run("scontrol", "requeuehold" if hold else "requeue", job.partition("+")[0])

    async def job_comment(self, job: str) -> str:
        return await self.run("squeue", "-h", "-a", "-j", job, "-t", "all", "-O", "Comment:")

    async def exclude_nodes(self, job: str, hosts: str) -> None:
        await self.run("scontrol", "update", f"jobid={job}", f"excnodelist={hosts}")

    async def reboot(self) -> None:
        # With `ASAP` or `nextstate=resume`, Slurm would lift the drain before the node has been checked.
        await self.run("scontrol", "reboot", self.name)

    async def run(self, program: str, *arguments: str, subject: str = "") -> str:
        """The output of one of Slurm's commands. Calls of one program take turns, unless their `subject` differs."""
        host = self._host.new_round().within(self._options.timeout)
        try:
            folder, conf = self._installation = self._installation or await self._find_installation(host)
            env = {"SLURM_CONF": conf, "SLURM_TIME_FORMAT": "%s"}
            done = await host.run([str(folder / program), *arguments], env, subject=subject or f"slurm {program}")
        except Hung:
            raise SlurmError(f"{program} gave no answer within {Duration(self._options.timeout)}") from None
        except OSError as error:
            self._installation = None
            raise SlurmError(f"cannot run {program}: {error.strerror or error}") from None
        if done.status:
            raise SlurmError(f"{program} failed: {one_line(done.stderr or done.stdout) or f'status {done.status}'}")
        return done.stdout

    async def _find_installation(self, host: Host) -> tuple[Path, str]:
        """Finds the commands' folder and slurm.conf. Without that file, they would ask DNS for a controller."""
        options = self._options
        path = [folder for folder in os.environ.get("PATH", "").split(":") if folder.startswith("/")]
        folders = [str(options.bin_dir)] if options.bin_dir else [*path, *_FOLDERS]
        if not (scontrol := await _first_existing(host, [f"{folder}/scontrol" for folder in folders])):
            raise SlurmError(f"there is no scontrol in {options.bin_dir or 'the usual places'}; set slurm.bin_dir")
        folder, named = Path(scontrol).parent, options.conf or os.environ.get("SLURM_CONF")
        usual = [f"{each}/slurm.conf" for each in (*_CONF_FOLDERS, folder.parent / "etc")]
        if not (conf := await _first_existing(host, [str(named)] if named else usual)):
            raise SlurmError(f"there is no {named or 'slurm.conf in the usual places'}; set slurm.conf")
        return folder, conf


async def _first_existing(host: Host, files: list[str]) -> str:
    """The first of the files that exists. A child looks, as Slurm is often installed on a network file system."""
    return (await host.run(["/bin/sh", "-c", _FIRST_FILE, "sh", *files])).stdout
