"""An agent that reads an Xid from a made-up kernel log."""

XID = "NVRM: Xid (PCI:0000:3b:00): 119, Timeout after 6s of waiting for RPC response from GPU3 GSP!"


def a_gpu_logs_xid_119(node):
    node.machine.write("/var/log/kern.log", "")
    node.agent.check("kernel", "kernel_log", path="/var/log/kern.log")
    node.agent.start().becomes("healthy")
    with node.machine.path("/var/log/kern.log").open("a") as log:
        log.write(f"[86400.000000] {XID}\n")
    node.agent.becomes("unhealthy")
