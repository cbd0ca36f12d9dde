"""A scheme's own state, which changes in place."""

from collections.abc import Iterable, Sequence

import torch

from gradcomp import ops
from gradcomp.checkpoint import Pieces
from gradcomp.engine.memory import allocate_state
from gradcomp.segments import Layout, Segments

Model = Sequence[Segments]  # something of a model's shape, bucket by bucket
Holdings = dict[str, Model]  # by name, such as "public copy"


def zeros(layouts: Sequence[Layout]) -> Model:
    """In the type of state."""
    model = list(map(allocate_state, layouts))
    for bucket in model:
        torch._foreach_zero_(bucket.tensors)
    return model


def to_pieces(holdings: Holdings) -> Pieces:
    """Not copied."""
    pieces: Pieces = {}
    for piece, model in holdings.items():
        for bucket in model:
            for name, tensor in zip(bucket.layout.names, bucket.tensors):
                pieces.setdefault(name, {})[piece] = tensor
    return pieces


def from_pieces(pieces: Pieces, layouts: Sequence[Layout]) -> Holdings:
    """Every tensor of `layouts` must have the same pieces."""
    holdings = {piece: zeros(layouts) for piece in next(iter(pieces.values()), ())}
    for name, places in to_pieces(holdings).items():
        for piece, place in places.items():
            place.copy_(pieces[name][piece])
    return holdings


def copy(model: Model, to: Model) -> None:
    for source, target in zip(model, to):
        ops.combine((target, [(1, source)]))


def nbytes(models: Iterable[Model]) -> int:
    return sum(bucket.layout.numel * bucket.dtype.itemsize for model in models for bucket in model)
