"""A step on ResNet-50's shapes on a GPU, beside the same method in plain torch.

python -m benchmarks.gpu_peers

The peers are given every help: tensors of one shape come ready stacked, small ones are left out,
state changes in place, and their GPU time is that of a CUDA graph. cub::DeviceTopK is timed if nvcc
finds it; NVCC_PREPEND_FLAGS=-I... points it to a newer CCCL.
"""

import ctypes
import math
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import shapes
from benchmarks.codec import METHODS
from benchmarks.gpu_methods import time_step
from benchmarks.gpu_timing import Timer, Work, parser, print_row

Largest = Callable[[Tensor, int], Tensor]
Compile = Callable[[Callable], Callable]


def torch_largest(values: Tensor, k: int) -> Tensor:
    return values.abs().topk(k, sorted=False).indices


def cub_largest() -> Largest | None:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("cub_topk.cu"), f"{folder}/top_k.so"
        flags = ["-O3", "-std=c++17", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        command = ["nvcc", *flags, source, "-o", library]
        if not shutil.which("nvcc") or subprocess.run(command, capture_output=True).returncode:
            print("nvcc did not build cub::DeviceTopK, so it is left out.")
            return None
        top_k = ctypes.CDLL(library).top_k
    pointer, number = ctypes.c_void_p, ctypes.c_int
    top_k.argtypes = [pointer, pointer, pointer, number, number, pointer, pointer, pointer]

    def largest(values: Tensor, k: int) -> Tensor:
        indices = values.new_empty(len(values), k, dtype=torch.int64)
        magnitudes, size = values.new_empty(k), ctypes.c_size_t()
        for row, chosen in zip(values, indices):
            given = ctypes.byref(size), row.data_ptr(), len(row), k, magnitudes.data_ptr()
            given += chosen.data_ptr(), torch.cuda.current_stream().cuda_stream
            top_k(None, *given)
            workspace = values.new_empty(size.value, dtype=torch.uint8)
            if top_k(workspace.data_ptr(), *given):
                raise RuntimeError("cub::DeviceTopK failed")
        return indices

    return largest


def _accumulate(gradient: Tensor, momentum: Tensor, residual: Tensor) -> None:
    residual.add_(momentum.mul_(0.9).add_(gradient))


def _send(gradient: Tensor, momentum: Tensor, residual: Tensor, indices: Tensor) -> None:
    gradient.zero_().scatter_add_(1, indices, residual.gather(1, indices))
    residual.scatter_(1, indices, 0)
    momentum.scatter_(1, indices, 0)


def dgc(matrices: Tensor, compiled: Compile, largest: Largest = torch_largest) -> Work:
    gradient = matrices.flatten(1)
    state = gradient, torch.zeros_like(gradient), torch.zeros_like(gradient)
    accumulate, k = compiled(_accumulate), math.ceil(gradient.shape[1] / 1000)

    def step() -> None:
        accumulate(*state)
        _send(*state, largest(state[2], k))

    return step


def _to_ternary(gradient: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = gradient.abs()
    scale = torch.minimum(magnitudes.amax(1), 2.5 * gradient.square().mean(1).sqrt())[:, None]
    codes = (gradient.sign() * (torch.rand_like(gradient) * scale < magnitudes) + 1).byte()
    return (codes.unflatten(1, (-1, 4)) << shifts).sum(2, dtype=torch.uint8), scale


def _from_ternary(packed: Tensor, scale: Tensor, shifts: Tensor, gradient: Tensor) -> None:
    gradient.copy_(((packed[..., None] >> shifts & 3).flatten(1).float() - 1) * scale)


def terngrad(matrices: Tensor, compiled: Compile) -> Work:
    gradient = matrices.flatten(1)
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=gradient.device)
    encode, decode = compiled(_to_ternary), compiled(_from_ternary)
    return lambda: decode(*encode(gradient, shifts), shifts, gradient)


def _orthonormal(vectors: Tensor) -> Tensor:
    units: list[Tensor] = []
    for i in range(4):
        vector = vectors[:, :, i]
        for unit in units:
            vector = vector - (unit * vector).sum(1, keepdim=True) * unit
        units.append(vector / (vector.norm(dim=1, keepdim=True) + 1e-20))
    return torch.stack(units, 2)


def powersgd(matrices: Tensor, compiled: Compile) -> Work:
    residual, orthonormal = torch.zeros_like(matrices), compiled(_orthonormal)
    right = torch.randn(len(matrices), matrices.shape[2], 4, device=matrices.device)

    def step() -> None:
        left = orthonormal(residual.add_(matrices) @ right)
        torch.bmm(residual.mT, left, out=right)
        residual.sub_(torch.bmm(left, right.mT, out=matrices))

    return step


def time_peer(timer: Timer, make: Callable[[Tensor], Work]) -> tuple[float, float]:
    """The seconds of its CUDA graph, and the wall clock's without one."""
    parts = list(map(make, timer.gradients))

    def step() -> None:
        for part in parts:
            part()

    wall = timer.wall(step)
    if not timer.on_gpu:
        return wall, wall
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return timer.gpu(graph.replay), wall


def main() -> None:
    device = parser(__doc__).parse_args().device
    on_gpu = device.type == "cuda"
    model = shapes.resnet50()[: None if on_gpu else 12]
    large = Counter((s[0], math.prod(s[1:])) for s in model if math.prod(s) >= 8192)
    ours, theirs = Timer(model, device), Timer([(n, *shape) for shape, n in large.items()], device)

    torch._dynamo.config.recompile_limit = 64
    fused = partial(torch.compile, dynamic=True, disable=not on_gpu)
    forms: dict[str, Compile] = {"plain torch": lambda function: function, "torch.compile": fused}
    print_row("Method", "By", "GPU ms", "Wall ms", heading=True)
    for name, peer in (("DGC, 0.1%", dgc), ("TernGrad", terngrad), ("PowerSGD, rank 4", powersgd)):
        peers = {form: partial(peer, compiled=compiled) for form, compiled in forms.items()}
        if peer is dgc and on_gpu and (largest := cub_largest()):
            peers["torch.compile and cub::DeviceTopK"] = partial(
                dgc, compiled=fused, largest=largest
            )
        timed = {"gradcomp": time_step(ours, METHODS[name])}
        timed |= {form: time_peer(theirs, make) for form, make in peers.items()}
        for form, (gpu, wall) in timed.items():
            print_row(name, form, f"{gpu * 1e3:.3f}", f"{wall * 1e3:.2f}")


if __name__ == "__main__":
    main()
