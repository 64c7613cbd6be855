"""A node's agent and its configuration files, which hooks and guards may read at any moment."""

import signal

from agents import toml
from peers.slurm import Node

from campaign.waiting import wait


def replace_file(path, text, mode=0o644):
    """In one step."""
    (draft := path.with_name(f".{path.name}.new")).write_text(text)
    draft.chmod(mode)
    draft.replace(path)
    return path


def program(path, text):
    return replace_file(path, text, 0o755)


class CampaignNode(Node):
    """Its `checks` go by their first names. Those in `renamed` have another in the file."""

    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.renamed = set()
        self.starts = 0
        self._pushed = self.folder / "conf.d/pushed.toml"
        self._pushed.parent.mkdir()

    def name_of(self, check):
        return f"{check}-renamed" if check in self.renamed else check

    def write(self):
        checks = {f"checks.{self.name_of(name)}": options for name, options in self.checks.items()}
        return replace_file(self.config, toml({"agent": self.options, **self.tables, **checks}))

    def start(self, *, settled=True):
        self.starts += 1
        return super().start(settled=settled)

    def push(self, text):
        """A file in conf.d, or with no text, none."""
        if text:
            replace_file(self._pushed, text)
        else:
            self._pushed.unlink()

    def reload(self, outcome="reloaded"):
        """Returns once the agent's log has that outcome."""
        log = self.folder / "agent.log"
        with log.open() as lines:
            lines.seek(log.stat().st_size)
            self.write()
            self.process.send_signal(signal.SIGHUP)
            wait(lambda: any(f"action {outcome}:" in line for line in lines), f"the event {outcome}")
        self.client.run(["noise"])  # its answer comes after the new verdict is published
