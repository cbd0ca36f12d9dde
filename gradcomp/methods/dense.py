"""No compression."""

from gradcomp.methods.allreduce import allreduce_gradients
from gradcomp.methods.base import Method
from gradcomp.protocol import Context, Exchange, Route
from gradcomp.segments import Slot


class Dense(Method):
    """The exact mean, in buckets: the baseline, with the same statistics as any method."""

    is_exact = pipelines = True

    def route(self, slot: Slot) -> Route:
        return self.exchange

    def compensated(self) -> Method:
        return self  # its sum loses nothing

    def exchange(self, context: Context) -> Exchange:
        return allreduce_gradients(context)
