"""The primitives. Each checks its arguments, and runs a kernel or its reference."""

from gradcomp.ops import bit_list, lowrank
from gradcomp.ops.dense import flatten, unflatten
from gradcomp.ops.feedback import Feedback
from gradcomp.ops.packed import pack, unpack_mean
from gradcomp.ops.packing import Packing
from gradcomp.ops.reduce import sum_squares
from gradcomp.ops.sparse import ENTRY_BYTES, sample, scatter_mean, select

__all__ = [
    "ENTRY_BYTES",
    "Feedback",
    "Packing",
    "bit_list",
    "flatten",
    "lowrank",
    "pack",
    "sample",
    "scatter_mean",
    "select",
    "sum_squares",
    "unflatten",
    "unpack_mean",
]
