"""The program that sends. It reads its task on standard input, and prints only words of its own, never a URL."""

import base64
import json
import logging
import os
import signal
import ssl
import sys
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit


class _Undelivered(Exception):
    """A failure in our own words. `permanent` says that trying again is no use."""

    def __init__(self, reason: str, permanent: bool = False) -> None:
        self.reason = reason
        self.permanent = permanent


def _request(target: dict[str, Any], body: bytes = b"") -> urllib.request.Request:
    try:
        parts = urlsplit(target["url"])
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in target["url"]:
            raise ValueError
    except ValueError:
        raise _Undelivered("a webhook's URL is http:// or https://, a host, and a path with no spaces") from None
    headers = {"Content-Type": "application/json", "User-Agent": "nodevet"}
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    elif target["token"]:
        headers["Authorization"] = f"Bearer {target['token']}"
    return urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), body, headers)


def _post(target: dict[str, Any], notice: dict[str, Any]) -> None:
    opener = urllib.request.OpenerDirector()  # it follows no redirect, which would take the token elsewhere
    for handler in (urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        opener.add_handler(handler)
    status = opener.open(_request(target, json.dumps(notice).encode())).status
    if status in (400, 413, 422):
        raise _Undelivered(f"it refuses this notification: HTTP {status}", permanent=True)
    if not 200 <= status < 300:
        raise _Undelivered(f"it answered: HTTP {status}")


def _apprise(target: dict[str, Any]) -> Any:
    import apprise

    sender = apprise.Apprise(asset=apprise.AppriseAsset(app_id="nodevet", app_desc="nodevet"))
    if not sender.add([target["url"]]):
        raise _Undelivered("apprise does not accept this URL; `apprise --dry-run -vv URL` says why")
    return sender


def _notify(target: dict[str, Any], notice: dict[str, Any]) -> None:
    kind = "failure" if any(change["status"] == "began" for change in notice["changes"]) else "success"
    if not _apprise(target).notify(notice["text"], notice["title"], kind, body_format="text"):
        raise _Undelivered("apprise could not deliver it; `apprise -vv -b test URL` says why")


def _reason(error: object) -> str:
    """Describes an error in our own words. An exception's own text may quote the URL."""
    if isinstance(error, urllib.error.URLError):
        error = error.reason
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason}"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "its host name is not known"
    return f"it failed with {type(error).__name__}"


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started us blocks them all
    task = json.load(sys.stdin)
    signal.alarm(int(task["timeout"]) + 2)  # in case the parent is gone by then
    logging.disable()
    answer = sys.stdout
    sys.stdout = sys.stderr
    failures: list[dict[str, object] | None] = []
    for target in task["targets"]:
        try:
            if task["notice"]:
                (_post if target["webhook"] else _notify)(target, task["notice"])
            else:  # only check the URL
                (_request if target["webhook"] else _apprise)(target)
            failures.append(None)
        except _Undelivered as error:
            failures.append({"reason": error.reason, "permanent": error.permanent})
        except Exception as error:
            failures.append({"reason": _reason(error)})
    json.dump(failures, answer)


if __name__ == "__main__":
    main()
