"""Helpers that a site's own functions call, for matching and for sizes."""

import re
import shlex
from collections.abc import Callable
from functools import partial

from nodevet.errors import BadInput
from nodevet.nhc import amounts, match
from nodevet.nhc.call import BuiltinCall


async def mcheck(call: BuiltinCall) -> None:
    text, pattern = call.padded_args(2)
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


async def _match(call: BuiltinCall, compile: Callable[[str], match.Test]) -> None:
    text, pattern = call.padded_args(2)
    call.status = int(not compile(pattern)(text))


async def _convert(call: BuiltinCall, how: Callable[[str], object]) -> None:
    text, variable = call.padded_args(2)
    if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
        raise BadInput("it takes a value, and the name of a variable")
    call.variables.set({variable: str(how(text or "0"))})


mcheck_glob = partial(_match, compile=match.glob)
mcheck_regexp = partial(_match, compile=match.regex)
mcheck_range = partial(_match, compile=lambda items: match.compiled(f"{{{items}}}"))
nhc_common_parse_size = partial(_convert, how=amounts.size)
nhc_common_parse_count = partial(_convert, how=amounts.count)
nhc_common_unparse_size = partial(_convert, how=lambda text: amounts.format_size(amounts.number(text)))
nhc_common_unparse_count = partial(_convert, how=lambda text: amounts.format_count(amounts.number(text)))
