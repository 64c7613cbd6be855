"""Stand-ins for sinfo, squeue and scontrol: shell scripts over a folder of files, one for each field."""

from agents import until

_START = """#!/bin/sh
cd {folder} || exit 9
PATH=/usr/bin:/bin
echo "${{0##*/}} $*" >>calls
. ./before
put() {{ printf %s "$2" >"$1.$$" && mv "$1.$$" "$1"; }}
"""
_BODIES = {
    "sinfo": """
        case "$*" in *Comment:) exec cat comment ;; esac
        printf "gpu017|%s|(null)|(null)|(null)|%s|%s\\n" "$(cat state)" "$(cat since)" "$(cat reason)"
    """,
    "squeue": 'case "$*" in *-j*) cat runs ;; *) cat jobs ;; esac',
    "scontrol": """
        case "$1 $3" in
        "update state=drain") put since "$(date +%s)"
            grep -q drain state || put state "$(cat state)+drain"
            put reason "${4#reason=}" ;;  # last, as it is what tests wait for
        "update state="*) put state idle; put reason "${4#reason=}" ;;
        "update reason="*) put reason "${3#reason=}" ;;
        "update comment="*) put comment "${3#comment=}" ;;
        "show ") cat config ;;
        requeue*) sed -i "/^$2|/d" jobs ;;
        esac
    """,
}


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name, body in _BODIES.items():
            (folder / name).write_text(_START.format(folder=folder) + body)
            (folder / name).chmod(0o755)
        self.set(comment="(null)", runs="", config="")
        self.set(calls="", before="", jobs="", since=0, reason="none", state="idle", **{"slurm.conf": ""})
        self.options = {"bin_dir": folder, "conf": folder / "slurm.conf"}

    def set(self, **files):
        """`before` is a line of shell that every command runs first."""
        for name, text in files.items():
            (self.folder / "draft").write_text(str(text))
            (self.folder / "draft").replace(self.folder / name)

    @property
    def reason(self):
        return (self.folder / "reason").read_text()

    @property
    def comment(self):
        return (self.folder / "comment").read_text()

    def calls(self, start=""):
        return [line for line in (self.folder / "calls").read_text().splitlines() if line.startswith(start)]

    def shows(self, reason):
        until(lambda: self.reason == reason, f"the reason {reason!r}")

    def is_looked_at(self):
        """Returns once a whole look has begun and ended."""
        looks = self._looks()
        until(lambda: self._looks() >= looks + 2, "two looks")

    def _looks(self):
        return sum("StateComplete" in call for call in self.calls("sinfo"))
