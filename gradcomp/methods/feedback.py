"""Error feedback, momentum and loss scaling, which wrap any codec."""

from collections.abc import Sequence

from gradcomp import ops
from gradcomp.protocol import Context, Momentum


def no_feedback(context: Context) -> tuple[ops.Feedback, list[float]]:
    """As `feedback_for`, for an exchange that has no state and works at any loss scale."""
    count = len(context.gradients.layout)
    return ops.Feedback([context.gain] * count), [1.0] * count


def feedback_for(
    context: Context, rules: Sequence[Momentum] = (), residual: bool = True
) -> tuple[ops.Feedback, list[float]]:
    """The prologue for a bucket, and what to multiply each decoded tensor by.

    State is kept unscaled, so that the loss scale can change. Where an optimizer will undo it, a
    result with momentum in it is shrunk to the scale of a gradient, for the user's clipping.
    """
    count = len(context.gradients.layout)
    loss_scale = context.loss_scale()
    gain, scale = [context.gain / loss_scale] * count, [loss_scale] * count
    kept = context.state("residual") if residual else None
    if not any(rule.beta for rule in rules):
        return ops.Feedback(gain, kept), scale

    if context.optimizer_momentum() is not None:
        context.applied_momentum = [rule if rule.beta else None for rule in rules]
        scale = [loss_scale * rule.shrink for rule in rules]
    gain = [gain[0] * (1 - rule.dampening) for rule in rules]
    beta, nesterov, _ = zip(*rules)
    return ops.Feedback(gain, kept, context.state("momentum"), beta, nesterov), scale


def momentum_rules(context: Context, given: float | None, large: bool) -> Sequence[Momentum]:
    """The momentum that a method applies to each tensor, given its own `momentum=` argument.

    A method takes over SGD's momentum for `large` tensors, and leaves it to SGD for the rest.
    """
    layout = context.gradients.layout
    if given == 0 or (given is None and not large):
        return ()
    own = Momentum(given or 0.0)
    theirs = context.optimizer_momentum()
    if theirs is None:
        return [own] * len(layout)
    for name, rule in zip(layout.names, theirs):
        if given and rule.beta and rule.beta != given:
            raise ValueError(
                f"momentum={given} was given to gradcomp, but SGD has {rule.beta} for {name!r}; "
                "leave the argument out, and SGD's is used"
            )
    return [(rule if large else Momentum()) if rule.beta else own for rule in theirs]
