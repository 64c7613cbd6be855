"""A training job for torchrun over gloo. A file in a node's folder tells that node's rank to go wrong."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
node, last_run = os.environ["SLURMD_NODENAME"], "SLURM_RESTART_COUNT" in os.environ
step, total = 0, torch.zeros(1)
while step < 3 or not last_run:
    if Path(node, "hang").exists():
        time.sleep(3600)
    if Path(node, "bug").exists():
        raise KeyError("labels")
    dist.all_reduce(total)
    step += 1
    print(f"rank {dist.get_rank()} step {step}", flush=True)
    if step == 1:
        with open("training", "a") as file:
            file.write(f"{node}\n")
    time.sleep(0.1)
dist.destroy_process_group()
