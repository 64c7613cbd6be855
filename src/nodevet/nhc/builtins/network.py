"""Checks that ping hosts or look for sockets."""

import os

from nodevet.errors import BadInput
from nodevet.host import Unreadable, ps, sockets
from nodevet.host.sockets import Socket
from nodevet.nhc import match
from nodevet.nhc.builtins import acting, commands
from nodevet.nhc.call import BuiltinCall, Message

_CRITERIA = {
    "p": "protocol",
    "l": "localaddr",
    "r": "remoteaddr",
    "s": "state",
    "t": "type",
    "u": "user",
    "d": "daemon",
}
_SS_STATES = {
    "ESTABLISHED": "ESTAB",
    "CONNECTED": "ESTAB",
    "LISTENING": "LISTEN",
    "FIN_WAIT1": "FIN-WAIT-1",
    "FIN_WAIT2": "FIN-WAIT-2",
    "CLOSE": "UNCONN",
    "": "UNCONN",
}
_SS_PROTOCOLS = {"STREAM": "u_str", "DGRAM": "u_dgr", "SEQPACKET": "u_seq"}
_LOOPBACK = ("localhost", "127.", "::1")


async def check_net_ping(call: BuiltinCall) -> None:
    found, targets = call.flags()
    if not targets:
        raise call.die("No target(s) given for ping.", code="nhc-syntax")
    flags = {"c": "1", "t": "2", "w": "1"} | dict(found)
    options = [word for letter, value in flags.items() for word in (f"-{letter}", value)]
    for target in targets:
        if target.startswith("-"):
            raise BadInput(f"{target} must come before the hosts")
        done = await commands.run(call, ["ping", "-n", "-q", *options, target])
        assert done
        if done.status in (126, 127):
            raise Unreadable("ping is not installed, or cannot be run")
        if done.status:
            raise call.die(f"No response received from {target}", shared=not target.startswith(_LOOPBACK))


async def check_net_socket(call: BuiltinCall) -> None:
    flags = dict(call.flags()[0])
    criteria = {letter: flags[letter] for letter in _CRITERIA if flags.get(letter)}
    if not criteria:
        raise call.die(Message("No match criteria supplied."), code="nhc-syntax")
    found = await _find_sockets(call, criteria)
    terms = " && ".join(f'({_CRITERIA[letter]} =~ "{pattern}")' for letter, pattern in criteria.items())
    terms += " (all)" * ("a" in flags)
    label = flags.get("n") or "matching"
    action = flags.get("e") if not found else flags.get("E") if "a" in flags or "!" in flags else ""
    if action and call.acts:
        call.start(action)
    done = f'; "{action}" in progress' if action and call.acts else ""
    if not found and "!" not in flags:
        public = f"No {label} sockets found"
        acting.fail_or_warn(call, Message(f"{public} ({terms}){done}", public), "0" not in flags)
    elif found and "!" in flags:
        count = len(found) if "a" in flags else 1
        public = f"{count} {label} socket(s) found"
        acting.fail_or_warn(call, Message(f"{public} ({terms} (NEGATED)){done}", public), "0" not in flags, count)


async def _find_sockets(call: BuiltinCall, criteria: dict[str, str]) -> list[Socket]:
    """The sockets that fit. NHC takes the spelling of netstat or of ss, whichever is installed; here either will do."""

    def fits(letter: str, *spellings: str) -> bool:
        if not (pattern := criteria.get(letter)):
            return True
        return (all if pattern.startswith("!") else any)(map(match.compiled(pattern), spellings))

    host = call.host
    found = [
        each
        for protocol in sockets.PROTOCOLS
        if protocol == "unix" or fits("p", protocol, protocol[:3])
        for each in await sockets.table(host, protocol)
        if (protocol != "unix" or fits("p", protocol, _SS_PROTOCOLS.get(each.kind, protocol)))
        and fits("l", *_addresses(each.protocol, each.local))
        and fits("r", *_addresses(each.protocol, each.remote))
        and fits("s", each.state, _SS_STATES.get(each.state) or each.state.replace("_", "-"))
        and fits("t", each.kind)
    ]
    if "u" in criteria:
        names = {-1: ""} | await ps.user_names(host, {each.uid for each in found} - {-1})
        found = [each for each in found if fits("u", names[each.uid], str(each.uid))]
    if "d" not in criteria or not found:
        return found
    holders = await sockets.holders(host, found)
    pids = sorted({pid for some in holders.values() for pid in some})
    lines, stats = (await ps.titles(host, pids)).lines, await ps.stats(host, pids)
    programs = {pid for pid in stats if fits("d", stats[pid].name, os.path.basename(lines.get(pid, "").split(" ")[0]))}
    fitting = [each for each in found if programs.intersection(holders.get(each.inode, ()))]
    if not fitting and os.geteuid() and any(each.inode and each.inode not in holders for each in found):
        raise Unreadable(Message("cannot see which programs hold other users' sockets; run as root"))
    return fitting


def _addresses(protocol: str, address: str) -> list[str]:
    name, _, port = address.rpartition(":")
    if protocol == "unix":
        return [address]
    wildcard = f"*:{port}" if name in ("0.0.0.0", "::") else address
    return [address, wildcard, f"[{name}]:{port}" if ":" in name else address]
