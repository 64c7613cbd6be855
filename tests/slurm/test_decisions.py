import pytest

from nodevet.model import Granted, Refused
from nodevet.schedulers.slurm import drains, features, ownership, state
from nodevet.schedulers.slurm.diagnosis import examine_config
from nodevet.schedulers.slurm.state import SlurmError, SlurmJob

OURS = "nodevet: gpu: it is gone"
DRAIN = ("state=drain", f"reason={OURS}")
FLAGS = (
    *("completing", "maintenance", "reserved", "planned", "not_responding", "cloud", "dynamic_norm", "blocked"),
    *("power_down", "powered_down", "powering_up", "reboot_requested", "perfctrs", "of_a_later_release"),
)


def node(flags, reason="none", since="Unknown", available="(null)", active="(null)", gres="(null)"):
    return state.parse_node(f"n1|{flags}|{available}|{active}|{gres}|{since}|{reason}\n" * 2, "n1")


@pytest.mark.parametrize("flags", ["idle", "allocated", "mixed-", "idle*", *(f"mixed+{flag}" for flag in FLAGS)])
def test_a_bad_node_is_drained_whatever_its_flags(flags):
    """github.com/mej/nhc/issues/170: a node planned for backfill was never drained."""
    assert drains.decide(node(flags), OURS).changes == DRAIN
    assert drains.decide(node(flags), "") == ("the node is in service", ())


@pytest.mark.parametrize("wish", [OURS, ""])
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("idle+drain", "ADMIN SHUTDOWN"),
        ("idle+drain", "see nodevet: it said so"),
        ("idle+drain", "none"),
        ("idle+drain", "Prolog error"),
        ("idle+drain", "Epilog error"),
        ("idle+fail", "fan"),
        ("down+not_responding", "Not responding"),
        ("down+not_responding", f"{OURS} : Not responding"),  # from 23.11, long after a resume
        ("down", OURS),  # the same, after a reboot that Slurm did not expect
        ("down+powered_down", f"{OURS} : ResumeTimeout reached"),
        ("idle+drain+invalid_reg", "Low RealMemory"),
        ("mixed+drain+reboot_requested", "Reboot ASAP"),
        ("down+drain", f"{OURS} : reboot issued : reboot complete"),
    ],
)
def test_somebody_elses_reason_is_never_touched(flags, reason, wish):
    step = drains.decide(node(flags, reason), wish)
    assert (step.why.partition(":")[0], step.changes) == ("somebody else has taken the node out", ())


@pytest.mark.parametrize(
    ("flags", "reason", "wish", "why", "changes"),
    [
        ("idle+drain", OURS, OURS, "the node is drained already", ()),
        ("down+drain+reboot_issued", f"{OURS} : reboot issued", OURS, "the node is drained, and rebooting", ()),
        ("idle+drain", f"{OURS} : reboot issued", OURS, "drained the node: gpu: it is gone", DRAIN),
        ("idle+drain", drains.STARTING, OURS, "drained the node: gpu: it is gone", DRAIN),
        ("mixed+drain", OURS, "", "resumed the node", ("state=undrain", "reason=none")),
        ("down+drain", OURS, "", "resumed the node", ("state=resume", "reason=none")),
        ("down", f"{OURS} : reboot issued : reboot timed out", "", "resumed the node", ("state=resume", "reason=none")),
        ("down+drain+not_responding", f"{OURS} : Not responding", "", "slurmd does not answer", ()),
        ("mixed+drain+power_down", OURS, "", "the node is to be powered down, which lifts the drain", ()),
        ("idle", OURS, "", "removed the last drain's reason", ("reason=none",)),
        ("idle+powering_down", "none", OURS, "the node is powering down", ()),
        ("allocated+powering_up", "none", drains.STARTING, "the node is starting for a job", ()),
        ("idle+cloud+powered_down", "none", drains.STARTING, "the node is starting for a job", ()),
        ("mixed", "none", drains.STARTING, "the node is starting for a job", ()),
        ("mixed+drain+reboot_requested", OURS, "", "a reboot is pending, which a resume would cancel", ()),
        ("down+drain+reboot_issued", OURS, "", "a reboot is pending, which a resume would cancel", ()),
        ("idle+drain+invalid_reg", OURS, "", "Slurm refuses the node's registration", ()),
        ("future", "none", OURS, "the node is not in service yet", ()),
    ],
)
def test_our_own_drain(flags, reason, wish, why, changes):
    assert drains.decide(node(flags, reason), wish) == (why, changes)


def test_a_prolog_error_is_ours_only_just_after_our_prolog_refused():
    drained = node("idle+drain", "Prolog error", since=5000)
    adopted = [ownership.adopt(drained, refused_at=at).adopted for at in (0, 4000, 4999.5, 6000)]
    assert adopted == [False, False, True, False]


@pytest.mark.parametrize(
    ("reason", "slurms"),
    [
        ("gres/gpu count reported lower than configured (7 < 8)", True),
        ("Low RealMemory (reported:1000 < 100.00% of configured:2000)", True),
        ("Low socket*core*thread count, Low CPUs", True),
        ("Low TmpDisk : reboot issued", True),
        ("Low RealMemory again, see ticket 7", False),
        ("fan", False),
    ],
)
def test_a_refused_registration_keeps_a_drain_ours_only_if_it_was(reason, slurms):
    shown = node("idle+drain", reason)
    assert [ownership.adopt(shown, drained=was).adopted for was in (True, False)] == [slurms, False]


@pytest.mark.parametrize(
    ("flags", "reason", "changes"),
    [
        ("idle+drain", f"{OURS} [needs repair]", ("state=undrain", "reason=none")),
        ("mixed+drain+reboot_requested", f"{OURS}; to be rebooted for: DIMM", ("state=undrain", "reason=DIMM")),
        ("down+drain+not_responding", f"{OURS} : Not responding", ("state=undrain", "reason=Not responding")),
        ("down+not_responding", f"{OURS} : Not responding", ("reason=Not responding",)),
        ("idle+drain+invalid_reg", OURS, ("reason=Invalid registration",)),
        ("idle+drain", "fan", ()),
        ("mixed+reboot_requested", "DIMM", ()),
        ("idle", "none", ()),
    ],
)
def test_lifting_leaves_none_of_our_words_and_all_that_others_did(flags, reason, changes):
    assert drains.lift(node(flags, reason)).changes == changes


@pytest.mark.parametrize(
    ("flags", "reason", "jobs", "obstacle"),
    [
        ("idle+drain", OURS, [], None),
        ("idle", "none", [], "the node is not drained yet"),
        ("idle+drain+completing", OURS, [], "the node still holds jobs"),
        ("idle+drain", OURS, [SlurmJob("7", "SUSPENDED", True, 0)], "the node still holds job 7"),
        ("idle+drain+reboot_requested", OURS, [], "a reboot is pending in Slurm"),
        ("idle+drain", f"{OURS} : reboot issued", [], "the drain's reason is not renewed since the last reboot"),
        ("idle+drain", "fan", [], "somebody else has taken the node out: fan"),
    ],
)
def test_what_keeps_a_repair_waiting(flags, reason, jobs, obstacle):
    assert drains.may_repair(node(flags, reason), jobs) == (Refused(obstacle) if obstacle else Granted())


@pytest.mark.parametrize("text", ["", "n10|idle|a|a||0|none", "n1|idle", "n1||a|a||0|none", "n1|n/a|a|a||0|none"])
def test_an_answer_that_makes_no_sense_is_no_state(text):
    with pytest.raises(SlurmError):
        state.parse_node(text, "n1")


def test_a_reason_may_hold_anything():
    assert node("idle+drain", "a|b = ü\nn1|idle|||||none").reason == "a|b = ü"


def test_jobs():
    jobs = state.parse_jobs("7|RUNNING|1|1|2\n8_3|RUNNING|1|0|0\n9+1|COMPLETING|0|1|0\n")
    assert [(job.id, job.requeueable, job.restarts) for job in jobs] == [("7", 1, 2), ("8_3", 0, 0), ("9+1", 0, 0)]
    with pytest.raises(SlurmError):
        state.parse_jobs("slurm_load_jobs error")


def test_a_jobs_gpus():
    text = """
     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:h100:3(IDX:0-1,5),nic:1(IDX:7)
     Nodes=n3 CPU_IDs=0 Mem=0 GRES=
     Nodes=n4 CPU_IDs=0 Mem=0 GRES=gpu(CNT:2)
    """
    assert [state.parse_job_gpus(text, f"n{n}") for n in (2, 3, 4, 5)] == [["0", "1", "5"], [], None, None]
    kinds = "gpu:h100:8(S:0-1)", "(null)", "gpu:1g.10gb:7", "gpu:2,shard:8"
    assert [node("idle", gres=gres).counts_gpus for gres in kinds] == [True, False, False, False]


def test_features_leave_the_sites_own_as_they_are():
    shown = node("idle", available="knl,flat,nodevet_gpu_A100", active="knl,nodevet_gpu_A100")
    assert features.changes(shown, ("nodevet_gpu_A100",)) == ()
    assert features.changes(shown, features.of_labels({"nvidia.com/gpu.product": "H100"})) == (
        "availablefeatures=knl,flat,nodevet_gpu_H100",
        "activefeatures=knl,nodevet_gpu_H100",
    )


SOUND = """
Epilog[0]               = /e
HealthCheckInterval     = 300 sec
HealthCheckNodeState    = ANY
HealthCheckProgram      = /h
JobRequeue              = 1
Prolog[0]               = /p
PrologEpilogTimeout     = 120
PrologFlags             = Alloc
RebootProgram           = /r
RequeueExit             = 1,175
RequeueExitHold         = (null)
SchedulerParameters     = bf_continue,nohold_on_prolog_fail
"""


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, "") for key in ("Prolog", "Epilog", "HealthCheckProgram", "PrologFlags", "RebootProgram")),
        ("SchedulerParameters", "bf_continue"),
        ("RequeueExit", "70-79"),
        ("RequeueExitHold", "75"),
        ("JobRequeue", "0"),
        ("HealthCheckInterval", "0 sec"),
        ("HealthCheckNodeState", "NONDRAINED_IDLE"),
        ("PrologEpilogTimeout", "65534"),
        ("PrologTimeout", "30"),
    ],
)
def test_doctor_names_the_one_setting_that_is_wrong(key, value):
    config = state.parse_config(SOUND) | {key.lower(): value}
    assert [remark.about for remark in examine_config(config, reboots=True)] == [f"slurm.conf {key}"]


def test_a_bad_node_with_a_plain_reboot_pending_is_drained_and_the_reboots_reason_is_kept():
    both = f"{OURS}; to be rebooted for: swap a DIMM"
    assert drains.decide(node("mixed+reboot_requested", "swap a DIMM"), OURS).changes[1] == f"reason={both}"
    assert drains.decide(node("mixed+drain+reboot_requested", both), OURS).changes == ()
    assert drains.decide(node("mixed+reboot_requested", "swap a DIMM"), "").changes == ()


@pytest.mark.parametrize(
    ("release", "warns"), [("22.05.8", True), ("23.02.7", True), ("23.11.1", False), ("25.11.0", False)]
)
def test_doctor_minds_the_resume_timeout_only_where_it_loses_the_drain(release, warns):
    config = state.parse_config(f"{SOUND}ResumeTimeout = 60 sec\nSLURM_VERSION = {release}")
    assert [remark.about for remark in examine_config(config, reboots=True)] == ["slurm.conf ResumeTimeout"] * warns


def test_doctor_under_power_saving():
    config = state.parse_config(f"{SOUND}ResumeProgram = /r\nSuspendProgram = /s")
    about = [remark.about for remark in examine_config(config, reboots=False)]
    assert about == ["slurm.conf PrologEpilogTimeout", "slurm.conf SlurmctldParameters"]
    assert not [*examine_config(config | {"prologepilogtimeout": "420", "suspendexcstates": "DRAIN"}, reboots=False)]
