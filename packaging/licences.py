"""Writes the package's `copyright` file: our licence, and the version and licence of each bundled library."""

import re
from importlib.metadata import Distribution
from pathlib import Path

_LICENCE_FILE = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)
_HEAD = """\
This package holds nodevet and the Python libraries that it uses, unchanged, in
/usr/lib/nodevet/lib. The system's updates don't reach them; build the package
again to update them."""


def describe(bundled: list[Distribution], folder: Path) -> str:
    """`folder` is where pip installed them."""
    parts = [_HEAD, "\n".join(f"  {each.name} {each.version}: {_licence_name(each)}" for each in bundled)]
    for shared in sorted(folder.glob("*.libs")):
        names = sorted({re.split(r"[-.]", path.name)[0] for path in shared.iterdir()})
        parts.append(f"{shared.stem} brings these C libraries, under their own licences:\n  {', '.join(names)}")
    for path in sorted(folder.glob("*.dist-info/**/*")):
        if path.is_file() and _LICENCE_FILE.search(name := str(path.relative_to(folder))):
            parts.append(f"==== {name}\n\n{path.read_text(errors='replace').strip()}")
    # NVIDIA's binding has no licence file. The text is the comment that its module starts with.
    if notice := re.match(r"(#.*\n)+", (folder / "pynvml.py").read_text()):
        parts.append(f"==== pynvml.py\n\n{notice[0].strip()}")
    return "\n\n".join(parts) + "\n"


def _licence_name(library: Distribution) -> str:
    metadata = library.metadata
    classified = [each.split(" :: ")[-1] for each in metadata.get_all("Classifier", []) if each.startswith("License")]
    names = *metadata.get_all("License-Expression", []), ", ".join(classified), *metadata.get_all("License", [])
    return next((name.strip().splitlines()[0] for name in names if name.strip()), "see below")
