"""`pinned/` holds what the user docs show. Sites automate on that, so it may only grow."""

import re

import pytest
from interface import surface


@pytest.mark.parametrize("part", surface.PARTS)
def test_it_is_as_pinned(part):
    now, pinned = set(surface.PARTS[part]()), surface.pinned(part)
    gone, new = ("\n".join(sorted(lines)) for lines in (pinned - now, now - pinned))
    if gone:
        pytest.fail(f"Gone from nodevet or from the docs, which breaks a promise to sites:\n{gone}", pytrace=False)
    if new:
        pytest.fail(f"New. To promise it, run `.venv/bin/python tests/interface/surface.py`:\n{new}", pytrace=False)


def test_the_proto_files_say_what_their_generated_code_does():
    written = []
    for path in surface.SOURCE.rglob("*.proto"):
        text = re.sub(r"//.*", "", path.read_text())
        written += re.findall(r"(\w+ = \d+)\s*[;\[]", text) + re.findall(r"rpc (\w+)", text)
    lines = "\n".join(line for line in surface.every_protocol() if "Entry." not in line)  # a map's own key and value
    generated = re.findall(r"\w+ = \d+", lines) + re.findall(r"/(\w+)\(", lines)
    assert sorted(written) == sorted(generated), "run `make protos`"
