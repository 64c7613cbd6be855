"""Assembles the files of the package in a folder, as they will lie under `/`."""

import os
import platform
import re
import shutil
import subprocess
import sys
from importlib.metadata import Distribution, distributions
from pathlib import Path

import licences

CHECKOUT = Path(__file__).resolve().parents[1]
HOME = "/usr/lib/nodevet"  # hooks and units name it, so it never changes. nodevet/errors.py knows it too
PYTHON = f"{HOME}/bin/python"
LIBRARIES = f"{HOME}/lib"
PLUG_INS = "/usr/local/lib/nodevet"
# It imports nothing else, as it starts once for every job.
_COMMAND = f"#!{PYTHON} -I\nfrom nodevet.cli import main\n\nmain()\n"
_UNITS = {"agent/nodevet.service": "serve", "hub/nodevet-hub.service": "hub"}
_PRESET = """\
# On the first boot of an image, systemd would otherwise enable both.
disable nodevet.service
disable nodevet-hub.service
"""
_COMPLETIONS = {
    "bash": "bash-completion/completions/nodevet",
    "zsh": "zsh/vendor-completions/_nodevet",
    "fish": "fish/vendor_completions.d/nodevet.fish",
}


def assemble(root: Path, python: str) -> dict[str, str]:
    """Fills `root`. Returns what the package's description needs: its version and summary, and what it depends on."""
    libraries, version = root / LIBRARIES[1:], _python_version(python)
    _install_libraries(libraries, python)
    _add_interpreter(root, version)
    write(root / HOME[1:] / "bin/nodevet", _COMMAND, executable=True)
    (root / "usr/bin").mkdir()
    (root / "usr/bin/nodevet").symlink_to("../lib/nodevet/bin/nodevet")
    for file, command in _UNITS.items():
        unit = (libraries / "nodevet" / file).read_text().format(command=f"{PYTHON} -m nodevet {command}")
        write(root / "usr/lib/systemd/system" / Path(file).name, unit)
    write(root / "usr/lib/systemd/system-preset/90-nodevet.preset", _PRESET)

    # Python never compares such bytecode with its source, so it stays valid in an image that resets the files' times.
    options = "-q", "-j0", "--invalidation-mode=unchecked-hash", "-d", LIBRARIES
    subprocess.run([python, "-I", "-m", "compileall", *options, libraries], check=True)
    for shell, file in _COMPLETIONS.items():
        argv = root / PYTHON[1:], "-B", "-m", "nodevet", "init", "--completion", shell
        write(root / "usr/share" / file, subprocess.check_output(argv, text=True))

    bundled = sorted(distributions(path=[str(libraries)]), key=lambda each: each.name.lower())
    write(root / "usr/share/doc/nodevet/copyright", licences.describe(bundled, libraries))
    write(root / "usr/share/doc/nodevet/CHANGELOG.md", (CHECKOUT / "CHANGELOG.md").read_text())
    _set_modes(root)
    ours = next(each for each in bundled if each.name == "nodevet")
    glibc = max(map(_oldest_glibc, bundled))
    return {"version": ours.version, "summary": ours.metadata["Summary"], "python": version, "glibc": f"2.{glibc}"}


def write(path: Path, text: str, *, executable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755 if executable else 0o644)


def _python_version(python: str) -> str:
    """The minor version, such as 3.11, of a Python that the system's packages provide."""
    found = re.fullmatch(r"/usr/bin/python(3\.(\d+))", os.path.realpath(shutil.which(python) or python))
    if not found or int(found[2]) < 11 or not os.path.exists(found[0]):
        sys.exit(f"{python} is not the system's Python 3.11 or later; name one, as in NODE_PYTHON=/usr/bin/python3.11")
    return found[1]


def _install_libraries(folder: Path, python: str) -> None:
    pip = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--python", python
    options = "--root-user-action=ignore", "--no-warn-conflicts", "--no-compile", "--target", folder
    subprocess.run([*pip, "install", *options, f"{CHECKOUT}[all]"], check=True)
    for name in ("bin", "etc", "share"):  # the libraries' own commands, with their settings and manuals
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in ("direct_url.json", "RECORD"):  # these depend on the builder's paths
        for path in folder.glob(f"*.dist-info/{name}"):
            path.unlink()


def _add_interpreter(root: Path, version: str) -> None:
    """Links the system's Python, with a `._pth` file that gives its whole search path.

    The agent's children start through this link too. So none of them needs a variable that jobs would inherit,
    and none reads a user's PYTHONPATH or PYTHONHOME.
    """
    standard = [f"/usr/{lib}/python{version}{part}" for lib in ("lib", "lib64") for part in ("", "/lib-dynload")]
    write(root / f"{PYTHON[1:]}._pth", "\n".join([*standard, "../lib", PLUG_INS, ""]))
    (root / PYTHON[1:]).symlink_to(f"/usr/bin/python{version}")


def _set_modes(root: Path) -> None:
    for path in (root, *root.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() or path == root / HOME[1:] / "bin/nodevet" else 0o644)


def _oldest_glibc(library: Distribution) -> int:
    """The minor version of the oldest glibc that a library runs on, by its wheel's tags."""
    tags = library.read_text("WHEEL") or ""
    if "-linux_" in tags:  # it was compiled on this machine
        return int(platform.libc_ver()[1].split(".")[1])
    return min(map(int, re.findall(r"manylinux_2_(\d+)", tags)), default=17)
