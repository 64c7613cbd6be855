"""Tests of files, of their lines and of their owners, modes and ages."""

import os
import re
import time

from nodevet.errors import BadInput
from nodevet.host import Host, Unreadable, file_probes, mounts, user_probes
from nodevet.nhc import amounts, match
from nodevet.nhc.builtins.mounts import accessing
from nodevet.nhc.call import BuiltinCall, Message

MAX_CONTENT = 8 << 20
_TESTS = {f"-{letter}" for letter in "abcdefghkprstuwxOGLSN"}
_DEVICES = {"d": "device number is", "t": "has device major number", "T": "has device minor number"}
_FIELDS = {"d": "dev", "t": "major", "T": "minor", "g": "gid", "u": "uid"}


async def check_file_test(call: BuiltinCall) -> None:
    negated, words = "-!" in call.args, [word for word in call.args if word != "-!"]
    tests, paths = [w for w in words if w.startswith("-")], [w for w in words if not w.startswith("-")]
    if unknown := [test for test in tests if test not in _TESTS]:
        raise BadInput(f'Invalid/unsupported operator "{unknown[0]}".')
    if not tests or not paths:
        raise BadInput("Missing parameters.")
    _set_subject(call, paths)
    letters, true = "".join(test[1] for test in tests), dict[str, str]()
    probe, follow = mounts.probe_path, not {"h", "L"} & set(letters)
    for path in paths:
        async with accessing(call, path) as host:
            true[path] = await probe(host, file_probes.shell_tests, path, letters, follow=follow) if path else ""
    false = [(test, path) for test in tests for path in paths if test[1] not in true[path]]
    if bool(false) != negated:
        test, path = false[0] if false else (tests[-1], paths[-1])
        async with accessing(call, path):
            raise call.die(f"{test} {path} returned {int(bool(false))}.")


async def check_file_contents(call: BuiltinCall) -> None:
    if len(call.args) < 2:
        call.warn(Message("It takes a file and patterns, so nothing is checked."))
        return
    path, *patterns = call.args
    _set_subject(call, [path])
    async with accessing(call, path) as host:
        lines, whole = await _lines(call, host, path)
        banned = [(pattern[1:], match.compiled(pattern[1:])) for pattern in patterns if pattern.startswith("!")]
        for number, line in enumerate(lines if banned else (), 1):
            if found := [pattern for pattern, fits in banned if fits(line)]:
                start = f'File "{path}" line {number} matches'
                detail = Message(f'{start} "{found[0]}".', f"{start} what is forbidden.")
                if number <= whole:
                    raise call.die(detail)
                call.warn(detail + "  NHC skips that line, as no newline ends it.")
        unmet = [each for each in patterns if not each.startswith("!") and not any(map(match.compiled(each), lines))]
        public = f'File "{path}" lacks what is expected.'
        if unmet and len(patterns) == 1:
            raise call.die(Message(f'File "{path}" failed to match "{unmet[0]}".', public))
        if unmet:
            score = f"{len(patterns) - len(unmet)}/{len(patterns)}"
            detail = Message(f'File "{path}" matched {score} patterns.  First failed match:  "{unmet[0]}".', public)
            raise call.die(detail)


async def check_file_stat(call: BuiltinCall) -> None:
    flags, paths = call.flags()
    wanted = {flag.replace("D", "d"): value for flag, value in flags if value}
    if not paths:
        call.warn("No file is given, so nothing is checked.")
    _set_subject(call, paths)
    for path in paths:
        async with accessing(call, path) as host:
            try:
                status = await mounts.probe_path(host, file_probes.link_status, path, follow=False)
            except (FileNotFoundError, NotADirectoryError) as error:
                raise call.die(f"stat({path}) returned 1:  {error.strerror}") from None
            for flag in sorted(wanted, key="dgGtTumMUnNoO".index):
                if detail := await _find_difference(host, status, flag, wanted[flag]):
                    raise call.die(f'File "{path}" {detail}')


def _set_subject(call: BuiltinCall, paths: list[str]) -> None:
    # A line about several files is about the node, so that its pass answers its failure.
    if len(paths) == 1:
        call.subject = f"file:{paths[0]}"


async def _lines(call: BuiltinCall, host: Host, path: str) -> tuple[list[str], int]:
    """The file's lines as the shell's `read` gives them, and how many of them a newline ends."""
    try:
        data = await mounts.probe_path(host, file_probes.read_bytes, path, MAX_CONTENT + 1)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        call.warn(Message(f'File "{path}" reads as empty:  {error.strerror}.'))
        return [], 0
    if len(data) > MAX_CONTENT:
        raise Unreadable(Message(f"{path} is larger than {MAX_CONTENT >> 20} MiB, which is the most that is read"))
    text = re.sub(r"\\(?:\n|(.))", r"\1", os.fsdecode(data.replace(b"\0", b"")))
    *lines, last = (line.strip(" \t") for line in text.split("\n"))
    return [*lines, last] if last else lines, len(lines)


async def _find_difference(host: Host, status: dict[str, int], flag: str, wanted: str) -> str | None:
    if flag in "UG":
        table, field, what = ("/etc/passwd", "uid", "username") if flag == "U" else ("/etc/group", "gid", "groupname")
        name = await host.probe(table, user_probes.account_name, host.path(table), status[field])
        return f'{what} is "{name}"; should be "{wanted}"' if name != wanted else None
    number = amounts.number(wanted)
    if flag in "mM":
        # To NHC, 644 is decimal. Whoever wrote it meant 0644.
        mode, readings = status["mode"], [number, *([int(wanted, 8)] if re.fullmatch("[0-7]+", wanted) else [])]
        if any((mode if flag == "m" else mode & bits) == bits for bits in readings):
            return None
        return f"has permissions 0{mode:o}; should be {'at least ' * (flag == 'M')}{wanted}"
    if flag in "nNoO":
        field, newer = "mtime" if flag.islower() else "ctime", flag in "nN"
        fits = (status[field] >= int(time.time()) - number) == newer
        return None if fits else f"{field} is not {'newer' if newer else 'older'} than {wanted}s"
    if (actual := status[_FIELDS[flag]]) == number:
        return None
    if flag in _DEVICES:
        return f"{_DEVICES[flag]} 0x{actual:x}; should be {wanted}"
    return f'{_FIELDS[flag].upper()} is "{actual}"; should be "{wanted}"'
