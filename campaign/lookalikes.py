"""Things that look like faults, and must take no node out. The checks run after each, so none goes unseen."""

from campaign.rig import GPUS


def application_xid(rig, dice, serial):
    rig.xid(dice.randrange(GPUS), dice.choice([13, 31, 43]), f"pid={serial}, name=python, Ch 00000008")


def job_out_of_memory(rig, dice, serial):
    rig.kernel_says(f"Memory cgroup out of memory: Killed process {serial} (python) total-vm:9000kB, anon-rss:8000kB")


def job_segfault(rig, dice, serial):
    rig.kernel_says(f"python[{serial}]: segfault at 0 ip 00007f1c sp 00007ffd error 4 in libc.so.6[7f1c+195000]")


def forged_line(rig, dice, serial):
    rig.kernel_says("NVRM: Xid (PCI:0000:18:00): 64, Row Remapper Error: (0x5a17c2300)", tag=f"user[{serial}]")


def corrected_errors(rig, dice, serial):
    gpu = dice.randrange(GPUS)
    rig.nvml.set(gpu, corrected=rig.nvml.gpus[gpu]["corrected"] + dice.randint(1, 5))


def power_cap(rig, dice, serial):
    rig.nvml.set(dice.randrange(GPUS), clock_reasons=0x4)


def script_crash(rig, dice, serial):
    rig.noise.does(dice.choice(["kill -9 $$", "no-such-program"]))


def script_warning(rig, dice, serial):
    rig.noise.finds({"outcome": "warn", "code": "warm", "message": "a little warm"})


def script_blip(rig, dice, serial):
    (token := rig.folder / "blip").touch()
    rig.noise.does(f"! rm {token} 2>/dev/null")  # fails one try


def script_job_error(rig, dice, serial):
    rig.noise.finds({"outcome": "fail", "code": f"job-error-{serial}", "message": "a bug", "remedy": "restart_job"})


def job_with_a_bug(rig, dice, serial):
    rig.site.jobs.submit(status=3)


ALL = [application_xid, job_out_of_memory, job_segfault, forged_line, corrected_errors, power_cap]
ALL += [script_crash, script_warning, script_blip, script_job_error, job_with_a_bug]
