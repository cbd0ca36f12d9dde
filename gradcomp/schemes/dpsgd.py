"""Decentralized SGD (Lian et al., 2017)."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from gradcomp import ops
from gradcomp.methods import Dense, Method
from gradcomp.protocol import Context
from gradcomp.schemes.base import NamedParameters
from gradcomp.schemes.gossip import Gossip, Trade
from gradcomp.schemes.pairing import Codec
from gradcomp.schemes.swap import Swap
from gradcomp.transports import Transport


class DPSGD(Gossip):
    """After each step, a rank's weights become a weighted mean of its own and its neighbours'.

    All ranks must make it together, and it starts by copying rank 0's parameters to the others.

    Args:
        optimizer: Any torch optimizer. Its state and parameter groups are this one's.
        topology: "ring", "torus", "exponential", "complete" or a mixing matrix.
        transport: By default whichever of Horovod, torch.distributed and MPI is running.
        overlap: Whether the weights travel during the next step, and are mixed as of before it.
        named_parameters: `model.named_parameters()`, for statistics and errors.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        topology: Any = "ring",
        transport: Transport | None = None,
        *,
        overlap: bool = False,
        named_parameters: NamedParameters = None,
        compression: object = None,
    ) -> None:
        if compression is not None or isinstance(topology, Method):
            raise ValueError(
                "DPSGD takes no compression: compressed weights carry noise that does not shrink "
                "with the learning rate; use Choco, DCD or DeepSqueeze"
            )
        super().__init__(optimizer, Dense(), topology, transport, overlap, named_parameters)

    def _swap(self, bucket: int, context: Context, codec: Codec | None) -> Swap:
        return Swap(context, None, None)

    def _hear(self, trade: Trade) -> tuple[Sequence[ops.Assignment], ops.Terms]:
        return [], trade.differences()
