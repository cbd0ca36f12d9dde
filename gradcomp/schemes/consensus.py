"""The mean of the ranks' models, buffers included."""

import gc
import weakref
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor, nn

from gradcomp.checkpoint import crc_of
from gradcomp.engine.handshake import compare, describe, gather_json
from gradcomp.integrations import heap
from gradcomp.integrations.average import average_
from gradcomp.integrations.broadcast import broadcast_parameters
from gradcomp.methods import Dense
from gradcomp.segments import DTYPES
from gradcomp.transports import Transport


def differing(tensors: Mapping[str, Tensor], transport: Transport) -> dict[str, Tensor]:
    """Those that are not the same on all ranks. A mean could round the others, or overflow."""
    mine = [{name: of(each) for name, each in tensors.items()} for of in (describe, crc_of)]
    kinds, digests = zip(*gather_json(transport, mine))
    for rank, theirs in enumerate(kinds):
        compare(kinds[0], theirs, rank, "tensor {!r}")
    names = [name for name in kinds[0] if len({theirs[name] for theirs in digests}) > 1]
    return {name: tensors[name].detach() for name in names}


def agree_(tensors: Mapping[str, Tensor], buffers: Container[str], transport: Transport) -> None:
    """Overwrites each with its mean, or if it has none, as a count has not, with rank 0's.

    An overflow in forward spoils a rank's running statistics, so a buffer's mean leaves it out.
    """
    floats = {name: each for name, each in tensors.items() if each.dtype in DTYPES}
    guarded = {name: each for name, each in floats.items() if name in buffers}
    for name, buffer in guarded.items():
        wide = buffer.to(torch.promote_types(buffer.dtype, torch.float32))
        floats[name] = torch.stack([wide.nan_to_num(0, 0, 0), wide.isfinite().to(wide.dtype)])
    if floats:
        method = Dense(scaler=False)
        average_(floats, method, transport)
        method.streams.clear()  # frees its buffers now
    for name, buffer in guarded.items():
        total, finite = floats[name]
        buffer.copy_((total / finite).where(finite > 0, buffer))
    if others := {name: each for name, each in tensors.items() if name not in floats}:
        broadcast_parameters(others, transport=transport)


class Buffers:
    """Those of the models that hold an optimizer's parameters."""

    def __init__(self) -> None:
        self._models: list[weakref.ref[nn.Module]] | None = None

    def named(self, model: nn.Module | None, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
        """By position, since a wrapper that only some ranks have would change their paths."""
        if not (model is None or isinstance(model, nn.Module)):
            raise TypeError(f"expected the model, or nothing, not {type(model).__name__}")
        found: dict[Tensor, str] = {}
        for each in self._found(parameters) if model is None else [model]:
            saved = each.state_dict(keep_vars=True).values()  # so not the caches
            lasting = {id(tensor) for tensor in saved}
            for path, buffer in each.named_buffers():
                if id(buffer) in lasting and buffer.layout is torch.strided:
                    found.setdefault(buffer, f"buffer {len(found)}, {path.rpartition('.')[2]}")
        return {name: buffer for buffer, name in found.items()}

    def _found(self, parameters: Sequence[Tensor]) -> list[nn.Module]:
        if self._models is None or any(ref() is None for ref in self._models):
            self._models = list(map(weakref.ref, _outermost_holders(parameters)))
        return [model for ref in self._models if (model := ref()) is not None]


def _outermost_holders(parameters: Sequence[Tensor]) -> list[nn.Module]:
    """In the order of their first parameters."""
    gc.collect()  # a wrapper that is garbage by now does not count
    modules = [each for each in heap.instances_of(nn.Module) if "_modules" in vars(each)]
    inside = {id(child) for module in modules for child in module._modules.values()}
    position = {parameter: i for i, parameter in enumerate(parameters)}
    holders = []
    for module in modules:
        if id(module) not in inside:
            held = [position[p] for p in nn.Module.parameters(module) if p in position]
            holders += [(min(held), -len(held), module)] if held else []
    return [module for *_, module in sorted(holders, key=lambda holder: holder[:2])]
