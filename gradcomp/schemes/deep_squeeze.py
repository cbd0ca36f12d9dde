"""DeepSqueeze (Tang et al., 2019)."""

import math
from collections.abc import Sequence

from gradcomp import ops
from gradcomp.protocol import Context
from gradcomp.schemes.damped import Damped
from gradcomp.schemes.gossip import Trade
from gradcomp.schemes.pairing import Codec
from gradcomp.schemes.swap import Swap


class DeepSqueeze(Damped):
    """Each rank sends its compressed weights, with error feedback, and moves by what its
    neighbours sent less what it did.

    All ranks must make it together, and it starts by copying rank 0's parameters to the others.

    Args:
        optimizer: Any torch optimizer. Its state and parameter groups are this one's.
        compression: A codec, which may be biased, such as `QSGD(2)`.
        topology: "ring", "torus", "exponential", "complete" or a mixing matrix.
        gamma: The mixing rate. None chooses it for each codec, from how much that loses.
        transport: By default whichever of Horovod, torch.distributed and MPI is running.
        overlap: Whether messages travel during the next step, and are used after it.
        named_parameters: `model.named_parameters()`, for `PerLayer`, statistics and errors.
    """

    def _rate_for(self, lost: float) -> float:
        # The error is a share of the weights themselves, and this keeps it to a tenth of them.
        return (1 - lost) / (1 + 10 * math.sqrt(lost))

    def _swap(self, bucket: int, context: Context, codec: Codec | None) -> Swap:
        return Swap(context, codec, None if codec is None else context.state("residual"))

    def _hear(self, trade: Trade) -> tuple[Sequence[ops.Assignment], ops.Terms]:
        return [], trade.differences(self._rates[trade.codec])
