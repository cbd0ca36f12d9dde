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
from gradcomp.transports import Transport

# The rule reads the neighbours' replicas only as one weighted sum, so that is all that is kept.
_REPLICA, _APART = "own replica", "neighbours' replicas less own"
_MOST_LOST = 0.1  # of the squared norm. QSGD loses 0.035 at 4 bits and 0.19 at 3.


class DCD(Gossip):
    """Each rank changes its weights only by what it sends, so its neighbours can follow them.

    Changes travel during the next step. All ranks must make it together, and it starts by copying
    rank 0's parameters to the others.

    Args:
        optimizer: Any torch optimizer. Its state and parameter groups are this one's.
        compression: A fine codec with no bias, such as `QSGD(8)`.
        topology: "ring", "torus", "exponential", "complete" or a mixing matrix.
        transport: By default whichever of Horovod, torch.distributed and MPI is running.
        named_parameters: `model.named_parameters()`, for `PerLayer`, statistics and errors.
    """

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
        return {_REPLICA: self._origin(), _APART: holdings.zeros(self._weights.layouts)}

    def _swap(self, bucket: int, context: Context, codec: Codec | None) -> Swap:
        replica, apart = (self._held[piece][bucket] for piece in (_REPLICA, _APART))
        weights = context.gradients
        change = weights.layout.parts(context.scratch(weights.layout.numel, weights.dtype))
        ops.combine((change, [(1, weights), (-1, replica), (1, apart)]))
        swap = Swap(dataclasses.replace(context, gradients=change), codec, None)
        ops.combine((replica, [(1, replica), (1, swap.own)]), (weights, [(1, replica)]))
        return swap

    def _hear(self, trade: Trade) -> tuple[Sequence[ops.Assignment], ops.Terms]:
        apart = self._held[_APART][trade.bucket]
        return [(apart, [*trade.differences(), (1, apart)])], []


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
