"""Prints the ranks' reported wire bytes beside the loopback's count. Needs a private loopback."""

import json
from pathlib import Path

import horovod.torch as hvd
import torch

import gradcomp
from tests.scenarios.world import METHODS

STEPS = 5


def loopback_bytes():
    hvd.barrier()
    (line,) = [line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line]
    hvd.barrier()
    return int(line.split(":")[1].split()[0])


def measure(name, dtype):
    # Dense enough that payloads dwarf Horovod's own messages, which flow all the time.
    method = METHODS[name](warmup_steps=0, **({} if name == "Dense" else {"density": 0.1}))
    values = torch.randn(4_000_000).to(dtype)
    gradcomp.average_([values.clone()], method)
    reported, counted = method.stats().wire_bytes, loopback_bytes()
    for _ in range(STEPS):
        gradcomp.average_([values.clone()], method)
    counted = loopback_bytes() - counted
    reported = torch.tensor(method.stats().wire_bytes - reported)
    return hvd.allreduce(reported, op=hvd.Sum).item(), counted


if __name__ == "__main__":
    hvd.init()
    torch.set_num_threads(1)
    dtypes = torch.float32, torch.float16, torch.bfloat16
    found = {f"{name} {dtype}": measure(name, dtype) for name in METHODS for dtype in dtypes}
    if hvd.rank() == 0:
        print("traffic", json.dumps(found))
