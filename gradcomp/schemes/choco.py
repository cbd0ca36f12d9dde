"""CHOCO-SGD (Koloskova et al., 2019)."""

from collections.abc import Sequence

from gradcomp import ops
from gradcomp.protocol import Context
from gradcomp.schemes import holdings
from gradcomp.schemes.damped import Damped
from gradcomp.schemes.gossip import Trade
from gradcomp.schemes.holdings import Holdings
from gradcomp.schemes.pairing import Codec
from gradcomp.schemes.swap import Swap, wide_scratch
from gradcomp.segments import State

# The copy is negated so that a codec can add it as it would a residual. Their difference from the
# neighbours' is kept in place of the neighbours' sum, whose rounding would make the mean drift.
_PUBLIC, _APART = "negated public copy", "neighbours' copies less own"


class Choco(Damped):
    """Each rank sends compressed corrections to a public copy of its weights, and moves by its
    neighbours' copies less its own.

    All ranks must make it together, and it starts by copying rank 0's parameters to the others.

    Args:
        optimizer: Any torch optimizer. Its state and parameter groups are this one's.
        compression: A codec, which may be biased, such as `ScaledSign()` or `TopK()`.
        topology: "ring", "torus", "exponential", "complete" or a mixing matrix.
        gamma: The mixing rate. None chooses it for each codec, from how much that loses.
        transport: By default whichever of Horovod, torch.distributed and MPI is running.
        overlap: Whether messages travel during the next step, and are used after it.
        named_parameters: `model.named_parameters()`, for `PerLayer`, statistics and errors.
    """

    def _rate_for(self, lost: float) -> float:
        return (1 - lost) / (1 + lost)  # near the paper's tuned rates for signs and top-k

    def _first_holdings(self) -> Holdings:
        public = self._origin()
        for bucket in public:
            ops.combine((bucket, [(-1, bucket)]))
        apart = holdings.zeros(self._weights.layouts)
        return {_PUBLIC: public, _APART: apart, **super()._first_holdings()}

    def _swap(self, bucket: int, context: Context, codec: Codec | None) -> Swap:
        return Swap(context, codec, State(self._held[_PUBLIC][bucket], wide_scratch(context)))

    def _hear(self, trade: Trade) -> tuple[Sequence[ops.Assignment], ops.Terms]:
        public, apart = (self._held[piece][trade.bucket] for piece in (_PUBLIC, _APART))
        changes: list[ops.Assignment] = [
            (public, [(1, public), (-1, trade.own)]),
            (apart, [*trade.differences(), (1, apart)]),
        ]
        return changes, [(self._rates[trade.codec], apart)]
