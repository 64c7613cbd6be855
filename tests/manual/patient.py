"""An agent and a hub with long deadlines. No page is about one, and a busy machine would miss the usual ones."""

import agents
import hubs

PATIENCE = 100  # seconds, for a check, an answer, a write to the store, and each wait of a step
agents.until.__defaults__ = "", PATIENCE  # also for the waits within `agents` and `hubs`


class Agent(agents.Agent):
    def check(self, name, kind, **options):
        super().check(name, kind, **{"timeout": f"{PATIENCE}s"} | options)

    def start(self, **options):
        self.client.timeout = PATIENCE
        code = f"{agents.LONG_CAP_QUESTION}; from nodevet.agent import ledger; ledger.STALL = {PATIENCE}"
        return super().start(prefix=agents.patched(code), **options)

    def close(self):
        """Leaves the process to end with the page's namespaces, since a stop has a deadline too."""
        self.process = None
        super().close()


class Hub(hubs.Hub):
    def start(self, **options):
        code = f"from nodevet.hub.storage import store; store.STALL = {PATIENCE}"
        return super().start(prefix=agents.patched(code), **options)

    def close(self):
        self.process = None
        super().close()
