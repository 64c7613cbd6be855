import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from machine import brief, make, run

from nodevet.checks.registry import built_in_kinds, kind_named
from nodevet.errors import BadInput

PLUG_IN = """
from nodevet.checks import Check, failed

class Fans(Check, tag="fans"):
    count: int

    async def run(self, host):
        return failed("fan:1", "fan-stopped", f"expected {self.count}")
"""
ENTRY_POINTS = """
[nodevet.checks]
fans = site_checks:Fans
mount = site_checks:Fans
broken = site_checks:Absent
stranger = site_checks:failed
"""


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    (tmp_path / "site_checks.py").write_text(PLUG_IN)
    (info := tmp_path / "site_checks-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: site-checks\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("site_checks", None)


def test_another_package_adds_a_kind_but_replaces_none():
    assert brief(run(make("fans", count=4))) == ["fail fan:1 fan-stopped"]
    assert kind_named("mount").__module__ == "nodevet.checks.mount"


def test_nhc_is_a_plug_in_that_the_agent_loads_only_on_request():
    assert "nhc" not in built_in_kinds()
    assert kind_named("nhc").__module__ == "nodevet.nhc.kind"
    code = "import sys, nodevet.cli.serve; print('nodevet.nhc' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("mout", "did you mean 'mount'"),
        ("fan", "did you mean 'fans'"),
        ("defaults", "unknown kind"),
        ("../model", "unknown kind"),
        ("broken", "failed to load"),
        ("stranger", "not a subclass"),
    ],
)
def test_a_kind_that_cannot_be_had(name, problem):
    with pytest.raises(BadInput, match=problem):
        kind_named(name)


@pytest.mark.parametrize("kind", built_in_kinds().values(), ids=built_in_kinds())
def test_each_kind_documents_its_codes(kind):
    listed = kind.__doc__.partition("Codes:")[2]
    file = Path(inspect.getfile(kind))
    is_package = file.parent.name == kind.__struct_config__.tag
    source = "".join(map(Path.read_text, file.parent.glob("*.py"))) if is_package else inspect.getsource(kind)
    used = re.findall(r'(?:failed|warned)\)?\(\s*[\w.]+, "([a-z-]+)"', source)
    assert used or kind.__struct_config__.tag == "kernel_log"  # its codes are in the rules
    assert [code for code in used if f"`{code}`" not in listed] == []
