"""Runs the host's `nvidia-smi` and `systemctl`, also from inside a privileged container."""

import contextlib
import os
import re
import stat
from pathlib import Path

from nodevet.agent.repair_commands import CommandResult, run_command
from nodevet.host import Host, Hung, driver_probes, file_probes

LONGEST_STEP = 120.0  # seconds for anything but the reset itself; systemd gives a service 90 to stop
LOOKUP_TIMEOUT = 10.0
_PERSISTENT = re.compile(r"^\s*([0-9A-Fa-f:.]+), *Enabled\s*$", re.MULTILINE)


class HostPrograms:
    """The calls to `nvidia-smi` and `systemctl` that a reset needs."""

    def __init__(self, host: Host, timeout: float) -> None:
        self._host = host
        self._timeout = timeout
        self._step_timeout = min(timeout, LONGEST_STEP)

    async def reset(self, address: str) -> CommandResult:
        return await self._nvidia_smi("--gpu-reset", f"--id={address}", timeout=self._timeout, lock="reset")

    async def is_persistent(self, address: str) -> bool:
        """Whether the GPU says that it is in persistence mode. A sick one may not answer."""
        done = await self._nvidia_smi("--query-gpu=persistence_mode", "--format=csv,noheader", f"--id={address}")
        return "Enabled" in done.output.stdout

    async def persistent_gpus(self) -> list[str]:
        done = await self._nvidia_smi("--query-gpu=pci.bus_id,persistence_mode", "--format=csv,noheader")
        return _PERSISTENT.findall(done.output.stdout)

    async def set_persistence(self, address: str, on: bool) -> CommandResult:
        return await self._nvidia_smi("-i", address, "-pm", str(int(on)))

    async def is_active(self, unit: str) -> bool:
        done = await self.systemctl("is-active", unit)
        return not done.problem or done.output.stdout.strip() == "activating"  # that one is about to open the GPU

    async def unit_properties(self, unit: str, names: str) -> list[str]:
        """The words of these properties, which are separated by commas."""
        lines = (await self.systemctl("show", f"--property={names}", "--", unit)).output.stdout.splitlines()
        pairs = (line.partition("=") for line in lines)
        return [word for name, _, value in pairs if name in names.split(",") for word in value.split()]

    async def systemctl(self, *arguments: str) -> CommandResult:
        in_container = self._host.root != Path("/") and await self._is_folder(self._host.path("/run/systemd/system"))
        enter = ("nsenter", "--target=1", "--mount", "--") if in_container else ()
        return await run_command(self._host, (*enter, "systemctl", *arguments), self._step_timeout, "systemctl")

    async def _nvidia_smi(self, *arguments: str, timeout: float = 0, lock: str = "nvidia-smi") -> CommandResult:
        words, env = await self._locate_nvidia_smi()
        return await run_command(self._host, (*words, *arguments), timeout or self._step_timeout, lock, env)

    async def _locate_nvidia_smi(self) -> tuple[list[str], dict[str, str]]:
        """The words that start it, and what its environment needs."""
        host = self._host.within(LOOKUP_TIMEOUT)
        with contextlib.suppress(Hung, OSError):
            if (root := str(await host.current_driver_root())) == "/":
                return ["nvidia-smi"], {}
            program = await host.probe("nvidia-smi", driver_probes.find_program, root, "nvidia-smi")
            if program and await self._is_folder(f"{root}/proc/self"):  # the host, or the GPU Operator's container
                return ["chroot", root, program], {}
            if program:  # only the driver's files, as on GKE
                libraries = await host.probe("the driver", driver_probes.libraries, root)
                return [root + program], {"LD_LIBRARY_PATH": ":".join(map(os.path.dirname, libraries))}
        return ["nvidia-smi"], {}

    async def _is_folder(self, path: str) -> bool:
        try:
            return stat.S_ISDIR((await self._host.within(LOOKUP_TIMEOUT).probe(path, file_probes.file_info, path))[0])
        except (Hung, OSError):
            return False
