"""Gets the usual clients off a GPU, and puts them back. Each step is stored first, so a crash forgets none."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import msgspec

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.handle import GpuClientPauser, RepairError, Scheduler
from nodevet.agent.reset.holders import MONITOR_UNITS, PERSISTENCE_UNIT, GpuHolder
from nodevet.agent.reset.programs import LONGEST_STEP, HostPrograms

NOTES = "repair"
WARNING = "gpu-clients-stopped"
AT_EXIT = 6.0  # seconds of the few that the agent has to stop


class StoppedClients(msgspec.Struct, omit_defaults=True):
    """What is still to be put back."""

    boot_id: str = ""
    units: list[str] = []  # in the order of stopping
    persistent_gpus: list[str] = []
    pods: bool = False


class GpuClients:
    """Stops only what was running, and only what no job on another GPU needs."""

    def __init__(self, agent: Agent, schedulers: Callable[[], Sequence[Scheduler]]) -> None:
        self._agent = agent
        self._schedulers = schedulers

    @property
    def programs(self) -> HostPrograms:
        options = self._agent.settings.repair
        return HostPrograms(self._agent.host, options.timeout if options else LONGEST_STEP)

    @property
    def any_stopped(self) -> bool:
        stopped = self._load()
        return bool(stopped.units or stopped.persistent_gpus or stopped.pods)

    async def stop_monitors(self, holders: Sequence[GpuHolder]) -> None:
        """Stops the well-known units, and any other whose main process is a monitor that holds the GPU."""
        units = list(MONITOR_UNITS)
        for holder in holders:
            # A monitor that a Prolog started is in slurmd's unit, but is not its main process.
            unlisted = holder.is_monitor and holder.unit and holder.unit not in units
            if unlisted and await self.programs.unit_properties(holder.unit, "MainPID") == [str(holder.pid)]:
                units.insert(len(units) if holder.name == "nv-hostengine" else 0, holder.unit)
        await self._stop_units([unit for unit in units if await self.programs.is_active(unit)])

    async def end_persistence(self, address: str) -> None:
        """Turns persistence mode off, upon which nvidia-persistenced lets go of this GPU and keeps the others."""
        if await self.programs.is_persistent(address):
            await self._remember(gpus=[address])
            await self.programs.set_persistence(address, False)

    async def stop_persistence_daemon(self) -> bool:
        """For a GPU too sick to change its mode. Returns whether the daemon was stopped."""
        if not await self.programs.is_active(PERSISTENCE_UNIT):
            return False
        # It may start again with persistence off, as Ubuntu's does.
        await self._remember(gpus=await self.programs.persistent_gpus())
        return await self._stop_units([PERSISTENCE_UNIT])

    async def pause_pods(self) -> bool:
        """Has the scheduler take its own clients off the node. Returns whether it had any."""
        if not (pausers := self._pausers()):
            return False
        await self._remember(pods=True)
        return any([await pauser.pause_gpu_clients() for pauser in pausers])

    async def restore(self) -> None:
        """Puts back what it can. A warning names the rest, which stays in the notes for the next call."""
        stopped, problems = self._load(), []
        for unit in stopped.units[::-1]:
            if problem := (await self.programs.systemctl("start", unit)).problem:
                problems.append(f"{unit} ({problem})")
            else:
                stopped.units.remove(unit)
        for address in stopped.persistent_gpus[:]:
            if problem := (await self.programs.set_persistence(address, True)).problem:
                problems.append(f"persistence mode of {address} ({problem})")
            else:
                stopped.persistent_gpus.remove(address)
        try:
            for pauser in self._pausers() if stopped.pods else ():
                await pauser.resume_gpu_clients()
                stopped.pods = False
        except RepairError as error:
            problems.append(f"the GPU clients' pods ({error})")
        await self._save(stopped)
        message = f"stopped for a GPU reset, and not yet started again: {'; '.join(problems)}"
        await self._agent.ledger.warn(WARNING, message if problems else "")

    async def restore_at_exit(self) -> None:
        """Asks for everything at once. It stays in the notes, so the next start of the agent makes sure."""
        stopped = self._load()
        steps = [
            *([self.programs.systemctl("start", "--no-block", *stopped.units)] if stopped.units else []),
            *(self.programs.set_persistence(address, True) for address in stopped.persistent_gpus),
            *(pauser.resume_gpu_clients() for pauser in self._pausers() if stopped.pods),
        ]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(AT_EXIT):
                await asyncio.gather(*steps, return_exceptions=True)

    async def _stop_units(self, units: list[str]) -> bool:
        safe = [unit for unit in units if await self._stops_only(unit, units)]
        await self._remember(units=safe)
        for unit in safe:
            await self.programs.systemctl("stop", unit)  # if that fails, the reset is refused and names the holder
        return bool(safe)

    async def _stops_only(self, unit: str, allowed: list[str], passed: tuple[str, ...] = ()) -> bool:
        """Whether stopping the unit would stop no unit but these. systemd also stops those that require it."""
        for other in await self.programs.unit_properties(unit, "RequiredBy,RequisiteOf,BoundBy,ConsistsOf"):
            if other in allowed or other in self._load().units:
                if other not in passed and not await self._stops_only(other, allowed, (*passed, unit)):
                    return False
            elif await self.programs.is_active(other):
                return False
        return True

    def _pausers(self) -> list[GpuClientPauser]:
        return [scheduler for scheduler in self._schedulers() if isinstance(scheduler, GpuClientPauser)]

    async def _remember(self, *, units: Sequence[str] = (), gpus: Sequence[str] = (), pods: bool = False) -> None:
        stopped = self._load()
        stopped.units += [unit for unit in units if unit not in stopped.units]
        stopped.persistent_gpus += [address for address in gpus if address not in stopped.persistent_gpus]
        stopped.pods |= pods
        await self._save(stopped)
        if trouble := self._agent.ledger.trouble:
            raise RepairError(f"what is to be stopped could not be stored: {trouble.message}")

    def _load(self) -> StoppedClients:
        boot_id, notes = self._agent.ledger.record.boot_id, self._agent.ledger.notes.get(NOTES)
        stopped = msgspec.convert(notes.data if notes else {}, StoppedClients)
        # A boot starts the host's services afresh, but leaves the Node's labels.
        return stopped if stopped.boot_id == boot_id else StoppedClients(boot_id, pods=stopped.pods)

    async def _save(self, stopped: StoppedClients) -> None:
        self._agent.notes(NOTES).data = msgspec.to_builtins(stopped)
        await self._agent.ledger.apply(policy.advance)
