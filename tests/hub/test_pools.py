"""Leases, with made-up supervisors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import until
from hubs import fault

from nodevet.api.leases import HostReport, LeaseRequest, Leases


def report(hub, host, **said):
    return next(iter(hub.client.post("leases/report", HostReport(pool="p", host=host, **said), Leases).leases), None)


def ask(hub, verb, **wish):
    return hub.client.post(f"leases/{verb}", LeaseRequest(pool="p", **wish), Leases)


def hosts(answer):
    return [lease.host for lease in answer.leases]


def test_only_fit_hosts_are_leased_and_one_clique_is_preferred(hub):
    hub.start()
    cliques = {"a1": "a", "b1": "b", "b2": "b", "b3": "b", "c1": "c", "c2": "c", "sick": "a", "odd": "a"}
    for name, clique in cliques.items():
        hub.node(name, labels={"nvidia.com/gpu.clique": clique}, faults=[fault()] * (name == "sick"))
        report(hub, name, obstacle="its script fails" * (name == "odd"))
    assert hosts(ask(hub, "take", count=2)) == ["c1", "c2"]
    assert hosts(ask(hub, "take", count=2)) == ["b1", "b2"]
    assert hosts(ask(hub, "take", count=1)) == ["b3"]
    last = ask(hub, "take", count=3)
    assert hosts(last) == ["a1"]
    assert last.shortage == "the pool p had 1 free hosts of 3 wanted: 5 leased, 2 not fit"


def test_a_host_that_was_cut_off_must_end_its_worker_before_it_is_leased_again(hub):
    report(hub.start(), "gpu1")
    (lease,) = ask(hub, "take", count=1).leases
    running = {"lease": lease.id, "phase": "joined", "address": "10.0.0.1"}
    report(hub, "gpu1", **running)
    hub.stop()
    assert report(hub.start(), "gpu1", **running).id == lease.id
    ask(hub, "end", ids=(lease.id,))
    assert not ask(hub, "take", count=1).leases
    assert report(hub, "gpu1", **running) is None
    assert not ask(hub, "take", count=1).leases
    report(hub, "gpu1")
    assert ask(hub, "take", count=1).leases[0].id != lease.id


def test_a_lease_that_never_joins_expires_and_another_host_is_tried(lite_hub):
    hub = lite_hub.start()
    for name in ("gpu1", "gpu2", "gpu3"):
        report(hub, name)
    stuck, joined = ask(hub, "take", count=2, within=4).leases
    report(hub, "gpu2", lease=joined.id, phase="joined", sender="s", number=2)
    report(hub, "gpu2", sender="s", number=1)  # it was overtaken
    until(lambda: hosts(hub.client.get("leases", Leases, pool="p")) == ["gpu2"], "the expiry")
    report(hub, stuck.host)
    assert hosts(ask(hub, "take", count=1)) == ["gpu3"]


@pytest.mark.parametrize("new_hub", [pytest.param("postgres", marks=pytest.mark.peer)], indirect=True)
def test_two_hubs_lease_no_host_twice(new_hub):
    hubs = new_hub().start(), new_hub().start()
    for n in range(20):
        report(hubs[n % 2], f"gpu{n}")
    with ThreadPoolExecutor(16) as pool:
        taken = [
            host
            for answer in pool.map(lambda n: ask(hubs[n % 2], "take", count=2), range(16))
            for host in hosts(answer)
        ]
    assert len(taken) == len(set(taken)) == 20
