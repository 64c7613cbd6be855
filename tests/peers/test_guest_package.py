"""The life of the package on a faulty node, under real systemd and Slurm. Each test goes on from the one before it."""

import json

import pytest
from agents import until
from peers.guest_package import HOOKS, PackageGuest
from peers.guest_service import WAIT
from peers.packages import build_package

from nodevet import __version__

pytestmark = [pytest.mark.guest, pytest.mark.timeout(1800)]
FILES_OF_OURS = "find /usr /etc /var/lib -xdev -iname '*nodevet*' -prune"


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    with PackageGuest(tmp_path_factory.mktemp("guest")) as guest:
        guest.install_first_release()
        guest.attempt("nodevet report 'the fan has stopped'")
        guest.run("nodevet silence mounts --for 5h --reason 'the file server is being moved'")
        guest.wait_for_slurm("drained")
        guest.run("sbatch --output=/dev/null --wrap='touch /run/job-ran'")
        yield guest
        print(guest.attempt("journalctl --unit='nodevet*' --unit='slurm*' --no-pager --lines=80").stdout)


@pytest.fixture(scope="module")
def deb(guest):
    return build_package("deb", guest.share).name


def test_the_upgrade_from_the_first_release_loses_nothing(guest, deb):
    before, agent = guest.memory(), guest.unit("nodevet", "MainPID")
    assert {each[0] for each in before} == {"fault", "silence", "event"}
    with guest.never_healthy():
        said = guest.type(f"dpkg -i {deb}")
        assert "nodevet.service runs another installation" in said and "/usr/local/bin/nodevet hides" in said
        assert guest.unit("nodevet", "MainPID") == agent

        # As docs/start/upgrade.md has it.
        guest.type("ln -sf /usr/bin/nodevet /usr/local/bin/nodevet")
        guest.type(f"nodevet slurm install {HOOKS}")
        guest.type("rm /etc/systemd/system/nodevet.service")
        guest.type("systemctl reenable nodevet")
        guest.run("systemctl stop nodevet")  # in place of a restart, so that the Prolog surely meets no agent
        assert guest.attempt(f"{HOOKS}/nodevet-prolog").returncode == 1
        guest.type("systemctl restart nodevet")
        guest.type("rm -r /opt/nodevet")
    assert guest.memory() >= before
    assert guest.type("nodevet --version") == f"nodevet {__version__}\n"
    assert "/usr/lib/nodevet/bin/python" in guest.unit("nodevet", "ExecStart")
    assert guest.run("readlink -e /etc/systemd/system/multi-user.target.wants/nodevet.service").startswith("/usr/lib/")
    guest.type("nodevet status || true")
    guest.run("rm /usr/local/bin/nodevet")  # it is the site's, so no removal would take it


def test_the_hub_runs_under_systemd_and_hears_the_agent(guest):
    assert guest.unit("nodevet-hub", "ActiveState") == "inactive"
    guest.type("systemctl enable --now nodevet-hub")
    until(lambda: "the fan has stopped" in guest.ask("fleet status"), "the hub to hear of the fault", WAIT)
    guest.type("nodevet fleet status || true")
    assert guest.run("stat --format=%a /var/lib/nodevet-hub; ls /var/lib/nodevet-hub/hub.db").startswith("700")


def test_an_upgrade_of_the_package_restarts_both_services_and_loses_nothing(guest):
    newer = build_package("deb", guest.share, "--release", "2").name
    before = guest.memory()
    processes = {unit: guest.unit(unit, "MainPID") for unit in ("nodevet", "nodevet-hub")}
    with guest.never_healthy():
        guest.type(f"dpkg -i {newer}")
    for unit, process in processes.items():
        assert guest.unit(unit, "MainPID") not in (process, "0")
        assert (guest.unit(unit, "UnitFileState"), guest.unit(unit, "NRestarts")) == ("enabled", "0")
    assert guest.memory() >= before
    until(lambda: "the fan has stopped" in guest.ask("fleet status"), "the hub to show the fault", WAIT)


def test_removal_lifts_the_drain_and_jobs_pass_the_hooks_that_are_left(guest):
    assert guest.attempt("test -e /run/job-ran").returncode == 1
    said = guest.type("dpkg -r nodevet")
    assert "guest: removed the drain" in said and f"remove Prolog={HOOKS}/nodevet-prolog" in said
    until(lambda: guest.attempt("test -e /run/job-ran").returncode == 0, "the waiting job to run", WAIT)
    guest.wait_for_slurm("idle")
    assert "nodevet" not in guest.run("scontrol show node guest")
    assert guest.attempt("pgrep -f 'lib/nodeve[t]'").returncode == 1
    left = {path for path in guest.run(FILES_OF_OURS).split() if not path.startswith("/var/lib/dpkg/")}
    assert left == {"/etc/nodevet", "/var/lib/nodevet", "/var/lib/nodevet-hub"}


def test_installing_starts_nothing_and_a_started_agent_still_knows_the_fault(guest, deb):
    guest.type(f"dpkg -i {deb}")
    for unit in ("nodevet", "nodevet-hub"):
        assert (guest.unit(unit, "ActiveState"), guest.unit(unit, "UnitFileState")) == ("inactive", "disabled")
    guest.run("srun true")
    guest.wait_for_slurm("idle")
    guest.type("systemctl enable --now nodevet")
    guest.wait_for_slurm("drained")
    assert "the fan has stopped" in guest.slurm_state()
    assert json.loads(guest.ask("status"))["silences"]


def test_a_purge_goes_on_without_slurm_and_says_that_a_drain_is_left(guest):
    guest.run("systemctl stop slurmctld")
    assert "nodevet withdraw --node NAME" in guest.type("dpkg --purge nodevet")
    assert guest.run(f"{FILES_OF_OURS}; ls -A /run/nodevet").split() == ["/etc/nodevet"]
    guest.run("systemctl start slurmctld")
    guest.wait_for_slurm("drained")


def test_the_rpm_is_installed_replaced_and_erased(guest):
    rpm = build_package("rpm", guest.share).name
    guest.type(f"rpm --install --nodeps {rpm}")  # rpm doesn't know what Debian has installed
    assert guest.unit("nodevet", "ActiveState") == "inactive"
    guest.type("nodevet withdraw --node guest")  # what the purge has left
    guest.wait_for_slurm("idle")
    guest.run("systemctl enable --now nodevet")
    guest.attempt("nodevet report 'the fan has stopped again'")
    guest.wait_for_slurm("drained")
    before, agent = guest.memory(), guest.unit("nodevet", "MainPID")
    with guest.never_healthy():
        guest.type(f"rpm --reinstall --nodeps {rpm}")
    assert guest.unit("nodevet", "MainPID") != agent and guest.memory() >= before
    assert "guest: removed the drain" in guest.type("rpm --erase nodevet")
    guest.wait_for_slurm("idle")
    assert sorted(guest.run(FILES_OF_OURS).split()) == ["/etc/nodevet", "/var/lib/nodevet"]
