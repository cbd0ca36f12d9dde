"""Decentralized SGD with compressed differences (Tang et al., 2018)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from gradcomp import ops
from gradcomp.methods import Method
from gradcomp.protocol import Context
from gradcomp.schemes import holdings, pairing
from gradcomp.schemes.base import NamedParameters
from gradcomp.schemes.gossip import Gossip, Trade
from gradcomp.schemes.holdings import Holdings
from gradcomp.schemes.pairing import Codec
from gradcomp.schemes.swap import Swap
from gradcomp.segments import Segments
from gradcomp.transports import Transport

_MOST_LOST = 0.1  # of the squared norm. QSGD loses 0.035 at 4 bits and 0.19 at 3.


class DCD(Gossip):
    """Each rank keeps a replica of every neighbour's weights, and sends only compressed changes.

    Those travel during the next step. All ranks must make it together, and it starts by copying
    rank 0's parameters to the others.

    Args:
        optimizer: Any torch optimizer. Its state and parameter groups are this one's.
        compression: A fine codec with no bias, such as `QSGD(8)`.
        topology: "ring", "torus", "exponential", "complete" or a mixing matrix.
        transport: By default whichever of Horovod, torch.distributed and MPI is running.
        named_parameters: `model.named_parameters()`, for `PerLayer`, statistics and errors.
    """

    _hears_each_apart = True

    def __init__(
        self,
        optimizer: Optimizer,
        compression: Method,
        topology: Any = "ring",
        transport: Transport | None = None,
        *,
        named_parameters: NamedParameters = None,
    ) -> None:
        for codec in pairing.codecs_for_neighbours(compression, "DCD"):
            _check_codec(codec)
        super().__init__(optimizer, compression, topology, transport, True, named_parameters)

    def _first_holdings(self) -> Holdings:
        origin = self._origin()
        held = {_replica(rank): holdings.zeros(self._weights.layouts) for rank in self._neighbours}
        for replica in held.values():
            holdings.copy(origin, to=replica)
        return {_replica(self.transport.rank): origin, **held}

    def _swap(self, bucket: int, context: Context, codec: Codec | None) -> Swap:
        weights, own = context.gradients, self._replica_of(self.transport.rank, bucket)
        change = weights.layout.parts(context.scratch(weights.layout.numel, weights.dtype))
        ops.combine((change, [(1, weights), (-1, own)]))
        swap = Swap(dataclasses.replace(context, gradients=change), codec, None)
        ops.combine((own, [(1, own), (1, swap.own)]), (weights, [(1, own)]))
        return swap

    def _hear(self, trade: Trade) -> tuple[Sequence[ops.Assignment], ops.Terms]:
        own = self._replica_of(self.transport.rank, trade.bucket)
        changes: list[ops.Assignment] = []
        pull: list[tuple[float, Segments]] = []
        for rank, (weight, change) in zip(self._neighbours, trade.flight.complete()):
            replica = self._replica_of(rank, trade.bucket)
            changes.append((replica, [(1, replica), (1, change)]))
            pull += [(weight, replica), (-weight, own)]
        return changes, pull

    def _replica_of(self, rank: int, bucket: int) -> Segments:
        return self._held[_replica(rank)][bucket]


def _replica(rank: int) -> str:
    return f"replica of rank {rank}"


def _check_codec(codec: Codec) -> None:
    if getattr(codec, "error_feedback", True):
        reason = "is biased, and DCD keeps no residual"
    elif (lost := pairing.lost_share(codec, with_residual=False)) > _MOST_LOST:
        reason = f"is too coarse, with an error of {lost**0.5:.0%} of what it is given"
    else:
        return
    raise ValueError(
        f"DCD is known to diverge with a codec like this {type(codec).__name__}, which {reason}; "
        "use QSGD(8), or Choco, which takes any codec"
    )
