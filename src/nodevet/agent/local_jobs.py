"""Counts jobs where there is no scheduler table: guarded ones, Slurm's, and what `idle_command` knows."""

from collections.abc import Collection

from msgspec.structs import replace

from nodevet.agent.admitted import AdmittedWork
from nodevet.agent.repair_commands import address_of
from nodevet.agent.settings import RepairOptions, Settings
from nodevet.checks.attempt import attempt
from nodevet.checks.script import CommandLine, Script
from nodevet.host import Host, Hung, allocation, guard_probes, process_probes, processes
from nodevet.host.view import Unreadable
from nodevet.model import JobCount, JobCountState, Outcome, Remedy, Subject

GUARDED = "jobs under `nodevet run` or `hq guard`"
TIMEOUT = 10.0  # seconds for reading the process table


async def count_local_jobs(
    host: Host, settings: Settings, admitted: AdmittedWork, subjects: Collection[str] = ()
) -> JobCount:
    """Counts the jobs that may use the subjects, or with none given, all."""
    jobs = await _count_processes(host.new_round().within(TIMEOUT), settings, admitted, subjects)
    if not (settings.repair and settings.repair.idle_command):
        return jobs
    for subject in subjects or [Subject.NODE]:
        if jobs.state is JobCountState.IDLE:
            jobs = await _ask_idle_command(host, settings.repair, subject)
    return replace(jobs, counted=f"{jobs.counted or GUARDED}, and repair.idle_command")


async def _count_processes(
    host: Host, settings: Settings, admitted: AdmittedWork, subjects: Collection[str]
) -> JobCount:
    sockets = [each.path for each in (settings.agent.endpoint, settings.agent.guest_endpoint) if each and each.path]
    try:
        proc = host.path("/proc")
        if not await host.probe("process ids", process_probes.list_ids, proc):
            proc = "/proc"  # the root holds only some of a host's files
        elif await processes.hidden(host):
            return JobCount.unknown(GUARDED, "/proc hides other users' processes from the agent")
        with_slurm = not allocation.in_job()  # a user's own agent would wait for the job that it is part of
        guards, stepping = await host.probe("jobs", guard_probes.find_jobs, proc, sockets, with_slurm)
    except (OSError, Hung, Unreadable) as error:
        return JobCount.unknown(GUARDED, f"cannot read the process table: {str(error) or 'it hangs'}")
    if subjects:  # the process table doesn't tell a job's GPUs, but its guard has told the gate
        guards = min(guards, admitted.count_callers(subjects))
    in_slurm = sorted(admitted.slurm_jobs.union(stepping))  # an allocation may have no step for now
    counted = f"{GUARDED}, and Slurm's, such as {in_slurm[0]}" if in_slurm else GUARDED
    return JobCount.of(guards + len(in_slurm), counted, kept_out=True)  # a guard or a Prolog is refused from now on


async def _ask_idle_command(host: Host, options: RepairOptions, subject: str) -> JobCount:
    """Runs the command as for a repair of the subject. It tells whether there are jobs, but not how many."""
    words = CommandLine(word.replace("{gpu}", address_of(subject)) for word in options.idle_command or ())
    env = {"NODEVET_REMEDY": Remedy.NONE.value, "NODEVET_SUBJECT": subject, "NODEVET_REASON": "maintenance"}
    script = Script(command=words, env=env, timeout=options.timeout)
    script.identity = "of the job count"
    for finding in await attempt(script, host.new_round()):
        if finding.outcome in (Outcome.UNKNOWN, Outcome.SKIP) or script.may_be_timeout(finding):
            return JobCount.unknown("", f"repair.idle_command: {finding.message}")
        if finding.outcome is not Outcome.PASS:
            return JobCount(state=JobCountState.RUNNING, reason="repair.idle_command says that the node is busy")
    return JobCount.of(0, "", kept_out=True)
