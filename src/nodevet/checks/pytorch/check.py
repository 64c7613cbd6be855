"""The kind `pytorch`. The idle agent loads this module, so the rest is imported only when a test runs."""

from typing import ClassVar

from nodevet.checks.base import Findings
from nodevet.checks.pytorch.options import PyTorchOptions
from nodevet.host import Host, Hung, Unreadable


class PyTorchTest(PyTorchOptions, tag="pytorch"):
    """Tests and measures each GPU through the site's PyTorch. See [its page](pytorch-test.md).

    Codes: `wrong-answer`, `device-error`, `hung`, `outlier`.
    """

    loads_gpus: ClassVar[bool] = True
    only_given_gpus: ClassVar[bool] = True

    async def planned_seconds(self, host: Host) -> float:
        from nodevet.checks.pytorch.session import PyTorchSession

        try:
            return (await PyTorchSession.prepare(self, host)).planned_seconds()
        except (Hung, Unreadable):
            return 0  # `run` says why

    async def run(self, host: Host) -> Findings:
        from nodevet.checks.pytorch.session import PyTorchSession

        return await (await PyTorchSession.prepare(self, host)).run()

    async def preflight(self, host: Host) -> str:
        from nodevet.checks.pytorch.interpreter import find_interpreter

        try:
            if self.python or self.user:
                await find_interpreter(self, host)
        except Unreadable as error:
            return str(error)
        return ""
