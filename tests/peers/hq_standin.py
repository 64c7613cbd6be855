"""The few `hq` commands that the tests need, over the real server and worker of the `hyperqueue` wheel.

The wheel has no command line. This runs with the wheel's own Python, and only in a sandbox: its server has no keys.
Stops, counts and dumps use the internal protocol of release 0.27.0.
"""

import argparse
import json
import os
import queue
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from pathlib import Path


def active(folder):
    return current if (current := folder / "hq-current").is_dir() else folder


def access(folder):
    return json.loads((active(folder) / "access.json").read_text())


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def request(folder, body):
    with socket.create_connection(("127.0.0.1", access(folder)["client"]["port"])) as connection:
        replies = connection.makefile("rb")
        for frame in (bytes(4) + text("hq-client") + bytes(4), bytes(4), body):
            connection.sendall(struct.pack("<I", len(frame)) + frame)
            reply = replies.read(*struct.unpack("<I", replies.read(4)))
    return reply


def dump(folder):
    with tempfile.TemporaryDirectory() as scratch:
        request(folder, struct.pack("<I", 14) + text(f"{scratch}/dump"))
        return json.loads(Path(scratch, "dump").read_text())["tako"]


def relay(port, delay, held):
    """A port that leads to this one. What the server sends by it comes late, and not while the file `held` exists."""
    listener = socket.create_server(("127.0.0.1", 0))

    def background(work, *args):
        threading.Thread(target=work, args=args, daemon=True).start()

    def receive(source, chunks, delay):
        while True:
            try:
                chunk = source.recv(65536)
            except OSError:
                chunk = b""
            chunks.put((time.monotonic() + delay, chunk))
            if not chunk:
                return

    def send(sink, chunks, lag):
        for due, chunk in iter(chunks.get, None):
            time.sleep(max(0, due - time.monotonic()))
            while lag and held.exists():
                time.sleep(0.02)
            try:
                sink.sendall(chunk) if chunk else sink.shutdown(socket.SHUT_WR)
            except OSError:
                return

    def serve():
        while True:
            worker, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, sink, lag in ((worker, server, 0), (server, worker, delay)):
                chunks = queue.SimpleQueue()
                background(receive, source, chunks, lag)
                background(send, sink, chunks, lag)

    background(serve)
    return listener.getsockname()[1]


def server_start(args):
    from hyperqueue.cluster import LocalCluster

    with LocalCluster(server_dir=str(args.server_dir)):
        if args.delay:
            record = access(args.server_dir)
            record["worker"]["port"] = relay(record["worker"]["port"], args.delay, args.server_dir / "held")
            file = args.server_dir / "hq-current/access.json"
            file.chmod(0o600)
            file.write_text(json.dumps(record))
        print("ready", flush=True)
        signal.pause()


def worker_start(args):
    """The wheel gives no id, so the test starts one worker at a time, and the new one is ours."""
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    def ids():
        return {worker["id"] for worker in dump(args.server_dir.with_name("server"))["workers"]}  # has all access

    def threads():
        return set(os.listdir("/proc/self/task"))

    assert args.output_mode == "json"
    own = Path(tempfile.mkdtemp(dir=args.server_dir.parent))
    cluster = LocalCluster(server_dir=str(own))
    (own / "hq-current").unlink()
    (own / "hq-current").symlink_to(active(args.server_dir).resolve())
    others, before = ids(), threads()
    cluster.start_worker(WorkerConfig(cores=args.cpus))
    thread = min(threads() - before, key=int)
    while not (new := ids() - others):
        time.sleep(0.01)
    print(json.dumps([{"allocation": None, "id": min(new)}], indent=2), flush=True)
    while thread in threads():
        time.sleep(0.02)
    os._exit(0)


def worker_info(args):
    ids = [worker["id"] for worker in dump(args.server_dir)["workers"]]
    print(json.dumps([{"id": each} for each in ids if each == int(args.words[0])]))


def worker_stop(args):
    request(args.server_dir, struct.pack("<IIQIII", 7, 2, 1, int(args.words[0]), 1, 1))


def job_submit(args):
    from hyperqueue import Client, Job

    job = Job(max_fails=args.max_fails)
    first, last = map(int, args.array.split("-"))
    for _ in range(first, last + 1):
        job.program(args.words, crash_limit=args.crash_limit)
    Client(args.server_dir).submit(job)


def job_list(args):
    reply = request(args.server_dir, struct.pack("<III", 4, 1, 1) + bytes(2))
    counts = struct.unpack_from("<6I", reply, 24 + struct.unpack_from("<Q", reply, 16)[0])
    stats = dict(zip(("running", "finished", "failed", "canceled", "aborted"), counts[1:], strict=True))
    crashes = sum(task["crash_counter"] for task in dump(args.server_dir)["tasks"])
    print(json.dumps([{"task_count": counts[0], "task_stats": stats, "crashes": crashes}]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs="+")
    parser.add_argument("--server-dir", type=Path, required=True)
    for name in ("--output-mode", "--array", "--idle-timeout", "--manager"):
        parser.add_argument(name)
    for name in ("--cpus", "--max-fails", "--crash-limit"):
        parser.add_argument(name, type=int)
    parser.add_argument("--delay", type=float, help="not one of hq's own")
    parser.add_argument("--all", action="store_true")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_intermixed_args(sys.argv[1:split])
    noun, verb, *args.words = args.words + sys.argv[split + 1 :]
    globals()[f"{noun}_{verb}"](args)
