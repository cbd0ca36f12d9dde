"""`average_`, for a training loop of the user's own."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcomp.engine import Engine
from gradcomp.integrations import elastic
from gradcomp.integrations.loss_scale import LossScale
from gradcomp.methods import Method
from gradcomp.methods.base import check_method
from gradcomp.segments import Slot
from gradcomp.transports import Transport
from gradcomp.transports.detect import chosen


def average_(
    tensors: Tensor | Iterable[Tensor] | Mapping[Any, Tensor],
    compression: Method,
    transport: Transport | None = None,
) -> None:
    """Replaces each tensor with its compressed mean over the ranks, as one step.

    State follows a list's positions or a dict's keys. If any rank has inf or NaN, every rank gets
    a result that is not finite, and state stays as it was.

    Args:
        tensors: A list or dict, with the same shapes on every rank.
        compression: A method, such as `gradcomp.TopK()`. Pass the same object at every step.
        transport: By default whichever of Horovod, torch.distributed and MPI is running, or else
            this process alone.
    """
    check_method(compression)
    transport = chosen(transport)
    named = _name(tensors)

    engine, source = _engine_for(compression, transport)
    source.tensors, source.partial = named, isinstance(tensors, Mapping)
    try:
        elastic.follow(engine)
        outcome = engine.finish()
    finally:
        source.tensors = {}
    with torch.no_grad():
        for name, result in outcome.replaced.items():
            tensor, dense = named[name], result.to_dense()
            tensor.copy_(dense.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else dense)
    engine.commit()


class _Tensors:
    """The source for one call after another."""

    sums = False
    gain = 1.0
    partial = False
    gradual = keeps_copy = False
    optimizer_class: type[torch.optim.Optimizer] | None = None

    def __init__(self, method: Method, transport: Transport) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._transport = transport
        self._scale = LossScale(method.scaler)

    def slots(self) -> list[Slot]:
        return [Slot.of(name, tensor) for name, tensor in self.tensors.items()]

    def frozen(self) -> Collection[str]:
        return ()

    def changed(self, planned: Collection[str]) -> bool:
        return self.tensors.keys() != planned

    def gradients(self, names: Sequence[str]) -> list[Tensor | None]:
        return list(map(self.tensors.get, names))

    def momentum(self, names: Sequence[str]) -> None:
        return None

    def loss_scale(self) -> float:
        return self._scale.current()

    def fingerprint(self) -> int:
        return hash(self._transport)


def _engine_for(method: Method, transport: Transport) -> tuple[Engine, _Tensors]:
    for engine in method.streams:
        if (
            isinstance(engine, Engine)
            and isinstance(engine.source, _Tensors)
            and engine.transport == transport
        ):
            return engine, engine.source
    source = _Tensors(method, transport)
    return Engine(method, source, transport), source


def _name(tensors: Tensor | Iterable[Tensor] | Mapping[Any, Tensor]) -> dict[str, Tensor]:
    if isinstance(tensors, Mapping):
        named = dict(zip(map(str, tensors), tensors.values()))
        if len(named) < len(tensors):
            raise ValueError("two keys of the dict read the same as text, such as 1 and '1'")
    else:
        listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        named = dict(zip(map(str, range(len(listed))), listed))
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            advice = "; pass zeros for a missing gradient" if tensor is None else ""
            raise TypeError(f"entry {name!r} is {type(tensor).__name__}, not a tensor{advice}")
    return named
