"""Templates, and the headers that keep foreign text from ever running."""

import contextlib
import shlex
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from starlette.responses import HTMLResponse

from nodevet import __version__
from nodevet.api.fleet import STATES, OperatorNote
from nodevet.api.insights import describe_difference
from nodevet.api.job_groups import sum_job_groups
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.hub.page import fleet_spreads, histogram
from nodevet.hub.spreads import MAX_NAMED
from nodevet.model import Basis, one_line
from nodevet.model.facts import CONFIG
from nodevet.policy import outliers
from nodevet.policy.comparison import FEWEST

_HERE = Path(__file__).parent
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
ASSETS = {path.name: path.read_bytes() for path in (_HERE / "static").iterdir()}
# Browsers keep the assets, and a page stays open, only while this is the same.
EDITION = str(zlib.crc32(b"".join(map(Path.read_bytes, sorted([*_HERE.glob("static/*"), *_HERE.glob("templates/*")])))))
LONGEST_TEXT = 2000  # characters; an agent sends no longer one
_NOTES: ContextVar[Mapping[str, Sequence[OperatorNote]] | None] = ContextVar("notes", default=None)


@contextlib.contextmanager
def showing_notes(notes: Mapping[str, Sequence[OperatorNote]]) -> Iterator[None]:
    """Whatever is rendered within this shows these notes beside their nodes. Outside it, no notes are shown."""
    token = _NOTES.set(notes)
    try:
        yield
    finally:
        _NOTES.reset(token)


def _notes_of(name: str) -> Sequence[OperatorNote]:
    return (_NOTES.get() or {}).get(name, ())


def _group_notes(host_list: str) -> list[tuple[str, list[str]]]:
    """The latest notes of the nodes in a host list, each with the nodes that have it."""
    groups: dict[str, list[str]] = {}
    with contextlib.suppress(BadInput):  # too many hosts
        for name in hosts.expand(host_list) if _NOTES.get() else ():
            for note in _notes_of(name)[-1:]:
                groups.setdefault(note.text, []).append(name)
    return list(groups.items())


def short_clique_name(clique: str) -> str:
    """Shortens a clique's name, which is a UUID and a number."""
    cluster, dot, number = one_line(clique, 64).rpartition(".")
    return f"{cluster[:8]}.{number}" if dot and len(cluster) == 36 else one_line(clique, 64)


def _command(verb: str, *words: object, reason: bool = False) -> str:
    """Spells a `fleet` command that is safe to paste, whatever a node calls its checks."""
    given = [one_line(str(word)) for word in words]
    options = ["--reason", "WHY"] * reason
    dashed = any(word.startswith("-") for word in given)
    return shlex.join(["nodevet", "fleet", verb, *([*options, "--", *given] if dashed else [*given, *options])])


def _utc(time: datetime) -> str:
    return (time.astimezone(UTC) if 1 < time.year < 9999 else time).isoformat(" ")[:19]


def _basis(against: Basis | None) -> str:
    return f"its {Basis.PAST if against is Basis.PAST_ONLY else against}" if against else "others"


TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "line": lambda text, limit=LONGEST_TEXT: one_line(text, limit),
    "sentence": lambda text: text[:1].upper() + text[1:],
    "short": short_clique_name,
    "utc": _utc,
    "number": "{:,}".format,
    "fold": hosts.fold,
    "path": partial(quote, safe=""),
    "basis": _basis,
    "draw": histogram.draw,
    "gap": fleet_spreads.describe_gap,
    "group_id": fleet_spreads.group_id,
    "group_of": outliers.group_of,
    "value": outliers.format_value,
}
TEMPLATES.globals |= {
    "CONFIG": CONFIG,
    "FEWEST": FEWEST,
    "MAX_NAMED": MAX_NAMED,
    "STATES": STATES,
    "describe_difference": describe_difference,
    "fleet_command": _command,
    "notes_of": _notes_of,
    "group_notes": _group_notes,
    "sum_job_groups": sum_job_groups,
    "version": __version__,
    "edition": EDITION,
    "notice": "",  # in the heading of every page
}


def panel(name: str, /, *values: Any, template: str = "panels.html") -> str:
    """Renders a macro."""
    return str(getattr(TEMPLATES.get_template(template).module, name)(*values))


def page(template: str, code: int = 200, /, **values: Any) -> HTMLResponse:
    return HTMLResponse(TEMPLATES.get_template(template).render(values), code, HEADERS)
