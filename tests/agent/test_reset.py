"""The default reset beside the GPU's other clients, and resets that are refused."""

import signal
from itertools import pairwise

import pytest
from agents import NEVER_STALLED, Switch, until
from gpu_clients import GpuHost

GPU = "gpu:0000:3b:00"
STOPS = ["stop dcgm-exporter", "stop nvidia-dcgm", "pm 0"]
STARTS = ["start nvidia-dcgm", "start dcgm-exporter", "pm 1"]


class Site(GpuHost):
    def __init__(self, agent, machine):
        super().__init__(agent, machine)
        self.agent, self.gpu = agent, agent.switch("gpu")
        self.reboot, self.hook = Switch(agent.folder, "reboot"), Switch(agent.folder, "hook")
        agent.options["volatile_state"] = False
        self.options = agent.tables["repair"] = {
            "idle_command": ["sh", "-c", ":"],
            "reboot_command": [self.reboot.script],
            "before": [self.hook.script],
            "every": "0.05s",
        }

    def breaks(self, *subjects):
        self.agent.start(prefix=NEVER_STALLED)
        findings = ({"outcome": "fail", "subject": each, "remedy": "reset_gpu"} for each in subjects or [GPU])
        self.gpu.finds(*findings, once=True)
        self.agent.client.run()

    def says(self, words):
        until(lambda: words in self.agent.verdict().repair, f"repair to say {words!r}")

    def recovers(self):
        until(lambda: self.agent.client.run().state == "healthy", "the node's return")


@pytest.fixture
def site(agent, machine):
    return Site(agent, machine)


def test_the_usual_clients_leave_for_the_reset_and_come_back(site):
    site.with_usual_clients()
    site.process(4711, "python3", device="/dev/nvidia21")
    site.breaks()
    site.recovers()
    assert site.calls == [*STOPS, "reset", *STARTS]


def test_a_switch_to_observe_mode_while_the_clients_stop_calls_the_reset_off(site, agent):
    site.with_usual_clients()
    (site.bin / "systemctl").rename(site.state / "systemctl")
    wait = '[ "$1" != stop ] || { touch $S/stopping; until [ -e $S/go ]; do sleep 0.05; done; }'
    site.program("systemctl", f'{wait}; exec $S/systemctl "$@"')
    site.breaks()
    until((site.state / "stopping").exists)
    agent.options["mode"] = "observe"
    agent.reload()
    agent.becomes("degraded")
    (site.state / "go").touch()
    until(lambda: agent.events("repair-refused"))
    assert site.calls == [*STOPS, *STARTS]


def test_what_was_not_running_is_not_started(site):
    site.breaks()
    site.recovers()
    assert site.calls == ["reset"]


def test_the_persistence_daemon_is_stopped_only_for_a_gpu_that_cannot_change_its_mode(site):
    site.with_usual_clients()
    (site.state / "sick").touch()
    site.breaks()
    site.recovers()
    assert site.calls[2:6] == ["refused", "stop nvidia-persistenced", "reset", "start nvidia-persistenced"]
    assert site.calls[6:] == [*STARTS[:2], "-i 00000000:5E:00.0 -pm 1"]


def test_a_monitor_is_found_under_any_units_name(site):
    site.service("site-metrics.service", 910, "dcgm-exporter")
    site.breaks()
    site.recovers()
    assert site.calls == ["stop site-metrics", "reset", "start site-metrics"]


@pytest.mark.parametrize("tie", ["started by it", "required by it"])
def test_slurmd_is_not_stopped_with_a_monitor(site, tie):
    site.service("slurmd.service", 800, "slurmd")
    site.machine.path("/proc/800/fd/3").unlink()
    if tie == "started by it":
        site.process(902, "nv-hostengine", "system.slice/slurmd.service")
    else:
        site.service("nvidia-dcgm.service", 902, "nv-hostengine", RequiredBy="slurmd.service")
    site.breaks()
    until(lambda: len(site.calls) > 2, "three refusals")
    site.says("in use by nv-hostengine (pid 902)")
    assert set(site.calls) == {"refused"} and site.reboot.runs == 0


@pytest.mark.parametrize("name", ["python3", "nvidia-cuda-mps-server"])
def test_nothing_is_stopped_while_a_stranger_holds_the_gpu(site, name):
    site.with_usual_clients()
    held = site.process(4711, name)
    site.breaks()
    site.says(f"{GPU} can't be reset yet: it is in use by {name[:15]} (pid 4711)")
    assert not site.calls and not site.agent.events("repair")
    held.unlink()
    site.recovers()


@pytest.mark.parametrize("ending", ["echo Unknown Error; exit 255", "exec sleep 600"])
def test_real_failures_put_the_clients_back_and_lead_to_a_reboot(site, ending):
    site.with_usual_clients()
    site.options["timeout"] = "5s"  # also for each call that stops or starts a client
    site.reset.does(ending)
    site.breaks()
    site.says("a reboot was asked for")
    assert site.calls == [*STOPS, "reset", *STARTS] * 2


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_clients_come_back_after_a_stop_or_a_crash(site, agent, how):
    site.with_usual_clients()
    before = site.running
    site.reset.does("exec sleep 600")
    site.breaks()
    until(lambda: site.reset.runs)
    agent.stop(how)
    if how is signal.SIGKILL:
        assert site.running < before
        del agent.tables["repair"]
        agent.start()
    until(lambda: site.running == before, "the clients")


def test_a_client_that_will_not_start_is_a_warning_until_it_does(site, agent):
    site.with_usual_clients()
    (site.state / "broken").touch()
    site.breaks()
    until(lambda: agent.client.run().state == "degraded")
    assert "Job for nvidia-dcgm.service failed" in agent.verdict().reason
    (site.state / "broken").unlink()
    site.recovers()
    assert {"nvidia-dcgm.service", "dcgm-exporter.service"} < site.running


@pytest.mark.parametrize(
    "refusal",
    [
        "echo 'The following GPUs could not be reset:'; echo '  GPU 0:3B:00.0: In use by another client'; exit 255",
        "echo 'GPU 00000000:3B:00.0 is currently in use by another process.' >&2; exit 1",
        "echo '1 device is currently being used by one or more other processes'; exit 0",
        "exit 75",
        "nvidia-smi-that-is-missing",
    ],
)
def test_a_refusal_of_the_sites_command_is_no_attempt_and_is_told_once(site, agent, refusal):
    site.options["reset_command"] = [site.reset.script]
    site.reset.does(refusal)
    site.breaks()
    until(lambda: site.reset.runs > 3, "four tries")
    site.says("can't be reset yet")
    codes = [event.code for event in agent.events() if event.code.startswith("repair")]
    assert codes == ["repair", "repair-refused"] and (site.hook.runs, site.reboot.runs) == (1, 0)
    site.reset.mend()
    site.recovers()


def test_the_pauses_between_refusals_double(site):
    times = site.state / "times"
    site.reset.does(f"/bin/date +%s.%N >> {times}; echo In use by another client; exit 255")
    site.breaks()
    until(lambda: site.reset.runs > 6, "seven tries")
    pauses = [later - earlier for earlier, later in pairwise(map(float, times.read_text().split()))]
    assert all(pause >= 0.05 * 2**number for number, pause in enumerate(pauses))


def test_a_silent_failure_beside_a_job_is_a_refusal(site):
    site.options["reset_command"] = [site.reset.script]
    site.reset.does("exit 1")
    site.process(4711, "python3")
    site.breaks()
    until(lambda: site.reset.runs > 2, "three tries")
    site.says("in use by python3 (pid 4711)")


def test_a_busy_gpu_does_not_hold_up_another(site):
    site.options["reset_command"] = [site.reset.script, "{gpu}"]
    site.reset.does('[ "$1" = 0000:5e:00.0 ] || exit 75')
    site.breaks(GPU, "gpu:0000:5e:00")
    until(lambda: [fault.subject for fault in site.agent.client.run().faults] == [GPU], "the other's return")


@pytest.mark.parametrize(("body", "words"), [(None, "no such program"), ("echo No permission; exit 4", "No perm")])
def test_a_reset_that_cannot_start_is_no_attempt(site, body, words):
    if body:
        site.program("nvidia-smi", body)
    else:
        (site.bin / "nvidia-smi").unlink()
    site.service("nvidia-dcgm.service", 902, "nv-hostengine")
    site.breaks()
    until(lambda: site.calls.count("start nvidia-dcgm") > 2, "three tries")
    site.says(words)
    assert site.reboot.runs == 0


def test_from_a_pod_it_enters_the_host_and_the_drivers_root(site, agent, machine):
    site.with_usual_clients()
    driver = machine.path("/run/nvidia/driver")
    (driver / "proc/self").mkdir(parents=True)
    machine.path("/run/systemd/system").mkdir(parents=True)
    for name in ("usr/lib64/libnvidia-ml.so.1", "nvidia-smi", "usr/bin/true"):
        machine.write(f"/run/nvidia/driver/{name}", "")
    (driver / "nvidia-smi").chmod(0o755)
    (driver / "usr/bin/nvidia-smi").symlink_to("/nvidia-smi")  # it leads nowhere from outside, as Debian's does
    for name in ("systemctl", "nvidia-smi"):
        (site.bin / name).rename(site.state / name)
    site.program("nsenter", '[ "$1 $2 $3" = "--target=1 --mount --" ] && shift 3 && exec $S/"$@"')
    site.program("chroot", f'[ "$1" = {driver} ] && shift && exec $S/"$@"')
    site.breaks()
    site.recovers()
    assert site.calls == [*STOPS, "reset", *STARTS]


def test_a_root_with_only_the_drivers_files_gives_the_program_and_its_libraries(site, agent, machine):
    (driver := machine.path("/home/kubernetes/bin/nvidia")).joinpath("bin").mkdir(parents=True)
    (site.bin / "nvidia-smi").rename(driver / "bin/nvidia-smi")
    machine.write("/home/kubernetes/bin/nvidia/lib64/libnvidia-ml.so.1", "")
    site.reset.does(f"echo $LD_LIBRARY_PATH | grep -q {driver}/lib64")
    site.breaks()
    site.recovers()
