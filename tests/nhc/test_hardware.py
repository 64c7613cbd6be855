"""The messages are those of NHC 1.4.3."""

import pytest
from checks.parts import block, ib_port, script
from nhc.results import said

DMI = """# dmidecode 3.3

Handle 0x0000, DMI type 0, 26 bytes
BIOS Information
\tCharacteristics:
\t\tPCI is supported
\tVersion: 2.1

Handle 0x001A, DMI type 17, 84 bytes
Memory Device
\tSize: 64 GB
"""


@pytest.fixture(autouse=True)
def hardware(machine):
    cpu = "processor\t: {}\nphysical id\t: {}\nsiblings\t: 128\ncpu cores\t: 64\n\n"
    machine.write("/proc/cpuinfo", "".join(cpu.format(n, n % 2) for n in range(256)))
    sizes = {"MemTotal": 1000, "MemFree": 100, "Buffers": 20, "SwapCached": 9, "Cached": 3, "SwapTotal": 50}
    machine.write("/proc/meminfo", "".join(f"{name}: {kb} kB\n" for name, kb in {**sizes, "SwapFree": 40}.items()))
    machine.write("/proc/net/dev", "Inter-| Receive\n face |bytes\n    lo: 1 2\n  ib0:12345678 2\n")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cpuinfo 2 128 256", ""),
        ("cpuinfo '' 64", "Actual CPU core count (128) does not match expected (64)."),
        ("physmem 1050 950 5%", ""),
        ("physmem 1051 2m 5%", "Actual RAM size (1000 kB) less than minimum allowed (1051 kB)."),
        ("mem 1 1m 25", "Actual system memory (1050 kB) greater than maximum allowed (1024 kB)."),
        ("swap 50 50", ""),
        ("physmem_free 124", "Not enough RAM free (123 kB < 124 kB)."),
        ("mem_free 163", ""),
        (
            "swap_free 1MiB",
            "Not enough swap free (40 kB < 1024 kB).  NHC ignores 1MiB; to enforce it, leave out the i. (warning)",
        ),
        ("mem_free 99%", "'99%' is not a size such as 512MB, so it is not checked. (warning)"),
        ("eth 'ib*'", ""),
        ("eth ib", "Ethernet device ib not detected."),
    ],
)
def test_processors_memory_and_interfaces(nhc, line, expected):
    assert said(nhc(f"check_hw_{line}")) == expected


def test_with_no_physical_id_each_processor_is_a_socket(nhc, machine):
    machine.write("/proc/cpuinfo", "processor\t: 0\n\nprocessor\t: 1\n")
    assert said(nhc("check_hw_cpuinfo 2 2 2")) == ""


def test_what_cannot_be_read_is_no_value(nhc, machine):
    machine.write("/proc/meminfo", "")
    result = nhc("check_hw_physmem 1 1t")
    assert result.unknowns and not result.failures


def test_the_shell_sees_the_hardware(nhc):
    names = "$HW_SOCKETS $HW_CORES $HW_THREADS $HW_RAM_TOTAL $HW_RAM_FREE $HW_SWAP_TOTAL $HW_SWAP_FREE"
    assert nhc(f'die 1 "{names}"').failures[0].message == "2 128 256 1000 123 50 40"


def test_infiniband(nhc, machine):
    ib_port(machine, "mlx5_0", symbol_error=0)
    ib_port(machine, "mlx5_1", state="1: DOWN")
    block(machine, "/sys/class/infiniband/mlx5_0/ports/1/counters/symbol_error")  # no counter is read
    assert said(nhc("check_hw_ib 400")).startswith("Version mismatch")
    machine.write("/sys/class/infiniband_mad/abi_version", "5\n")
    assert said(nhc("check_hw_ib 400")) == said(nhc("check_hw_ib 400 mlx5_0:1")) == ""
    assert said(nhc("check_hw_ib 200")) == "No IB port is ACTIVE (LinkUp 200 Gb/sec)."
    down = nhc("check_hw_ib 400 mlx5_1:1")
    assert said(down) == "No IB port mlx5_1:1 is ACTIVE (LinkUp 400 Gb/sec)."
    assert down.failures[0].subject == "ib:mlx5_1/1"


def test_mcelog(nhc, tmp_path):
    text = r"corrected memory errors:\n\t50 total\n\t$1 in 24h\nuncorrected memory errors:\n\t3 total\n\t$2 in 24h\n"
    program = str(tmp_path / "mcelog")
    assert said(nhc("check_hw_mcelog", MCELOG=program)) == ""
    script(tmp_path / "mcelog", f'printf "{text}"')
    assert said(nhc("check_hw_mcelog", MCELOG=program, MCELOG_ARGS="9 0")) == ""
    found = said(nhc("check_hw_mcelog", MCELOG=program, MCELOG_ARGS="9 1"))
    assert found == "MCEs detected - 1 UNcorrected memory errors detected (limit of 0/day)."


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("data_match -t 0 BIOS Information: Characteristics: PCI is supported", ""),
        ("data_match 'BIOS Information: Version: 2.1'", ""),
        ("data_match -t 'BIOS Information' '*64 GB'", "No match found for *64 GB"),
        ("data_match -h 0x001a ! '*64 GB'", "Match found for *64 GB:  Memory Device: Size: 64 GB"),
        ("data_match -t 99 -n x", "No valid DMI handles found"),
        ("raw_data_match '?Size: 64 GB'", ""),
    ],
)
def test_dmi(nhc, tmp_path, line, expected):
    script(tmp_path / "bin/dmidecode", f"printf '%100000s\\n'; printf '{DMI}'")
    assert said(nhc(f"check_dmi_{line}", PATH=str(tmp_path / "bin"))) == expected


def test_no_dmidecode_is_not_a_broken_node(nhc, tmp_path):
    result = nhc("check_dmi_data_match x", PATH=str(tmp_path))
    assert result.unknowns and not result.failures
