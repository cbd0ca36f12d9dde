"""The primitives. Each checks its arguments, allocates, and runs a kernel or its reference."""

from gradcomp.ops.dense import flatten, unflatten
from gradcomp.ops.feedback import Feedback
from gradcomp.ops.reduce import sum_squares
from gradcomp.ops.sparse import ENTRY_BYTES, scatter_mean, select

__all__ = [
    "ENTRY_BYTES",
    "Feedback",
    "flatten",
    "scatter_mean",
    "select",
    "sum_squares",
    "unflatten",
]
