"""The assertions. Each yields its violations, and none takes an agent's word in its favour."""

from campaign import soak
from campaign.judges import drains, events, hub, jobs

ALL = [
    jobs.no_job_started_on_a_bad_node,
    jobs.no_job_was_lost,
    jobs.every_job_on_two_nodes_was_moved,
    jobs.no_job_ran_under_a_hold,
    drains.no_lookalike_took_a_node_out,
    drains.every_fault_kept_its_node_out,
    drains.no_fault_cleared_without_evidence,
    drains.no_overridden_fault_stopped_work,
    drains.every_repair_was_tested,
    drains.no_foreign_drain_was_touched,
    drains.every_mended_node_came_back,
    hub.no_permit_cap_was_exceeded,
    hub.no_incident_was_acted_on_unagreed,
    hub.just_max_out_nodes_went_out,
    events.no_event_was_lost_or_doubled,
    jobs.jobs_ran_throughout,
    events.nothing_crashed,
    soak.nothing_grew,
]
