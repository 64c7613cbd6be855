from msgspec.structs import replace

from nodevet.checks import Check, failed, passed
from nodevet.config import Duration
from nodevet.host import Host, processes
from nodevet.model import Finding, Severity, Subject

MAX_REMEMBERED = 1000


class StuckTasks(Check, tag="stuck_tasks"):
    """No task stays in uninterruptible sleep (state D) without ever running.

    A task that is only busy with I/O does not count, nor do kernel threads. It takes the agent to tell: one run passes.

    Codes: `tasks-stuck`.
    """

    stuck_for: Duration = Duration(300)
    """How long a task must have been stuck."""
    threads: bool = False
    """Looks at every thread, which costs more. Otherwise: at main threads, and at those that outlive theirs."""
    ignore: tuple[str, ...] = ()
    """Names of programs that may be stuck."""
    every: Duration = Duration(120)
    """Longer than usual, as it reads the whole process table."""
    severity: Severity = Severity.WARNING
    """Only a warning by default, as a job can cause it."""

    async def run(self, host: Host) -> Finding:
        ignored = {name[: processes.MAX_NAME] for name in self.ignore}
        blocked = [task for task in await processes.blocked(host, threads=self.threads) if task.name not in ignored]
        tasks = {f"task:{task.pid}:{task.started}:{task.switches}": task for task in blocked}
        now = host.clock()
        # In the notes, so that a restart of the agent doesn't look like a recovery.
        since = {key: min(float(self.notes.seen.get(key, now)), now) for key in tasks}
        oldest = sorted(since, key=since.__getitem__)
        self.notes.seen = {key: str(since[key]) for key in oldest[:MAX_REMEMBERED]}
        stuck = [key for key in oldest if now - since[key] >= self.stuck_for]
        if not stuck:
            return passed(Subject.NODE, "no task is stuck")
        lines = [_describe(tasks[key], Duration(now - since[key])) for key in stuck[:20]]
        more = f", as have {len(stuck) - 1} more" if len(stuck) > 1 else ""
        return replace(failed(Subject.NODE, "tasks-stuck", lines[0] + more), evidence="\n".join(lines))


def _describe(task: processes.BlockedTask, lasted: Duration) -> str:
    where = task.waits_in and f" ({task.waits_in})"
    return f"{task.name} (pid {task.pid}) has been stuck in state D{where} for {lasted}"
