"""What the methods that compress each rank's momentum share."""

from collections.abc import Sequence

from gradcomp import ops
from gradcomp.methods.allreduce import allreduce_gradients, allreduce_waiting
from gradcomp.methods.base import Method
from gradcomp.methods.feedback import feedback_for, momentum_rules
from gradcomp.protocol import Context, Exchange, Momentum


def allreduce_small(context: Context, given: float | None) -> Exchange:
    """For tensors that go dense, whose momentum is the optimizer's unless one was `given`."""
    rules = momentum_rules(context, given, large=False)
    if not any(rule.beta for rule in rules):
        return allreduce_gradients(context)
    return allreduce_waiting(context, *feedback_for(context, rules, residual=False))


def needed_momentum(
    context: Context, method: Method, given: float | None, instead: str
) -> Sequence[Momentum]:
    """For a method that is pointless without any."""
    rules = momentum_rules(context, given, large=True)
    if given is None and not any(rule.beta for rule in rules):
        raise ValueError(
            f"{type(method).__name__} has no momentum for {context.gradients.layout.names[0]!r}; "
            f"wrap an SGD that has some, give it momentum=0.9, or use {instead}"
        )
    return rules


class Temporal(Method):
    """Sends only what is new in the momentum. All ranks must hear each, so it cannot be sharded."""

    momentum: float | None
    error_feedback: bool
    without_momentum: str  # the method to use where there is none

    def feedback(self, context: Context) -> tuple[ops.Feedback, list[float]]:
        rules = needed_momentum(context, self, self.momentum, self.without_momentum)
        return feedback_for(context, rules, self.error_feedback)

    def exchange_early(self, context: Context) -> Exchange:
        return allreduce_waiting(context, *self.feedback(context))

    def exchange_small(self, context: Context) -> Exchange:
        return allreduce_small(context, self.momentum)
