"""A rank's own step, which it leaves out if its gradients have overflowed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp import ops
from gradcomp.integrations.session import Closure
from gradcomp.segments import Layout, MisfitError, Segments


class _OverflowError(Exception):
    """Ends an optimizer's step from within its closure. It carries the loss."""


def step_if_finite(
    optimizer: Optimizer, is_finite: Callable[[], bool], closure: Closure | None, **options: Any
) -> tuple[bool, Any]:
    """Whether the step was taken, and what it returned."""
    if closure is None:
        return (True, optimizer.step(**options)) if is_finite() else (False, None)

    def checked() -> Any:
        loss = closure()
        if not is_finite():
            raise _OverflowError(loss)
        return loss

    try:
        return True, optimizer.step(checked, **options)
    except _OverflowError as overflow:
        return False, overflow.args[0]


@torch.no_grad()
def are_finite(buckets: Sequence[tuple[Layout, Sequence[Tensor | None]]]) -> bool:
    """Reads one number from each device."""
    totals: dict[torch.device, Tensor] = {}
    for layout, gradients in buckets:
        try:
            runs = [Segments(layout, gradients)]
        except MisfitError:  # some are missing, sparse or strided
            values = [g._values() if g.is_sparse else g for g in gradients if g is not None]
            runs = [Segments.of([each.contiguous() for each in values])] if values else []
        for run in runs:
            totals[layout.device] = ops.sum_squares(run).sum() + totals.get(layout.device, 0)
    return all(total.isfinite() for total in totals.values())
