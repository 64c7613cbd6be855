"""The steps of docs/fleet/lemons.md."""

from datetime import timedelta

from manual.fleet import connect, start_hub


def two_nodes_keep_failing(node):
    start_hub(node)
    nodes = connect(node, "gpu[001-020]")
    for days, xid in zip(range(15, 0, -3), (79, 119, 48, 79, 79), strict=True):
        time = nodes["gpu017"].now() - timedelta(days=days)
        opened = {"type": "opened", "severity": "critical", "check": "kernel", "code": f"xid-{xid}", "time": time}
        nodes["gpu017"].record(opened, {"type": "action", "code": "repair", "time": time + timedelta(minutes=5)})
    now = nodes["gpu017"].now()
    for name, made_up in nodes.items():
        statuses = (1, 1, 1, 0) if name == "gpu004" else (0, 0, 0, 0)
        made_up.record(
            *(
                {"type": "job", "user": f"uid {uid}", "status": status, "time": now - timedelta(days=days)}
                for days in (3, 2, 1)
                for uid in (1001, 1002)
                for status in statuses
            )
        )
