"""What a scenario is given: its rank, the methods, and a way to exchange gradients."""

import inspect
import io
import zlib

import torch

import gradcomp
from gradcomp.engine import gather_json

# A method joins every scenario by being exported.
METHODS = {
    name: item
    for name, item in vars(gradcomp).items()
    if inspect.isclass(item) and issubclass(item, gradcomp.Method) and not inspect.isabstract(item)
}
SHAPES = [(40, 300), (7,), (9001,), (16, 8, 9, 9), (30, 30)]


def build(name, **options):
    """The method with its defaults, except that it is past warm-up and has several buckets."""
    return METHODS[name](**{"warmup_steps": 0, "bucket_bytes": 50_000, **options})


def lossless(name, **options):
    """The method at settings that lose nothing."""
    settings = {"DGC": {"density": 1, "masking": False}, "TopK": {"density": 1}, "Dense": {}}
    return build(name, min_numel=0, **settings[name], **options)


def without_momentum(name):
    """Options under which gradients come out on the scale on which they went in."""
    return {"momentum": 0} if "momentum" in inspect.signature(METHODS[name]).parameters else {}


def noise(shapes, *seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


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
    """Ranks that exchange through `average_`."""

    def __init__(self, transport):
        self.transport, self.rank, self.size = transport, transport.rank, transport.size

    def link(self, method, like):
        """A function from this rank's gradients to the step's results, for tensors `like` these."""

        def exchange(gradients):
            results = [gradient.clone() for gradient in gradients]
            gradcomp.average_(results, method, self.transport)
            return results

        return exchange

    def gather(self, value):
        return gather_json(self.transport, value)

    def gather_tensor(self, tensor):
        return torch.tensor(self.gather(tensor.tolist()), dtype=tensor.dtype)

    def mean(self, gradients_of_rank):
        ranks = [gradients_of_rank(rank) for rank in range(self.size)]
        return [torch.stack(each).double().mean(0).to(each[0].dtype) for each in zip(*ranks)]

    def assert_agreed(self, tensors):
        flat = [tensor.detach().to_dense().flatten().contiguous() for tensor in tensors]
        digests = [zlib.crc32(t.view(torch.uint8).numpy().tobytes()) for t in flat if t.numel()]
        assert self.gather(digests) == [digests] * self.size
