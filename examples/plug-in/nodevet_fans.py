from nodevet.checks import Check, Findings, failed, passed, skipped, unknown
from nodevet.host import Host


class Fans(Check, tag="fans"):
    """Each fan turns fast enough.

    Codes: `fan-slow`.
    """

    min_rpm: int = 1000
    """The lowest speed that will do."""

    async def run(self, host: Host) -> Findings:
        findings = []
        for chip in await host.folders("/sys/class/hwmon/*", "fan*_input"):
            for file in chip.files:
                name = f"{chip.path.name}/{file.removesuffix('_input')}"
                subject, rpm = f"fan:{name}", chip.number(file)
                if rpm is None:
                    findings.append(unknown(subject, f"{name} gives no speed"))
                elif rpm < self.min_rpm:
                    findings.append(failed(subject, "fan-slow", f"{name} turns at {rpm} rpm, needs {self.min_rpm}"))
                else:
                    findings.append(passed(subject))
        return findings or skipped("this node has no fan sensors")
