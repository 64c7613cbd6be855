"""Templates, and the headers that keep foreign text from ever running."""

import shlex
import zlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from starlette.responses import HTMLResponse

from nodevet import __version__
from nodevet.api.fleet import STATES
from nodevet.api.job_groups import sum_job_groups
from nodevet.hub.page import fleet_spreads, histogram
from nodevet.hub.spreads import MAX_NAMED
from nodevet.model import Basis, one_line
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
TEMPLATES.filters |= {"line": one_line, "short": short_clique_name, "utc": _utc, "number": "{:,}".format}
TEMPLATES.filters |= {
    "basis": _basis,
    "draw": histogram.draw,
    "gap": fleet_spreads.describe_gap,
    "group_id": fleet_spreads.group_id,
    "group_of": outliers.group_of,
    "value": outliers.format_value,
}
TEMPLATES.globals |= {
    "FEWEST": FEWEST,
    "MAX_NAMED": MAX_NAMED,
    "STATES": STATES,
    "fleet_command": _command,
    "sum_job_groups": sum_job_groups,
    "version": __version__,
    "edition": zlib.crc32(b"".join(ASSETS[name] for name in sorted(ASSETS))),  # so browsers may keep the assets
    "notice": "",  # in the heading of every page
}


def panel(name: str, /, *values: Any, template: str = "panels.html") -> str:
    """Renders a macro."""
    return str(getattr(TEMPLATES.get_template(template).module, name)(*values))


def page(template: str, code: int = 200, /, **values: Any) -> HTMLResponse:
    return HTMLResponse(TEMPLATES.get_template(template).render(values), code, HEADERS)
