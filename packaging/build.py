"""Builds the Debian package or the RPM. `make deb` and `make rpm` run it.

Both hold the files of `contents.py` and run the steps of `steps.sh`. dpkg-deb and rpmbuild do the packing.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from string import Template

import contents

HERE = Path(__file__).resolve().parent
STEPS = (HERE / "steps.sh").read_text()
DESCRIPTION = """\
An agent checks the node, and keeps one verdict: may work start here? Slurm,
Kubernetes, Ray, HyperQueue and NVRx act on it. This package holds the command,
the agent, the hub and their Python libraries. Installing it starts nothing."""
_DEBIAN_SCRIPTS = {
    "postinst": '[ "$1" != configure ] || after_install',
    "prerm": '[ "$1" != remove ] || before_remove',
    "postrm": "case $1 in remove) after_remove ;; purge) purge ;; esac",
}


def build_deb(root: Path, fields: dict[str, str], output: Path) -> Path:
    files = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    architecture = output_of("dpkg", "--print-architecture")
    text = Template((HERE / "control.in").read_text()).substitute(
        fields,
        architecture=architecture,
        size=sum(-(-(root / name).stat().st_size // 1024) for name in files),
        description=DESCRIPTION.replace("\n", "\n "),
    )
    contents.write(root / "DEBIAN/control", text)
    contents.write(root / "DEBIAN/md5sums", output_of("md5sum", *files, cwd=root) + "\n")
    for name, line in _DEBIAN_SCRIPTS.items():
        contents.write(root / "DEBIAN" / name, f"#!/bin/sh\nset -e\n{STEPS}\n{line}\n", executable=True)
    package = output / f"nodevet_{fields['version']}_{architecture}.deb"
    output_of("dpkg-deb", "--root-owner-group", "--build", root, package)
    return package


def build_rpm(root: Path, fields: dict[str, str], output: Path) -> Path:
    work = root.parent / "rpm"
    text = Template((HERE / "nodevet.spec.in").read_text()).substitute(
        fields, description=DESCRIPTION, steps=STEPS.replace("%", "%%")
    )
    contents.write(spec := work / "nodevet.spec", text)
    macros = f"_topdir {work}", f"_dbpath {work}/db", f"_tmppath {work}", f"staged {root}"
    output_of("rpmbuild", "--quiet", "-bb", *(f"--define={macro}" for macro in macros), spec)
    (package,) = work.glob("RPMS/*/*.rpm")
    return Path(shutil.copy(package, output))


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def release_time() -> str:
    """The time of the last commit, which every file gets, so that two builds of it are equal."""
    if (HERE.parent / ".git").exists() and shutil.which("git"):
        command = "git", "-C", HERE, "log", "-1", "--format=%ct"
        if stamp := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            return stamp
    return str(int(time.time()))


def main() -> None:
    formats = {"deb": (build_deb, "dpkg-deb"), "rpm": (build_rpm, "rpmbuild")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=formats)
    parser.add_argument("--python", default="/usr/bin/python3", help="the nodes' Python (default: %(default)s)")
    parser.add_argument("--release", default="", help="a number after the version, for a rebuild of it")
    parser.add_argument("--output", type=Path, default=HERE.parent / "dist", help="the folder for the package")
    args = parser.parse_args()
    build, tool = formats[args.format]
    if not shutil.which(tool):
        sys.exit(f"{tool} is not installed; install it, and try again")

    args.output.mkdir(parents=True, exist_ok=True)
    os.umask(0o022)
    os.environ.setdefault("SOURCE_DATE_EPOCH", release_time())
    with tempfile.TemporaryDirectory(prefix="nodevet-package-") as folder:
        root = Path(folder, "root")
        fields = contents.assemble(root, args.python) | {"release": args.release or "1"}
        if args.release and args.format == "deb":
            fields["version"] += f"-{args.release}"
        print(os.path.relpath(build(root, fields, args.output.resolve())))


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"the package was not built: {Path(error.cmd[0]).name} exited {error.returncode}")
