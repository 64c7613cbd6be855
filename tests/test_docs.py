import re
import runpy
from pathlib import Path

import pytest

from nodevet.agent import settings
from nodevet.cli import wiring
from nodevet.cli.app import COMMANDS
from nodevet.hub import settings as hub_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "tools/reference.py"))["pages"]().items():
        assert path.read_text() == text, "run `make reference`"


def test_every_command_and_agent_option_is_documented():
    commands = (ROOT / "docs/commands.md").read_text()
    configuration = (ROOT / "docs/reference/configuration.md").read_text()
    assert [name for name in COMMANDS if f"| `{name}" not in commands] == []
    assert [key for key in settings.AgentOptions.__struct_fields__ if f"| `{key}`" not in configuration] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_load(page, tmp_path):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for example in re.findall(r"```toml\n(?!# pyproject|# rules| *# needs)(.*?)```", text, re.DOTALL):
        (tmp_path / "nodevet.toml").write_text(example)
        (hub_settings.load if "[hub]" in example else wiring.load)(tmp_path / "nodevet.toml")
