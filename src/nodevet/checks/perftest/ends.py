"""Runs the two ends of `ib_write_bw` for one port.

For two nodes, one calls `run_server` and the other `run_client`, in either order and with the same TCP port. The two
meet on that port, and the data then goes over RDMA.
"""

import asyncio
import contextlib
import socket
from collections.abc import Sequence

from msgspec.structs import replace

from nodevet.checks.active.base import measured
from nodevet.checks.base import failed, passed, unknown, warned
from nodevet.checks.perftest import output
from nodevet.checks.perftest.ports import PROGRAM, TargetPort
from nodevet.host import Host, Hung, loads
from nodevet.host.commands import Completed, DeadlineMissed
from nodevet.model import MAX_EVIDENCE, Better, Finding, Measurement

LOOPBACK = "127.0.0.1"
DEADLINE = 30.0  # seconds for one end
GIGABITS = 80.0  # to write. Both ends must be given the same, so between nodes it can't follow a link's rate
LOOPBACK_SECONDS = 0.4  # of writing, at the nominal rate
LOWEST_SHARE = 0.6  # of the nominal rate. A healthy port gives over 0.9, and half the lanes or wrong ACS about 0.5
_MESSAGE_BYTES = 1 << 20
_QUEUE_PAIRS = 2
_RETRY_AFTER = 0.1  # seconds


def find_free_tcp_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


async def run_server(
    host: Host, port: TargetPort, tcp_port: int, *, seconds: float = DEADLINE, gigabits: float = GIGABITS
) -> Finding | None:
    """Serves one client. Gives None if all went well, and else an `unknown`: the client's end judges the transfer.

    The program would wait for ever, so it is ended after `seconds`, or when the call is cancelled.
    """
    try:
        done = await _run_end(host.within(seconds), port, tcp_port, gigabits, ())
    except Hung:
        return _not_tested(port, f"had no client that finished within {seconds:g}s")
    except OSError as error:
        return _not_tested(port, f"could not be run: {error.strerror}")
    return _not_tested(port, output.explain_exit(done), done) if done.status else None


async def run_client(
    host: Host, port: TargetPort, address: str, tcp_port: int, *, seconds: float = DEADLINE, gigabits: float = GIGABITS
) -> list[Finding]:
    """Writes to the server at `address`, for which it waits up to half of `seconds`, and judges the transfer.

    Gives one finding about `port`. Unless that is a `fail` or an `unknown`, it has the measurement `rdma_write`.
    """
    loop = asyncio.get_running_loop()
    host, last_try = host.within(seconds), loop.time() + seconds / 2
    try:
        done = await _run_end(host, port, tcp_port, gigabits, [address])
        while output.was_refused(done) and loop.time() < last_try:  # the server would take a probe for its client
            await asyncio.sleep(_RETRY_AFTER)
            done = await _run_end(host, port, tcp_port, gigabits, [address])
    except DeadlineMissed as missed:
        if output.was_refused(missed.output):
            return [_not_tested(port, f"found no server at {address}", missed.output)]
        message = f"{port.name} did not write {gigabits / 8:.3g} GB within {seconds:g}s"
        return [_about(port, failed(port.subject, "hung", message), missed.output)]
    except Hung as hung:
        return [_not_tested(port, f"could not be run: {str(hung) or 'there was no time'}")]
    except OSError as error:
        return [_not_tested(port, f"could not be run: {error.strerror}")]
    return [_judge(port, done)]


async def run_loopback(host: Host, port: TargetPort) -> list[Finding]:
    """Runs both ends on one port. The measurement is `rdma_loopback`."""
    tcp_port, gigabits = find_free_tcp_port(), port.nominal * LOOPBACK_SECONDS if port.nominal else GIGABITS
    server = asyncio.create_task(run_server(host, port, tcp_port, seconds=2 * DEADLINE, gigabits=gigabits))
    client = asyncio.create_task(run_client(host, port, LOOPBACK, tcp_port, seconds=DEADLINE, gigabits=gigabits))
    try:
        await asyncio.wait([server, client], return_when=asyncio.FIRST_COMPLETED)
        if server.done() and (problem := server.result()):
            await asyncio.wait([client], timeout=1)  # an error of the transfer ends both, and only the client knows it
            if not (client.done() and client.result()[0].code):
                return [problem]
        findings = await client
    finally:
        for task in (server, client):
            task.cancel()
        for task in (server, client):
            with contextlib.suppress(asyncio.CancelledError):
                await task
    return [_as_loopback(port, finding) for finding in findings]


def _as_loopback(port: TargetPort, finding: Finding) -> Finding:
    if port.link_layer == "Ethernet" and finding.code == "rdma-error" and output.is_unanswered(finding.message):
        # A wrong GID, or an adapter that is set not to loop back, does this to healthy hardware.
        doubt = unknown(port.subject, f"{port.name} got no answer from itself; try another `gid_index`")
        return replace(doubt, device=port.device, evidence=finding.evidence)
    return replace(finding, measurements=tuple(replace(each, name="rdma_loopback") for each in finding.measurements))


async def _run_end(host: Host, port: TargetPort, tcp_port: int, gigabits: float, server: Sequence[str]) -> Completed:
    iterations = max(round(gigabits * 1e9 / 8 / _MESSAGE_BYTES / _QUEUE_PAIRS), 5)  # for each queue pair
    work = ("-s", str(_MESSAGE_BYTES), "-q", str(_QUEUE_PAIRS), "-n", str(iterations), "-F", "-N", "--report_gbits")
    program, *choice = port.command  # the site's own arguments come last, so that they win
    argv = loads.command("bound", port.cpus, program, "-p", str(tcp_port), *work, *choice, *server)
    return await host.run(argv, subject=f"{PROGRAM} {'client' if server else 'server'} {port.subject}")


def _judge(port: TargetPort, done: Completed) -> Finding:
    if error := output.find_transfer_error(done):
        return _about(port, failed(port.subject, "rdma-error", f"a write from {port.name} failed: {error}"), done)
    # It prints 0 when it can't time the transfer.
    if done.status or not (speed := output.parse_bandwidth(done.stdout)):
        return _not_tested(port, output.explain_exit(done), done)
    seen = f"{port.name} writes {speed:.4g} Gb/s"
    finding = passed(port.subject, seen)
    if port.nominal and speed < port.nominal * LOWEST_SHARE:
        hint = "check its PCIe link, ACS and the IOMMU"
        finding = warned(port.subject, "rdma-slow", f"{seen}, expected nearly {port.nominal:.0f}; {hint}")
    return measured(_about(port, finding), Measurement("rdma_write", speed, "Gb/s", Better.HIGHER, port.setup))


def _not_tested(port: TargetPort, why: str, done: Completed | None = None) -> Finding:
    return _about(port, unknown(port.subject, f"{port.name} was not tested: {PROGRAM} {why}"), done)


def _about(port: TargetPort, finding: Finding, done: Completed | None = None) -> Finding:
    evidence = f"{done.stdout}\n{done.stderr}".strip()[-MAX_EVIDENCE:] if done else ""
    return replace(finding, device=port.device, evidence=evidence)
