"""What a site has beside its nhc.conf: a sysconfig file, scripts with functions of its own, a resource manager."""

import re
import shlex
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from nodevet.config import files
from nodevet.nhc import conf

_STOCK = re.compile(r"(common|(lbnl|ww)_(cmd|dmi|file|fs|hw|job|moab|net|nv|ps)|csc_nvidia_smi)\.nhc")
SOURCES = re.compile(r"(?:^|[;&|{]|\bthen)[ \t]*(?:\.|source)\s", re.MULTILINE)  # a file that may define anything
_DEFINITION = re.compile(r"(?:^|[;{\s])(?:function\s+([\w.:-]+)|([\w.:-]+)\s*\(\s*\))", re.MULTILINE)

# The resource managers, in the order that NHC looks for them; and the daemons that start their jobs, as a regex.
MANAGER_BY_PROGRAM = {"scontrol": "slurm", "pbsnodes": "pbs", "qselect": "sge", "badmin": "lsf", "sbatchd": "lsf"}
JOB_DAEMONS = {"slurm": "slurmstepd", "pbs": "pbs_mom", "sge": "sge_execd|sge_shepherd", "lsf": "res"}


class Scripts(NamedTuple):
    stock: tuple[Path, ...] = ()  # NHC's own
    own: tuple[Path, ...] = ()
    text: str = ""  # of the site's own
    saved: tuple[tuple[Path, str], ...] = ()  # from a saved copy: the text to run in place of each file

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        """Reads a folder's `*.nhc` files. Raises `OSError` or `BadInput` for one that can't be read."""
        names = [name for name in files.names_in(folder) if name.endswith(".nhc") and not name.startswith(".")]
        texts = {folder / name: conf.read(folder / name) for name in names if files.is_file(folder / name)}
        stock = tuple(file for file in texts if _STOCK.fullmatch(file.name))
        own = tuple(file for file in texts if file not in stock)
        return cls(stock, own, "\n".join(texts[file] for file in own), (*texts.items(),) if files.from_copy() else ())

    def loader(self, file: Path) -> str:
        """The code that makes the shell read one of them."""
        text = dict(self.saved).get(file)
        return f". {shlex.quote(str(file))}" if text is None else f". <(printf %s {shlex.quote(text)})"

    @property
    def functions(self) -> frozenset[str]:
        return defined_in(self.text)


def stock_prefixes(file: Path) -> tuple[str, ...]:
    """How the names of the functions in one of NHC's own scripts begin."""
    topic = file.stem.partition("_")[2]
    special = {"": ("mcheck", "nhc_common_"), "nvidia_smi": ("check_nvsmi_",)}
    return special.get(topic, (f"check_{topic}_", f"nhc_{topic}_"))


def plain_values(code: str) -> dict[str, str]:
    """The variables that the unindented lines of some shell code set to plain text."""
    found = (conf.assignments(line) for line in code.splitlines() if line[:1].isalpha())
    return {name: value for plain in found if plain for name, value in plain[0].items()}


@lru_cache(maxsize=1024)  # the agent asks again at each round
def defined_in(code: str) -> frozenset[str]:
    return frozenset(first or second for first, second in _DEFINITION.findall(re.sub(r"(?m)^\s*#.*", "", code)))


def sysconfig(name: str) -> Path | None:
    return next(filter(files.is_file, (Path("/etc", folder, name) for folder in ("default", "sysconfig"))), None)


def statements(code: str) -> list[str]:
    """The commands that run a sysconfig file: its lines, if each is a plain assignment; else the whole."""
    lines = [line for line in map(str.strip, code.splitlines()) if line and not line.startswith("#")]
    if all(map(conf.assignments, lines)):
        return lines
    return [f". <(printf %s {shlex.quote(code)})" if re.search(r"\breturn\b", code) else code]
