"""Checks of the output of `dmidecode`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nodevet.host import Host, Unreadable, commands
from nodevet.nhc import amounts, match
from nodevet.nhc.call import BuiltinCall, Message

MAX_OUTPUT = 8 << 20
_HEAD = re.compile(r"Handle (0x[0-9A-Fa-f]+), DMI type (\d+)")


@dataclass(frozen=True)
class _Dmidecode:
    """Runs `dmidecode`. As a source for `Host.once`, it lets lines with the same PATH share one run."""

    search: str
    environment: dict[str, str] = field(compare=False)

    async def __call__(self, host: Host) -> list[str]:
        argv = ["dmidecode"]
        done = await commands.run(host.locks, repr(argv), argv, self.environment, host.deadline, keep=MAX_OUTPUT)
        if done.status:
            raise Unreadable(Message(f"dmidecode returned {done.status}: {done.stderr.strip()[-200:]}"))
        return done.stdout.splitlines()


@dataclass
class _DmiRecord:
    handle: int
    type: int
    title: str = ""
    lines: list[str] = field(default_factory=list)  # each with its title and parents in front


async def check_dmi_data_match(call: BuiltinCall) -> None:
    flags, words = call.flags()
    given, records = dict(flags), list(_records(await _decoded(call)))
    if given.get("h"):
        records = [record for record in records if record.handle == amounts.number(given["h"])]
    elif given.get("t"):
        records = [record for record in records if given["t"] in (str(record.type), record.title)]
    if not records:
        raise call.die(Message("No valid DMI handles found"))
    _search(call, [line for record in records for line in record.lines], words, "n" in given or "!" in given)


async def check_dmi_raw_data_match(call: BuiltinCall) -> None:
    _search(call, await _decoded(call), call.args, False)


async def _decoded(call: BuiltinCall) -> list[str]:
    return await call.host.once(_Dmidecode(call.variables.get("PATH"), call.variables.environment))


def _search(call: BuiltinCall, lines: list[str], words: list[str], negated: bool) -> None:
    if words[:1] == ["!"]:
        words, negated = words[1:], True
    pattern = " ".join(words)
    found = next(filter(match.compiled(pattern), lines), None)
    if negated and found is not None:
        raise call.die(Message(f"Match found for {pattern}:  {found}", "The DMI data has what is forbidden"))
    if not negated and found is None:
        raise call.die(Message(f"No match found for {pattern}", "The DMI data lacks what is expected"))
    if not negated and pattern.startswith("!") and (line := next(filter(match.compiled(pattern[1:]), lines), "")):
        call.warn(f"Match found for {pattern[1:]}:  {line}.  To fail on that, put a space after the !.")


def _records(lines: list[str]) -> Iterator[_DmiRecord]:
    record, parents = None, list[str]()
    for line in [*lines, ""]:
        if head := _HEAD.match(line):
            record, parents = _DmiRecord(int(head[1], 16), int(head[2])), []
        elif record and not line:
            yield record
            record = None
        elif record:
            text = line.lstrip("\t")
            if parents := parents[: len(line) - len(text)]:
                record.lines.append(": ".join([*parents, text]))
            record.title = record.title or text
            parents.append(text.removesuffix(":"))
