"""A text log that an agent follows."""

from datetime import UTC, datetime, timedelta

NFS_LOST = "nfs: server homes not responding, still trying"
XID_48 = "NVRM: Xid (PCI:0000:3b:00): 48, An uncorrectable double bit error (DBE) has been detected"
XID_79 = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
XID_95 = "NVRM: Xid (PCI:0000:5e:00): 95, pid=1, name=a, Uncontained: FBHUB. RST: Yes, D-RST: No"


class KernelLog:
    def __init__(self, agent, machine, **options):
        machine.write("/var/log/kern.log", "")
        self.path = machine.path("/var/log/kern.log")
        agent.options["root"] = machine.root
        agent.check("kernel", "kernel_log", path="/var/log/kern.log", **options)

    def write(self, *messages, ago=0, tag="kernel", to=None):
        stamp = (datetime.now(UTC) - timedelta(seconds=ago)).isoformat()
        with (to or self.path).open("a") as file:
            file.writelines(f"{stamp} gpu017 {tag}: {message}\n" for message in messages)
