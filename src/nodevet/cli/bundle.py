import io
import os
import platform
import tarfile
import time
from datetime import UTC, datetime
from pathlib import Path

import click
import msgspec

from nodevet import __version__
from nodevet.api.client import Client
from nodevet.cli import options, output
from nodevet.errors import BadInput
from nodevet.model import Verdict


@click.command()
@click.option("--output", "-o", "target", type=options.FILE, metavar="FILE", help="Default: nodevet-NODE-TIME.tar.gz.")
@click.option("--since", type=options.PAST, help="Leave out older history.")
@options.as_json
@options.with_client
def bundle(client: Client, target: Path | None, since: datetime | None, as_json: bool) -> None:
    """Pack the evidence for a vendor's ticket.

    It holds the faults, each GPU's serial number, slot and VBIOS, the history and the kernel's latest lines. Read it
    before you send it: the kernel's log names users' programs.
    """
    files = client.evidence()
    verdict = client.verdict()
    files |= {
        "summary.txt": _summary(verdict).encode(),
        "verdict.json": msgspec.json.format(msgspec.json.encode(verdict)),
        "gpus.json": msgspec.json.format(msgspec.json.encode(verdict.gpus)),
        "labels.json": msgspec.json.format(msgspec.json.encode(client.labels())),
        "history.jsonl": msgspec.json.Encoder().encode_lines(client.history(since)),
    }
    name = f"nodevet-{verdict.node}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    target = target or Path(f"{name}.tar.gz")
    try:
        with (
            open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file,
            tarfile.open(fileobj=file, mode="w:gz") as archive,
        ):
            for path, data in sorted(files.items()):
                entry = tarfile.TarInfo(f"{name}/{os.path.basename(path)}")
                entry.size, entry.mtime = len(data), int(time.time())
                archive.addfile(entry, io.BytesIO(data))
    except OSError as error:
        raise BadInput(f"cannot write {target}: {error.strerror}") from None
    output.result({"schema": 1, "path": str(target), "files": sorted(files)}, [str(target)], as_json)


def _summary(verdict: Verdict) -> str:
    lines = [
        f"{verdict.node} is {verdict.state} at {output.when(datetime.now(UTC))}",
        f"nodevet {__version__}, Linux {platform.release()}",
    ]
    for fault in verdict.faults:
        heading = f"{fault.severity} {fault.code} on {fault.subject} since {output.when(fault.since)}"
        lines += ["", heading, fault.message, f"remedy: {fault.remedy}", *fault.evidence.splitlines()]
    lines.append("")
    for gpu in verdict.gpus:
        facts = {"UUID": gpu.uuid, "product": gpu.product, "serial": gpu.serial, "slot": gpu.slot, "VBIOS": gpu.vbios}
        known = [f"{name} {fact}" for name, fact in facts.items() if fact]
        lines.append(", ".join([f"{gpu.subject} is {gpu.state}", *known]))
    return "\n".join([*lines, ""])
