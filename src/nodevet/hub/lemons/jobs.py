"""Jobs on a node, against the same users' jobs on other nodes on the same days.

A large fleet has millions of tallies. The database sifts them roughly, and only the suspects get a close look.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from nodevet.hub.lemons.tallies import FAILED, FLEET, PASSED
from nodevet.hub.storage import tables

MOST_A_DAY = 5  # jobs of one user that count on one node: a broken array of jobs is one mistake
ENOUGH = 20  # jobs of other users, for a node to be judged without its unluckiest one
Totals = Mapping[tuple[int, str], int]  # by day and `what`
_T = tables.tallies


@dataclass
class Comparison:
    jobs: float = 0
    failed: float = 0
    expected: float = 0  # by how they fared elsewhere

    def add(self, jobs: float, here: float, elsewhere: float) -> None:
        self.jobs += jobs
        self.failed += jobs * here
        self.expected += jobs * elsewhere


@dataclass
class Outcomes:
    plain: Comparison  # for people
    weighed: Comparison  # for the score


def totals(connection: sa.Connection, days: Iterable[int], node: str = FLEET) -> Totals:
    query = sa.select(_T.c.day, _T.c.what, _T.c["count"]).where(_T.c.day.in_(days), _T.c.node == node)
    return {(day, what): count for day, what, count in connection.execute(query)}


def excesses(connection: sa.Connection, day: int) -> Iterable[tuple[str, float, float]]:
    """For each node, its failures beyond those that its users' rates explain, and the variance of that."""
    user, count = sa.func.substr(_T.c.what, len(FAILED) + 1), _T.c["count"]
    failed = sa.case((sa.func.substr(_T.c.what, 1, len(FAILED)) == FAILED, 1), else_=0)
    rate = sa.cast(sa.func.sum(count * failed), sa.Double) / sa.cast(sa.func.sum(count), sa.Double)
    fleet = sa.select(user.label("who"), rate.label("rate")).where(_T.c.day == day, _T.c.node == FLEET)
    rates = fleet.group_by("who").subquery()
    p = rates.c.rate
    sums = sa.select(_T.c.node, sa.func.sum(count * (failed - p)), sa.func.sum(count * p * (1 - p)))
    query = sums.join_from(_T, rates, rates.c.who == user).where(_T.c.day == day).group_by(_T.c.node)
    return [(node, excess, spread) for node, excess, spread in connection.execute(query).all()]


def compare(own: Totals, fleet: Totals) -> Outcomes:
    plain, users = Comparison(), dict[str, Comparison]()
    for day, user in sorted({(day, what[len(FAILED) :]) for day, what in own if what.startswith((FAILED, PASSED))}):
        bad, good = (day, FAILED + user), (day, PASSED + user)
        failed = own.get(bad, 0)
        ran = failed + own.get(good, 0)
        others_failed = max(0, fleet.get(bad, 0) - failed)
        if others := others_failed + max(0, fleet.get(good, 0) - (ran - failed)):
            rates = failed / ran, others_failed / others
            plain.add(ran, *rates)
            users.setdefault(user, Comparison()).add(min(ran, others, MOST_A_DAY), *rates)
    each = sorted(users.values(), key=lambda one: one.failed - one.expected)
    # One user may try broken things on a favourite node. A lemon fails the others too.
    if sum(one.jobs for one in each[:-1]) >= ENOUGH:
        each.pop()
    weighed = Comparison()
    for one in each:
        weighed.add(one.jobs, one.failed / one.jobs, one.expected / one.jobs)
    return Outcomes(plain, weighed)
