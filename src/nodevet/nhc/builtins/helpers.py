"""Matching and sizes, for a site's own functions."""

import re
import shlex
from collections.abc import Callable

from nodevet.errors import BadInput
from nodevet.nhc import amounts, match
from nodevet.nhc.call import BuiltinCall


async def mcheck(call: BuiltinCall) -> None:
    text, pattern = _two(call)
    negated, plain, values = pattern.startswith("!"), pattern.removeprefix("!"), call.variables.values
    for name, ends in values.items():
        external = name.startswith("NHC_MCHECK_DELIM[") and not match.is_regex(plain) and not match.is_range(plain)
        if external and ends and len(plain) > 1 and (plain[0], plain[-1]) == (ends[0], ends[-1]):
            words = {"%h": text, "%m": plain[1:-1]}
            command = values.get(name.replace("DELIM", "COMMAND"), "false")
            # Through variables, so that whatever quotes are around them, they stay text.
            command = re.sub("%[hm]", lambda found: f"${{_{found[0][1]}}}", command)
            given = "".join(f"_{key[1]}={shlex.quote(value)}; " for key, value in words.items())
            call.status = int(bool((await call.run(["/bin/bash", "-fc", given + command])).status) != negated)
            return
    call.status = int(not match.matches(text, pattern))


async def mcheck_glob(call: BuiltinCall) -> None:
    text, pattern = _two(call)
    call.status = int(not match.glob(pattern)(text))


async def mcheck_regexp(call: BuiltinCall) -> None:
    text, pattern = _two(call)
    call.status = int(not match.regex(pattern)(text))


async def mcheck_range(call: BuiltinCall) -> None:
    text, pattern = _two(call)
    call.status = int(not match.matches(text, f"{{{pattern}}}"))


async def nhc_common_parse_size(call: BuiltinCall) -> None:
    _convert(call, amounts.size)


async def nhc_common_unparse_size(call: BuiltinCall) -> None:
    _convert(call, lambda text: amounts.spell_size(amounts.number(text)))


async def nhc_common_parse_count(call: BuiltinCall) -> None:
    _convert(call, amounts.count)


async def nhc_common_unparse_count(call: BuiltinCall) -> None:
    _convert(call, lambda text: amounts.spell_count(amounts.number(text)))


def _two(call: BuiltinCall) -> list[str]:
    return [*call.args, "", ""][:2]


def _convert(call: BuiltinCall, how: Callable[[str], object]) -> None:
    text, variable = _two(call)
    if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
        raise BadInput("it takes a value, and the name of a variable")
    call.variables.set({variable: str(how(text or "0"))})
