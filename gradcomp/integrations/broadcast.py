"""Gives every rank one rank's weights."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from gradcomp.engine.handshake import compare, describe, gather_json
from gradcomp.integrations.parallel_models import check_not_sharded
from gradcomp.segments import even_parts
from gradcomp.transports import Transport
from gradcomp.transports.detect import chosen

_BATCH_BYTES = 32 << 20


def broadcast_parameters(
    model: nn.Module | Mapping[str, Tensor], root_rank: int = 0, transport: Transport | None = None
) -> None:
    """Overwrites a model's parameters and buffers, or a dict's tensors, with those of `root_rank`.

    Raises ValueError on every rank, and changes nothing, if their names, shapes or types differ.
    """
    if not isinstance(model, nn.Module | Mapping):
        raise TypeError(f"expected a model or its state_dict(), not {type(model).__name__}")
    named = model.state_dict() if isinstance(model, nn.Module) else model
    tensors = {str(name): each for name, each in named.items() if isinstance(each, Tensor)}
    check_not_sharded(tensors.values())
    transport = chosen(transport)
    mine = {f"tensor {name!r}": describe(tensor) for name, tensor in tensors.items()}
    ranks = gather_json(transport, {"root_rank": repr(root_rank), **mine})
    for rank, theirs in enumerate(ranks):
        compare(ranks[0], theirs, rank, "{}")
    if root_rank not in range(transport.size):
        raise ValueError(f"root_rank must be from 0 to {transport.size - 1}, not {root_rank!r}")
    with torch.no_grad():
        for batch in _batches([tensors[name] for name in sorted(tensors) if transport.size > 1]):
            _broadcast(batch, root_rank, transport)


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    held = 0
    for tensor in filter(Tensor.numel, tensors):
        if batch and (held + tensor.nbytes > _BATCH_BYTES or tensor.device != batch[0].device):
            yield batch
            batch, held = [], 0
        batch.append(tensor)
        held += tensor.nbytes
    if batch:
        yield batch


def _broadcast(batch: Sequence[Tensor], root: int, transport: Transport) -> None:
    """The root deals out parts and all gather them, so no link carries more than two copies."""
    sizes = [tensor.nbytes for tensor in batch]
    total, rank, size = sum(sizes), transport.rank, transport.size
    parts = even_parts(total, size)
    flat, sent = batch[0].new_empty(0, dtype=torch.uint8), [0] * size
    if rank == root:
        flat, sent = torch.cat([_bytes(tensor) for tensor in batch]), parts
    received = [parts[rank] * (source == root) for source in range(size)]
    part = transport.alltoall(flat, sent, received, "gradcomp.deal").wait()
    whole = transport.allgather(part, parts, "gradcomp.broadcast").wait()
    for tensor, values in zip(batch, whole.split(sizes)) if rank != root else ():
        tensor.copy_(values.clone().view(tensor.dtype).view(tensor.shape))  # a clone is aligned


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8)
