"""PyTorch's own ways to average under DDP, and gradcomp's beside them."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import gradcomp
from benchmarks import network

Optimizer = torch.optim.Optimizer
Run = tuple[nn.Module, torch.Tensor, Optimizer]

_TURNS = 10


def alone(model: nn.Module, _: Optimizer) -> nn.Module:
    return model


def dense(model: nn.Module, _: Optimizer) -> nn.Module:
    return DistributedDataParallel(model)


def fp16_hook(model: nn.Module, _: Optimizer) -> nn.Module:
    model = DistributedDataParallel(model)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return model


def powersgd_hook(rank: int, model: nn.Module, _: Optimizer) -> nn.Module:
    """It starts as early as it can, and has one bucket, since with several it hangs on Gloo."""
    model = DistributedDataParallel(model, bucket_cap_mb=1000)
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def compressed(method: gradcomp.Method, model: nn.Module, optimizer: Optimizer) -> nn.Module:
    model = DistributedDataParallel(model)
    gradcomp.register_ddp_hook(model, optimizer, method)
    return model


PEERS: dict[str, Callable[[nn.Module, Optimizer], nn.Module]] = {
    "dense": dense,
    "fp16 hook": fp16_hook,
    "PowerSGD hook, rank 1": partial(powersgd_hook, 1),
    "PowerSGD hook, rank 4": partial(powersgd_hook, 4),
}


def median_steps(runs: Mapping[str, Run], seconds: float, warm: int = 5) -> dict[str, float]:
    """Each run's median step in ms. They take turns, so that noise falls on all alike, and each is
    given about `seconds` after its `warm` steps.
    """

    def timed(run: Run, steps: int) -> list[float]:
        (model, inputs, optimizer), times = run, []
        dist.barrier()
        for _ in range(steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            output = model(inputs).flatten(0, -2)
            labels = torch.randint(output.shape[1], output.shape[:1])
            nn.functional.cross_entropy(output, labels).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
        return times

    paces = torch.tensor([timed(run, warm)[-1] for run in runs.values()])
    dist.broadcast(paces, 0)
    counts = [max(3, round(seconds / pace)) for pace in paces.tolist()]
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(_TURNS):
        for (name, run), count in zip(runs.items(), counts):
            times[name] += timed(run, count * (turn + 1) // _TURNS - count * turn // _TURNS)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def launch(module: str, rate: str, options: list[str], round_trip_ms: float = 0) -> None:
    """Runs `module` as two ranks, with this program's options, then `options` and --store."""
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, "-m", module, *sys.argv[1:], *options]
        print(
            network.run_pair(rate, [*worker, "--store", f"{folder}/store"], round_trip_ms), end=""
        )


def connect(store: str) -> None:
    """Two ranks of one thread, which mpirun or horovodrun has started, meet in the file `store`."""
    torch.set_num_threads(1)
    rank = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
