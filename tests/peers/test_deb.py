"""The Debian package in an image: a chroot with no systemd and no network. The guest's tests have the live node."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile

import pytest
from agents import until
from peers.packages import build_package
from peers.programs import CHECKOUT
from peers.sandbox import OWN_PROCESSES, Sandbox

from nodevet import __version__

USER = "setpriv --reuid=54321 --regid=54321 --clear-groups"
# The image is a view of this machine whose changes go to memory.
_MOUNT = """cd /mnt && mkdir changes work image
mount -t overlay -o lowerdir=/,upperdir=changes,workdir=work overlay image
for folder in run tmp; do mount -t tmpfs tmpfs image/$folder; done
mount --rbind /dev image/dev && mount --rbind /sys image/sys
"""
_CONFIG = """\
[agent]
default_checks = false
[checks.tasks]
kind = "stuck_tasks"
severity = "warning"
[checks.site]
kind = "script"
command = ["sh", "-c", "env > /tmp/script.env"]
"""


class Image:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        sandbox.tmpfs("/mnt")
        sandbox.output("sh", "-ec", _MOUNT)

    def run(self, script):
        """Its output, with standard error. It must succeed."""
        return self.sandbox.output(*self._command(f"exec 2>&1\n{script}"))

    def serve(self, command):
        self.sandbox.start(*self._command(f"exec {command}"))

    def path(self, path):
        return self.sandbox.path(f"/mnt/image{path}")

    def changed_files(self):
        found = self.sandbox.output("find", "/mnt/changes", "!", "-type", "d", "-printf", "/%P\n")
        not_ours = (
            "/var/lib/dpkg/",
            "/var/log/",
            "/var/cache/",
            "/usr/lib/python3",
        )  # its bytecode may have been missing
        return {path for path in found.splitlines() if not path.startswith(not_ours)}

    @staticmethod
    def _command(script):
        """Process 1 stays outside the chroot, which is how programs tell that they are in one."""
        enter = "env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "chroot", "/mnt/image"
        return *OWN_PROCESSES, *enter, "bash", "-ec", f"mount -t proc proc /proc\n{script}"


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    return build_package("deb", tmp_path_factory.mktemp("deb"), umask=0o077)


@contextlib.contextmanager
def installed(deb):
    with Sandbox() as sandbox:
        image = Image(sandbox)
        image.path("/tmp/nodevet.deb").write_bytes(deb.read_bytes())
        assert "nodevet:" not in image.run("dpkg --install /tmp/nodevet.deb")
        yield image


@pytest.fixture(scope="module")
def image(deb):
    with installed(deb) as image:
        yield image


def test_the_files_show_nothing_of_the_builder(deb):
    assert deb.name.startswith(f"nodevet_{__version__}_")
    traces = [os.fsencode(each) for each in (f"{CHECKOUT}/src", f"file://{CHECKOUT}", sys.prefix, "nodevet-package-")]
    with (
        subprocess.Popen(["dpkg-deb", "--fsys-tarfile", deb], stdout=subprocess.PIPE) as unpacking,
        tarfile.open(fileobj=unpacking.stdout, mode="r|") as archive,
    ):
        for file in archive:
            assert (file.uid, file.gid) == (0, 0) and (file.issym() or file.mode in (0o644, 0o755)), file.name
            data = archive.extractfile(file).read() if file.isfile() else b""
            assert not any(trace in data for trace in traces), file.name


def test_every_bundled_library_has_its_licence(image):
    text = image.path("/usr/share/doc/nodevet/copyright").read_text()
    names = [path.name for path in image.path("/usr/lib/nodevet/lib").glob("*.dist-info")]
    assert len(names) > 20 and "==== pynvml.py" in text
    assert [name for name in names if f"==== {name}/" not in text and not name.startswith("nvidia_ml_py")] == []


def test_every_extra_loads_whatever_the_users_environment_says(image):
    image.run("mkdir /tmp/mine; echo 'raise SystemExit(9)' | tee /tmp/mine/{click,json}.py")
    theirs = f"cd /tmp/mine; PYTHONPATH=/tmp/mine PYTHONHOME=/tmp/mine {USER}"
    assert image.run(f"{theirs} nodevet --version") == f"nodevet {__version__}\n"
    modules = "nodevet.cli.hub, alembic, apprise, cryptography.x509, lightkube, psycopg, re2, uvicorn"
    image.run(f"{theirs} /usr/lib/nodevet/bin/python -c 'import {modules}'")  # as the agent's children start


def test_the_units_are_those_of_init_and_are_not_enabled(image):
    for unit, options in {"nodevet": "", "nodevet-hub": "--hub"}.items():
        text = image.path(f"/usr/lib/systemd/system/{unit}.service").read_text()
        assert text == image.run(f"nodevet init --systemd {options}")
        assert (
            image.run(f"systemctl preset {unit} >/dev/null 2>&1; systemctl is-enabled {unit} || true") == "disabled\n"
        )


def test_bash_completes(image):
    script = """. /usr/share/bash-completion/completions/nodevet
        COMP_WORDS=(nodevet withd); COMP_CWORD=1; _nodevet_completion nodevet; echo "${COMPREPLY[@]}" """
    assert image.run(script) == "withdraw\n"


def test_a_sites_plug_in_is_found(image, tmp_path):
    pip = sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--target", tmp_path
    subprocess.run([*pip, CHECKOUT / "examples/plug-in"], check=True)
    shutil.copytree(tmp_path, image.path("/usr/local/lib/nodevet"))
    image.path("/tmp/fans.toml").write_text('[agent]\ndefault_checks = false\n[checks.fans]\nkind = "fans"\n')
    verdict = json.loads(image.run("mkdir /tmp/empty; nodevet check --json --config /tmp/fans.toml --root /tmp/empty"))
    assert [(check["name"], check["outcome"]) for check in verdict["checks"]] == [("fans", "skip")]


def test_the_advice_for_a_missing_extra_names_no_pip(image):
    code = "from nodevet.errors import needs_extra\nwith needs_extra('hub', 'the hub'): import no_such_module"
    assert "the package is damaged" in image.run(f"! /usr/lib/nodevet/bin/python -c {shlex.quote(code)}")


def test_the_agent_and_the_hooks_work_and_removal_leaves_only_the_sites_files(deb):
    with installed(deb) as image:
        packaged = image.changed_files()
        image.run("mkdir -p /etc/nodevet")
        image.path("/etc/nodevet/nodevet.toml").write_text(_CONFIG)
        image.serve(image.run("sed -n 's/^ExecStart=//p' /usr/lib/systemd/system/nodevet.service"))
        until(lambda: image.run(f"{USER} nodevet gate >/dev/null 2>&1 && echo open || true"), "the gate to open", 90)
        checks = json.loads(image.run("nodevet status --json"))["checks"]
        assert "unknown" not in {check["outcome"] for check in checks}  # `tasks` needs a child of the agent
        environments = image.run(f"cat /tmp/script.env; {USER} nodevet run -- env")
        assert "PYTHON" not in environments and "/usr/lib/nodevet" not in environments

        image.run("nodevet slurm install /etc/nodevet/hooks; nodevet report 'the fan has stopped' || true")
        prolog = "/etc/nodevet/hooks/nodevet-prolog >/dev/null 2>&1 && echo passed || echo refused"
        assert image.run(prolog) == "refused\n"
        assert not [path for path in image.changed_files() - packaged if path.startswith("/usr/")]  # no new bytecode

        # As if the host's /run were mounted in the image: the host's agent is none of the package's business.
        image.run("mkdir -p /run/systemd/system; systemctl enable nodevet")
        assert "nodevet:" not in image.run("dpkg --remove nodevet")
        assert image.path("/run/nodevet/agent.sock").is_socket()
        assert image.run(prolog) == "passed\n"
        assert not [
            path for path in image.changed_files() if not path.startswith(("/etc/nodevet/", "/var/lib/nodevet/"))
        ]


@pytest.mark.parametrize(
    ("held", "kept"),
    [
        ("/tmp/other.lock", []),
        ("/var/lib/nodevet/state.lock", ["nodevet"]),
        ("/var/lib/nodevet-hub/hub.db.lock", ["nodevet-hub"]),
        ("/run/nodevet/hub.sock.lock", ["nodevet-hub"]),  # a hub on PostgreSQL locks only its socket
    ],
)
def test_a_purge_spares_the_data_of_a_service_that_was_started_by_hand(held, kept):
    with Sandbox() as sandbox:
        image = Image(sandbox)
        image.path("/tmp/postrm").write_text(f"set -e\n{(CHECKOUT / 'packaging/steps.sh').read_text()}\npurge\n")
        image.run("mkdir -p /run/nodevet /var/lib/nodevet{,-hub}; touch /var/lib/nodevet{/state,-hub/hub.db}.lock")
        assert image.run(f"flock {held} sh /tmp/postrm").count("is kept") == len(kept)
        assert [path.name for path in image.path("/var/lib").glob("nodevet*")] == kept
