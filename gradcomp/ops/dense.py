"""Into and out of one flat buffer, for a dense allreduce."""

from collections.abc import Sequence

from torch import Tensor

from gradcomp.ops import backend
from gradcomp.ops.feedback import Feedback
from gradcomp.ops.reference import dense as reference
from gradcomp.segments import Segments


def flatten(
    gradients: Segments,
    feedback: Feedback,
    scale: Sequence[float],
    flat: Tensor,
    masking: bool = False,
) -> None:
    """Fills `flat` with all waiting values times `scale`, end to end, in the gradients' type.

    Everything is sent, so the new residual is zero, and with `masking` the new momentum too.
    """
    layout = gradients.layout
    columns = feedback.columns(gradients)
    backend.check_buffer("the dense payload", flat, gradients.dtype, layout.numel, layout)
    if kernels := backend.kernels_for(layout):
        table = backend.table(gradients, scale=scale, **columns)
        kernels.flatten(table, flat.data_ptr(), masking)
    else:
        reference.flatten(gradients, feedback, scale, masking, flat)


def unflatten(flat: Tensor, output: Segments, divisor: float, status: Tensor) -> None:
    """Overwrites `output` with flat / divisor, and sets NON_FINITE in `status` if that is not."""
    layout = output.layout
    backend.check_buffer("the dense payload", flat, output.dtype, layout.numel, layout)
    backend.check_status(status, layout)
    if kernels := backend.kernels_for(layout):
        table = backend.table(output)
        kernels.unflatten(table, flat.data_ptr(), divisor, status.data_ptr())
    else:
        reference.unflatten(flat, output, divisor, status)
