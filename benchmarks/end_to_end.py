"""The time that each way of averaging adds to a training step, on 2 ranks and a slow link.

python -m benchmarks.end_to_end [--rate 2gbit] [--horovod] [--thin]

Horovod has a run of its own, since its thread never rests and would slow the other ways in.
It throttles the loopback of a network namespace of its own, and needs iproute2.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import gradcomp
from benchmarks import contenders, network, ways
from benchmarks.tasks import Task, language_model

METHODS: dict[str, Callable[[], gradcomp.Method]] = {
    "Dense": gradcomp.Dense,
    "DGC after its ramp": lambda: gradcomp.DGC(warmup_steps=0),
    "PowerSGD": gradcomp.PowerSGD,
}

Ways = dict[str, Callable[[Task], Task]]


def through_horovod() -> Ways:
    import horovod.torch as hvd

    methods = {**METHODS, "TopK": gradcomp.TopK, "DGC in its first 50 steps": gradcomp.DGC}
    compressions = {"dense": hvd.Compression.none, "fp16": hvd.Compression.fp16}
    compressions |= {f"gradcomp's {name}": make() for name, make in methods.items()}
    return {f"Horovod, {name}": partial(ways.horovod, each) for name, each in compressions.items()}


def through_ddp_and_mpi() -> Ways:
    found: Ways = {"MPI, dense": ways.mpi_in_place}
    for label, way in (("DDP", ways.ddp), ("MPI", ways.mpi)):
        found |= {f"{label}, gradcomp's {n}": partial(way, make()) for n, make in METHODS.items()}
    return found


def measure(horovod: bool, thin: bool) -> None:
    found: Ways = {f"DDP, {name}": way for name, way in contenders.PEERS.items()}
    found |= through_horovod() if horovod else through_ddp_and_mpi()
    make = partial(language_model, 32, 80) if thin else language_model  # 1M in 963 tensors
    runs = {"No communication": make()} | {name: way(make()) for name, way in found.items()}
    torch.manual_seed(dist.get_rank())
    medians = contenders.median_steps(runs, seconds=8)
    if dist.get_rank() == 0:
        print("| Averaging | Step, ms | Added, ms |\n|---|---|---|")
        for name, ms in medians.items():
            print(f"| {name} | {ms:.0f} | {ms - medians['No communication']:.0f} |")


def launch(rate: str, horovod: bool) -> int:
    launcher = network.MPIRUN_ON_LOOPBACK
    if horovod:
        launcher = [str(Path(sys.executable).with_name("horovodrun")), "-np", "2", "--gloo"]
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, "-m", __spec__.name, "--store", f"{folder}/store", *sys.argv[1:]]
        return subprocess.call(network.on_loopback(rate, [*launcher, *worker]), timeout=1800)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="2gbit", help="in tc's spelling, or none")
    parser.add_argument("--horovod", action="store_true", help="in place of DDP and MPI")
    parser.add_argument("--thin", action="store_true", help="a model of many small tensors")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.store:
        sys.exit(launch(arguments.rate, arguments.horovod))
    contenders.connect(arguments.store)
    measure(arguments.horovod, arguments.thin)
    dist.destroy_process_group()
