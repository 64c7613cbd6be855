"""The lines that tell where a task or a rank ran, each with the method that reads it."""

import re
from collections.abc import Callable

from nodevet.jobs.output.layout import Layout
from nodevet.jobs.output.prefixes import Origin

LayoutReader = Callable[[Layout, re.Match[str], Origin], None]
SRUN_EXIT = r"error: (?P<hosts>[\w.,\[\]-]+): tasks? (?P<tasks>\d[\d,-]*): "
_RANK = r"(?:(?:local|node).)?\brank[ =:]+(?P<rank>\d\d?\d?\d?\d?\d?)"
LAYOUT_LINES: dict[str, LayoutReader] = {
    SRUN_EXIT: Layout.read_srun_tasks,
    r"launching \S+ on host (?P<hosts>[\w.-]+), \d+ tasks: \[?(?P<tasks>\d[\d,-]*)": Layout.read_srun_tasks,
    r"  host +: (?P<host>[\w.-]+)": Layout.read_block_host,
    r"  rank +: (?P<rank>\d{1,6}) \(local_rank: (?P<local>\d{1,6})\)": Layout.read_block_rank,
    r" rank (?P<rank>\d{1,6}) n[Rr]anks (?P<size>\d{1,6}) .*Init COMPLETE": Layout.read_nccl_rank,
    r"NCCL INFO Bootstrap ?: Using \S+?:(?P<address>[\d.]+)<": Layout.read_nccl_address,
    r"process rank (?P<rank>\d{1,6}) with PID \d+ on node (?P<host>[\w.-]+)": Layout.read_mpi_rank,
    r"pdsh@[\w.-]+: (?P<host>[\w.-]+): ssh exited": Layout.read_pdsh_exit,
    r"\*\*\* (?:JOB|STEP) \S+ ON (?P<host>[\w.-]+) CANCELLED": Layout.read_first_host,
    r"global_rank_mapping=.*": Layout.read_deepspeed_ranks,
    r"ChildFailedError|Process(?:Raised|Exited)Exception|sigkill_handler\] \[|failed \(exitcode": Layout.read_launcher,
}
# A job may print these without end, so only the first ones are read.
EARLY_LAYOUT_LINES: dict[str, LayoutReader | None] = {
    r"\] NCCL INFO ": None,  # its prefixes tell
    r"torch[./]distributed[./](?:elastic|run|launch)": Layout.read_launcher,
    rf"(?i:{_RANK}(?:/\d+| of \d+)?,? (?:running )?(?:on|on host|on node|host|hostname|node)[ =:]+(?P<host>[\w.-]+))": (
        Layout.read_stated_rank
    ),
    rf"(?i:\b(?:host|hostname|node)[ =:]+(?P<host>[\w.-]+),? {_RANK})": Layout.read_stated_rank,
}
