import contextlib

import pytest
from agents import toml, until
from receivers import DIRECT, QUICK, SECRET, Receiver

from nodevet.cli import wiring
from nodevet.errors import BadInput
from nodevet.notify.sending import prepare


@pytest.fixture
def web():
    with contextlib.closing(Receiver()) as receiver:
        yield receiver


def test_a_lone_agent_tells_through_apprise_once_and_keeps_the_secret(web, agent):
    (urls := agent.folder / "urls").write_text(f"\ufeff# the night shift\r\n {web.apprise_url} \r\n")
    agent.tables["notify"] = {"urls_file": urls, **QUICK}
    agent.env |= DIRECT
    probe, web.status = agent.switch(), 500
    probe.fail("the fan has stopped")
    agent.start(prefix=("sh", "-c", 'exec "$@" --debug', "sh"))
    until(lambda: "cannot notify json-1" in agent.log, "a failure")
    web.status = 200
    assert web.nth(1)["type"] == "failure" and "on gpu017: the fan has stopped" in web.nth(1)["message"]
    until(lambda: '"done":1' in (agent.state_dir / "notices.json").read_text(), "it to be settled")
    agent.stop()
    agent.start()
    probe.mend()
    agent.client.run()
    assert web.nth(2)["type"] == "success" and web.nth(2)["title"].startswith("nodevet: cleared: probe")
    events = agent.events()
    agent.stop()  # or a draft may be renamed as we read it
    kept = [path.read_bytes() for path in agent.state_dir.glob("*.*")]
    assert SECRET not in f"{agent.log} {events} {kept}"


def test_it_is_imported_only_by_a_reload_that_asks_for_it_and_outlasts_a_target_that_hangs(web, agent):
    agent.env |= DIRECT | {"PYTHONPROFILEIMPORTTIME": "1"}
    agent.start()
    assert "nodevet.agent.core" in agent.log and "nodevet.notify" not in agent.log
    agent.tables["notify"], web.status = (
        {"webhook": web.url.replace("//", "//me:p%40ss@"), "timeout": "3s", **QUICK},
        None,
    )
    assert agent.reload().code == "reloaded"
    agent.client.report("it rattles")
    until(lambda: "no answer within 3s" in agent.log, "the timeout")
    web.status = 422
    until(lambda: "dropped a notification for webhook-1" in agent.log, "the refusal")
    web.status = 200
    agent.client.clear(all=True)
    assert web.told(1)[0][0] == "ended" and web.nth(1)["source"] == "gpu017"
    assert web.authorization == "Basic bWU6cEBzcw==" and "apprise" not in agent.log


def test_with_a_hub_it_leaves_the_telling_to_that(agent):
    agent.tables |= {"fleet": {"endpoint": agent.folder / "hub.sock"}, "notify": {"urls_file": "only-the-hub-has-it"}}
    assert "[notify] is passed over" in agent.start().log


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({}, "name a target"),
        ({"urls": SECRET}, "notify.urls: entry 1 is not a URL"),
        ({"webhook": f"slack://{SECRET}"}, "notify.webhook, entry 1: a webhook's URL is http"),
        ({"webhook": f"http://me:{SECRET}/"}, "a webhook's URL is http"),
        ({"webhook_file": f"https://localhost/{SECRET}"}, "takes a file's path"),
        ({"urls_file": "absent"}, "No such file"),
        ({"urls_file": "nodevet.toml"}, "nodevet.toml, line 1: not a URL"),
        ({"webhook": ["http://localhost/"] * 17}, "limit of 16"),
    ],
)
def test_mistakes_are_named_and_not_quoted(tmp_path, table, said):
    (file := tmp_path / "nodevet.toml").write_text(toml({"notify": table}))
    with pytest.raises(BadInput, match=said) as caught:
        prepare(wiring.load(file).notify)
    assert SECRET not in str(caught.value)
