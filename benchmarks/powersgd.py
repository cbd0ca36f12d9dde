"""A PowerSGD step on one thread beside other implementations, in copies of the gradient.

python -m benchmarks.powersgd [case ...]

The authors' package is timed if it can be imported. Its wheels on PyPI hold no code, so install it
from github.com/epfml/powersgd.
"""

import argparse
import gc
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import gradcomp
from benchmarks.codec import CASES, Bench
from gradcomp.transports import Lone

RANKS = (1, 4, 32)

Step = Callable[[], object]


class OneBucket:
    """What DDP hands to a hook. The gradients become views of it, so the hook pays for no copy."""

    def __init__(self, gradients: list[Tensor]) -> None:
        self._flat, self._gradients = torch.cat([each.flatten() for each in gradients]), gradients
        for gradient, part in zip(gradients, self._flat.split([t.numel() for t in gradients])):
            gradient.set_(part.view_as(gradient))

    def buffer(self) -> Tensor:
        return self._flat

    def gradients(self) -> list[Tensor]:
        return self._gradients

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True


def ours(gradients: list[Tensor], rank: int) -> Step:
    return partial(gradcomp.average_, gradients, gradcomp.PowerSGD(rank, warmup_steps=0), Lone())


def hook(gradients: list[Tensor], rank: int, batched: bool) -> Step:
    state = powerSGD_hook.PowerSGDState(
        None, rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=batched
    )
    bucket = OneBucket(gradients)
    return lambda: powerSGD_hook.powerSGD_hook(state, bucket).wait()


def authors(gradients: list[Tensor], rank: int, products: int) -> Step:
    import powersgd

    config = powersgd.Config(rank, num_iters_per_step=products, start_compressing_after_num_steps=0)
    return partial(powersgd.PowerSGD(gradients, config).aggregate, gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", default=["resnet50"])
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}; there are {', '.join(CASES)}")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    contenders: dict[str, Callable[[list[Tensor], int], Step]] = {
        "gradcomp": ours,
        "PyTorch's hook": partial(hook, batched=False),
        "PyTorch's hook, equal shapes batched": partial(hook, batched=True),
    }
    if find_spec("powersgd"):
        contenders["The authors' code"] = partial(authors, products=2)
        contenders["The authors' code, one factor a step"] = partial(authors, products=1)
    for case in arguments.cases:
        bench = Bench(CASES[case])
        print(f"| {case} | " + " | ".join(f"Rank {rank}" for rank in RANKS) + " |")
        print("|---" * (len(RANKS) + 1) + "|")
        for name, make in contenders.items():
            cells = []
            for rank in RANKS:
                copy, step = bench.run(make(bench.gradients, rank), warm=4, repeats=11)
                cells.append(f"{step / copy:.1f}")
                gc.collect()
            print(f"| {name} | " + " | ".join(cells) + " |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
