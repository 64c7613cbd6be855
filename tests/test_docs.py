"""The manual's layout, links and examples. tests/peers/test_manual.py runs its commands."""

import re
import runpy
import shlex

import click
import pytest
from manual.page import PAGES, ROOT, agrees, blocks

from nodevet.agent import settings
from nodevet.cli import wiring
from nodevet.cli.app import COMMANDS, nodevet
from nodevet.hub import settings as hub_settings

DOCS = ROOT / "docs"
FOLDERS = {"start", "concepts", "schedulers", "operate", "fleet", "reference", "develop"}
every_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the heading that each link within the project leads to."""
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        yield (page.parent / path).resolve() if path else page, heading


def headings(page):
    """As GitHub names them in a link."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def unknown_words(arguments):
    """The subcommands and long options of a command line that nodevet doesn't have."""
    command, rest = nodevet, list(arguments)
    while isinstance(command, click.Group) and rest and not rest[0].startswith("-"):
        name = rest.pop(0)
        if name not in command.list_commands(None):
            return [name]
        command = command.get_command(click.Context(command), name)
    if command.context_settings.get("ignore_unknown_options"):
        return []
    known = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
    own = rest[: rest.index("--")] if "--" in rest else rest
    return [word for word in own if word.startswith("--") and word.partition("=")[0] not in known]


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "tools/reference.py"))["pages"]().items():
        assert path.read_text() == text, "run `make reference`"


def test_every_command_and_agent_option_is_documented():
    commands, configuration = ((DOCS / page).read_text() for page in ("commands.md", "reference/configuration.md"))
    assert [name for name in COMMANDS if f"| `{name}" not in commands] == []
    assert [key for key in settings.AgentOptions.__struct_fields__ if f"| `{key}`" not in configuration] == []


def test_the_pages_are_in_folders_and_the_contents_list_each():
    assert len(list(DOCS.glob("*.md"))) <= 6
    assert {each.name for each in DOCS.iterdir() if each.is_dir()} == FOLDERS
    pages = list(DOCS.rglob("*.md"))
    assert len({page.name for page in pages}) == len(pages), "the source and the tests find a page by its name"
    assert set(pages) - {path for path, _ in links(DOCS / "README.md")} == {DOCS / "README.md"}


@every_page
def test_links_lead_somewhere(page):
    dead = [(path, at) for path, at in links(page) if not path.exists() or (at and at not in headings(path))]
    assert dead == []


@every_page
def test_the_examples_of_configuration_load(page, tmp_path):
    for example in re.findall(r"```toml\n(?!# pyproject|# rules| *# needs)(.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / "nodevet.toml").write_text(example)
        (hub_settings.load if "[hub]" in example else wiring.load)(tmp_path / "nodevet.toml")


@every_page
def test_the_commands_and_their_options_exist(page):
    for block in blocks(page.read_text()):
        text = {"sh": block.text, "console": "\n".join(command for command, _ in block.commands)}.get(block.language)
        for line in re.findall(r"^ *(?:sudo )?nodevet (.*)", (text or "").replace("\\\n", " "), re.MULTILINE):
            first = re.match(r"""(?:"[^"]*"|'[^']*'|[^|;&>"'#])*""", line)[0]
            assert unknown_words(shlex.split(first)) == [], line


@pytest.mark.parametrize(
    ("arguments", "unknown"),
    [
        ("fleet status --json", []),
        ("run -- x --y", []),
        ("fleet state", ["state"]),
        ("status --jsn", ["--jsn"]),
    ],
)
def test_a_wrong_command_or_option_would_be_seen(arguments, unknown):
    assert unknown_words(arguments.split()) == unknown


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("gpu017 is  unhealthy for 3s", "gpu017 is unhealthy for 1m 2s", True),
        ("since 2027-01-02 10:00:01", "since 2028-11-12 23:59:59", True),
        ("a\n...\nd", "a\nb\nc\nd", True),
        ("gpu017 is unhealthy", "gpu017 is healthy", False),
        ("75", "1", False),
        ("gpu:0000:18:00", "gpu:0000:19:00", False),
        ("a", "a\nb", False),
        ("a", "", False),
    ],
)
def test_only_times_and_spacing_may_differ_from_the_output_shown(shown, printed, same):
    assert agrees(shown, printed) == same
