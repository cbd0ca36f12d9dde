"""What a scenario is given: its rank, the methods, and a way to exchange gradients."""

import functools
import inspect
import io
import zlib

import torch

import gradcomp
from examples.custom_method import Int8
from gradcomp.engine import gather_json
from gradcomp.methods.shards import Shards
from gradcomp.segments import Layout, Slot

# What a method cannot be made without.
NEEDED = {
    "Threshold": {"tau": 0.5},
    "Auto": {"bandwidth": "1Mbit", "optimizer": "SGD"},  # tests/test_auto.py lets it measure
    **{name: {"momentum": 0.9} for name in ("Signum", "QDiff", "EstK")},
    "GradiVeQ": {"sampling_steps": 2, "projecting_steps": 2},  # so that scenarios see both phases
    "DoubleSqueeze": {"inner": gradcomp.QSGD(2, elias=True, min_numel=0), "min_numel": 8192},
    "EntireModel": {"inner": gradcomp.TopK(0.05, gradcomp.QSGD(), min_numel=0), "min_numel": 8192},
}

# A method joins every scenario by being exported.
METHODS = {
    name: functools.partial(item, **NEEDED.get(name, {}))
    for name, item in vars(gradcomp).items()
    if inspect.isclass(item) and issubclass(item, gradcomp.Method) and not inspect.isabstract(item)
}
# Its rule has to match in every model. tests/test_per_layer.py mixes methods.
METHODS["PerLayer"] = functools.partial(
    gradcomp.PerLayer, {"*": gradcomp.PowerSGD(2, min_numel=0)}, min_numel=8192
)
# At 3 or 5 ranks its last node is smaller. tests/test_hierarchical.py has other inner methods.
METHODS["Hierarchical"] = functools.partial(
    gradcomp.Hierarchical, gradcomp.TopK(0.05, min_numel=0), ranks_per_node=2, min_numel=8192
)
METHODS["Int8"] = Int8
for name in ("DGC", "OneBit", "Threshold"):
    METHODS[f"{name}-sharded"] = functools.partial(METHODS[name], exchange="sharded")

# The exceptions in docs/methods.md.
VOTING = {"SignSGD", "Signum"}
TEMPORAL = {"QDiff", "EstK"}
FORGETFUL = {"TernGrad", "QSGD", "FP16", "BF16", "Dynamic8Bit", "QDiff", *VOTING}
FORGETFUL |= {"UnbiasedSparse", "Atomo", "GradiVeQ"}

LOSSLESS = {
    "DGC": {"density": 1, "masking": False},
    "TopK": {"density": 1},
    "RandomK": {"density": 1},
    "Dense": {},
}
SHAPES = [(40, 300), (7,), (9001,), (16, 8, 9, 9), (30, 30)]


def build(name, **options):
    """The method with its defaults, except that it is past warm-up and has several buckets."""
    return METHODS[name](**{"warmup_steps": 0, "bucket_bytes": 50_000, **options})


def lossless(name, **options):
    """The method at settings that lose nothing, or if it has none, in its warm-up."""
    settings = LOSSLESS.get(name.removesuffix("-sharded"), {"warmup_steps": 10**6})
    return build(name, min_numel=0, **settings, **options)


def takes(name, argument):
    return argument in inspect.signature(METHODS[name]).parameters


def without_momentum(name):
    """Options under which gradients come out on the scale on which they went in."""
    return {"momentum": 0} if takes(name, "momentum") else {}


def shard_residuals(method, name, like, rank, size):
    """What this rank holds back of the mean, as a flat tensor."""
    flat, held = torch.zeros(like.numel()), local_state(method, "shard residual").get(name)
    if held is not None:
        (piece,) = Shards(Layout([Slot.of(name, like)]), size, rank).owned.slots
        flat[piece.start : piece.start + piece.numel] = held.flatten()
    return flat.view_as(like)


def noise(shapes, *seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def averaged(tensor, method, transport=None):
    result = tensor.clone()
    gradcomp.average_([result], method, transport)
    return result


def payload_of_a_step(method, tensors, transport=None):
    before = method.stats().payload_bytes
    gradcomp.average_(tensors, method, transport)
    return method.stats().payload_bytes - before


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def local_state(method, piece=None):
    """State by tensor name; of one `piece`, if given."""
    (stream,) = method.state_dict()["streams"]
    if piece is None:
        return stream["local"]
    return {name: pieces[piece] for name, pieces in stream["local"].items() if piece in pieces}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class World:
    """Ranks that exchange through `average_`, on `device`. Scenarios see only CPU tensors."""

    def __init__(self, transport, device="cpu"):
        self.device = device
        self.transport, self.rank, self.size = transport, transport.rank, transport.size

    def link(self, method, like):
        """A function from this rank's gradients to the step's results, for tensors `like` these."""

        def exchange(gradients):
            results = [gradient.to(self.device, copy=True) for gradient in gradients]
            gradcomp.average_(results, method, self.transport)
            return [result.cpu() for result in results]

        return exchange

    def gather(self, value):
        return gather_json(self.transport, value)

    def gather_tensor(self, tensor):
        payload = tensor.flatten().view(torch.uint8)
        gathered = self.transport.allgather(payload, [len(payload)] * self.size, "test").wait()
        return gathered.view(tensor.dtype).view(self.size, *tensor.shape)

    def mean(self, gradients_of_rank):
        ranks = [gradients_of_rank(rank) for rank in range(self.size)]
        return [torch.stack(each).double().mean(0).to(each[0].dtype) for each in zip(*ranks)]

    def assert_agreed(self, tensors):
        flat = [tensor.detach().to_dense().flatten().contiguous() for tensor in tensors]
        digests = [zlib.crc32(t.view(torch.uint8).numpy().tobytes()) for t in flat if t.numel()]
        assert self.gather(digests) == [digests] * self.size
