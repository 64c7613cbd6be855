"""Runs a page's commands in private namespaces, and compares their output with the page's. It needs root."""

import argparse
import os
import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from manual.node import HIDDEN, HOME, NAME, Node
from manual.page import ROOT, agrees, blocks
from peers.sandbox import OWN_PROCESSES

# The checkout may lie under a folder that gets hidden, so it is held as the working folder and put back at the end.
# Root trusts no folder that others can write, and an overlay's top folder gets its mode from the umask.
ISOLATE = f"""
set -e; root=$1; shift; umask 022; cd "$root"
hostname {NAME}; ip link set lo up
mount -t tmpfs -o mode=755 tmpfs /run; mkdir -p {HIDDEN}/checkout; mount --no-canonicalize --rbind . {HIDDEN}/checkout
for each in /etc /var/lib /var/log; do
    layer={HIDDEN}/layers$each; mkdir -p $layer/upper $layer/work
    mount -t overlay -o lowerdir=$each,upperdir=$layer/upper,workdir=$layer/work overlay $each
done
for each in {HOME} /etc/nodevet /var/lib/nodevet /var/lib/nodevet-hub; do
    mkdir -p $each; mount -t tmpfs -o mode=755 tmpfs $each
done
mount -t tmpfs tmpfs /tmp; mkdir -p "$root"
mount --rbind {HIDDEN}/checkout "$root"
exec "$@"
"""


def play(page, node):
    """Yields each block that runs, with what each of its commands printed."""
    file = Path(__file__).with_name("steps") / f"{page.stem.lower().replace('-', '_')}.py"
    steps = runpy.run_path(str(file)) if file.exists() else {}
    for block in blocks(page.read_text()):
        for name in block.said("first"):
            steps[name](node)
        for path in block.said("file"):
            node.save(path, block.text)
        if block.runs:
            yield block, [node.type(command) for command, _ in block.commands]


def check(page, node, write):
    """Returns how many commands printed something else than the page shows."""
    wrong, updates = 0, []
    with node.stack:
        for block, outputs in play(page, node):
            text = ""
            for (command, shown), printed in zip(block.commands, outputs, strict=True):
                assert "Traceback" not in printed, printed
                if not agrees(shown, printed, numbers_vary=bool(block.said("numbers vary"))):
                    wrong += 1
                    print(f"$ {command}\n--- the page shows:\n{shown}--- it printed:\n{printed}", flush=True)
                    shown = "".join(f"{line.rstrip()}\n" for line in printed.strip("\n").splitlines())
                text += f"$ {command}\n{shown}"
            updates.append((block.span, text))
    if write and wrong:
        text = page.read_text()
        for (start, end), new in reversed(updates):
            text = text[:start] + new + text[end:]
        page.write_text(text)
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--write", action="store_true", help="put the output that differs into the page")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        isolated = ["unshare", "--net", "--mount", "--uts", "--ipc", *OWN_PROCESSES, "sh", "-c", ISOLATE, "sh", ROOT]
        arguments = [options.page.resolve(), "--inside", *["--write"] * options.write]
        os.execvp("unshare", [*isolated, sys.executable, ROOT / "tests/manual/run.py", *arguments])
    node, failed = Node(), True
    try:
        failed = bool(check(options.page, node, options.write)) and not options.write
    finally:
        print(node.logs() if failed else "", end="")
    sys.exit(failed)


if __name__ == "__main__":
    main()
