"""The error of a call to the API server or the kubelet."""

from nodevet.model import one_line


class KubernetesError(Exception):
    """A call failed or was refused. `status` is the API server's HTTP status, if it gave one."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(one_line(message))
        self.status = status
        self.retry_after = retry_after
