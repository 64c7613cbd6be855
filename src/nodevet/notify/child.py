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

from nodevet.notify import REFUSED


def _request(target: dict[str, Any], body: bytes = b"") -> urllib.request.Request:
    parts, headers = urlsplit(target["url"]), {"Content-Type": "application/json", "User-Agent": "nodevet"}
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in target["url"]:
        raise ValueError
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    elif target["token"]:
        headers["Authorization"] = f"Bearer {target['token']}"
    return urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), body, headers)


def _post(target: dict[str, Any], notice: dict[str, Any]) -> str:
    opener = urllib.request.OpenerDirector()  # it follows no redirect, which would take the token elsewhere
    for handler in (urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        opener.add_handler(handler)
    status = opener.open(_request(target, json.dumps(notice).encode())).status
    return "" if 200 <= status < 300 else f"{REFUSED if status in (400, 413, 422) else 'it answered'}: HTTP {status}"


def _apprise(target: dict[str, Any]) -> Any:
    import apprise

    sender = apprise.Apprise(asset=apprise.AppriseAsset(app_id="nodevet", app_desc="nodevet"))
    return sender if sender.add([target["url"]]) else None


def send(target: dict[str, Any], notice: dict[str, Any]) -> str:
    """Why it failed, or ""."""
    if target["webhook"]:
        return _post(target, notice)
    kind = "failure" if any(change["status"] == "began" for change in notice["changes"]) else "success"
    sent = _apprise(target).notify(notice["text"], notice["title"], kind, body_format="text")
    return "" if sent else "apprise could not deliver it; `apprise -vv -b test URL` says why"


def vet(target: dict[str, Any]) -> str:
    """What is wrong with its URL, or "". Nothing is sent."""
    if not target["webhook"]:
        return "" if _apprise(target) else "apprise does not accept this URL; `apprise --dry-run -vv URL` says why"
    try:
        _request(target)
    except ValueError:
        return "a webhook's URL is http:// or https://, a host, and a path with no spaces"
    return ""


def _reason(error: object) -> str:
    """An exception's own text may quote the URL."""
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
    answer, sys.stdout, problems = sys.stdout, sys.stderr, []
    for target in task["targets"]:
        try:
            problems.append(send(target, task["notice"]) if task["notice"] else vet(target))
        except Exception as error:
            problems.append(_reason(error))
    json.dump(problems, answer)


if __name__ == "__main__":
    main()
