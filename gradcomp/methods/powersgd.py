"""PowerSGD (Vogels et al., 2019)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.base import Method, Options
from gradcomp.methods.exchanges import call_key
from gradcomp.methods.feedback import feedback_for
from gradcomp.ops import lowrank
from gradcomp.protocol import AllReduce, Context, Exchange, Route
from gradcomp.segments import Layout, Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class PowerSGD(Method):
    """One step of power iteration on each tensor as a matrix, from the last step's right factor.

    Args:
        rank: Of the approximation. Vectors, and matrices that it would not shrink, go dense.
        seed: Chooses the first right factor.
    """

    needs_shapes = True

    def __init__(self, rank: int = 4, *, seed: int = 0, **options: Unpack[Options]) -> None:
        self.rank = arguments.count("rank", rank, least=1)
        self.seed = arguments.count("seed", seed)
        super().__init__(**options)

    def route(self, slot: Slot) -> Route:
        return super().route(slot) if lowrank.shrinks(slot, self.rank) else self.exchange_small

    def compensated(self) -> Method:
        return self  # its sum loses nothing

    def exchange(self, context: Context) -> Exchange:
        gradients, (feedback, scale) = context.gradients, feedback_for(context)
        assert feedback.residual is not None
        lefts, rights = lowrank.factor_layouts(gradients.layout, self.rank)
        p, q = (context.scratch(side.numel, side.dtype) for side in (lefts, rights))
        last, ones = context.state("right factor", rights), [1.0] * len(rights)

        # Unit vectors keep P on the gradient's scale. Dead ones, as all are at first, are redrawn.
        ops.flatten(last.old, ops.Feedback(ones), ones, q)
        lowrank.orthonormalise(q, rights, call_key(self.seed))
        lowrank.multiply(gradients, feedback, lowrank.Factors(self.rank, p, q))
        p = yield AllReduce(p, _shares(lefts), followed=True)

        # Each residual loses its own rank's projection, and so stays small when ranks differ.
        lowrank.orthonormalise(p, lefts)
        lowrank.project(feedback.residual.new, lowrank.Factors(self.rank, p, q))
        q = yield AllReduce(q, _shares(rights))

        ops.unflatten(q, last.new, 1, context.status)
        factors = lowrank.Factors(self.rank, p, q)
        lowrank.reconstruct(factors, gradients, context.divisor, scale, context.status)


def _shares(factors: Layout) -> list[int]:
    return [size * factors.dtype.itemsize for size in factors.sizes]
