"""The built-in checks that one of nodevet's own kinds can stand for."""

import bisect
import re
from collections.abc import Container
from dataclasses import dataclass

from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.nhc import amounts
from nodevet.nhc.flags import MOUNTS
from nodevet.nhc.match import RANGE, is_range
from nodevet.nhc.outline import ShellCommand

_PATH = re.compile(r"/|(?:/(?!\.\.?(?:/|$))[\w.@+:=,-]+)+")
_TYPES = {"-e": "", "-a": "", "-f": "file", "-d": "dir", "-c": "char", "-b": "block", "-S": "socket"}
_LONG_TIMEOUT = {"timeout": "15s"}  # two tries then take as long as NHC waits

# Why a check stays an NHC line, though a kind comes near.
NEAREST = {
    "check_hw_physmem": "The kind `memory` is near, but has no upper bound.",
    "check_hw_ib": "The kind `infiniband` is near, but passes a faster link and fails one that flaps.",
    "check_ps_service": "The kinds `process` and `systemd_unit` are near, but do not go by the command line.",
    "check_ps_loadavg": "The kind `load` is near, but takes the five-minute load for each CPU.",
    "check_nvsmi_healthmon": "The kind `gpu` looks at much more.",
}


@dataclass(frozen=True)
class NativeCheck:
    name: str
    options: dict[str, object]
    remarks: tuple[str, ...] = ()  # where it differs

    def limited_to(self, hosts: str) -> "NativeCheck":
        remark = "`hosts` goes by the short name. If a node's host name has a domain, NHC skipped this line there."
        return NativeCheck(self.name, {**self.options, "hosts": hosts}, (*self.remarks, remark))


def translate(call: ShellCommand, writable: Container[str]) -> list[NativeCheck]:
    """The checks that can replace a call, if any. Other lines require the `writable` folders to be mounted so."""
    try:
        if call.name in MOUNTS:
            return _mounts(call)
        if call.name in ("check_fs_free", "check_fs_used", "check_fs_ifree", "check_fs_iused"):
            return _space(call, writable)
        how = {"check_hw_cpuinfo": _cpu, "check_hw_swap": _swap, "check_hw_eth": _interface, "check_file_test": _files}
        return how[call.name](call.rest) if call.name in how else []
    except BadInput:
        return []


def host_list(target: str) -> str | None:
    """The `hosts` that fit the same short names as a target, which is "" for all; or None if no list does."""
    if target == "*":
        return ""
    names, braced = [], is_range(target)
    for item in target[1:-1].split(",") if braced else [target]:
        if braced and (span := RANGE.fullmatch(item)):
            low, high = sorted(bound.zfill(max(len(span[2]), len(span[3]))) for bound in (span[2], span[3]))
            if not re.fullmatch(r"[a-z][a-z0-9_-]*(?<!\d) (?!\d)[a-z0-9_-]*", f"{span[1]} {span[4]}"):
                return None
            names.append(f"{span[1]}[{low}-{high}]{span[4]}")
        elif re.fullmatch(r"[a-z][a-z0-9_-]*", item):
            names.append(item)
        else:
            return None
    try:
        hosts.parse(",".join(names))
    except BadInput:
        return None
    return ",".join(names)


def _cpu(words: tuple[str, ...]) -> list[NativeCheck]:
    counts = {key: amounts.number(word) for key, word in zip(("sockets", "cores", "threads"), words, strict=False)}
    # Where /proc/cpuinfo names no sockets, as on Arm, NHC counts each processor as one.
    if min(counts.values()) < 1 or (len({*counts.values()}) == 1 and counts["sockets"] > 1):
        return []
    return [NativeCheck("cpu", {"kind": "cpu", **counts})]


def _swap(words: tuple[str, ...]) -> list[NativeCheck]:
    # NHC's bounds, with its rounding, become a middle and a distance.
    least, most, fudge = amounts.size(words[0]), amounts.size(words[1]), (*words, "0")[2]
    share = amounts.percent(fudge)
    fixed, totals = amounts.size(fudge) if share is None else 0, range(1 << 42)
    low = bisect.bisect_left(totals, least, key=lambda total: total + fixed + total * (share or 0) // 100)
    high = bisect.bisect_right(totals, most, key=lambda total: total - fixed - total * (share or 0) // 100) - 1
    if (share or 0) >= 100 or not low <= high < totals[-1]:
        return []
    size = _format_size((low + high) * 512) if high else "none"
    return [NativeCheck("swap", {"kind": "swap", "size": size, "tolerance": _format_size((high - low) * 512)})]


def _interface(words: tuple[str, ...]) -> list[NativeCheck]:
    if not re.fullmatch(r"\w[\w.-]*", words[0]):
        return []
    remark = "NHC only asks that the interface exists. The kind `ethernet` would also require a link."
    options: dict[str, object] = {"kind": "file", "path": f"/sys/class/net/{words[0]}", "groups": ["network"]}
    return [NativeCheck(f"net-{words[0]}", options, (remark,))]


def _files(words: tuple[str, ...]) -> list[NativeCheck]:
    flags, paths = {word for word in words if word.startswith("-")}, [w for w in words if not w.startswith("-")]
    types = {_TYPES.get(flag, "?") for flag in flags} - {""}
    if "?" in types or len(types) > 1 or not all(map(_PATH.fullmatch, paths)):
        return []
    options = ({"type": types.pop()} if types else {}) | _LONG_TIMEOUT
    return [NativeCheck(f"file-{_short(path)}", {"kind": "file", "path": path, **options}) for path in paths]


def _mounts(call: ShellCommand) -> list[NativeCheck]:
    types, sources = call.values("t"), call.values("s")
    if call.has("0roOeEF") or len(types) > 1 or len(sources) > 1 or not all(map(_PATH.fullmatch, call.folders)):
        return []
    # Only plain text; and for the kind, `nfs` also means `nfs4`.
    if not all(re.fullmatch(r"(?!nfs$|autofs$)[a-z0-9_.-]+", each) for each in types):
        return []
    if not all(re.fullmatch(r"[\w./:@,=-]*[\w.-]", each) for each in sources):
        return []
    mode = call.name.removeprefix("check_fs_mount").lstrip("_")
    wanted = {"type": "".join(types), "source": "".join(sources), "options": [mode] if mode else []}
    options = {**{key: value for key, value in wanted.items() if value}, "alive": False}
    remarks = (
        "As in NHC, a hung or stale mount passes; remove `alive = false` to catch that.",
        "Looser than NHC: a path that an automounter serves passes while it is not mounted.",
    )
    paths = call.folders
    return [NativeCheck(f"mount-{_short(path)}", {"kind": "mount", "path": path, **options}, remarks) for path in paths]


def _space(call: ShellCommand, writable: Container[str]) -> list[NativeCheck]:
    # NHC passes a folder that is no mount point, and the kind skips one that is read-only: both must be ruled out.
    (path, limit), inodes = call.rest, call.name.startswith("check_fs_i")
    share, used = amounts.percent(limit), call.name.endswith("used")
    if path not in writable or not _PATH.fullmatch(path) or (used and not share):
        return []
    remarks: tuple[str, ...] = ()
    if share is None:
        least: object = amounts.count(limit) if inodes else _format_size(amounts.size(limit) * 1024)
    else:
        least = f"{101 - share if used else share}%"
        remarks += ("df rounds up, so NHC fails at N% used once less than (101 - N)% is free.",) * used
        remarks += (
            "Slightly stricter than NHC where blocks are reserved for root: the share is of all blocks, so with "
            "ext4's usual reserve, 10% here is about 10.5% in df.",
        ) * (not inodes)
    limits = {"min_free": 0 if inodes else least, "min_free_inodes": least if inodes else 0}
    name = f"{'inodes' if inodes else 'space'}-{_short(path)}"
    return [NativeCheck(name, {"kind": "disk_space", "path": path, **limits, **_LONG_TIMEOUT}, remarks)]


def _short(path: str) -> str:
    return path.strip("/") or "root"


def _format_size(count: int) -> str:
    if count >= 1 << 53:
        raise BadInput("too large to be exact")
    power = next(power for power in (4, 3, 2, 1, 0) if not power or (count and count % 1024**power == 0))
    return f"{count // 1024**power}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
