"""Prints the ranks' reported wire bytes beside the loopback's count. Needs a private loopback."""

import json
from pathlib import Path

import horovod.torch as hvd
import torch

import gradcomp

STEPS = 2
# Payloads must dwarf Horovod's own messages, which flow all the time.
CASES = {
    "Dense": (gradcomp.Dense(), torch.float32),
    "Dense, bfloat16": (gradcomp.Dense(), torch.bfloat16),
    "TopK": (gradcomp.TopK(0.05), torch.float16),
    "RandomK": (gradcomp.RandomK(0.2), torch.float32),
    "PowerSGD": (gradcomp.PowerSGD(100, warmup_steps=0), torch.float32),
    "FP16": (gradcomp.FP16(), torch.float32),
    "QSGD, sharded": (gradcomp.QSGD(), torch.float32),
    "QSGD, allgather": (gradcomp.QSGD(exchange="allgather"), torch.float32),
    "TernGrad": (gradcomp.TernGrad(), torch.float32),
    "SignSGD": (gradcomp.SignSGD(), torch.float32),
    "Threshold": (gradcomp.Threshold(2.5, exchange="allgather"), torch.float32),
}


def loopback_bytes():
    hvd.barrier()
    (line,) = [line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line]
    hvd.barrier()
    return int(line.split(":")[1].split()[0])


def measure(method, dtype):
    values = torch.randn(8192 if isinstance(method, gradcomp.SignSGD) else 2048, 2048).to(dtype)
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
    found = {name: measure(*CASES.pop(name)) for name in list(CASES)}
    if hvd.rank() == 0:
        print("traffic", json.dumps(found))
