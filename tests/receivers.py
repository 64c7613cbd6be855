"""A web server on loopback that takes notifications, as a webhook or as apprise's `json://`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agents import until

SECRET = "s3cr3t-in-the-url"
QUICK = {"group_for": "0.3s", "retry_after": "0.1s"}
DIRECT = {"no_proxy": "*", "NO_PROXY": "*"}


class Receiver:
    """It answers with `status`, or never if that is None."""

    def __init__(self):
        self.status, self.tries, self.got, self.authorization = 200, [], [], None
        self._closed, receiver = threading.Event(), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = json.loads(self.rfile.read(int(self.headers["content-length"]))), receiver.status
                receiver.authorization = self.headers["authorization"]
                receiver.tries.append(body)
                if not status:
                    receiver._closed.wait()
                    return
                if status == 200:
                    receiver.got.append(body)
                self.send_response(status, self.path)  # a careless server repeats the secret
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/{SECRET}"
        self.apprise_url = self.url.replace("http", "json")
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def nth(self, number):
        """Waits for that notification, counted from 1."""
        return until(lambda: self.got[number - 1 :], f"notification {number}")[0]

    def told(self, number):
        return [(each["status"], each["kind"], each["cause"], each["hosts"]) for each in self.nth(number)["changes"]]

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
