"""Which part of a built-in check's message any user of the node may read."""

from typing import Self

# Their messages hold only what the node has, limits, and the names of paths, devices and hosts.
_PUBLIC_CHECKS = (
    "check_hw_",
    "check_fs_",
    "check_file_test",
    "check_file_stat",
    "check_ps_loadavg",
    "check_ps_kswapd",
    "check_net_ping",
)


class Message(str):
    """NHC's full text. `public` says the same with no command, match string, variable or user's process in it."""

    public: str

    def __new__(cls, text: str, public: str | None = None) -> Self:
        message = super().__new__(cls, text)
        message.public = text if public is None else public
        return message

    def __add__(self, more: str) -> "Message":
        # What is added stays private.
        return Message(f"{self}{more}", self.public)


def from_builtin(name: str, detail: str, otherwise: str, label: str = "") -> Message:
    """A built-in's message. A plain `detail` is private unless the check is a public one; others see `otherwise`."""
    public = detail.public if isinstance(detail, Message) else detail if name.startswith(_PUBLIC_CHECKS) else otherwise
    return Message(f"{label or name}:  {detail}", f"{label or name}:  {public}")
