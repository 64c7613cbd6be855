"""Turns a hung or stale file system into a finding, for every check that touches one."""

import errno
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from nodevet.checks.base import Check, failed, unknown
from nodevet.host import Host, Hung, Unreadable, mounts
from nodevet.model import Finding, Subject

STALE = {errno.ESTALE, errno.ENOTCONN, errno.EIO, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT}
STALE |= {errno.ESHUTDOWN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ENODEV, errno.EREMOTEIO}


async def judge_path(
    check: Check, host: Host, path: str, judge: Callable[[Host, str], Awaitable[Finding]], subject: str = ""
) -> Finding:
    """Returns what `judge` finds for `path`, or the failure of its mount. On a network file system it is `shared`."""
    subject = subject or Subject.mount(path)
    mount = await mounts.find_mount(host, path)
    if mount and mount.network:
        check.notes.seen[subject] = mount.path  # still known when it is no longer mounted
    elif mount and mount.type != "autofs" and check.notes.seen.get(subject) == mount.path:
        check.notes.forget(subject)  # a local file system has taken its place
    try:
        finding = await judge(host, path)
    except Hung as hung:
        finding = failed(subject, "mount-hung", f"{path} hangs: {str(hung) or f'no answer within {check.timeout}'}")
    except Unreadable as error:
        finding = unknown(subject, str(error))
    except OSError as error:
        if error.errno in STALE:
            finding = failed(subject, "mount-stale", f"{path} is mounted but stale: {error.strerror}")
        else:
            finding = unknown(subject, f"{path}: {error.strerror}")
    return replace(finding, shared=finding.shared or subject in check.notes.seen)
