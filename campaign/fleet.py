"""What hits all nodes at once, between two rounds of episodes. Each is one injection."""

from campaign import faults
from campaign.outage import Outage, serials
from campaign.rig import Rig
from campaign.waiting import all_at_once, wait
from nodevet.errors import NodevetError


def _await_calm(site):
    """A node that was cut off may not be connected again yet, and would then decide alone."""

    def is_calm():
        try:
            status = site.hub.status()
        except NodevetError:
            return False
        states = {node.state for node in status.nodes}
        return states <= {"healthy", "degraded"} and not (status.trouble or status.incidents or status.brake.permits)

    wait(is_calm, "the hub to show every node well")


def _await_incident(site, code, count):
    def find():
        return next((each for each in site.hub.status().incidents if code in each.cause and each.count == count), None)

    return wait(find, f"an incident of {code} on {count} nodes").id


def _have_asked(rigs):
    """Whether all were refused because of the incident, or one was not."""
    resets = any((rig.folder / "resetting").exists() for rig in rigs)
    return resets or all("incident" in rig.node.verdict().repair for rig in rigs)


def _finish(outage):
    outage.mend()
    outage.rig.await_service()
    outage.rig.note("back")


def misfire(site, dice):
    """A script fails on every new node. Only `max_out` may go out, and one whose hardware breaks meanwhile."""
    rigs, serial = [rig for rig in site.rigs if not rig.old], next(serials)
    code, limit = f"misfire-{serial}", site.setup.max_out
    _await_calm(site)
    site.record.add("misfire", code=code, reason=f"misfire {serial}\\.", nodes=[rig.name for rig in rigs])
    for rig in rigs:
        rig.misfire.finds({"outcome": "fail", "code": code, "message": f"misfire {serial}."})
    all_at_once(lambda rig: rig.run_check("misfire"), rigs)
    all_at_once(Rig.has_looked, rigs)
    if capped := [rig for rig in rigs if not rig.is_out()]:
        outage = Outage(dice.choice(capped), dice, [faults.gpu_link_down])
        outage.inject(counted=False)
        outage.await_drain()
        _finish(outage)
    agreed = len(rigs) > limit and dice.random() < 0.5
    site.record.add("misfire-ends", agreed=agreed)
    if agreed:
        site.hub.command("agree", incident=_await_incident(site, code, len(rigs)))
        wait(lambda: all(rig.is_out() for rig in rigs), "every node to go out")
    for rig in rigs:
        rig.misfire.mend()
    for rig in rigs:
        wait(lambda rig=rig: code not in {f.code for f in rig.run_check("misfire").faults}, f"{code} to clear")
    all_at_once(Rig.has_looked, rigs)
    for rig in rigs:
        rig.await_service()
    site.record.add("misfire-over")


def incident(site, dice):
    """Every node needs a reset. The hub is paused until it has seen them all, or the first would get permits."""
    _await_calm(site)
    site.hub.command("pause")
    site.record.add("paused")
    outages = [Outage(rig, dice, [faults.gpu_needs_reset]) for rig in site.rigs]
    for outage in outages:
        outage.rig.age()
        outage.inject(counted=False)
    for outage in outages:
        outage.await_drain()
        outage.rig.await_no_jobs()  # or that, and not the hub, would hold the reset back
    number = _await_incident(site, "xid-95", len(outages))
    site.hub.command("resume")
    wait(lambda: _have_asked(site.rigs), "every node to ask for a permit")
    site.record.add("agreeing")
    site.hub.command("agree", incident=number)
    all_at_once(_finish, outages)


ALL = [misfire, incident]
