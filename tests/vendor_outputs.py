"""Writes what `dcgmi`, nccl-tests and `nvbandwidth` print. These are stand-ins, modelled on the programs' sources."""

import json

BUSES = ("18", "2a", "3a", "5d", "9a", "ab", "ba", "db")  # those of the stand-in for NVML
PRODUCT = "NVIDIA H100 80GB HBM3"
DEPLOYMENT = ("Denylist", "NVML Library", "Permissions and OS Blocks", "Persistence Mode", "Page Retirement/Row Remap")


def styled(document):
    return json.dumps(document, indent="\t", sort_keys=True, separators=(",", " : ")) + "\n"


def error(number, text, severity=4, category=0):
    return {"warning": text, "error_id": number, "error_severity": severity, "error_category": category}


def dcgm(version="4.6.0", *, gpus=8, serials=None, summary=(), others=(), **tests):
    """A report as a dictionary. Each test maps some GPUs' ids to a status, an error, or a whole result."""
    release = tuple(map(int, version.split(".")))
    software = tests.pop("software", {})
    results = {name: [_dcgm_result(own.get(gpu, "Pass")) for gpu in range(gpus)] for name, own in tests.items()}
    if release < (4,):
        return _dcgm3(version, release, software, results, serials)
    results = {"software": [_dcgm_result(software.get(gpu, "Pass")) for gpu in range(gpus)], **results}
    categories = []
    for name, own in results.items():
        listed = [{"entity_group": "GPU", "entity_group_id": 1, "entity_id": n, **each} for n, each in enumerate(own)]
        is_last = name == list(results)[-1]
        listed += others if is_last else ()
        errors = [warning for each in listed for warning in each.get("warnings", ()) if release >= (4, 5)]
        errors += summary if is_last else ()
        statuses = {each["status"] for each in listed} | ({"Fail"} if summary and is_last else set())
        total = {"status": next(each for each in ("Fail", "Pass", "Skip", *statuses) if each in statuses)}
        test = {"name": name, "results": listed, "test_summary": total | ({"warnings": errors} if errors else {})}
        categories.append({"category": "Deployment" if name == "software" else "Hardware", "tests": [test]})
    entities = [{"entity_id": n, **({"serial_num": serials[n]} if serials else {})} for n in range(gpus)]
    groups = [{"entity_group": "GPU", "entity_group_id": 1, "entities": entities}]
    return {
        "DCGM Diagnostic": {"test_categories": categories},
        "entity_groups": groups,
        "metadata": {"version": version},
    }


def _dcgm_result(given):
    if isinstance(given, str):
        return {"status": given}
    return {"status": "Fail", "warnings": [given]} if given and "warning" in given else given


def _dcgm3(version, release, software, results, serials):
    deployment = [{"name": name, "results": [{"status": "Pass"}]} for name in DEPLOYMENT]
    if software:
        errors = [{**each, "warnings": each["warning"]} for each in software.values()]
        result = {"gpu_id": list(software)[-1], "warnings": [{**each, "warning": ""} for each in errors]}
        deployment[-1]["results"] = [
            {"status": "Fail", **(result if release > (3, 3, 1) else {"warnings": errors[0]["warnings"]})}
        ]
    hardware = []
    for name, own in results.items():
        listed = [each and {"gpu_id" if release >= (3, 3) else "gpu_ids": str(n), **each} for n, each in enumerate(own)]
        for each in filter(None, listed):
            if "info" in each:
                each["info"] = ", ".join(each["info"])
            if "warnings" in each and release < (3, 3):
                each["warnings"] = each["warnings"][0]["warning"]
        hardware.append({"name": name, "results": listed})
    categories = [{"category": "Deployment", "tests": deployment}]
    categories += [{"category": "Hardware", "tests": hardware}] if hardware else []
    head = {"GPU Device Serials": dict(enumerate(serials))} if serials else {}
    return {"DCGM GPU Diagnostic": {"test_categories": categories}, "version": version, **head}


def dcgm_refusal(text):
    return {"DCGM Diagnostic": {"version": "4.6.0", "runtime_error": text}}


def dcgm_listing(buses=BUSES):
    rule = f"+{'-' * 8}+{'-' * 70}+\n"
    rows = [
        f"| {n:<6} | Name: {PRODUCT:<62} |\n|        | PCI Bus ID: {f'00000000:{bus.upper()}:00.0':<56} |\n"
        f"|        | Device UUID: GPU-{bus:<51} |\n"
        for n, bus in enumerate(buses)
    ]
    switches = "1 NvSwitch found.\n+-----------+\n| Switch ID |\n+-----------+\n| 0         |\n+-----------+\n"
    return f"{len(buses)} GPUs found.\n{rule}| GPU ID | Device Information\n{rule}{rule.join(rows)}{rule}{switches}"


def nccl(top=452.0, *, ranks=8, sizes=(1 << 29,), wrong="0", layout="2.19", log="", ending=None, floor=""):
    """A run. `log` is printed within each row, and `ending` in place of the footer."""
    old, more = layout == "2.11", "  i_min i_max i_p99 i_cv%" if layout == "per-iteration" else ""
    lines = [
        f"# nThread 1 nGpus {ranks} minBytes 8 maxBytes {sizes[-1] if sizes else 8} step: 2(factor)",
        "# Using devices",
    ]
    for n, bus in enumerate(BUSES[:ranks]):
        group, address = ("", f"0x{bus}") if old else ("Group  0 ", f"0000:{bus}:00")
        lines.append(f"#  Rank {n:2} {group}Pid   4711 on     gpu017 device {n:2} [{address}] {PRODUCT}")
    half = f"     time   algbw   busbw {'error' if old else '#wrong'}{more}"
    lines += ["#", f"#       size         count      type   redop{'' if old else '    root'}{half}{half}", "#  (B)"]
    rates = [top * (size / sizes[-1]) ** 0.8 * (ranks > 1) for size in sizes]
    for size, rate in zip(sizes, rates, strict=True):
        cells = f"  {2075:7} {rate / 1.75:7.2f} {rate:7.2f} {wrong:>6}{'   2070.1  2080.2  2079.9  1.20' * bool(more)}"
        lines.append(f"{size:12} {size // 4:13}     float     sum{'' if old else '      -1'}{log}{cells}{log}{cells}")
    bad = int(not old and wrong not in ("0", "N/A"))
    footer = f"# Out of bounds values : {2 * bad} {'FAILED' if bad else 'OK'}\n"
    footer += f"# Avg bus bandwidth    : {sum(rates) / max(len(rates), 1):g} {floor}\n#\n"
    return "\n".join([*lines, footer if ending is None else ending])


def nccl_failure(kind, text):
    return f"gpu017: Test {kind} failure common.cu:1025 '{text}'\n .. gpu017 pid 4711: Test failure common.cu:891\n"


def peers(speed, count=8):
    """A matrix of the links, from a function of a link's two ends."""
    return [[None if a == b else speed(a, b) for b in range(count)] for a in range(count)]


def nvbandwidth(*, buses=BUSES, addresses=True, error="", more=(), **matrices):
    """A report. `more` are entries with no result, as pairs of a name and a status."""
    tests = [
        {
            "name": name,
            "status": "Passed",
            "bandwidth_description": "(ns)" if "latency" in name else "memcpy CE bandwidth (GB/s)",
            "bandwidth_matrix": [["N/A" if cell is None else str(cell) for cell in row] for row in matrix],
        }
        for name, matrix in matrices.items()
    ]
    devices = [f"{n}: {PRODUCT}{f' (00000000:{bus}:00): (gpu017)' * addresses}" for n, bus in enumerate(buses)]
    tests += [{"name": name, "status": status} for name, status in more]
    body = {"GPU Device list": devices, "version": "v0.8", "warning": "NOTE: a small buffer", "testcases": tests}
    return styled({"nvbandwidth": body | ({"error": error} if error else {})})
