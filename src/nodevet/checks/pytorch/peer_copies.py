"""Turns the rates between pairs of devices into measurements that name one device, or one link."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from nodevet.checks.pytorch.steps import ProbeStep
from nodevet.checks.pytorch.wiring import GpuRoute
from nodevet.model import Better, Measurement


def attribute_rates(
    copies: Sequence[ProbeStep], routes: Mapping[tuple[str, str], GpuRoute]
) -> Iterator[tuple[str, Measurement]]:
    """Gives each subject with a measurement.

    A device gets its best rate among the partners that it reaches by one kind of route. A slow device is slow with all
    of them, while each of them has another partner. A direct link between two devices is a subject of its own.
    """
    rates = {(each.subject, each.peer): each.values["peer_copy"] for each in copies}
    rates = {pair: rate for pair, rate in rates.items() if pair[::-1] in rates}
    # Without peer access, as on a GeForce, the rate depends on which NUMA node the driver took its buffer from.
    staged = {each.subject for each in copies if each.staged and routes[each.subject, each.peer].is_pcie}
    partners: dict[str, dict[GpuRoute, list[str]]] = defaultdict(lambda: defaultdict(list))
    for one, other in rates:
        partners[one][routes[one, other]].append(other)

    def measure(name: str, value: float, route: GpuRoute, unit: str = "GB/s", compared: bool = True) -> Measurement:
        better = Better.HIGHER if compared else None
        return Measurement(name, value, unit, better, f"{copies[0].setup}, {route.name}", route.tolerance)

    def both_ways(one: str, other: str) -> float:
        return min(rates[one, other], rates[other, one])

    for one, by_route in partners.items():
        route, others = max(by_route.items(), key=lambda item: (len(item[1]) > 1, item[0].speed))
        # With one partner, a low rate could be the fault of either.
        compared = len(others) > 1 and not (one in staged and route.is_pcie)
        yield one, measure("peer_copy_out", max(rates[one, each] for each in others), route, compared=compared)
        yield one, measure("peer_copy_in", max(rates[each, one] for each in others), route, compared=compared)

    for one, other in rates:
        if one < other and (route := routes[one, other]).direct:
            ends = {one: partners[one][route], other: partners[other][routes[other, one]]}
            link = f"link:{one.partition(':')[2]}-{other.partition(':')[2]}"
            if all(len(others) > 1 for others in ends.values()):
                # As a share of what its slower end can do, so that a slow device does not make all its links outliers.
                possible = min(max(both_ways(end, each) for each in others) for end, others in ends.items())
                yield link, measure("link_copy_share", 100 * both_ways(one, other) / possible, route, "%")
            else:
                yield link, measure("link_copy", both_ways(one, other), route)
