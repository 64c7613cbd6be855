"""Options that several commands share."""

import functools
import glob
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodevet.api import gate
from nodevet.api.endpoint import Endpoint, Tls, client_tls, discover
from nodevet.config import Duration
from nodevet.config.times import parse_time
from nodevet.errors import BadInput

if TYPE_CHECKING:
    from nodevet.api.client import Client

Command = Callable[..., Any]


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in recent releases
    """An option's type whose text one of our own functions parses."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except BadInput as error:
            self.fail(str(error), param, ctx)


def config_here(file: str | Path | None) -> Path | None:
    """What `--config` names on this node."""
    return None if file is None else Path(gate.for_this_node(str(file)))


def any_node_config(file: str | None) -> Path | None:
    """Where each node has its own file, this machine's, or else any node's, stands for all. None if there is none."""
    own = config_here(file)
    if not (file and own and "%n" in file) or own.exists():
        return own
    return next(map(Path, sorted(glob.glob(glob.escape(file).replace("%n", "*")))), None)


def endpoint_here(text: str | None) -> Endpoint | None:
    """What `--endpoint` names on this node."""
    return None if text is None else Endpoint.parse(gate.for_this_node(text))


FILE = click.Path(path_type=Path, readable=False)
DURATION = Parsed("duration", Duration.parse)
PAST = Parsed("time", lambda text: parse_time(text, datetime.now(UTC)))
FUTURE = Parsed("time", lambda text: parse_time(text, datetime.now(UTC), ahead=True))

_CONFIG = "Default: /etc/nodevet/nodevet.toml, if it exists. %n is the node's name."
_ENDPOINT = "A socket's path, unix://PATH, IP:PORT or NAME:PORT. %n is the node's name."

config = click.option(
    "--config", type=FILE, metavar="FILE", callback=lambda _, __, file: config_here(file), help=_CONFIG
)
endpoint = click.option("--endpoint", type=Parsed("endpoint", endpoint_here), help=_ENDPOINT)
# These two pass the text as it was given, for a command that also uses it for other nodes.
raw_config = click.option("--config", type=click.Path(readable=False), metavar="FILE", help=_CONFIG)
raw_endpoint = click.option(
    "--endpoint", type=Parsed("endpoint", lambda text: endpoint_here(text) and text), help=_ENDPOINT
)
reason = click.option("--reason", default="", help="For the history.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
root = click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True),
    help="Where the host's /proc, /sys and /dev are.",
)
groups = click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="G",
    callback=lambda _, __, values: [name.strip() for value in values for name in value.split(",") if name.strip()],
    help="Run only this group; may be repeated.",
)


def _split_test_names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(name.strip() for value in values for name in value.split(",") if name.strip())
    if values and not names:
        raise click.UsageError("--check needs the name of a test")
    return names


test_names = click.option(
    "--check",
    "names",
    multiple=True,
    metavar="NAME",
    callback=_split_test_names,
    help="Run only this test; may be repeated.",
)
token_file = click.option(
    "--token-file",
    type=FILE,
    metavar="FILE",
    envvar="NODEVET_TOKEN_FILE",
    help="For a hub on TCP: your token. Default: $NODEVET_TOKEN_FILE, or fleet.token_file.",
)
_CONNECTION = (
    click.option("--timeout", type=DURATION, help="How long to wait for the agent. Default: 10s; 5m for fresh runs."),
    click.option("--tls-ca", type=FILE, metavar="FILE", help="For TCP: the CA that signed the agent's certificate."),
    click.option("--tls-cert", type=FILE, metavar="FILE", help="For TCP: this client's certificate."),
    click.option("--tls-key", type=FILE, metavar="FILE", help="For TCP: its key. Default for all three: [tls]."),
)


def connection(command: Command) -> Command:
    """Adds the options that `open_client` takes besides `--config` and `--endpoint`."""
    for option in reversed(_CONNECTION):
        command = option(command)
    return command


def given_tls(ca: Path | None, cert: Path | None, key: Path | None) -> Tls | None:
    if ca and cert and key:
        return Tls(ca, cert, key)
    if ca or cert or key:
        raise BadInput("--tls-ca, --tls-cert and --tls-key go together")
    return None


def open_client(
    config: Path | None,
    endpoint: Endpoint | None,
    timeout: float | None,
    tls_ca: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> "Client":
    from nodevet.api.client import Client

    tls = given_tls(tls_ca, tls_cert, tls_key)
    where = endpoint or discover(config)
    if where.host and not tls:
        tls = client_tls(config)
    return Client(str(where) if where.host else f"unix://{where}", tls=tls, timeout=timeout or gate.QUICK_TIMEOUT)


def with_client(command: Command) -> Command:
    """Adds the options that find an agent, and passes the command a `Client`."""

    @config
    @endpoint
    @connection
    @functools.wraps(command)
    def connected(**given: Any) -> Any:
        names = "config", "endpoint", "timeout", "tls_ca", "tls_cert", "tls_key"
        with open_client(*(given.pop(name) for name in names)) as client:
            return command(client, **given)

    return connected


def _one_word(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str:
    """An empty variable in a script must not widen a silence, nor a second value replace the first."""
    if len(values) > 1 or not all(value.strip() for value in values):
        raise click.BadParameter("give one value that isn't empty")
    return "".join(values)


def only_faults(command: Command) -> Command:
    """Passes the command `code` and `subject`, which narrow a silence."""
    option = functools.partial(click.option, multiple=True, callback=_one_word)
    command = option("--subject", help="Only the faults of this subject, such as gpu:3 or mount:/scratch.")(command)
    return option("--code", help="Only the faults with this code, such as xid-119.")(command)


def period(command: Command) -> Command:
    """Passes the command `until`: when something is to end, or None for now."""

    @click.option("--for", "span", type=DURATION, help="Such as 30m or 2d.")
    @click.option("--until", type=FUTURE, help="Such as '2026-03-02 11:00'.")
    @click.option("--end", is_flag=True, help="End it now.")
    @functools.wraps(command)
    def timed(span: float | None, until: datetime | None, end: bool, **others: Any) -> Any:
        if [span is not None, until is not None, end].count(True) != 1:
            raise click.UsageError("give one of --for, --until and --end")
        if until and until <= datetime.now(UTC):
            raise BadInput(f"{until.astimezone():%Y-%m-%d %H:%M:%S} has passed; to end it now, use --end")
        return command(until=datetime.now(UTC) + timedelta(seconds=span) if span else until, **others)

    return timed


def past(command: Command) -> Command:
    """Passes the command `since` and `until`, for a history."""
    since = click.option("--since", type=PAST, help="Such as 2h, '2026-03-02 11:00', RFC 3339 or epoch seconds.")
    return since(click.option("--until", type=PAST, help="Likewise. Default: now.")(command))
