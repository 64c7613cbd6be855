import os

import click

from nodevet.api.gate import for_this_node
from nodevet.cli import guard_options, options
from nodevet.jobs.answers import Obstacle
from nodevet.jobs.job import MAX_REQUEUES, Job, leads_nodes, spans_nodes
from nodevet.jobs.nodes.interfaces import JobNodes
from nodevet.jobs.nodes.messages import RunMark
from nodevet.jobs.nodes.node_guard import NodeGuard, ThisNode
from nodevet.jobs.nodes.options import GuardOptions
from nodevet.jobs.nodes.watcher import JobWatcher
from nodevet.jobs.run import run_guarded


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@guard_options.gpus
@click.option(
    "--max-requeues", type=click.IntRange(0), default=MAX_REQUEUES, help="After this many, the job's own status stands."
)
@guard_options.health_check
@guard_options.health_timeout
@click.option("--preflight", is_flag=True, help="First test the job's nodes under load, alone and in pairs.")
@click.option("--kill-on-fault", is_flag=True, help="End the job as soon as a critical fault is confirmed.")
@click.option("--stall-after", type=options.DURATION, help="End a job that makes no progress for this long.")
@guard_options.every
@click.option("--grace", type=options.DURATION, default="10s", help="From SIGTERM to SIGKILL, when it ends the job.")
@click.option(
    "--all-nodes/--one-node",
    default=None,
    help="Guard every node of the Slurm allocation. Default: with --preflight, or srun, mpirun or mpiexec in COMMAND.",
)
@click.option(
    "--silent-after", type=options.DURATION, default="30s", help="A node that is not heard is then a suspect."
)
@click.option(
    "--requeue", is_flag=True, help="Requeue the Slurm job itself, where no Epilog does. Implies --all-nodes."
)
@options.raw_config
@options.raw_endpoint
def run(
    command: tuple[str, ...],
    gpus: str | None,
    max_requeues: int,
    health_check: tuple[str, ...],
    health_timeout: float,
    preflight: bool,
    kill_on_fault: bool,
    stall_after: float | None,
    every: float,
    grace: float,
    all_nodes: bool | None,
    silent_after: float,
    requeue: bool,
    config: str | None,
    endpoint: str | None,
) -> int:
    """Guard a job: nodevet run -- COMMAND.

    It doesn't start on a bad node. The exit status is 75 if a node is at fault, and otherwise the command's own; its
    own 75 becomes 76. A job that has stalled for no cause that a node shows gives 124.
    """
    guard_options.require_time(silent_after=silent_after, **{} if stall_after is None else {"stall_after": stall_after})
    if requeue and all_nodes is False:
        raise click.UsageError("--requeue doesn't go with --one-node")
    argv, job = list(command), Job.from_environment(gpus, max_requeues)
    guard = GuardOptions(
        mark=RunMark.new(),
        config=config,
        endpoint=endpoint,
        scripts=health_check,
        script_timeout=float(health_timeout),
        gpus=gpus,
        every=max(float(every), 0.1),
    )

    def make_watcher(nodes: JobNodes) -> JobWatcher:
        stall = None
        if "SLURM_JOB_ID" in os.environ:
            guard.mark.put_into(os.environ)
        if stall_after:
            from nodevet.jobs.nodes.stall import StallDetector

            stall = StallDetector(nodes, stall_after, job.id, nodes.names[0] if isinstance(nodes, ThisNode) else "")
        return JobWatcher(nodes, grace, kill_on_fault=kill_on_fault, stall=stall)

    if requeue or (spans_nodes(argv) or (preflight and leads_nodes()) if all_nodes is None else all_nodes):
        from nodevet.schedulers.slurm.whole_job import run_on_all_nodes

        status = run_on_all_nodes(
            argv, job, guard, make_watcher, silent_after=silent_after, requeue=requeue, preflight=preflight
        )
        if status is not None:
            return status
    gate = guard.make_gate()
    node = ThisNode(NodeGuard(for_this_node("%n"), gate, job, guard.every, guard.mark))
    watcher = make_watcher(node) if kill_on_fault or stall_after else None
    if not preflight:
        return run_guarded(argv, job, gate, watcher)
    return run_guarded(argv, job, gate, watcher, lambda: _preflight_here(config))


def _preflight_here(config: str | None) -> Obstacle | None:
    from nodevet.cli.check import interrupted_by_signals
    from nodevet.jobs.testing.preflight import preflight_here

    with interrupted_by_signals():
        return preflight_here(config)
