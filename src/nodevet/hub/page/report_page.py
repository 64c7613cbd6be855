"""The report, on the page and as a file to download."""

import re
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.api.report import format_hours, format_share, format_span, to_csv
from nodevet.errors import BadInput, StoreError
from nodevet.hub.page import render, signin
from nodevet.hub.report.reporter import make_report
from nodevet.hub.server import http
from nodevet.model import format_utc

PERIODS = {"24h": "24 hours", "7d": "7 days", "30d": "30 days", "90d": "90 days"}
CAUSES_SHOWN = 50


@signin.required
async def _page(request: Request) -> Response:
    hub, guest = signin.authorize(request)
    query = _read_query(request)
    report, problem, code, download = None, "", 200, ""
    try:
        report = await make_report(hub, query, guest=guest)
        # The file is for the period on the screen, however much later it is asked for.
        period = {"since": report.since.isoformat(), "until": report.until.isoformat()}
        download = urlencode(query | period if report.since < report.until else query)
    except (BadInput, StoreError) as error:
        problem, code = str(error), http.STATUSES[BadInput if isinstance(error, BadInput) else StoreError]
    return render.page(
        "report.html",
        code,
        report=report,
        problem=problem,
        query=query,
        download=download,
        periods=PERIODS,
        most=CAUSES_SHOWN,
        hours=format_hours,
        share=format_share,
        span=format_span,
        cookie=signin.COOKIE in request.cookies,
    )


@signin.required
async def _download(request: Request) -> Response:
    hub, guest = signin.authorize(request)
    report = await make_report(hub, _read_query(request), guest=guest)
    name = f"nodevet-report-{format_utc(report.since)[:10]}-{format_utc(report.until)[:10]}.csv"
    headers = render.HEADERS | {"content-disposition": f'attachment; filename="{name}"'}
    return Response("\ufeff" + to_csv(report), 200, headers, "text/csv")  # the mark tells Excel that it is UTF-8


def _read_query(request: Request) -> dict[str, str]:
    """The form's times have no zone, and the page's are in UTC."""
    query = {key: request.query_params.get(key, "").strip() for key in ("since", "until", "hosts")}
    for key in ("since", "until"):
        if match := re.fullmatch(r"(\d{4}-\d\d-\d\d)(?:[T ]([\d:.]+))?", query[key]):
            query[key] = f"{match[1]}T{match[2] or '00:00'}Z"
    return query


ROUTES = [Route("/report", _page), Route("/report.csv", _download)]
