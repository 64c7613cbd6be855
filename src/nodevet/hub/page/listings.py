"""What the pages about measurements show: all spreads, one spread, and the nodes with outliers."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nodevet.hub.page.fleet_spreads import RankedSpreads
from nodevet.hub.page.render import panel

SPREADS_ON_A_PAGE = 24
NODES_ON_A_PAGE = 100
_render = partial(panel, template="spreads.html")


@dataclass(frozen=True)
class ListingQuery:
    """What the address asks for."""

    group: str
    search: str
    page: str


@dataclass(frozen=True)
class Listing:
    title: str
    html: str
    search: str | None = None  # None if it can't be searched
    found: bool = True

    @property
    def stamp(self) -> str:
        return str(zlib.crc32(self.html.encode()))


@dataclass(frozen=True)
class ListPage:
    things: Sequence[object]
    number: int  # from 1
    last: int
    total: int  # things on all pages


MakeListing = Callable[[RankedSpreads, ListingQuery], Listing]


def list_spreads(fleet: RankedSpreads, query: ListingQuery) -> Listing:
    page = _cut_page(fleet.search(query.search), SPREADS_ON_A_PAGE, query.page)
    return Listing("Measurements", _render("all_spreads", fleet, page, query.search), query.search)


def show_spread(fleet: RankedSpreads, query: ListingQuery) -> Listing:
    spread = fleet.by_id.get(query.group)
    return Listing("Spread", _render("one_spread", fleet, spread), found=bool(spread) or fleet.version < 0)


def list_outliers(fleet: RankedSpreads, query: ListingQuery) -> Listing:
    return Listing("Outliers", _render("all_outliers", fleet, _cut_page(fleet.nodes, NODES_ON_A_PAGE, query.page)))


def _cut_page(things: Sequence[object], size: int, asked: str) -> ListPage:
    """The page with the number that was asked for, or the nearest one. What is no number means the first."""
    last = max(1, math.ceil(len(things) / size))
    number = min(max(1, int(asked) if asked.isdecimal() else 1), last)
    return ListPage(things[(number - 1) * size : number * size], number, last, len(things))
