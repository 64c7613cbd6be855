"""The manual's commands print what it shows."""

import subprocess
import sys

import pytest
from manual.page import PAGES, ROOT, blocks

RUNNABLE = [page for page in PAGES if any(block.runs for block in blocks(page.read_text()))]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_print_what_the_page_shows(page):
    command = [sys.executable, ROOT / "tests/manual/run.py", page]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=240)
    assert done.returncode == 0, done.stdout
