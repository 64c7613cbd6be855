"""One node's line to the hub, which can be cut."""

import contextlib
import select
import socket
import threading


class Relay:
    """While `cut`, it swallows what either side sends, and tells neither. A connection that lost bytes then drops."""

    def __init__(self, path, hub):
        self.cut, self._hub = False, str(hub)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, near):
        with near, socket.socket(socket.AF_UNIX) as far, contextlib.suppress(OSError):
            far.connect(self._hub)
            lost = False
            while self.cut or not lost:
                for end in select.select([near, far], [], [], 0.2)[0]:
                    if not (data := end.recv(65536)):
                        return
                    if not (lost := lost or self.cut):
                        (far if end is near else near).sendall(data)
