"""Checks that run a program."""

import asyncio
import re
from collections.abc import Sequence
from functools import partial

from nodevet.errors import BadInput
from nodevet.host import Hung, Unreadable, commands
from nodevet.nhc import amounts, match
from nodevet.nhc.call import NO_FORK, TIMED_OUT, BuiltinCall, Message, find_signal

DEFAULT_SECONDS = 5
MAX_OUTPUT = 32 << 20  # the largest ring that the kernel can be built with
_NVIDIA_SMI = {
    2: "Invalid argument or flag",
    4: "Permission denied",
    8: "Power cables not attached",
    9: "NVIDIA driver not loaded",
    10: "Interrupt issue with a GPU",
    12: "NVML shared library could not be found",
    14: "InfoROM is corrupted",
    15: "The GPU has fallen off the bus or has otherwise become inaccessible",
}


async def check_cmd_status(call: BuiltinCall) -> None:
    found, argv = call.flags()
    flags = dict(found)
    if not argv:
        call.warn("there is no command to run")
        return
    done = await run(call, argv, _time_limit(call, flags, call.name))
    _require_status(call, flags, done.status if done else TIMED_OUT, argv, call.name)


async def check_cmd_output(call: BuiltinCall, default: Sequence[str] = ()) -> None:
    found, rest = call.flags()
    flags = dict(found)
    patterns, texts = ([value for letter, value in found if letter == wanted] for wanted in "mM")
    name, argv = flags.get("C") or call.name, flags.get("e", "").split() or [*default] or rest
    if not argv:
        raise BadInput("No command specified")
    if "O" in flags and not re.fullmatch(r"[A-Za-z_]\w*", flags["O"], re.ASCII):
        raise BadInput(f"{flags['O']!r} is not the name of a variable")
    seconds, command = _time_limit(call, flags, name), " ".join(argv)
    if not (done := await run(call, argv, seconds, MAX_OUTPUT if patterns or "O" in flags else commands.MAX_OUTPUT)):
        detail = f'TIMEOUT after {seconds}s for "{command}"; subprocess terminated.'
        raise call.die(Message(detail, f"its program timed out after {seconds}s"), name=name)
    lines = [line for line in done.stdout.split("\n") if line]
    if "O" in flags:
        call.variables.set({flags["O"]: lines})

    def message(index: int, usual: str, **more: str) -> Message:
        fields = {"m": patterns[index].removeprefix("!"), "c": command, **more}
        text = texts[index] if index < len(texts) and texts[index] else usual
        detail = re.sub("%(.)", lambda field: fields.get(field[1], field[0]), text) + "."
        public = "has what is forbidden" if "l" in more else "lacks what is expected"
        return Message(detail, f"its program's output {public}")

    forbidden = {at: match.compiled(each[1:]) for at, each in enumerate(patterns) if each.startswith("!")}
    missing = {at: match.compiled(each) for at, each in enumerate(patterns) if at not in forbidden}
    for number, line in enumerate([*lines, ""], 1):  # NHC always tests an empty line at the end
        if not forbidden and not missing:
            break
        for index, test in forbidden.items():
            if test(line):
                call.inconclusive = None  # the line was printed, however the program ended
                raise call.die(message(index, '"%m" matched at line %l of "%c"', l=str(number), L=line), name=name)
        missing = missing and {index: test for index, test in missing.items() if not test(line)}
        if not number % 500:
            await asyncio.sleep(0)  # other checks go on meanwhile
    _require_status(call, flags, done.status, argv, name)
    if done.is_cut and (missing or forbidden):
        raise Unreadable(f'"{command}" printed more than {MAX_OUTPUT >> 20} MiB')
    if missing:
        usual = '"%m" failed to match "%c" output' + " (%f patterns failed)" * (len(missing) > 1)
        raise call.die(message(min(missing), usual, f=f"{len(missing)}/{len(patterns)}"), name=name)


check_cmd_dmesg = partial(check_cmd_output, default=["dmesg"])


async def check_nv_healthmon(call: BuiltinCall) -> None:
    program = call.variables.get("NVIDIA_HEALTHMON", "nvidia-healthmon")
    done = await _run_monitor(call, program, call.variables.get("NVIDIA_HEALTHMON_ARGS", "-e -v"))
    if done.status in (126, 127):
        raise call.die(f"{program} not found or not runnable.")
    if done.status:
        call.notes.append(done.stdout.rstrip())
        raise call.die(Message(f"{program} returned failure code {done.status}", _returned(done.status)))


async def check_nvsmi_healthmon(call: BuiltinCall) -> None:
    program = call.variables.get("NVIDIA_SMI_HEALTHMON", "nvidia-smi")
    done = await _run_monitor(call, program, call.variables.get("NVIDIA_SMI_HEALTHMON_ARGS"))
    if done.status in _NVIDIA_SMI:
        raise call.die(Message(f"{program}:  {_NVIDIA_SMI[done.status]}", _NVIDIA_SMI[done.status]))
    if 128 < done.status < 255:  # 255 is its own "other error"
        raise call.die(f"{program}:  Caught fatal signal {done.status - 128}")
    if done.status:
        call.notes.append(f'{call.name}:  {program}:  "{done.stdout.rstrip()}"')
        raise call.die(Message(f"{program}:  Returned failure code {done.status}", _returned(done.status)))


async def run(
    call: BuiltinCall, argv: list[str], seconds: float = 0, keep: int = commands.MAX_OUTPUT
) -> commands.Completed | None:
    """Runs a program, with a shell's status. Gives None after `seconds`, and raises `Hung` at the line's deadline."""
    call.inconclusive = None
    host = call.host
    deadline = min(host.deadline, host.within(seconds).deadline) if seconds else host.deadline
    try:
        done = await commands.run(host.locks, repr(argv), argv, call.variables.environment, deadline, keep=keep)
    except Hung:
        if deadline == host.deadline:
            raise
        return None
    except OSError as error:
        if error.filename != argv[0]:
            raise
        call.inconclusive = "its program is missing, or not executable"
        return commands.Completed(127 if re.search("not found|No such", str(error.strerror)) else 126, "", "")
    if number := find_signal(done.status):
        call.inconclusive = f"its program was ended by signal {number}"
    elif done.status and NO_FORK.search(done.stderr):
        call.inconclusive = "its program could not start a process"
    elif done.status == 127 and re.search("not found|No such", done.stderr):
        call.inconclusive = "its program lacks another"
    return done if done.status >= 0 else commands.Completed(128 - done.status, done.stdout, done.stderr)


def _returned(status: int) -> str:
    return f"its program returned {status}"


async def _run_monitor(call: BuiltinCall, program: str, arguments: str) -> commands.Completed:
    done = await run(call, f"{program} {arguments}".split() or [program])
    assert done
    return done


def _time_limit(call: BuiltinCall, flags: dict[str, str], name: str) -> int:
    if not flags.get("t"):
        return DEFAULT_SECONDS
    seconds, ceiling = amounts.number(flags["t"]), amounts.number(call.variables.get("TIMEOUT", "0"))
    if 0 < ceiling < seconds:
        detail = Message(f"Command timeout {seconds} exceeds NHC timeout {ceiling}")
        raise call.die(detail, code="nhc-syntax", name=name)
    return seconds


def _require_status(call: BuiltinCall, flags: dict[str, str], status: int, argv: list[str], name: str) -> None:
    if status != (expected := amounts.number(flags.get("r") or "0")):
        instead = f" (expected {expected})" if expected else ""
        detail = Message(f'{status}{instead} returned by "{" ".join(argv)}".', _returned(status) + instead)
        raise call.die(detail, name=name)
